"""A local and a global explanation for every model. Real rows appear only if they are public."""

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.privacy.budget import Budget
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.privacy.row_sums import ReplayedSums, RowSums
from fairveil.models.target import BINARY_TARGET
from fairveil.tasks.artifacts.saved_model import SavedModel
from fairveil.tasks.explainability.attributions import (
    compute_attributions,
    compute_frobenius_distance,
)
from fairveil.tasks.explainability.averages import average_by_group
from fairveil.tasks.explainability.decisions import compute_attention, explain_images, explain_rows
from fairveil.tasks.explainability.examples import create_example_rows
from fairveil.tasks.output import Explanation, LocalExplanation
from fairveil.tasks.splits.encoded import DatasetSplits

MAX_EXAMPLE_GROUP_COUNT = 8
MAX_ROW_COUNT, MAX_SHAPLEY_ROW_COUNT = 3_000, 1_000
MAX_NOISED_ROW_COUNT = 20_000  # more rows dilute the noise
ATTRIBUTION_NORM_BOUND = 0.5  # in units of the score, under ε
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

    Returns None for a model of images that is not a network.
    """
    network = model.network
    group_names, images = splits.metadata.group_names, splits.images
    max_count = MAX_NOISED_ROW_COUNT if sums.noise_multiplier else MAX_ROW_COUNT
    sample = test.sample_rows(max_count if network else MAX_SHAPLEY_ROW_COUNT)
    if not images:
        groups, norm_bound = sample.sensitive_features, ATTRIBUTION_NORM_BOUND
        # The number of column orders depends on the row count. Null rows keep that count public.
        features, padded_groups = map(sample.insert_null_rows, (sample.features, groups))
        values = compute_attributions(model, features, padded_groups)
        values = values if sample.is_included is None else values[sample.is_included]
    elif network:
        values, groups = compute_attention(model, images.attention), images.attention_groups
        norm_bound = np.sqrt(values[0].size) / 2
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

        points = compute_tsne(network.compute_representation(sample.features), sample.labels, seed)
        embeddings = {
            name: points[sample.sensitive_features == index]
            for index, name in enumerate(group_names)
        }
        distances["ks"] = compute_ks_distance(points, sample.sensitive_features)
    displayed = policy.filter_displayed_rows(test)
    return Explanation(
        columns=[] if images else model.metadata.input_columns,
        examples=_explain_examples(model, splits, displayed),
        has_real_examples=bool(len(displayed)),
        is_noised=bool(sums.noise_multiplier),
        averages={group_names[index]: mean for index, mean in averages.items()},
        embeddings=embeddings,
        distances=distances,
    )


def compute_baseline_features(
    splits: DatasetSplits, budget: Budget, recorder: StepRecorder
) -> tuple[list[float], float]:
    """Return the baseline row of attributions, and a bound on each feature's error.

    The baseline is the mean training row, which is noised under ε. Owners' encrypted rows cannot be
    read, so for them it is the center of the schema. An error of 1 marks the mean as unknown.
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


def _explain_examples(
    model: SavedModel, splits: DatasetSplits, test: EncodedDataset
) -> list[LocalExplanation]:
    """Explain the first row of each stratum in `test`, or synthetic rows if `test` is empty.

    There are no synthetic images, so a model of images then has no examples.
    """
    metadata = splits.metadata
    if not len(test):
        if splits.images:
            return []
        rows, names = create_example_rows(model)
        return explain_rows(model, rows, np.zeros(len(rows), int), names)
    stratum_ids, indices = np.unique(test.stratum_ids, return_index=True)
    indices = indices[stratum_ids < BINARY_TARGET.count_strata(MAX_EXAMPLE_GROUP_COUNT)]
    shown = test[indices]
    titles = [
        f"{metadata.group_names[group]}, {metadata.label_names[label]}"
        for group, label in zip(shown.sensitive_features, shown.labels, strict=True)
    ]
    if not splits.images:
        return explain_rows(model, shown.features, shown.sensitive_features, titles)
    features = splits.images.test.select(indices)
    return explain_images(model, features.files, features, titles)
