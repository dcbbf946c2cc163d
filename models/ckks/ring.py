"""Constants of the ring Z_q[X] / (X^N + 1) in SEAL's conventions, as arrays.

A polynomial is one row of `DEGREE` residues for each prime. Residues are float64 integers in
(-q/2, q/2). In NTT form, index i holds the value at ψ^(2·bitrev(i) + 1), where ψ is the least
primitive 2N-th root of unity.
"""

from functools import cache
from itertools import accumulate, count, repeat

import numpy as np

from fairveil.models.ckks.parameters import DEGREE, LOG_DEGREE, PRIMES, get_galois_element

MODULI = np.array(PRIMES, float)
ORBIT_SHIFT = 2
_BIT_REVERSED = np.arange(DEGREE).reshape([2] * LOG_DEGREE).transpose().ravel()


def center_residues(residues: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Map residues [..., prime, coefficient] from [0, q) to float64 in (-q/2, q/2)."""
    moduli = MODULI[: residues.shape[-2], None]
    return np.subtract(residues, moduli * (residues > moduli / 2), out=out)


def uncenter_residues(residues: np.ndarray) -> np.ndarray:
    """Invert `center_residues`, and return uint64."""
    moduli = MODULI[: residues.shape[-2], None]
    return (residues + moduli * (residues < 0)).astype("<u8")


@cache
def get_forward_twiddles() -> np.ndarray:
    """Return the twiddles [prime, node]. Stage k of the transform uses nodes 2^k to 2^(k+1) - 1."""
    return center_residues(np.take(_get_root_powers(), _BIT_REVERSED, axis=1))


@cache
def get_inverse_twiddles() -> np.ndarray:
    """Return the forward twiddles' inverses. Nodes 0 and 1, of the last stage, include 1/N."""
    twiddles = np.take(_get_root_powers(), -_BIT_REVERSED, axis=1)
    for row, prime in zip(twiddles, PRIMES, strict=True):
        row[:2] = [int(twiddle) * pow(DEGREE, -1, prime) % prime for twiddle in row[:2]]
    return center_residues(twiddles)


@cache
def get_prime_inverses() -> np.ndarray:
    """Return the inverse of prime i modulo prime j at [i, j], with a diagonal of 0."""
    inverses = [[pow(p, -1, q) if p != q else 0 for p in PRIMES] for q in PRIMES]
    return center_residues(np.array(inverses)).T.copy()


def compute_rotation_indices(step: int) -> np.ndarray:
    """Return the gather indices that rotate a polynomial in NTT form by `step` slots."""
    exponents = get_galois_element(step) * (2 * _BIT_REVERSED + 1) % (2 * DEGREE)
    return _BIT_REVERSED[exponents // 2].astype(np.int32)


def compute_orbit_indices() -> np.ndarray:
    """Return the gather indices from NTT form to orbit order.

    In that order, index 2k holds the value at ψ^(3^k) and index 2k + 1 that at its inverse. So a
    rotation by one slot is a cyclic shift by `ORBIT_SHIFT`.
    """
    elements = np.array([get_galois_element(step) for step in range(DEGREE // 2)])
    exponents = np.column_stack([elements, 2 * DEGREE - elements]).ravel()
    return _BIT_REVERSED[exponents // 2].astype(np.int32)


def compute_monomial(exponent: int) -> np.ndarray:
    """Return X^exponent in NTT form, [prime, coefficient]. X^DEGREE is -1."""
    exponents = exponent * (2 * _BIT_REVERSED + 1) % (2 * DEGREE)
    return center_residues(np.take(_get_root_powers(), exponents, axis=1))


@cache
def _get_root_powers() -> np.ndarray:
    """Return ψ^0 to ψ^(2N - 1) for each prime."""
    return np.stack([_compute_root_powers(prime) for prime in PRIMES])


def _compute_root_powers(prime: int) -> np.ndarray:
    order = 2 * DEGREE
    candidates = (pow(base, (prime - 1) // order, prime) for base in count(2))
    root = next(root for root in candidates if pow(root, DEGREE, prime) == prime - 1)
    powers = np.array([*accumulate(repeat(root, order - 1), lambda a, b: a * b % prime, initial=1)])
    least_exponent = 2 * powers[1::2].argmin() + 1  # the primitive roots are the odd powers
    return powers[least_exponent * np.arange(order) % order]
