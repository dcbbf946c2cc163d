"""The training loop. Encrypted and plaintext training differ only in the `GradientAggregator`.

A step under encryption is expensive, so the loop is preconditioned. The rows' second moments,
which the fairness term needs anyway, also whiten the features and give a least-squares start.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fairveil.models.linear.inputs import build_input_transform, compute_norm_bound
from fairveil.models.linear.regression import MomentRegression, compute_label_scale
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.aggregator import GradientAggregator
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.conversion import convert_linear_model, list_unit_roles
from fairveil.models.quadratic.hidden_inputs import select_hidden_inputs
from fairveil.models.quadratic.labels import build_class_codes
from fairveil.models.quadratic.penalties import compute_decision_avg, compute_hidden_avg
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights, compute_gradient
from fairveil.models.target import AmountTarget

# With preconditioning, the optimizer's parameters are multiplied by these.
SECOND_LAYER_SCALE = 0.025
BIAS_SCALE = 0.2
CODE_SCALE = 0.6  # the spread of several classes' codes, over that of a binary label
WARMUP_STEP_COUNT = 3
INITIAL_SPREAD = 0.2  # the standard deviation of the random part of a hidden unit


@dataclass(frozen=True)
class EpochResult:
    weights: QuadraticWeights  # for rows as they are encrypted: divided by the norm bound
    gradient_norm: float
    penalty: float


def fit_moments(aggregator: GradientAggregator, schema: Schema) -> MomentRegression:
    moments = aggregator.aggregate_moments() * compute_norm_bound(schema) ** 2
    return MomentRegression(
        schema, moments, aggregator.group_count, aggregator.moment_noise_std
    ).fit_prior_scale()


def count_hidden_inputs(aggregator: GradientAggregator, config: QuadraticConfig) -> int:
    row_count, is_noised = sum(aggregator.batch_sizes), bool(aggregator.moment_noise_std)
    return config.count_hidden_inputs(row_count, aggregator.width - 1, is_noised=is_noised)


def train_network(
    aggregator: GradientAggregator,
    schema: Schema,
    config: QuadraticConfig,
    seed: int,
    on_step: Callable[[], object] = lambda: None,
) -> Iterator[EpochResult]:
    """Minimize the squared error plus λ·AVG (Eq. 4), and yield the result of each epoch.

    With no epochs, it yields the linear model that the moments alone give.

    Raises:
        OverflowError: If training diverges.
    """
    rng, norm_bound = np.random.default_rng(seed), compute_norm_bound(schema)
    # The second layer is in units of the label's spread, so no rate depends on that spread.
    target = schema.target
    spread = CODE_SCALE if target.score_shape else compute_label_scale(target)
    regression = (
        fit_moments(aggregator, schema) if config.precondition or config.fairness_weight else None
    )
    moments = regression.moments if regression else np.zeros(0)
    # About the spectral norm of the noise in the features' covariance.
    privacy_variance = regression.entry_noise_std * np.sqrt(aggregator.width) if regression else 0
    if regression and config.precondition:
        # Noisy steps are too short to bring fairness in, so a private fit has it from the start.
        is_final = privacy_variance or not config.epochs
        linear = regression.fit_label(config.fairness, config.fairness_weight if is_final else 0)
        if target.score_shape:
            linear = linear @ build_class_codes(target)
        if not config.epochs:
            yield EpochResult(convert_linear_model(linear, norm_bound), np.nan, np.nan)
            return
        input_count = count_hidden_inputs(aggregator, config)
        ridge = (
            0.006
            + 0.6 * input_count / regression.row_count
            + privacy_variance * (0.5 + 4 * privacy_variance)
        )
        inputs = select_hidden_inputs(regression, input_count)
        floor = ridge / 2 if privacy_variance else 0
        whitening = _compute_whitening(regression, inputs, ridge, floor)
        scales = SECOND_LAYER_SCALE * spread, BIAS_SCALE * spread
        initial = _initialize_from_linear_model(linear, regression, whitening, scales, rng)
        decay = config.curvature_decay * input_count**2 / regression.row_count
    else:
        # As in the authors' code, the parameters apply to features in [0, 1].
        whitening = np.linalg.inv(norm_bound * build_input_transform(schema))
        scales, decay = (spread, spread), 0.0
        initial = _initialize_uniformly(aggregator.width, rng)
        if isinstance(target, AmountTarget):
            initial.bias[:] += np.array([1 - target.label_mean, target.label_mean]) / spread - 0.5
    parameters = [torch.tensor(part, requires_grad=True) for part in initial]
    batch_count, included_fraction = len(aggregator.batch_sizes), 1.0
    if regression and aggregator.has_null_rows:
        included_fraction = regression.row_count / sum(aggregator.batch_sizes)
    moments, class_count = (
        moments[: target.count_strata(aggregator.group_count)],
        target.class_count,
    )
    if regression and target.score_shape and config.fairness == "parity":
        # Parity compares whole groups, so a step's time need not grow with the classes.
        moments, class_count = target.unstack_strata(moments).sum(axis=1), 1
    moment_tensor = torch.from_numpy(moments)
    # Adam's steps do not shrink as noise dominates the gradient, so the rate has to.
    damping = min(0.15, 0.004 / max(privacy_variance, 1e-9)) if aggregator.moment_noise_std else 1
    rate = damping * config.learning_rate
    update = _create_optimizer(parameters, config.optimizer, rate, config.epochs * batch_count)

    def compute_weights() -> tuple[Tensor, Tensor, Tensor]:
        first, second, bias = parameters
        return (
            norm_bound * torch.from_numpy(whitening) @ first,
            scales[0] * second,
            scales[1] * bias,
        )

    def get_current_weights() -> QuadraticWeights:
        return QuadraticWeights(*(part.detach().numpy() for part in compute_weights())).validate()

    for _ in range(config.epochs):
        for batch_index in rng.permutation(batch_count):
            weights = get_current_weights()
            sums = aggregator.aggregate_batch(weights, int(batch_index))
            loss_gradient = compute_gradient(
                weights, sums._replace(row_count=included_fraction * sums.row_count)
            )
            w1, w2, bias = compute_weights()
            penalty = w1.new_zeros(())
            if config.fairness_weight and config.penalty == "decisions":
                penalty = compute_decision_avg(
                    w1 / norm_bound, w2, bias, moment_tensor, config.fairness
                )
            elif config.fairness_weight:
                penalty = compute_hidden_avg(
                    w1 / norm_bound, w2, moment_tensor, config, class_count
                )
            slopes = parameters[0][:-1]
            curvature = torch.einsum("ih,hk,jh->kij", slopes, w2, slopes).square().sum()
            # Linear in the weights, with the squared error's gradient as its slope.
            pairs = zip((w1, w2, bias), loss_gradient, strict=True)
            surrogate = sum((part * torch.from_numpy(slope)).sum() for part, slope in pairs)
            objective = surrogate + config.fairness_weight * penalty + decay * curvature
            gradients = torch.autograd.grad(objective / spread**2, parameters)
            update(gradients)
            on_step()
        yield EpochResult(
            get_current_weights(), float(torch.nn.utils.get_total_norm(gradients)), penalty.item()
        )


def _create_optimizer(
    parameters: list[Tensor], name: str, rate: float, step_count: int
) -> Callable[[Sequence[Tensor]], None]:
    """Return the update of plain descent, or of Adam with a short warm-up and a linear decay.

    Adam is PyTorch's functional form, since its class imports the compiler, which takes a second.
    """
    means, squares = ([torch.zeros_like(part) for part in parameters] for _ in range(2))
    steps = [torch.zeros(()) for _ in parameters]

    @torch.no_grad()
    def update(gradients: Sequence[Tensor]) -> None:
        if name == "sgd":
            for part, slope in zip(parameters, gradients, strict=True):
                part -= rate * slope
            return
        step = int(steps[0])
        adam(
            *(parameters, list(gradients), means, squares, [], steps),
            lr=rate * min(1, (step + 1) / WARMUP_STEP_COUNT) * (1 - step / step_count),
            beta1=0.6,
            beta2=0.95,
            eps=1e-6,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )

    return update


def _compute_whitening(
    regression: MomentRegression, inputs: np.ndarray, ridge: float, floor: float
) -> np.ndarray:
    """Return P such that x·P has the `inputs` centered and decorrelated, and then a constant.

    Directions with less variance than `ridge` are damped. Noise can hide a variance of `floor`.
    """
    variances, axes = np.linalg.eigh(inputs.T @ regression.covariance @ inputs)
    variances = variances.clip(0)
    slopes = inputs @ (axes * np.sqrt(variances + floor + 1e-6) / (variances + ridge) @ axes.T)
    return np.block([[slopes, np.zeros((len(slopes), 1))], [-regression.mean @ slopes, 1]])


def _initialize_uniformly(width: int, rng: np.random.Generator) -> QuadraticWeights:
    """Draw the parameters as PyTorch's `nn.Linear` does."""
    shapes = (width, HIDDEN_SIZE), (HIDDEN_SIZE, 2), (2,)
    limits = np.array([width - 1, HIDDEN_SIZE, HIDDEN_SIZE]) ** -0.5
    pairs = zip(limits, shapes, strict=True)
    return QuadraticWeights(*(rng.uniform(-limit, limit, shape) for limit, shape in pairs))


def _initialize_from_linear_model(
    linear: np.ndarray,
    regression: MomentRegression,
    whitening: np.ndarray,
    scales: tuple[float, float],
    rng: np.random.Generator,
) -> QuadraticWeights:
    """Return parameters close to the linear fit f, by way of (1 + f)² − (1 − f)² = 4·f."""
    slopes = np.linalg.lstsq(whitening, linear)[0].reshape(len(whitening.T), -1)
    roles, outputs, offsets = list_unit_roles(slopes.shape[1])
    first = slopes @ roles / (2 * HIDDEN_SIZE / len(roles) * scales[0])
    first += rng.normal(
        0, (0.1 if regression.noise_std else INITIAL_SPREAD) / np.sqrt(len(first)), first.shape
    )
    first[-1] = 1
    bias = offsets + slopes[-1].clip(0, 1) @ outputs
    return QuadraticWeights(first, roles.T @ outputs, bias / scales[1])
