"""One gradient of the 32-16-2 head with TenSEAL's own tensor types, in CPU seconds on one core.

Both baselines have an easier job than fairveil: plaintext weights, no biases, no fairness term, no
serialisation, and no decryption in their time. Each is timed on one unit of work (a row, or a
ciphertext's worth of rows) and scaled to the row count, since their cost is exactly linear in it.
"""

from dataclasses import dataclass
from functools import reduce
from math import ceil
from operator import add
from time import process_time

import numpy as np
import tenseal as ts

FEATURES, HIDDEN = 32, 16


@dataclass(frozen=True)
class Cost:
    unit_rows: int
    unit_seconds: float
    fixed_seconds: float
    error: float

    def seconds(self, rows: int) -> float:
        return ceil(rows / self.unit_rows) * self.unit_seconds + self.fixed_seconds


class Problem:
    def __init__(self, rows: int) -> None:
        rng = np.random.default_rng(0)
        self.x, self.labels = rng.random((rows, FEATURES)), np.eye(2)[rng.integers(2, size=rows)]
        self.w1, self.w2 = rng.normal(0, 0.1, (FEATURES, HIDDEN)), rng.normal(0, 0.1, (HIDDEN, 2))

    def error(self, first_layer: list) -> float:
        z = self.x @ self.w1
        exact = np.einsum("nj,nk,hk,nh->jh", self.x, z**2 @ self.w2 - self.labels, self.w2, z)
        found = np.reshape(first_layer, exact.shape)
        return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def ckks(degree: int, edge_bits: int, scale_bits: int) -> ts.Context:
    """Six levels, which is what the gradient takes when every product is rescaled."""
    bits = [edge_bits, *[scale_bits] * 6, edge_bits]
    context = ts.context(ts.SCHEME_TYPE.CKKS, degree, coeff_mod_bit_sizes=bits, n_threads=1)
    context.global_scale = 2**scale_bits
    return context


def per_sample() -> Cost:
    """A `CKKSTensor` for each row, as in Franco et al."""
    problem, context = Problem(1), ckks(8192, 31, 26)
    row, label = (ts.ckks_tensor(context, part.tolist()) for part in (problem.x, problem.labels))
    began = process_time()
    z = row.mm(problem.w1.tolist())
    hidden = z.square()
    miss = hidden.mm(problem.w2.tolist()) - label
    hidden.transpose().mm(miss)  # the second layer's gradient
    first_layer = row.transpose().mm(miss.mm(problem.w2.T.tolist()) * z)
    return Cost(1, process_time() - began, 0, problem.error(first_layer.decrypt().tolist()))


def columns(rows: int) -> Cost:
    """A `CKKSVector` for each feature, which is the best use of TenSEAL's types that we know."""
    unit_rows = min(8192, 1 << (rows - 1).bit_length())
    problem, context = Problem(unit_rows), ckks(16384, 60, 40)
    context.generate_galois_keys()
    x, labels = ([ts.ckks_vector(context, c) for c in m.T] for m in (problem.x, problem.labels))

    def times(vectors: list[ts.CKKSVector], matrix: np.ndarray) -> list[ts.CKKSVector]:
        return [reduce(add, map(ts.CKKSVector.mul, vectors, c.tolist())) for c in matrix.T]

    began = process_time()
    z = times(x, problem.w1)
    hidden = list(map(ts.CKKSVector.square, z))
    miss = list(map(ts.CKKSVector.sub, times(hidden, problem.w2), labels))
    back = list(map(ts.CKKSVector.mul, times(miss, problem.w2.T), z))
    terms = [
        g * v for inputs, errors in [(x, back), (hidden, miss)] for v in inputs for g in errors
    ]
    multiplied = process_time()
    totals = list(map(ts.CKKSVector.sum, terms))
    summed = process_time()
    first_layer = [total.decrypt()[0] for total in totals[: FEATURES * HIDDEN]]
    return Cost(unit_rows, multiplied - began, summed - multiplied, problem.error(first_layer))
