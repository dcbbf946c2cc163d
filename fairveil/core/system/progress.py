"""Show a progress bar in a terminal or a notebook, once an operation exceeds a delay."""

import sys

from tqdm import tqdm

DELAY_SECONDS = 2


def create_progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Return a bar that appears after `DELAY_SECONDS`, and never in a log or a pipe."""
    is_notebook = "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        delay=DELAY_SECONDS,
        leave=False,
        disable=False if is_notebook else None,
    )
