"""State in one sentence what a model's scores depend on most."""

import numpy as np

from fairveil.tasks.output import Explanation

MAX_NAMED_COUNT = 3
# A column is named only if it has at least this fraction of the largest importance.
MIN_RELATIVE_IMPORTANCE = 0.1
VERTICAL_REGIONS, HORIZONTAL_REGIONS = ("top", "middle", "bottom"), ("left", "center", "right")


def describe_main_inputs(explanation: Explanation) -> str:
    """Return a sentence that names the model's main columns, or its main region of an image.

    The result is empty if `explanation` has neither importances nor attention maps.
    """
    if not explanation.columns:
        return _describe_main_region(list(explanation.averages.values()))
    if (importances := explanation.importances) is None:
        return ""
    noun = "prediction" if explanation.task == "regression" else "score"
    if not importances.any():
        return f"No column changes its {noun}: it gives every row the same one."
    *others, last = (
        f"“{explanation.columns[index]}”"
        for index in rank_importances(importances)[:MAX_NAMED_COUNT]
        if importances[index] >= MIN_RELATIVE_IMPORTANCE * importances.max()
    )
    names = f"{', '.join(others)} and {last}, in that order" if others else last
    return f"Its {noun}s depend most on {names}."


def rank_importances(importances: np.ndarray) -> np.ndarray:
    """Return the indices of the columns that have any importance, the most important first."""
    return np.argsort(-importances, kind="stable")[: np.count_nonzero(importances)]


def compute_region_fractions(attention_map: np.ndarray) -> np.ndarray:
    """Return the fraction of a map's attention in each of 3 × 3 equal regions, or zeros."""
    height, width = attention_map.shape
    fine = np.kron(attention_map.clip(0), np.ones((3, 3)))  # privacy noise can be negative
    totals = fine.reshape(3, height, 3, width).sum(axis=(1, 3))
    return totals / (totals.sum() or 1)


def _describe_main_region(attention_maps: list[np.ndarray]) -> str:
    if not attention_maps:
        return ""
    fractions = compute_region_fractions(np.mean(attention_maps, axis=0))
    if not fractions.any():
        return "No part of a photo draws its attention."
    row, column = divmod(int(fractions.argmax()), 3)
    region = f"{VERTICAL_REGIONS[row]} {HORIZONTAL_REGIONS[column]}".replace(
        "middle center", "center"
    )
    return (
        f"It looks most at the {region} of a photo: that ninth of the frame gets "
        f"{fractions.max():.0%} of its attention."
    )
