"""Score hybrid rows, which take some columns from a row and the others from a background row.

A built-in model is a function of a few channels, each of which is a sum of one term for each
column. A hybrid then costs one addition and that function. A network's channels are the outputs of
its first layer, so its hybrids are exact. Boosted trees' channels are their logits, and the terms
are the logits' Shapley values, so their hybrids are exact only where no columns interact.

With several classes, all the hybrids of a row are scored for one class, which `classes` gives. It
is None for two labels and for an amount, which have one score.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from fairveil.models.data import MIN_THRESHOLD, Predictor
from fairveil.models.fairness.decision_rule import DecisionRule, ThresholdedPredictor
from fairveil.models.fairness.shifts import LinearTerms, ShiftedPredictor, apply_shifts
from fairveil.models.nn.array_network import NEGATIVE_SLOPE, ArrayNetwork
from fairveil.models.postprocess.class_scores import ClassScorePredictor, normalize_scores

if TYPE_CHECKING:  # it imports Numba, which a saved network does not need
    from fairveil.models.boosting.trees import TreeEnsemble

CACHED_VALUE_COUNT = 2**17  # the size of a float32 array that stays in the CPU's cache
PREDICTED_VALUE_COUNT = 2**21  # rows × features in one call of a predictor

_Layer = tuple[str, list[np.ndarray]]  # a name, and the float32 weight and bias of a linear layer


class Samples(NamedTuple):
    """A set of hybrids, which is the same for every row."""

    masks: np.ndarray  # [column, sample]: whether the column comes from the row
    background_ids: np.ndarray  # [sample]: the background row that gives the other columns

    def select(self, indices: np.ndarray | slice) -> "Samples":
        return Samples(self.masks[:, indices], self.background_ids[indices])


class HybridBatch(Protocol):
    """The hybrids of a batch of rows."""

    def compute_differences(
        self, row_ids: np.ndarray, columns: np.ndarray, samples: Samples
    ) -> np.ndarray:
        """Return the score with a column from the row, minus that with it from the background.

        `row_ids` and `columns` list pairs of a row and a column. The result is [pair, sample].
        """

    def screen_columns(self) -> np.ndarray | None:
        """Return rough attributions [row, column], or None if the model has no cheap ones."""


@dataclass(frozen=True)
class PredictedBatch:
    """A `HybridBatch` for any predictor. It builds each hybrid's features."""

    predictor: Predictor
    background: np.ndarray
    column_ids: np.ndarray
    features: np.ndarray
    groups: np.ndarray | None
    classes: np.ndarray | None = None

    def compute_differences(
        self, row_ids: np.ndarray, columns: np.ndarray, samples: Samples
    ) -> np.ndarray:
        distinct_ids, positions = np.unique(row_ids, return_inverse=True)
        unflipped = self._score_hybrids(distinct_ids, np.full(len(distinct_ids), -1), samples)
        flipped = self._score_hybrids(row_ids, columns, samples)
        return np.where(samples.masks[columns], -1, 1) * (flipped - unflipped[positions])

    def screen_columns(self) -> None:
        return None

    def _score_hybrids(
        self, row_ids: np.ndarray, flipped_columns: np.ndarray, samples: Samples
    ) -> np.ndarray:
        masks, others = samples.masks[self.column_ids].T, self.background[samples.background_ids]
        scores = np.empty((len(row_ids), len(others)))
        for batch in list_batches(len(row_ids), PREDICTED_VALUE_COUNT // others.size):
            ids, is_flipped = row_ids[batch], self.column_ids == flipped_columns[batch, None]
            hybrids = np.where(masks ^ is_flipped[:, None], self.features[ids, None], others)
            groups, classes = (
                None if values is None else values[ids].repeat(len(others))
                for values in (self.groups, self.classes)
            )
            rows = hybrids.reshape(-1, others.shape[1])
            flat_scores = predict_scores(self.predictor, rows, groups, classes)
            scores[batch] = flat_scores.reshape(len(ids), -1)
        return scores


def flip_columns(
    sums: np.ndarray,
    terms: np.ndarray,
    others: np.ndarray,
    signs: np.ndarray,
    row_ids: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """Return the channels [channel, pair, sample] of hybrids after one column's source changes.

    Args:
        sums: The channels before that change, as [channel, row, sample].
        terms: The rows' terms, as [channel, row, column].
        others: The background's terms, as [channel, column, sample].
        signs: 1 where a column comes from the background, and else -1, as [column, sample].
        row_ids: Each pair's row.
        columns: Each pair's column.
    """
    hybrids = others.take(columns, axis=1)
    np.subtract(terms[:, row_ids, columns][..., None], hybrids, out=hybrids)
    hybrids *= signs[columns]
    hybrids += sums.take(row_ids, axis=1)
    return hybrids


class AdditiveForm(NamedTuple):
    """A model whose raw score is `compute_scores(offsets + the sum of the columns' terms)`."""

    compute_terms: Callable[[np.ndarray], np.ndarray]  # features to [channel, column, row]
    offsets: np.ndarray  # [channel]
    # From [channel, row] to the scores before clipping, as [row] or [class, row].
    compute_scores: Callable[[np.ndarray], np.ndarray]
    flip_columns: Callable[..., np.ndarray] = flip_columns


@dataclass(frozen=True)
class AdditiveBatch:
    """A `HybridBatch` for a model with an `AdditiveForm`."""

    form: AdditiveForm
    rule: DecisionRule
    background_terms: np.ndarray
    terms: np.ndarray
    classes: np.ndarray | None = None

    def compute_differences(
        self, row_ids: np.ndarray, columns: np.ndarray, samples: Samples
    ) -> np.ndarray:
        masks = samples.masks.astype(np.float32, order="C")
        signs, others = 1 - 2 * masks, self.background_terms.take(samples.background_ids, axis=2)
        constants = self.form.offsets[:, None] + np.einsum("cjs,js->cs", others, 1 - masks)
        distinct_ids, positions = np.unique(row_ids, return_inverse=True)
        differences = np.empty((len(row_ids), masks.shape[1]), np.float32)
        pair_count = CACHED_VALUE_COUNT // constants.size
        for rows in list_batches(len(distinct_ids), pair_count):
            terms = self._row_terms.take(distinct_ids[rows], axis=1)
            sums = terms @ masks  # [channel, row, sample]
            sums += constants[:, None]
            unflipped = self._score_sums(sums, distinct_ids[rows])
            pairs = np.flatnonzero((positions >= rows.start) & (positions < rows.stop))
            for batch in list_batches(len(pairs), pair_count):
                ids, flipped = positions[pairs[batch]] - rows.start, columns[pairs[batch]]
                hybrids = self.form.flip_columns(sums, terms, others, signs, ids, flipped)
                changes = self._score_sums(hybrids, row_ids[pairs[batch]]) - unflipped[ids]
                differences[pairs[batch]] = signs[flipped] * changes
        return differences

    def screen_columns(self) -> np.ndarray:
        """Return each column's effect on the raw score, halfway from the background's mean."""
        _, column_count, row_count = self.terms.shape
        row_ids = np.arange(row_count)
        means = self.background_terms.mean(axis=2, keepdims=True)
        centers = (self.terms.sum(axis=1) + means.sum(axis=1)) / 2 + self.form.offsets[:, None]
        scores = np.empty((column_count, row_count), np.float32)
        for batch in list_batches(column_count, CACHED_VALUE_COUNT // max(1, centers.size)):
            points = self.terms[:, batch] - means[:, batch]
            points /= 2
            points += centers[:, None]
            scores[batch] = self._compute_raw_scores(points, row_ids)
        return 2 * (scores - self._compute_raw_scores(centers, row_ids)).T

    @cached_property
    def _row_terms(self) -> np.ndarray:
        return np.ascontiguousarray(self.terms.transpose(0, 2, 1))

    def _score_sums(self, sums: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Return the scores of `sums` [channel, row, sample], whose rows are `row_ids`."""
        return self.rule.calibrate(self._compute_raw_scores(sums, row_ids[:, None]).clip(0, 1))

    def _compute_raw_scores(self, sums: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Return the raw scores of `sums` [channel, ...]. `row_ids` broadcasts to their shape."""
        raw = self.form.compute_scores(sums.reshape(len(sums), -1))
        if self.classes is not None:
            classes = np.broadcast_to(self.classes[row_ids], sums.shape[1:])
            raw = raw[classes.ravel(), np.arange(classes.size)]
        return raw.reshape(sums.shape[1:])


# Its arguments are the rows' features, groups and classes.
BatchFactory = Callable[[np.ndarray, np.ndarray | None, np.ndarray | None], HybridBatch]


def create_batch_factory(
    predictor: Predictor,
    rule: DecisionRule,
    background: np.ndarray,
    column_ids: np.ndarray,
    *,
    is_exact: bool = False,
) -> BatchFactory:
    """Return the fastest factory for the raw `predictor`. With `is_exact`, none approximates."""
    form = None
    if isinstance(predictor, ArrayNetwork) or not is_exact:
        form = _decompose_predictor(predictor, background, column_ids)
    if form is None:
        return partial(
            PredictedBatch, ThresholdedPredictor(predictor, rule), background, column_ids
        )
    background_terms = form.compute_terms(background)
    return lambda rows, _, classes: AdditiveBatch(
        form, rule, background_terms, form.compute_terms(rows), classes
    )


def predict_scores(
    predictor: Predictor,
    features: np.ndarray,
    groups: np.ndarray | None,
    classes: np.ndarray | None = None,
) -> np.ndarray:
    """Return each row's score, for its class in `classes` if there are several.

    A `predictor` without scores gives 1 where it decides for that label or class, and else 0.
    """
    decisions, scores = predictor.predict(features, groups)
    if scores is None:
        return (decisions if classes is None else decisions == classes).astype(float)
    return scores if classes is None else scores[np.arange(len(scores)), classes]


def list_batches(count: int, batch_size: int) -> list[slice]:
    size = max(1, batch_size)
    return [slice(start, start + size) for start in range(0, count, size)]


def _decompose_predictor(
    predictor: Predictor, background: np.ndarray, column_ids: np.ndarray
) -> AdditiveForm | None:
    """Return the additive form of a built-in `predictor`, or None for a plug-in."""
    if isinstance(predictor, ArrayNetwork):
        return _decompose_network(predictor, column_ids)
    if isinstance(predictor, ClassScorePredictor):
        weight = np.equal.outer(predictor.feature_indices, np.arange(len(column_ids)))
        return AdditiveForm(
            partial(_compute_linear_terms, weight.astype(np.float32), column_ids),
            np.zeros(len(weight), np.float32),
            lambda sums: normalize_scores(sums.T).T,
        )
    if isinstance(predictor, ShiftedPredictor):
        return _decompose_shifted(predictor, background, column_ids)
    from fairveil.models.boosting.adjusted import AdjustedPredictor  # Numba is slow to import
    from fairveil.models.boosting.trees import TreeEnsemble

    if isinstance(predictor, TreeEnsemble):
        logits = _decompose_logits(predictor, background, column_ids)
        return AdditiveForm(*logits, _convert_tree_logits)
    if not isinstance(predictor, AdjustedPredictor):
        return None
    if (base := _decompose_predictor(predictor.base, background, column_ids)) is None:
        return None
    return _append_channels(
        base,
        *_decompose_logits(predictor.group_model, background, column_ids),
        lambda scores, logits: predictor.adjust_scores(scores, _compute_softmax(logits).T),
    )


def _decompose_shifted(
    predictor: ShiftedPredictor, background: np.ndarray, column_ids: np.ndarray
) -> AdditiveForm | None:
    """Return the base model's form, with further channels from which the shifts follow."""
    if (base := _decompose_predictor(predictor.base, background, column_ids)) is None:
        return None
    terms, coefficients, knots = predictor.terms, predictor.coefficients, predictor.knots
    if isinstance(terms, LinearTerms):
        weight, bias = coefficients[:, :-1].astype(np.float32), coefficients[:, -1]
        return _append_channels(
            base,
            partial(_compute_linear_terms, weight, column_ids),
            bias.astype(np.float32),
            lambda scores, shifts: apply_shifts(scores, shifts.T, knots),
        )
    from fairveil.models.boosting.adjusted import TreeTerms, compute_terms  # it imports Numba

    if not isinstance(terms, TreeTerms):
        return None

    def adjust_scores(scores: np.ndarray, logits: np.ndarray) -> np.ndarray:
        shifts = compute_terms(scores, _compute_softmax(logits).T) @ coefficients.T
        return apply_shifts(scores, shifts, knots)

    group_logits = _decompose_logits(terms.group_model, background, column_ids)
    return _append_channels(base, *group_logits, adjust_scores)


def _append_channels(
    base: AdditiveForm,
    compute_terms: Callable[[np.ndarray], np.ndarray],
    offsets: np.ndarray,
    adjust_scores: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> AdditiveForm:
    """Return the form of a model that adjusts the scores of `base` by further channels.

    `adjust_scores` takes those scores, as `Predictions` has them, and the new [channel, row].
    """

    def compute_scores(sums: np.ndarray) -> np.ndarray:
        own, appended = sums[: len(base.offsets)], sums[len(base.offsets) :]
        return adjust_scores(base.compute_scores(own).clip(0, 1).T, appended).T

    return AdditiveForm(
        lambda rows: np.concatenate([base.compute_terms(rows), compute_terms(rows)]),
        np.concatenate([base.offsets, offsets]),
        compute_scores,
    )


def _decompose_logits(
    ensemble: "TreeEnsemble", background: np.ndarray, column_ids: np.ndarray
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """Return the function that gives the terms of the logits of `ensemble`, and their offsets."""
    from fairveil.models.boosting.tree_shapley import attribute_logits

    compute_terms = partial(
        attribute_logits, ensemble, background=background, column_ids=column_ids
    )
    row = background[:1]
    offsets = ensemble.compute_logits(row)[0] - compute_terms(row).sum(axis=(1, 2))
    return compute_terms, offsets.astype(np.float32)


def _decompose_network(network: ArrayNetwork, column_ids: np.ndarray) -> AdditiveForm:
    """Return the form whose channels are the first layer's outputs, and then any shift."""
    (_, first), *layers = _list_layers(network, "encoder", "classifier")
    inputs = [first, *(parameters for _, parameters in _list_layers(network, "shift"))]
    weight, bias = map(np.concatenate, zip(*inputs, strict=True))
    apply_layers: Callable[[np.ndarray], np.ndarray] = partial(_apply_layers, layers)
    flip = flip_columns
    if _is_deep_perceptron(layers):
        from fairveil.tasks.explainability import hybrid_kernels  # Numba is slow to import

        packed = hybrid_kernels.PackedLayers.from_parameters([p for _, p in layers[1::2]])
        apply_layers, flip = packed.compute_outputs, hybrid_kernels.flip_columns

    def compute_scores(sums: np.ndarray) -> np.ndarray:
        x, shift = apply_layers(sums[: len(first[1])]), sums[len(first[1]) :]
        if len(x) > 2:
            return _compute_softmax(x)
        if len(x) == 2:
            return (1 + x[1] - x[0]) / 2
        if len(shift):
            thresholds = (0.5 - shift).clip(MIN_THRESHOLD, 1 - MIN_THRESHOLD)
            x = x - np.log(thresholds / (1 - thresholds))
        return _compute_sigmoid(x[0])

    compute_terms = partial(_compute_linear_terms, weight, column_ids)
    return AdditiveForm(compute_terms, bias, compute_scores, flip)


def _compute_linear_terms(
    weight: np.ndarray, column_ids: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return each column's part of `weight` times `features`, as [channel, column, row]."""
    bounds = np.searchsorted(column_ids, np.arange(column_ids[-1] + 2))
    terms = np.empty((len(weight), len(bounds) - 1, len(features)), np.float32)
    for column, block in enumerate(map(slice, bounds, bounds[1:])):
        multiply = np.multiply if block.stop - block.start == 1 else np.matmul
        multiply(weight[:, block], features[:, block].T, out=terms[:, column])
    return terms


def _is_deep_perceptron(layers: list[_Layer]) -> bool:
    """Return whether `layers` are several pairs of a LeakyReLU and a linear layer."""
    names, depth = [name for name, _ in layers], len(layers) // 2
    return depth > 1 and names == ["leaky_relu", "linear"] * depth


def _apply_layers(layers: list[_Layer], x: np.ndarray) -> np.ndarray:
    """Return the outputs of `layers` for `x` [input, row]."""
    for name, parameters in layers:
        if name == "linear":
            x = parameters[0] @ x + parameters[1][:, None]
        else:
            x = x * x if name == "square" else np.maximum(x, NEGATIVE_SLOPE * x)
    return x


def _list_layers(network: ArrayNetwork, *parts: str) -> list[_Layer]:
    return [
        (name, [array.astype(np.float32) for array in parameters])
        for part in parts
        for index, name in enumerate(network.layer_names.get(part, []))
        for parameters in [network.get_parameters(part, index) if name == "linear" else ()]
    ]


def _convert_tree_logits(logits: np.ndarray) -> np.ndarray:
    """Return the scores of an ensemble's `logits` [class, row]. A single one is an amount's."""
    if len(logits) == 1:
        return logits[0]
    return _compute_sigmoid(logits[1] - logits[0]) if len(logits) == 2 else _compute_softmax(logits)


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=0))
    return odds / odds.sum(axis=0)


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-60, 60)))
