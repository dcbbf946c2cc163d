"""The `logistic` baseline."""
