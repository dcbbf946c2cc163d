"""The syntax of a target or a sensitive attribute: `sex`, `age >= 30` or `sex × age >= 30`."""

import re
from collections.abc import Sequence

from fairveil.models.goals import CROSS

THRESHOLD_PATTERN = re.compile(r"(.+?)\s*(>=|<=|≥|≤|>|<)\s*(\S+)")


def list_expression_columns(*expressions: str | Sequence[str] | None) -> list[str]:
    """Return every column name that `expressions` may refer to, without knowing the table."""
    names: list[str] = []
    for expression in filter(None, expressions):
        for whole in [expression] if isinstance(expression, str) else expression:
            for part in map(str.strip, dict.fromkeys([whole, *whole.split(CROSS.strip())])):
                threshold = THRESHOLD_PATTERN.fullmatch(part)
                names += [part, threshold[1]] if threshold else [part]
    return names
