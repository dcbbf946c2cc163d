"""The two numbers that the head's outputs are fitted to. One ciphertext slot holds both.

For a label or an amount's fraction y they are (1 − y, y). Several classes each get a point in the
plane, which depends on no row. Every pair is in [0, 1]² and has a norm of at most 1, which the
bounds on overflow and on a step's sensitivity assume.
"""

import numpy as np

from fairveil.models.target import Target

CODE_RADIUS = 2**0.5 - 1  # of the largest circle within those limits
# Evenly spaced codes would cancel regular contrasts, such as that of the odd and the even classes.
ANGLE_EXPONENT = 1.5


def build_class_codes(target: Target) -> np.ndarray:
    """Return each class's pair of outputs, as [class, 2]."""
    if not target.score_shape:
        return np.eye(2)
    angles = 2 * np.pi * (np.arange(target.class_count) / target.class_count) ** ANGLE_EXPONENT
    return CODE_RADIUS * (1 + np.column_stack([np.cos(angles), np.sin(angles)]))


def encode_outputs(target: Target, labels: np.ndarray) -> np.ndarray:
    """Return the pair of outputs that is correct for each of `labels`, as [row, 2]."""
    return target.compute_class_weights(labels) @ build_class_codes(target)
