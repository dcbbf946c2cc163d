"""One trial: fit a method's estimator, and then measure, explain and serialize its model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from fairveil.core.settings import get_values
from fairveil.models.base import FairEstimator
from fairveil.models.disclosure import LOCAL_BUDGETS, BudgetFactory, DisclosurePolicy
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.postprocessor import PostprocessedModel
from fairveil.models.fitting import FitContext
from fairveil.models.goals import FairnessGoal
from fairveil.models.nn.network import Network
from fairveil.models.privacy.fit_budgets import FitBudgets
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import GradientAggregator
from fairveil.tasks.artifacts.model_card import CARD_FILE, list_guarantees, render_model_card
from fairveil.tasks.artifacts.saved_model import SavedModel, create_saved_model
from fairveil.tasks.curves import CurveRecorder
from fairveil.tasks.evaluation.assessment import (
    assess_test_rows,
    extend_output,
    score_validation_rows,
)
from fairveil.tasks.evaluation.custom_metrics import Metric
from fairveil.tasks.evaluation.holdout import (
    Holdout,
    HoldoutReleases,
    PlaintextHoldout,
)
from fairveil.tasks.explainability.explainer import (
    compute_baseline_features,
    create_background,
    explain_model,
)
from fairveil.tasks.methods import Method
from fairveil.tasks.output import TrainingProgress, TrialOutput
from fairveil.tasks.splits.encoded import DatasetSplits

EpochCallback = Callable[[dict[str, float], PrivacyLedger | None], None]


@dataclass(frozen=True)
class TrialOptions:
    """The settings and the collaborators of one trial, other than its method and its rows."""

    seed: int = 0
    explain: bool = False
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    device: str = "cpu"
    aggregator: GradientAggregator | None = None  # over the encrypted training rows
    recorder: StepRecorder = field(default_factory=StepRecorder)
    on_epoch: EpochCallback = lambda *_: None  # its time is not counted in the epoch
    scheduler_epochs: tuple[int, ...] = ()  # the epochs at which a scheduler may stop the trial
    holdout: Holdout | None = None  # by default, the plaintext rows of the splits
    create_budget: BudgetFactory = LOCAL_BUDGETS


class TrialResult(NamedTuple):
    output: TrialOutput
    progress: TrainingProgress
    model_files: dict[str, bytes]


def run_trial(method: Method, splits: DatasetSplits, options: TrialOptions) -> TrialResult:
    """Fit the method's estimator, and measure, explain and serialize its model."""
    metadata, policy = splits.metadata, splits.metadata.create_policy(method.privacy)
    budgets = open_budgets(policy, splits, options)
    baseline = compute_baseline_features(splits, budgets.training, options.recorder)
    releases = HoldoutReleases.reserve(
        budgets, method.config, options.scheduler_epochs, splits, explain=options.explain
    )
    estimator = method.create_estimator()
    holdout = options.holdout or PlaintextHoldout(
        splits.validation, estimator.embed_dataset, test=splits.test
    )

    curve_recorder = CurveRecorder(
        splits.validation,
        releases,
        options.recorder,
        lambda metrics: options.on_epoch(metrics, budgets.get_final_ledger()),
    )
    context = FitContext(
        splits.schema,
        splits.validation,
        budgets,
        attributes=metadata.attributes,
        has_random_split=not metadata.time_column,
        seed=options.seed,
        device=options.device,
        on_epoch=curve_recorder,
        aggregator=options.aggregator,
        scorer=holdout,
        recorder=options.recorder,
    )
    estimator.fit_encoded(splits.train, context)
    timings, ledger = curve_recorder.compute_timings(), estimator.privacy_ledger_

    fitted = PostprocessedModel(estimator.predictor_, estimator.candidate_)
    is_balanced = estimator.threshold_ != DEFAULT_THRESHOLD
    validation = score_validation_rows(
        fitted, method, holdout, releases, splits, is_balanced=is_balanced
    )
    output = assess_test_rows(fitted, method, holdout, releases, splits, options.metrics)
    settings = _get_resolved_settings(method, estimator, splits)
    background = create_background(splits, policy, baseline, estimator.feature_means_)
    model = create_saved_model(estimator, settings, splits, *baseline, background)

    metrics = {"epsilon_spent": ledger.epsilon, "delta": ledger.delta} if ledger else {}
    if method.tags.learns_representation and model.network:
        metrics |= _probe_representation(model.network, splits, policy)
    explanation = None
    if releases.explanation and holdout.test_rows.public_row_count:
        explanation = explain_model(
            model, splits, holdout.test_rows, options.seed, releases.explanation, policy
        )
        metrics |= explanation.distances if explanation else {}
    output = extend_output(
        output,
        estimator.fit_metrics_ | metrics | validation | timings,
        settings=settings,
        guarantees=list_guarantees(method, ledger, model, metadata, estimator.fit_metrics_),
        explanation=explanation,
    )
    progress = TrainingProgress(curves=curve_recorder.curves, ledger=ledger)
    return TrialResult(output, progress, _serialize_model(model, output, method.fairness))


def open_budgets(
    policy: DisclosurePolicy, splits: DatasetSplits, options: TrialOptions
) -> FitBudgets:
    """Open a trial's budgets, and charge them for the schema and for the numbers of rows."""
    budgets = policy.open_budgets(*splits.count_split_rows(), options.create_budget)
    splits.schema_cost.charge(policy.goal, budgets.training)
    budgets.estimate_included_rows(splits.train, splits.validation, options.recorder)
    return budgets


def _probe_representation(
    network: Network, splits: DatasetSplits, policy: DisclosurePolicy
) -> dict[str, float]:
    """Fit the probes to the training rows if those may be read, or else to the validation rows."""
    if not len(test := policy.filter_holdout_rows(splits.test)):
        return {}
    from fairveil.tasks.evaluation.probes import run_probes  # slow to import

    train = policy.filter_auxiliary_rows(splits.train)
    return run_probes(network, train if len(train) else splits.validation, test)


def _get_resolved_settings(
    method: Method, estimator: FairEstimator, splits: DatasetSplits
) -> dict[str, Any]:
    image_settings = get_values(method.image_config) if splits.images else {}
    resolved = {
        key: value
        for key, value in estimator.resolved_parameters_.items()
        if key in method.parameters
    }
    return to_jsonable_python({"kind": method.kind} | method.parameters | resolved | image_settings)


def _serialize_model(
    model: SavedModel, output: TrialOutput, goal: FairnessGoal
) -> dict[str, bytes]:
    files, serialization_error = model.serialize()
    return files | {
        CARD_FILE: render_model_card(model.metadata, output, goal, serialization_error).encode()
    }
