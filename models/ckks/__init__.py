"""The head's totals under CKKS: one module for each party, and the parts that they share."""
