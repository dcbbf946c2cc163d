"""The head of Franco et al., x → 16 → square → 2, and its gradient from a batch's sums.

Every row x ends in a constant, which carries the first layer's bias, and has a norm of at most 1.
The loss is the mean squared error against the pairs of `encode_outputs`. With z = x·W1 and δ the
output's error, the whole gradient follows from Σ δ·z·x and Σ δ, so a worker sums only those.
"""

from typing import Final, NamedTuple

import numpy as np

HIDDEN_SIZE: Final = 16
# Beyond this bound on the output's error, a ciphertext has too few bits left for the gradient.
MAX_ERROR_BOUND = 2.0**22


class QuadraticWeights(NamedTuple):
    """The weights in training. A finished model of several classes has more units and outputs."""

    w1: np.ndarray  # [width, HIDDEN_SIZE]
    w2: np.ndarray  # [HIDDEN_SIZE, 2]
    bias: np.ndarray  # [2]

    def compute_outputs(self, x: np.ndarray) -> np.ndarray:
        return (x @ self.w1) ** 2 @ self.w2 + self.bias

    def compute_error_bound(self) -> float:
        """Return an upper bound on the output's error ‖δ‖ for any row of norm at most 1."""
        folded = self.w1 * np.sqrt(np.linalg.norm(self.w2, axis=1))
        return float(np.linalg.norm(folded, 2) ** 2 + np.linalg.norm(self.bias) + 1)

    def validate(self) -> "QuadraticWeights":
        """Return the weights, or raise `OverflowError` if they would overflow a ciphertext."""
        is_finite = all(np.abs(part).max() < 1e50 for part in self)
        if not is_finite or self.compute_error_bound() > MAX_ERROR_BOUND:
            raise OverflowError("the weights would overflow the ciphertexts")
        return self


class BatchSums(NamedTuple):
    products: np.ndarray  # [2, width, HIDDEN_SIZE]: Σ δ_k·x_j·z_h
    errors: np.ndarray  # [2]: Σ δ_k
    row_count: float


def compute_gradient(weights: QuadraticWeights, sums: BatchSums) -> QuadraticWeights:
    """Return the gradient of the batch's mean squared error at `weights`, from its `sums`."""
    products = sums.products / sums.row_count
    return QuadraticWeights(
        w1=2 * np.einsum("kjh,hk->jh", products, weights.w2),
        w2=np.einsum("kjh,jh->hk", products, weights.w1),
        bias=sums.errors / sums.row_count,
    )
