"""Orchestration: the only package that imports Ray or MLflow."""
