"""Synthetic example rows, which depend on a saved model alone and so describe no real person."""

import numpy as np

from fairveil.models.preprocessing.schema import CategoricalColumn, Schema
from fairveil.tasks.artifacts.saved_model import SavedModel

POPULATION_SIZE = 1_000
CONCENTRATION = 4  # α + β of the Beta distribution that a number is drawn from
EXAMPLE_QUANTILES = {"low": 0.1, "middle": 0.5, "high": 0.95}


def create_example_rows(model: SavedModel) -> tuple[np.ndarray, list[str]]:
    """Return the features and names of three rows, with a low, a middle and a high score."""
    rows = sample_rows(model.metadata.inputs, np.array(model.metadata.baseline_features))
    decisions, scores = model.predictor.predict(rows, np.zeros(len(rows), int))
    order = np.argsort(decisions if scores is None else scores, kind="stable")
    indices = order[[int(quantile * len(rows)) for quantile in EXAMPLE_QUANTILES.values()]]
    return rows[indices], [f"synthetic row, {level} score" for level in EXAMPLE_QUANTILES]


def sample_rows(schema: Schema, means: np.ndarray) -> np.ndarray:
    """Draw valid encoded rows with about these feature `means`, each column independently."""
    rng = np.random.default_rng(0)
    blocks: list[np.ndarray] = []
    for column, mean in zip(schema.columns, schema.split_by_column(means), strict=True):
        if isinstance(column, CategoricalColumn) or column.knots:
            weights = np.append(mean, max(0, 1 - mean.sum()))  # any other category, or `low`
            blocks.append(rng.multinomial(1, weights / weights.sum(), POPULATION_SIZE)[:, :-1])
        else:
            center, block = mean[0].clip(0.01, 0.99), np.zeros((POPULATION_SIZE, len(mean)))
            block[:, 0] = rng.beta(CONCENTRATION * center, CONCENTRATION * (1 - center), len(block))
            blocks.append(block)
    return np.hstack(blocks, dtype=np.float32)
