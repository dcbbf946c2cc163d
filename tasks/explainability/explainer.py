"""A local and a global explanation for every model. Real rows appear only if they are public."""

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.privacy.budget import Budget
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.privacy.row_sums import ReplayedSums, RowSums
from fairveil.models.target import AmountTarget
from fairveil.tasks.artifacts.saved_model import SavedModel
from fairveil.tasks.explainability.attributions import compute_frobenius_distance
from fairveil.tasks.explainability.averages import average_by_group
from fairveil.tasks.explainability.background import sample_from_means, sample_from_rows
from fairveil.tasks.explainability.decisions import compute_attention, explain_images, explain_rows
from fairveil.tasks.explainability.hybrids import predict_scores
from fairveil.tasks.explainability.shapley import ShapleyExplainer
from fairveil.tasks.explainability.value_labels import decode_value_labels, format_amount
from fairveil.tasks.output import Explanation, LocalExplanation
from fairveil.tasks.splits.encoded import DatasetSplits

MAX_EXAMPLE_GROUP_COUNT = 8
EXAMPLE_QUANTILES = {"low": 0.1, "middle": 0.5, "high": 0.95}  # of the background's scores
MAX_ROW_COUNT, MAX_PLUGIN_ROW_COUNT, MAX_BACKGROUND_SOURCE_COUNT = 3_000, 500, 20_000
MAX_NOISED_ROW_COUNT = 20_000  # more rows dilute the noise
ATTRIBUTION_NORM_BOUND = 0.5  # in units of the score, under ε
AMOUNT_NORM_BOUND = 1.5  # the same for an amount, in its released standard deviations
BASELINE_FRACTION = 0.01  # the fraction of the privacy budget for the mean training row
BASELINE_ERROR_STDS = 4


def explain_model(
    model: SavedModel,
    splits: DatasetSplits,
    test: EncodedDataset,
    seed: int,
    sums: RowSums,
    policy: DisclosurePolicy,
) -> Explanation | None:
    """Explain a model on `test`, which holds its predictor's inputs. `sums` releases the averages.

    Returns None for a model of images that is not a network, and for one of a table that has no
    background.
    """
    network = model.network
    group_names, images = splits.metadata.group_names, splits.images
    max_count = MAX_NOISED_ROW_COUNT if sums.noise_multiplier else MAX_ROW_COUNT
    has_plugin = model.metadata.has_estimator_file
    sample = test.sample_rows(MAX_PLUGIN_ROW_COUNT if has_plugin else max_count)
    displayed, importances = policy.filter_displayed_rows(test), None
    if model.background is not None:
        explainer = ShapleyExplainer(model)
        groups, norm_bound = sample.sensitive_features, _get_norm_bound(explainer)
        values = explainer.estimate_values(sample.features, groups)
        importances = _compute_importances(explainer, policy.filter_holdout_rows(values))
        examples = _explain_example_rows(explainer, splits, displayed)
    elif images and network:
        values, groups = compute_attention(model, images.attention), images.attention_groups
        norm_bound = np.sqrt(values[0].size) / 2
        examples = _explain_example_images(model, splits, displayed)
    else:
        return None
    records = values if images else sample.features
    averages = average_by_group(values, groups, records, len(group_names), norm_bound, sums)
    embeddings, distances = {}, {"fro": compute_frobenius_distance(averages)}
    if network and len(sample := policy.filter_holdout_rows(sample)):
        from fairveil.tasks.explainability.embedding import (  # slow to import
            compute_ks_distance,
            compute_tsne,
        )

        classes, _ = sample.target.split_stratum_ids(sample.stratum_ids)
        points = compute_tsne(network.compute_representation(sample.features), classes, seed)
        embeddings = {
            name: points[sample.sensitive_features == index]
            for index, name in enumerate(group_names)
        }
        distances["ks"] = compute_ks_distance(points, sample.sensitive_features)
    return Explanation(
        columns=[] if images else model.metadata.input_columns,
        examples=examples,
        has_real_examples=bool(len(displayed)),
        is_noised=bool(sums.noise_multiplier),
        importances=importances,
        averages={group_names[index]: mean for index, mean in averages.items()},
        embeddings=embeddings,
        distances=distances,
        task=splits.schema.target.task,
    )


def compute_baseline_features(
    splits: DatasetSplits, budget: Budget, recorder: StepRecorder
) -> tuple[list[float], float]:
    """Return the mean training row, which is noised under ε, and a bound on each feature's error.

    Owners' encrypted rows cannot be read, so for them it is the center of the schema. An error of 1
    marks the mean as unknown.
    """
    schema = splits.schema
    if splits.images:
        return [], 1
    if splits.encrypted_row_count:
        return schema.center, 1
    total = splits.train.features.sum(axis=0, dtype=float)
    sums = ReplayedSums(budget.reserve(fraction=BASELINE_FRACTION), recorder)
    sensitivity = schema.max_squared_norm**0.5
    mean = sums.release(total, sensitivity=sensitivity) / sums.row_count
    error = BASELINE_ERROR_STDS * sums.noise_multiplier * sensitivity / sums.row_count
    return mean.clip(0, 1).tolist(), min(error, 1)


