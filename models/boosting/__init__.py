"""Gradient-boosted trees: the plaintext reference method, and a model of the rows' groups."""
