"""Encode the columns of a table as bounded features."""
