"""Detect codes: numbers such as 9999 or −7 that stand for a missing answer, not an amount."""

import numpy as np

MAX_FAR_CODE_COUNT = 3  # at each end of a column
MAX_NEGATIVE_CODE_COUNT = 6
MIN_AMOUNT_COUNT = 8  # the fewest other distinct values for a distant value to count as a code
MIN_CODE_GAP = 3  # a code's least distance from the amounts, in multiples of their range
_REPEATED_NINES = [10**length - last for length in range(2, 10) for last in (1, 2, 3)]
_REPEATED_DIGITS = [int(digit * length) for digit in "678" for length in range(2, 10)]
# The codes that a private estimate counts. The list is fixed, so it depends on no row.
CANDIDATE_CODES = np.unique(
    [*range(-9, 0), *(sign * n for n in _REPEATED_NINES + _REPEATED_DIGITS for sign in (1, -1))]
).astype(float)


def find_codes(distinct: np.ndarray, counts: np.ndarray, min_count: float) -> np.ndarray:
    """Find the common codes among a column's sorted `distinct` values, which have `counts`."""
    is_negative = distinct < 0
    negative_codes = distinct[:0]
    if are_negative_codes(distinct[is_negative], len(distinct[~is_negative]), distinct[-1]):
        negative_codes = distinct[is_negative & (counts >= min_count)]
    if len(negative_codes):
        distinct, counts = distinct[~is_negative], counts[~is_negative]
    codes = list(negative_codes)
    for ordered, sizes in [(distinct, counts), (distinct[::-1], counts[::-1])]:
        for count in range(1, min(MAX_FAR_CODE_COUNT, len(distinct) - MIN_AMOUNT_COUNT) + 1):
            if is_far_value(*ordered[[count - 1, count, -1]]) and sizes[:count].mean() >= min_count:
                codes += list(ordered[:count])
    return np.unique(codes)


def are_negative_codes(negatives: np.ndarray, amount_count: float, maximum: float) -> bool:
    """Return whether a column's distinct `negatives` are codes.

    They are if they are a few integers that do not continue the scale of the other values. The
    column has `amount_count` distinct non-negative values, up to `maximum`.
    """
    if not 0 < len(negatives) <= MAX_NEGATIVE_CODE_COUNT or (negatives % 1).any():
        return False
    is_run = -negatives.min() == len(negatives)
    is_scale = is_run and (len(negatives) > 2 or maximum <= len(negatives) + 1)
    return amount_count > 1 and not is_scale


def is_far_value(value: float, nearest: float, farthest: float) -> bool:
    """Return whether `value` lies far from the amounts, which span `nearest` to `farthest`."""
    return abs(nearest / 4 - value / 4) / MIN_CODE_GAP > abs(farthest / 4 - nearest / 4)
