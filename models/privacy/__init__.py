"""Differential privacy: mechanisms, budgets, accounting and audits."""
