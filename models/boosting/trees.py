"""scikit-learn's boosted trees as plain arrays, which every later release can load and check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from fairveil.models.data import Predictions, decide_by_scores
from fairveil.models.kernels.jit import compile_cached


@dataclass(frozen=True)
class TreeEnsemble:
    """Boosted trees whose inputs are weighted sums of adjacent features.

    It is a `Predictor` of its classes, or of an amount if it has only one output.
    """

    input_weights: np.ndarray  # [feature]
    input_starts: np.ndarray  # [input]: the index of each input's first feature
    intercepts: np.ndarray  # [class]
    trees: np.ndarray  # [tree, 2]: each tree's root node and class
    nodes: np.ndarray  # [node, 3]: each node's input and two children, which are 0 in a leaf
    values: np.ndarray  # [node]: the threshold, or a leaf's value

    def __post_init__(self) -> None:
        """Validate the indices, which may come from a file. The kernels do not check them."""
        inputs, children, node_count = self.nodes[:, 0], self.nodes[:, 1:], len(self.values)
        is_branch = (children > np.arange(node_count)[:, None]) & (children < node_count)
        if not (
            self.nodes.shape == (node_count, 3)
            and (is_branch.all(axis=1) | (children == 0).all(axis=1)).all()
            and ((inputs >= 0) & (inputs < len(self.input_starts))).all()
            and ((self.trees >= 0) & (self.trees < [node_count, len(self.intercepts)])).all()
        ):
            raise ValueError("a tree has a node, input or class index that is out of range")

    @classmethod
    def from_estimator(
        cls, estimator: Any, input_weights: np.ndarray, input_starts: np.ndarray, class_count: int
    ) -> Self:
        """Convert a fitted `HistGradientBoostingClassifier` with classes below `class_count`.

        For a `HistGradientBoostingRegressor`, `class_count` is 1.
        """
        seen = getattr(estimator, "classes_", [0])
        classes = seen[-estimator.n_trees_per_iteration_ :]
        intercepts = np.where(np.isin(np.arange(class_count), seen), 0.0, -1e9)
        intercepts[classes] = estimator._baseline_prediction[0]
        parts = [tree.nodes for iteration in estimator._predictors for tree in iteration]
        nodes, sizes = np.concatenate(parts), np.array([len(part) for part in parts])
        roots, is_leaf = sizes.cumsum() - sizes, nodes["is_leaf"] == 1
        children = [
            np.where(is_leaf, 0, nodes[side] + roots.repeat(sizes)) for side in ("left", "right")
        ]
        return cls(
            input_weights,
            input_starts,
            intercepts,
            np.column_stack([roots, np.resize(classes, len(roots))]),
            np.column_stack([nodes["feature_idx"], *children]),
            np.where(is_leaf, nodes["value"], nodes["num_threshold"]),
        )

    @classmethod
    def average(cls, ensembles: Sequence[Self]) -> Self:
        """Return the ensemble whose logits are the mean of those of `ensembles`."""
        starts = np.cumsum([0, *(len(ensemble.values) for ensemble in ensembles[:-1])])
        trees, nodes, values = [], [], []
        for start, ensemble in zip(starts, ensembles, strict=True):
            is_branch = ensemble.nodes[:, 1] > 0
            trees.append(ensemble.trees + np.array([start, 0]))
            nodes.append(ensemble.nodes + np.outer(is_branch, [0, start, start]))
            values.append(np.where(is_branch, ensemble.values, ensemble.values / len(ensembles)))
        return cls(
            ensembles[0].input_weights,
            ensembles[0].input_starts,
            np.mean([ensemble.intercepts for ensemble in ensembles], axis=0),
            *map(np.concatenate, (trees, nodes, values)),
        )

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits as an array [row, class]."""
        logits = np.tile(self.intercepts, (len(features), 1))
        inputs = sum_inputs(features, self.input_weights, self.input_starts)
        _add_leaves(inputs, self.trees, self.nodes, self.values, logits)
        return logits

    def compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        logits = self.compute_logits(features)
        return softmax(logits, axis=1) if len(logits) else logits

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        return decide_by_scores(convert_logits(self.compute_logits(features)))


def convert_logits(logits: np.ndarray) -> np.ndarray:
    """Convert an ensemble's `logits` [row, class] to the scores of `Predictions`."""
    if logits.shape[1] == 1:
        return logits[:, 0].clip(0, 1)
    probabilities = softmax(logits, axis=1) if len(logits) else logits
    return probabilities[:, 1] if logits.shape[1] == 2 else probabilities


def sum_inputs(features: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(features * weights, starts, axis=1, dtype=float)


@compile_cached(None, inline="always")
def _find_leaf_value(row: np.ndarray, node: int, nodes: np.ndarray, values: np.ndarray) -> float:
    while nodes[node, 1]:
        node = nodes[node, 1 + (row[nodes[node, 0]] > values[node])]
    return values[node]


@compile_cached(None)  # memory-mapped arrays are read-only, which is another signature
def _add_leaves(
    inputs: np.ndarray, trees: np.ndarray, nodes: np.ndarray, values: np.ndarray, logits: np.ndarray
) -> None:
    for row in range(len(inputs)):
        for tree in range(len(trees)):
            logits[row, trees[tree, 1]] += _find_leaf_value(
                inputs[row], trees[tree, 0], nodes, values
            )