def create_background(
    splits: DatasetSplits,
    policy: DisclosurePolicy,
    baseline: tuple[list[float], float],
    fitted_means: np.ndarray | None,
) -> np.ndarray | None:
    """Return a model's background. Of protected rows, it reads only means that are released.

    `baseline` is the result of `compute_baseline_features`. `fitted_means` are the features' means
    by the fit's own moments, if it has any, which carry less noise. The result is None for images,
    and for owners' rows whose moments the fit did not read.
    """
    if splits.images:
        return None
    if len(rows := policy.filter_training_rows(splits.train)):
        sample = rows.sample_rows(MAX_BACKGROUND_SOURCE_COUNT)
        return sample_from_rows(splits.schema, sample.features)
    if fitted_means is not None:
        return sample_from_means(splits.schema, fitted_means)
    if splits.encrypted_row_count:
        return None
    return sample_from_means(splits.schema, np.array(baseline[0]))


def _get_norm_bound(explainer: ShapleyExplainer) -> float:
    """Return the norm to which a row's contributions are clipped under ε. It reads no row."""
    if isinstance(explainer.target, AmountTarget):
        return AMOUNT_NORM_BOUND * explainer.target.label_std * explainer.score_range
    return ATTRIBUTION_NORM_BOUND


def _compute_importances(explainer: ShapleyExplainer, readable_values: np.ndarray) -> np.ndarray:
    """Return each column's mean absolute contribution, over the test rows that may be read.

    If none may, it is over the background, which costs no privacy and adds no noise.
    """
    if not len(values := readable_values):
        rows = explainer.background
        values = explainer.estimate_values(rows, np.zeros(len(rows), int))
    return np.abs(values).mean(axis=0)


def _explain_example_rows(
    explainer: ShapleyExplainer, splits: DatasetSplits, displayed: EncodedDataset
) -> list[LocalExplanation]:
    """Explain the first row of each stratum in `displayed`, or background rows if it is empty."""
    if len(displayed):
        indices, names = _select_examples(splits, displayed)
        rows, groups = displayed.features[indices], displayed.sensitive_features[indices]
    else:
        indices, names = _select_synthetic_examples(explainer)
        rows, groups = explainer.background[indices], np.zeros(len(indices), int)
    labels = [
        decode_value_labels(splits.schema, row, is_synthetic=not len(displayed)) for row in rows
    ]
    return explain_rows(explainer, rows, groups, names, labels)


def _explain_example_images(
    model: SavedModel, splits: DatasetSplits, displayed: EncodedDataset
) -> list[LocalExplanation]:
    """Explain the first image of each stratum in `displayed`. There are no synthetic images."""
    if not (splits.images and len(displayed)):
        return []
    indices, names = _select_examples(splits, displayed)
    features = splits.images.test.select(indices)
    return explain_images(model, features.files, features, names)


def _select_synthetic_examples(explainer: ShapleyExplainer) -> tuple[np.ndarray, list[str]]:
    """Return the indices and the names of a few background rows.

    They lie at `EXAMPLE_QUANTILES` of the scores, or at the median of each predicted class's.
    """
    rows, groups = explainer.background, np.zeros(len(explainer.background), int)
    classes = explainer.predict_classes(rows, groups)
    order = predict_scores(explainer.model.predictor, rows, groups, classes).argsort(kind="stable")
    if classes is not None:
        members = [order[classes[order] == index] for index in np.unique(classes)]
        medians = np.array([indices[len(indices) // 2] for indices in members])
        return medians, ["synthetic row, typical of its class"] * len(medians)
    noun = "prediction" if isinstance(explainer.target, AmountTarget) else "score"
    indices = order[[int(quantile * len(rows)) for quantile in EXAMPLE_QUANTILES.values()]]
    return indices, [f"synthetic row, {level} {noun}" for level in EXAMPLE_QUANTILES]


def _select_examples(splits: DatasetSplits, rows: EncodedDataset) -> tuple[np.ndarray, list[str]]:
    """Return the index and the name of the first of `rows` in each of the first strata.

    Several classes would have too many strata, so each class has one example.
    """
    target, metadata = rows.target, splits.metadata
    keys, indices = np.unique(
        rows.labels if target.score_shape else rows.stratum_ids, return_index=True
    )
    indices = indices[keys < target.count_strata(MAX_EXAMPLE_GROUP_COUNT)]
    if rows.amounts is None:
        labels = [metadata.label_names[label] for label in rows.labels[indices]]
    else:
        labels = [f"true amount {format_amount(amount)}" for amount in rows.amounts[indices]]
    return indices, [
        f"{metadata.group_names[group]}, {label}"
        for group, label in zip(rows.sensitive_features[indices], labels, strict=True)
    ]
