"""A trial's data, evaluation and stored formats. This package does not depend on Ray or MLflow."""
