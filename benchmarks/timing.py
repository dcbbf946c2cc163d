"""How a benchmark prints its measurements and its targets."""

import statistics
from collections.abc import Collection


def format_range(values: Collection[float], unit: str) -> str:
    """The median and the range."""
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def print_outcome(text: str, is_met: bool) -> bool:
    """Returns `is_met`."""
    print(f"  {text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def format_target(
    label: str, values: list[float], unit: str, *, low: float = 0, high: float = 0
) -> str:
    """`low` or `high` is the target, if there is one."""
    line = f"{label}: {format_range(values, unit)}"
    if not (low or high):
        return line
    is_met = statistics.median(values) >= low if low else statistics.median(values) <= high
    return (
        f"{line}, target {'≥' if low else '≤'} {low or high}{unit}: {'met' if is_met else 'MISSED'}"
    )
