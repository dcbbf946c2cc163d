"""Data, evaluation and stored formats: all that a trial does. It knows nothing of Ray or MLflow."""
