"""An empirical lower bound on ε, from runs with and without a canary row.

An (ε, δ) guarantee limits every test that tells the two apart: TPR ≤ e^ε·FPR + δ, and likewise
with the roles swapped. Confidence bounds on one test's rates therefore bound ε from below. An audit
can refute a claim and never prove one.
"""

import numpy as np
from scipy.stats import binomtest


def estimate_epsilon_lower_bound(
    with_canary: np.ndarray, without_canary: np.ndarray, *, delta: float, confidence: float = 0.99
) -> float:
    """A bound that is below the true ε with probability `confidence` or more.

    The arrays hold a score for each independent run, which should be higher with the canary. Their
    first halves choose a threshold, and their second halves give Clopper-Pearson bounds for it.
    """

    def compute_bound(present: np.ndarray, absent: np.ndarray, threshold: float) -> float:
        tpr, fpr = (
            binomtest(int((scores > threshold).sum()), len(scores)).proportion_ci(confidence)
            for scores in (present, absent)
        )
        ratios = (tpr.low - delta) / fpr.high, (1 - fpr.high - delta) / (1 - tpr.low)
        return float(np.log(max(1, *ratios)))

    present, held_out_present = np.array_split(with_canary, 2)
    absent, held_out_absent = np.array_split(without_canary, 2)
    levels = np.quantile(np.concatenate([present, absent]), np.linspace(0.05, 0.95, 19))
    threshold = max(levels, key=lambda level: compute_bound(present, absent, level))
    return compute_bound(held_out_present, held_out_absent, threshold)
