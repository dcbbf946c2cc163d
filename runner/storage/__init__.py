"""The output directory and MLflow."""
