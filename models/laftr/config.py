"""LAFTR's hyperparameters. Their defaults depend on the task, the row count and ε, all public."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from fairveil.core.errors import UserError, format_setting
from fairveil.core.settings import Count, NonNegative, Positive, declare_parameters
from fairveil.models.config import AUTO, FairnessConfig, MethodTags, PrivacyConfig
from fairveil.models.goals import ALL_TASKS, Limits, PrivacyGoal, Task

Architecture = Annotated[str, Field(pattern=r"^(none|[1-9]\d?x[1-9]\d{0,3})$")]  # layers × width

# An estimate of the batch size below which kernel launches make a step slower on a GPU.
MIN_GPU_BATCH_SIZE = 8192
# Without privacy noise to average out, a larger default batch takes longer and gains no accuracy.
_MAX_EXACT_BATCH_SIZE = 3_000
_MIN_SGD_ROWS_TIMES_EPSILON = 1_000
# Below any of these, the learner is more accurate without hidden layers.
_MIN_ROWS_TIMES_EPSILON = 50_000
_MIN_STEP_COUNT = 60
_MIN_ADVERSARIAL_ROW_COUNT = 3_000
# Without privacy: the largest weight decay, and its product with the row count.
_WEIGHT_DECAYS = {"binary": (6, 45_000), "multiclass": (3, 18_000), "regression": (3, 45_000)}
_MIN_AMOUNT_CLIP = 6.0


@dataclass(frozen=True)
class Schedule:
    """The number of epochs, and of steps in each.

    Each step takes 1/`steps_per_epoch` of the rows: exactly, or on average under privacy.
    """

    epoch_count: int
    steps_per_epoch: int

    @property
    def step_count(self) -> int:
        return self.epoch_count * self.steps_per_epoch

    @property
    def sample_rate(self) -> float:
        return 1 / self.steps_per_epoch


@declare_parameters
class LAFTRConfig(FairnessConfig, PrivacyConfig):
    """The `laftr` method's keys, which `LAFTRClassifier` documents.

    `fairness_weight` is γ, and 0 trains no adversary. `resolve` replaces each `AUTO` value.
    """

    TASKS = ALL_TASKS
    DEFAULT_FAIRNESS_WEIGHT: ClassVar[float] = 4.0

    classifier_weight: NonNegative = 1.0  # α
    reconstruction_weight: NonNegative = 0.0  # β; 0 trains no decoder
    # The decision adversary's strength divided by γ; 0 omits it.
    decision_weight: NonNegative = AUTO
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.4  # the fraction of the steps where γ rises

    latent: Annotated[Count, Field(le=1024)] = 8
    # A limit on what the published representation reveals; 1 publishes the encoder's output.
    max_leak_auc: Annotated[float, Field(ge=0.5, le=1)] = AUTO
    encoder: Architecture = AUTO
    classifier: Architecture = AUTO
    adversary: Architecture = "2x32"
    decoder: Architecture = "2x32"

    epochs: Count = AUTO
    batch_size: Count | Literal["full"] = AUTO
    optimizer: Literal["nadam", "adam", "sgd"] = "nadam"
    learning_rate: Positive = AUTO
    adversary_learning_rate: Positive = AUTO
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5  # Adam's β₁
    decay_power: NonNegative = 1.0  # the rates fall as (1 − progress) to this power
    weight_decay: NonNegative = AUTO  # decoupled from the gradient for Adam and NAdam
    adversary_weight_decay: NonNegative = AUTO
    batch_clip: NonNegative = 1.0  # without privacy, a bound on a mean gradient; 0 for none
    adequacy_tries: Annotated[Count, Field(le=10)] | None = None
    adequacy_gap: Positive = 0.02

    # The rest applies under privacy only.
    clip: Positive = AUTO  # a bound on one row's gradient for the learner
    adversary_clip: Positive = AUTO
    reversal_clip: NonNegative = AUTO  # a bound on the adversary's term in a row's latent gradient
    private_adversary: bool = True  # False is the paper's variant, which has no guarantee

    def get_method_tags(self) -> MethodTags:
        return MethodTags(uses_gpu=True, accepts_weights=True, learns_representation=True)

    def get_privacy_goal(self) -> PrivacyGoal:
        goal = super().get_privacy_goal()
        return goal if self.private_adversary else replace(goal, coverage="nothing")

    def validate_task(self, task: Task) -> None:
        super().validate_task(task)
        if self.adequacy_tries and task != "binary":
            raise UserError(
                f"{format_setting('method.adequacy_tries')} applies a rule that is defined for two "
                f"labels alone, and the task is {task}. Remove it, and bound the gap with "
                f"{format_setting('method.max_gap')}."
            )

    def needs_calibration(self) -> bool:
        """Return whether the fit is private and has no adversary.

        Gradient clipping distorts the scores, so they need calibration. With an adversary they are
        left uncalibrated, because fairness holds only at the threshold that was used in training.
        """
        return bool(self.epsilon) and not self.fairness_weight

    def reads_validation_rows(self) -> bool:
        return self.adequacy_tries is not None

    def account_for_noise(self, noise_factor: float) -> Self:
        """Return a copy whose defaults suit `noise_factor` times the noise that `epsilon` takes."""
        return self.copy_with(epsilon=self.epsilon and self.epsilon / noise_factor)

    def get_max_leak_auc(self) -> float:
        """Return `max_leak_auc`, or its default, which falls as γ rises or a bound tightens.

        Without fairness the default is 1.
        """
        if self.max_leak_auc is not AUTO:
            return self.max_leak_auc
        weight = self.apply_defaults().fairness_weight
        # At a selection rate of a quarter, a ratio r is a gap of about (1 − r) / 4.
        gaps = [*_list_limits(self.max_gap), *((1 - r) / 4 for r in _list_limits(self.min_ratio))]
        limits = [min(0.53 + gap, 0.68) for gap in gaps]
        limits += [0.5 + 0.18 / math.sqrt(1 + weight)] if weight else []
        return round(min(limits, default=1.0), 3)

    def uses_moments_alone(self, row_count: int) -> bool:
        """Return whether to fit a linear model to the noised moments in place of DP-SGD.

        That is so if `row_count` × ε is too small for DP-SGD to beat the linear model, unless
        `epochs`, `adequacy_tries` or a non-private adversary asks for DP-SGD.
        """
        is_default = self.epochs is AUTO and self.private_adversary and not self.adequacy_tries
        return is_default and row_count * (self.epsilon or math.inf) < _MIN_SGD_ROWS_TIMES_EPSILON

    def prefers_gpu(self, row_count: int) -> bool:
        return row_count * self.get_schedule(row_count).sample_rate >= MIN_GPU_BATCH_SIZE

    def estimate_fit_seconds(self, row_count: int, feature_count: int) -> float:
        config, schedule = self.resolve(row_count), self.get_schedule(row_count)
        networks = [
            (feature_count, config.encoder, self.latent),
            (self.latent, config.classifier, 1),
        ]
        if config.fairness_weight:
            networks.append((self.latent, self.adversary, 1))
        if self.reconstruction_weight:
            networks.append((self.latent, self.decoder, feature_count))
        weight_count = sum(
            math.prod(sizes)
            for input_size, hidden, output_size in networks
            for sizes in pairwise([input_size, *parse_architecture(hidden), output_size])
        )
        row_seconds = schedule.epoch_count * row_count * (2e-7 + 8e-11 * weight_count)
        # The adequacy rule is seldom met early.
        fit_seconds = (self.adequacy_tries or 1) * (8e-4 * schedule.step_count + row_seconds)
        return super().estimate_fit_seconds(row_count, feature_count) + fit_seconds

    def get_schedule(self, row_count: int) -> Schedule:
        """Return the schedule with the fewest equal batches of at most `batch_size` rows."""
        batch_size = self.batch_size or self._get_default_batch_size(row_count)
        steps_per_epoch = 1 if batch_size == "full" else math.ceil(row_count / batch_size)
        default = min(150, math.ceil(self._get_target_step_count(row_count) / steps_per_epoch))
        return Schedule(self.epochs or default, steps_per_epoch)

    def resolve(self, row_count: int, task: Task = "binary") -> Self:
        return self.apply_defaults().copy_with(**self.get_defaults(row_count, task))

    def get_defaults(self, row_count: int, task: Task = "binary") -> dict[str, Any]:
        """Return the value for each hyperparameter that is `AUTO` and depends on the data."""
        schedule, epsilon = self.get_schedule(row_count), self.epsilon
        rate_scale = min(
            3, max(1, math.sqrt(self._get_target_step_count(row_count) / schedule.step_count))
        )
        # Against an adversary, a strong decay drives the latent to a constant.
        is_adversarial = bool(self.apply_defaults().fairness_weight) and not epsilon
        max_decay, decay_times_rows = (0.3, 15_000) if epsilon else _WEIGHT_DECAYS[task]
        weight_decay = min(max_decay, decay_times_rows / row_count)
        if is_adversarial and task != "regression":  # an amount would overfit its outliers
            weight_decay = min(1.0, 25_000 / row_count)
        defaults: dict[str, Any] = {
            "epochs": schedule.epoch_count,
            "batch_size": self._get_default_batch_size(row_count),
            # A criterion that is conditional on the label compares fewer rows, which weigh less.
            # Clipping weakens the label's gradient, which leaves the penalty stronger.
            "decision_weight": 24.0 if self.fairness != "parity" else 7.0 if epsilon else 12.0,
            "adversary_learning_rate": 0.02,
            "adversary_weight_decay": 0.3,
        }
        is_noise_dominated = epsilon and row_count * epsilon < _MIN_ROWS_TIMES_EPSILON
        is_small = is_adversarial and row_count < _MIN_ADVERSARIAL_ROW_COUNT
        if is_noise_dominated or is_small or schedule.step_count < _MIN_STEP_COUNT:
            defaults |= {"encoder": "none", "classifier": "none"}
            defaults |= {"learning_rate": 0.03 * rate_scale, "weight_decay": is_small / rate_scale}
            defaults |= {"clip": 1.5, "adversary_clip": 0.6, "reversal_clip": 0.1}
        else:
            defaults |= {"encoder": "2x32", "classifier": "2x32"}
            defaults |= {
                "learning_rate": 0.01 * rate_scale,
                "weight_decay": weight_decay / rate_scale,
            }
            defaults |= {"clip": 10.0, "adversary_clip": 4.0, "reversal_clip": 0.3}
        if task == "regression":  # clipping would move a skewed amount's fit towards its median
            defaults["clip"] = max(defaults["clip"], _MIN_AMOUNT_CLIP)
        if self.optimizer == "sgd":
            defaults |= {"learning_rate": 0.2, "weight_decay": 0.002}
            defaults |= {"adversary_learning_rate": 0.2, "adversary_weight_decay": 0.002}
        return {key: value for key, value in defaults.items() if getattr(self, key) is AUTO}

    def _get_default_batch_size(self, row_count: int) -> int:
        batch_size = round(12 * math.sqrt(row_count))
        return batch_size if self.epsilon else min(batch_size, _MAX_EXACT_BATCH_SIZE)

    def _get_target_step_count(self, row_count: int) -> float:
        return (22 if self.epsilon else 40) * row_count**0.3


def parse_architecture(architecture: str) -> list[int]:
    """Return the widths of the hidden layers: [32, 32] for `2x32`, and [] for `none`."""
    depth, _, width = architecture.partition("x")
    return [int(width)] * int(depth) if width else []


def _list_limits(limits: Limits | None) -> list[float]:
    return list(limits.values()) if isinstance(limits, dict) else [limits] if limits else []
