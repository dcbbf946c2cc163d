"""Metrics that a study plugs in: functions with the signatures of scikit-learn or fairlearn."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from fairveil.core.errors import UserError
from fairveil.tasks.plugins import PluginLoader

if TYPE_CHECKING:
    from fairveil.models.data import EncodedDataset, Predictions

Metric = Callable[..., float]
_RESERVED_NAMES = (
    r"(validation|probe|acc_fair|gap)_\w+|(dp|tpr|fpr|eo)_gap(_sum)?|(fit|epoch|shared_setup)_seconds|"
    r"configuration|repeat|model|status|error|verdict|note|collapsed|accuracy|positive_rate|delta|"
    r"epsilon_spent|leak_auc|fro|ks|tries|adequate|memory_gb|lost_starts|stopped_epoch|metric|value|"
    r"attempt|done|epoch|objective|threshold|recommended|auc|precision|(balanced|majority)_accuracy|"
    r"rmse|mae|r2|mean_gap|selection_rate_ratio|calibration_error|\w+_(low|high)|"
    r"(supported|unmerged)_((dp|tpr|fpr|eo|mean)_gap|selection_rate_ratio)|"
    r"encrypted_steps|retained_step_fraction"
)


def load_metrics(paths: Mapping[str, str], plugins: PluginLoader) -> dict[str, Metric]:
    """Import each metric function of `paths`, which maps column names to import paths.

    Raises:
        UserError: If a name is invalid or reserved, or a function cannot be imported or does not
            accept the arguments of `compute_custom_metrics`.
    """
    metrics = {name: plugins.load(path, f"metrics.{name}") for name, path in paths.items()}
    for name, metric in metrics.items():
        if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII) or re.fullmatch(
            _RESERVED_NAMES, name
        ):
            raise UserError(
                f"metrics: {name!r} is not an identifier, or names one of fairveil's columns. "
                f"Give a mapping, as in {{my_{name}: {paths[name]}}}."
            )
        try:
            signature = inspect.signature(metric)
            signature.bind(
                None, None, **dict.fromkeys({"sensitive_features"} & signature.parameters.keys())
            )
        except (TypeError, ValueError) as error:
            raise UserError(
                f"metrics.{name}: {paths[name]} must take (y_true, y_pred) or (y_true, y_score), "
                f"and optionally sensitive_features: {error}."
            ) from None
    return metrics


def reads_scores(metric: Metric) -> bool:
    """Return whether the name of the second parameter of `metric` asks for scores."""
    return any(
        re.search("score|prob", name) for name in list(inspect.signature(metric).parameters)[1:2]
    )


def compute_custom_metrics(
    metrics: Mapping[str, Metric], predictions: "Predictions", dataset: "EncodedDataset"
) -> dict[str, float]:
    """Return the value of each of `metrics`. One that needs scores is NaN if there are none."""
    values = {}
    for name, metric in metrics.items():
        parameters = list(inspect.signature(metric).parameters)
        groups = {"sensitive_features": dataset.sensitive_features.copy()}
        keywords = groups if "sensitive_features" in parameters else {}
        if dataset.weights is not None:
            if "sample_weight" not in parameters:
                raise UserError(
                    f"metrics.{name} has no `sample_weight`, which data.sample_weight needs."
                )
            keywords["sample_weight"] = dataset.weights.copy()
        if not len(dataset) or (reads_scores(metric) and predictions.scores is None):
            values[name] = float("nan")
            continue
        expected, predicted = dataset.labels, dataset.target.decode_predictions(*predictions)
        if dataset.amounts is not None:
            expected = dataset.amounts
        elif reads_scores(metric):
            predicted = np.asarray(predictions.scores)
        values[name] = float(metric(expected.copy(), predicted.copy(), **keywords))
    return values
