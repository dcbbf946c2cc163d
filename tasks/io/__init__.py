"""Read tables and containers."""
