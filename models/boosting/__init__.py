"""Gradient-boosted trees: the plaintext reference, and the estimate of the group for any scorer."""
