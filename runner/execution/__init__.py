"""Prepare, plan and run trials."""
