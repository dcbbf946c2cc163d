"""Fairness criteria, penalties, metrics, and the search that meets `max_gap`."""
