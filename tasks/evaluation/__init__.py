"""Measure a fitted model, and inspect its input columns."""
