"""Estimators, and the numerical code beneath them. It knows nothing of files, Ray or MLflow."""
