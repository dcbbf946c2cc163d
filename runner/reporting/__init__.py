"""The HTML report, its plots, and the console summary."""
