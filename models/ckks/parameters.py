"""The CKKS parameters. Keys and encrypted rows in format 1 depend on all of them.

SEAL's record of a ciphertext's scale is held at 1 throughout. Only the key holder knows the true
scales, so it can fit them to the weights of each step without telling a worker.
"""

LOG_DEGREE = 13
DEGREE = 2**LOG_DEGREE
SLOT_COUNT = DEGREE // 2
# A product costs the same for each prime, whatever its size, so the 218 bits that 128-bit security
# allows go into as few as possible: 46, 46, 46, 31 and 49. Two hold the sums, the third is spent on
# δ·z, and the fourth on x·W. The special prime serves key switching: being the largest, it keeps
# that noise low.
PRIMES = (70368743489537, 70368743587841, 70368743669761, 2147352577, 562949952847873)
SPECIAL_PRIME_INDEX = len(PRIMES) - 1
# A level is the number of primes that a ciphertext has left.
FRESH_LEVEL, HIDDEN_LEVEL, SUM_LEVEL = 4, 3, 2
ROW_SCALE = 2.0**31
GROUP_SCALE = float(PRIMES[FRESH_LEVEL - 1])  # so a label times a group, rescaled, has ROW_SCALE
COUNT_SCALE = ROW_SCALE * GROUP_SCALE  # of a sum of values times their groups' indicators
MOMENT_SCALE = 2.0**50  # of the moments that owners store
NOISE_SCALE = 2.0**50  # of the cluster's standard normal numbers
ROTATION_STEPS = (*range(-15, 0), *range(1, 16), *(2**power for power in range(4, 12)))


def get_galois_element(step: int) -> int:
    """Return the automorphism that moves every slot `step` positions toward slot 0."""
    return pow(3, step % SLOT_COUNT, 2 * DEGREE)
