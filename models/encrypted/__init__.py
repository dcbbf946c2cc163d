"""The `encrypted` method: the quadratic network on CKKS ciphertexts."""
