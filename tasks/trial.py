"""One trial: fit a method's estimator, and then measure, explain and serialize its model."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_jsonable_python

from fairveil.models.base import FairClassifier, FitContext
from fairveil.models.config import MethodTags, get_values
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.metrics import (
    compute_lead,
    compute_noise_stds,
    compute_validation_metrics,
    estimate_gap_error,
)
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.privacy.fit_budgets import PrivacyBudgets
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import GradientAggregator
from fairveil.tasks.artifacts.model_card import CARD_FILE, list_guarantees, render_model_card
from fairveil.tasks.artifacts.saved_model import SavedModel, create_saved_model
from fairveil.tasks.evaluation.constraint import (
    describe_baseline_failure,
    evaluate_constraint,
    has_collapsed,
)
from fairveil.tasks.evaluation.custom_metrics import Metric, compute_custom_metrics
from fairveil.tasks.evaluation.holdout import (
    HoldoutMechanisms,
    measure_test_rows,
)
from fairveil.tasks.evaluation.scoring import evaluate_measurement, sample_counts
from fairveil.tasks.explainability.explainer import compute_baseline_features, explain_model
from fairveil.tasks.methods import Method
from fairveil.tasks.multiparty.counted_columns import validate_group_sizes
from fairveil.tasks.multiparty.owner_scorer import OwnerScorer
from fairveil.tasks.output import TrainingProgress, TrialOutput
from fairveil.tasks.splits.encoded import DatasetSplits

MIN_LEAD_PROBABILITY = 0.99
EpochCallback = Callable[[dict[str, float], PrivacyLedger | None], None]


@dataclass(frozen=True)
class TrialOptions:
    seed: int = 0
    explain: bool = False
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    device: str = "cpu"
    aggregator: GradientAggregator | None = None  # over the encrypted training rows
    recorder: StepRecorder = field(default_factory=StepRecorder)
    on_epoch: EpochCallback = lambda *_: None  # its time is not part of the epoch's
    scheduler_epochs: tuple[int, ...] = ()  # those at which a scheduler may stop the trial
    owner_scorer: OwnerScorer | None = None  # for `splits.owner_holdout`


class TrialResult(NamedTuple):
    output: TrialOutput
    progress: TrainingProgress
    model_files: dict[str, bytes]


def run_trial(method: Method, splits: DatasetSplits, options: TrialOptions) -> TrialResult:
    tags, estimator = method.tags, method.create_estimator()
    budgets, explain = open_budgets(tags, splits), options.explain and not tags.is_existing
    if budgets:
        _estimate_included_rows(budgets, splits, options.recorder)
    baseline = (
        ([], 1.0)
        if tags.is_existing
        else compute_baseline_features(splits, budgets, options.recorder)
    )
    mechanisms = HoldoutMechanisms.reserve(
        budgets, method.config, options.scheduler_epochs, splits, explain=explain
    )
    curves, timings = _fit_with_timing(estimator, splits, budgets, mechanisms, options)
    ledger, test = estimator.privacy_ledger_, estimator.embed_dataset(splits.test)
    is_balanced = estimator.threshold_ != DEFAULT_THRESHOLD

    validation_metrics = _score_validation_rows(
        estimator, splits.validation, mechanisms, options.owner_scorer
    )
    if options.owner_scorer:
        measurement = options.owner_scorer.measure_test_rows(estimator.predictor_.base, mechanisms)
        validate_group_sizes(measurement, splits.metadata.group_names, "the test rows")
    else:
        measurement = measure_test_rows(estimator.predictor_, test, mechanisms)
    counts, noise = measurement.counts[: test.group_count], measurement.count_noise
    metrics = compute_custom_metrics(options.metrics, *measurement.select_grouped(test.group_count))
    metrics["threshold"] = estimator.threshold_
    status, verdict = None, describe_baseline_failure(counts, tags, is_balanced=is_balanced)
    if estimator.candidate_:
        status, reason = evaluate_constraint(
            estimator.candidate_, counts, tags, noise, is_balanced=is_balanced
        )
        verdict = f"{status}: {reason}"
    if ledger and tags.is_private:
        metrics |= {"epsilon_spent": ledger.epsilon, "delta": ledger.delta}

    settings = _get_resolved_settings(method, estimator, splits)
    model = create_saved_model(estimator, settings, splits, *baseline)
    if tags.learns_representation and model.network and not mechanisms.test:
        from fairveil.tasks.evaluation.probes import run_probes  # slow to import

        is_protected = budgets and not splits.metadata.is_public
        metrics |= run_probes(
            model.network, splits.validation if is_protected else splits.train, splits.test
        )
    explanation = None
    if explain and len(test):
        explanation = explain_model(model, splits, test, options.seed, mechanisms.explanation)
    metrics |= explanation.distances if explanation else {}
    metrics |= estimator.fit_metrics_ | validation_metrics | timings
    output = TrialOutput(
        evaluation=evaluate_measurement(
            measurement, splits.metadata.group_names, tags.criterion or "parity"
        ),
        other_metrics=metrics,
        noise_stds=compute_noise_stds(counts, noise) if noise else {},
        is_collapsed=has_collapsed(counts, tags),
        constraint_status=status,
        verdict=verdict,
        settings=settings,
        guarantees=[]
        if tags.is_existing
        else list_guarantees(tags, ledger, model, splits.metadata),
        explanation=explanation,
    )
    files = {} if tags.is_existing else _serialize(model, output, tags)
    return TrialResult(output, TrainingProgress(curves=curves, ledger=ledger), files)


def open_budgets(tags: MethodTags, splits: DatasetSplits) -> PrivacyBudgets | None:
    """A schema that was estimated for several trials is charged in full to each."""
    budgets = PrivacyBudgets.from_tags(
        tags,
        splits.train_row_count,
        *splits.holdout_row_counts,
        has_public_holdout=splits.metadata.has_public_holdout,
    )
    if not budgets or splits.is_schema_public:
        return budgets
    remaining = splits.schema_budget
    if not remaining or (remaining.epsilon, remaining.delta) != (
        tags.epsilon,
        budgets.training.delta,
    ):
        raise ValueError("a private fit needs a schema that is declared, or estimated within its ε")
    return replace(budgets, training=copy.copy(remaining))


def _estimate_included_rows(
    budgets: PrivacyBudgets, splits: DatasetSplits, recorder: StepRecorder
) -> None:
    """Release the counts by which sums are divided, in the parts that may have null rows."""
    if splits.train.is_included is not None:
        budgets.training.estimate_included_rows(len(splits.train), recorder)
    if splits.validation.is_included is not None and budgets.validation:
        budgets.validation.estimate_included_rows(len(splits.validation), recorder)


def _score_validation_rows(
    estimator: FairClassifier,
    validation: EncodedDataset,
    mechanisms: HoldoutMechanisms,
    owner_scorer: OwnerScorer | None,
) -> dict[str, float]:
    """A useful model is clearly better than the trivial one, and keeps that under its bound."""
    tags = estimator.config_.get_method_tags()
    if candidate := estimator.candidate_:
        counts, noise = candidate.counts, candidate.noise_multiplier
    elif owner_scorer:
        predictor = estimator.predictor_
        scored = owner_scorer.score_validation_rows(
            [predictor.base], predictor.rule, mechanisms.validation
        )
        counts, noise = scored.counts[0, :-1], scored.noise_multiplier
    else:
        scorer = HoldoutScorer(estimator.embed_dataset(validation), mechanisms.validation)
        counts, noise = scorer.score_predictor(estimator.predictor_), scorer.noise_multiplier
    # An existing model's decisions may stand at any threshold.
    is_balanced = estimator.threshold_ != DEFAULT_THRESHOLD or tags.is_existing
    leads = compute_lead(sample_counts(counts, noise), is_balanced=is_balanced)
    is_useful = np.mean(leads > 0) >= MIN_LEAD_PROBABILITY and (
        not candidate or candidate.is_useful
    )
    return compute_validation_metrics(counts) | {
        "validation_gap_error": estimate_gap_error(counts, tags.criterion or "parity", noise),
        "validation_collapsed": float(has_collapsed(counts, tags)),
        "validation_useful": float(is_useful and not has_collapsed(counts, tags)),
    }


def _fit_with_timing(
    estimator: FairClassifier,
    splits: DatasetSplits,
    budgets: PrivacyBudgets | None,
    mechanisms: HoldoutMechanisms,
    options: TrialOptions,
) -> tuple[list[dict[str, float]], dict[str, float]]:
    curves: list[dict[str, float]] = []
    start = epoch_start = time.perf_counter()
    replayed_count = options.recorder.replayed_count

    scorer, epochs = HoldoutScorer(splits.validation, mechanisms.curves), mechanisms.curve_epochs

    def on_epoch(
        metrics: dict[str, float], decide: Callable[[Any], np.ndarray] | None = None
    ) -> None:
        nonlocal epoch_start, replayed_count
        if decide and (epochs is None or len(curves) + 1 in epochs):
            metrics = metrics | compute_validation_metrics(
                scorer.count_decisions(decide(splits.validation.features))
            )
        is_replayed = options.recorder.replayed_count > replayed_count
        replayed_count = options.recorder.replayed_count
        seconds = np.nan if is_replayed else time.perf_counter() - epoch_start
        curves.append(
            {**{name: float(value) for name, value in metrics.items()}, "seconds": seconds}
        )
        # A ledger is final only once the whole training budget is reserved.
        options.on_epoch(
            curves[-1], budgets.get_ledger() if budgets and budgets.training.is_exhausted else None
        )
        epoch_start = time.perf_counter()

    context = FitContext(
        splits.schema,
        splits.validation,
        options.seed,
        budgets,
        options.device,
        on_epoch,
        options.aggregator,
        options.recorder,
        owner_scorer=options.owner_scorer,
    )
    estimator.fit_encoded(splits.train, context)
    timings = {"fit_seconds": time.perf_counter() - start}
    if seconds := [epoch["seconds"] for epoch in curves if not np.isnan(epoch["seconds"])]:
        timings["epoch_seconds"] = float(np.median(seconds))
    return curves, timings


def _get_resolved_settings(
    method: Method, estimator: FairClassifier, splits: DatasetSplits
) -> dict[str, Any]:
    image_settings = get_values(method.image_config) if splits.images else {}
    resolved = {
        key: value
        for key, value in estimator.resolved_parameters_.items()
        if key in method.parameters
    }
    return to_jsonable_python({"kind": method.kind} | method.parameters | resolved | image_settings)


def _serialize(model: SavedModel, output: TrialOutput, tags: MethodTags) -> dict[str, bytes]:
    files, serialization_error = model.serialize()
    return files | {
        CARD_FILE: render_model_card(model.metadata, output, tags, serialization_error).encode()
    }
