"""Decide which labels of a target are positive."""

from collections.abc import Collection, Sequence

from fairveil.core.parsing.values import normalize_label

# Pairs of normalized labels in which the positive one sorts last.
CONVENTIONAL_LABELS = [{"0", "1"}, {"-1", "1"}, {"no", "yes"}, {"n", "y"}]


def find_positive_labels(labels: Collection[str], positive: Sequence[object]) -> list[str]:
    """Find which of a target's normalized `labels` are positive.

    Args:
        labels: The target's distinct labels, normalized.
        positive: The labels that the user named. If it is empty, a convention such as no/yes
            decides.

    Returns:
        The normalized positive labels. The list is empty if no convention applies, or if
        `positive` names an unknown label or all of them.
    """
    if not positive:
        return [max(labels)] if set(labels) in CONVENTIONAL_LABELS else []
    named = list(dict.fromkeys(map(normalize_label, positive)))
    return named if set(named) < set(labels) else []
