"""Estimators and their numerical code. This package does not depend on Ray or MLflow."""
