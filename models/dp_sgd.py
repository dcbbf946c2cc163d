"""Train a user's PyTorch module by DP-SGD, within the privacy budget of a fit.

Opacus validates the module and computes each row's gradient. The Poisson samples and the noise
come from the budget's `PrivateRowSums`, so the fit's ledger records every step.
"""

import math
import secrets
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairveil.core.errors import UserError
from fairveil.core.settings import Count, Positive, declare_parameters
from fairveil.models.boosting.adjusted import shift_scores
from fairveil.models.classifier import FairClassifier
from fairveil.models.config import ConstraintConfig, PrivacyConfig
from fairveil.models.data import EncodedDataset, Predictions, decide_by_scores
from fairveil.models.fairness.adjustment import ADJUSTMENT_FRACTION
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD, DecisionRule
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.laftr.scaling import SCALING_FRACTION, scale_features
from fairveil.models.linear.networks import convert_to_features
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.array_network import BATCH_SIZE
from fairveil.models.privacy.opacus_modules import import_opacus

_MAX_GRADIENT_VALUE_COUNT = 2**24  # the most values of per-row gradients that are held at once
_PROBE_ROW_COUNT = 16


@declare_parameters
class OpacusClassifier(ConstraintConfig, PrivacyConfig, FairClassifier):
    """The base class of a binary classifier that trains your PyTorch module by DP-SGD, on the CPU.

    A subclass implements `create_module`, and may override `compute_loss` and `create_optimizer`.
    It also takes `epsilon`, `delta`, the bounds and the arguments of `FairClassifier`. The
    guarantee requires that the module computes each row's output from that row alone.

    Args:
        epochs: The expected number of steps in which each training row is sampled.
        batch_size: The expected number of rows in a step's Poisson sample.
        learning_rate: The optimizer's initial rate, which decays linearly to zero.
        clip: The largest norm of one row's gradient under `epsilon`.
    """

    epochs: Count = 20
    batch_size: Count = 512
    learning_rate: Positive = 0.01
    clip: Positive = 4.0

    def create_module(self, feature_count: int) -> nn.Module:
        """Create the untrained module. A subclass must implement this method.

        Args:
            feature_count: The number of standardized features in a row.

        Returns:
            A module that maps a float32 tensor [row, feature] to one logit for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement create_module.")

    def compute_loss(self, logit: Tensor, label: Tensor, group: Tensor) -> Tensor:
        """Compute the loss of one row. `torch.vmap` applies this method to a batch.

        Args:
            logit: The module's output for the row.
            label: 1.0 for the positive label, and otherwise 0.0.
            group: The index of the row's group.

        Returns:
            A scalar. By default it is the binary cross-entropy.
        """
        return nn.functional.softplus(logit) - label * logit

    def create_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Create the optimizer, which receives only the released gradients.

        Args:
            parameters: The module's trainable parameters.

        Returns:
            By default, Adam with `learning_rate`.
        """
        return torch.optim.Adam(parameters, self.learning_rate)

    def needs_calibration(self) -> bool:
        """Return whether gradients are clipped, which makes the raw scores overconfident."""
        return bool(self.epsilon)

    def fit_predictor(
        self, config: "OpacusClassifier", train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Standardize the features and train the module. See `FairClassifier.fit_predictor`."""
        schema, budget = context.schema, context.budgets.training
        regression = None
        if config.has_bound:
            sums = budget.reserve(fraction=ADJUSTMENT_FRACTION)
            regression = MomentRegression.from_rows(schema, train, sums)
        scaling, features = scale_features(
            train.features, budget.reserve(fraction=SCALING_FRACTION), schema.build_ramp_basis()
        )
        matrix = scaling.build_affine_matrix()[:, 1:]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(context.seed)
            module = config.create_module(features.shape[1])
            for _ in _train_epochs(config, module, replace(train, features=features), context):
                state = {name: value.numpy().copy() for name, value in module.state_dict().items()}
                predictor = ModulePredictor(config, context.seed, matrix, state)
                if context.on_epoch:
                    context.on_epoch({}, replace(predictor, threshold=context.threshold).decide)

        def apply_shift(shift: np.ndarray, rule: DecisionRule) -> ModulePredictor:
            weights = convert_to_features(shift, schema)
            return replace(predictor, shift=weights, threshold=rule.raw_threshold)

        return FitResult(
            predictor, regression.create_adjustment(apply_shift) if regression else None
        )


@dataclass(frozen=True)
class ModulePredictor:
    """A trained module, stored as arrays beside the unfitted `estimator` that creates it."""

    estimator: OpacusClassifier
    seed: int
    scaling: np.ndarray  # maps the row vector [1, features] to the module's input
    state: dict[str, np.ndarray]
    shift: np.ndarray | None = None  # a bound's term: each feature's weight, and then a constant
    threshold: float = DEFAULT_THRESHOLD

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        inputs = torch.tensor(self.scaling[0] + features @ self.scaling[1:], dtype=torch.float32)
        scores = np.zeros(0)
        if len(inputs):
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(self.seed)
                module = self.estimator.create_module(inputs.shape[1]).eval()
                module.load_state_dict({k: torch.tensor(v) for k, v in self.state.items()})
                logits = torch.cat([module(batch).ravel() for batch in inputs.split(BATCH_SIZE)])
            scores = logits.double().sigmoid().numpy()
        if self.shift is not None:
            shifts = features @ self.shift[:-1] + self.shift[-1]
            scores = shift_scores(scores, shifts, self.threshold)
        return decide_by_scores(scores)

    def decide(self, features: np.ndarray) -> np.ndarray:
        """Return each row's decision at `threshold`."""
        return DecisionRule(self.threshold).convert(self.predict(features)).decisions


class RowGradients:
    """The gradients of `config.compute_loss` for each row, as Opacus computes them."""

    def __init__(self, config: OpacusClassifier, module: nn.Module) -> None:
        if errors := import_opacus("validators").ModuleValidator.validate(module.train()):
            raise UserError(f"create_module: Opacus cannot train this module. {errors[0]}")
        self.parameters = [value for value in module.parameters() if value.requires_grad]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self._module = import_opacus("grad_sample").GradSampleModule(module, loss_reduction="sum")
        self._compute_losses = torch.vmap(config.compute_loss)

    def compute(self, rows: EncodedDataset) -> Tensor:
        """Return the gradients of `rows`, as a tensor [row, parameter value]."""
        logits = self._module(torch.tensor(rows.features))
        if logits.numel() != len(rows):
            raise UserError("create_module: the module must return one logit for each row.")
        labels, groups = torch.tensor(rows.labels), torch.tensor(rows.sensitive_features)
        with warnings.catch_warnings():  # Opacus's hooks need no gradient of the inputs
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            self._compute_losses(logits.ravel(), labels.float(), groups.long()).sum().backward()
        gradients: list[Any] = [vars(value).get("grad_sample") for value in self.parameters]
        self._module.zero_grad(set_to_none=True)
        if any(gradient is None or len(gradient) != len(rows) for gradient in gradients):
            raise UserError(
                "create_module: every layer with trainable parameters must be called on the whole "
                "batch, with the rows along its first dimension."
            )
        return torch.hstack([gradient.reshape(len(rows), -1) for gradient in gradients])

    def sum_gradients(self, rows: EncodedDataset, clip: float) -> np.ndarray:
        """Return the sum of the gradients of `rows`, each scaled to a norm of at most `clip`."""
        total = torch.zeros(sum(self.sizes), dtype=torch.float64)
        chunk_size = max(1, _MAX_GRADIENT_VALUE_COUNT // len(total))
        for start in range(0, len(rows), chunk_size):
            # One row's overflow must not make the sum infinite, which noise could not hide.
            gradients = self.compute(rows[start : start + chunk_size]).nan_to_num(0, 0, 0).double()
            total += (clip / gradients.norm(dim=1)).clamp(max=1) @ gradients
        return total.numpy()

    def validate_independence(self, feature_count: int, group_count: int) -> None:
        """Refuse a module that mixes rows or keeps state, as far as generated rows show it."""
        rng, shape = np.random.default_rng(0), (2 * _PROBE_ROW_COUNT, feature_count)
        labels, groups = (rng.integers(count, size=shape[0]) for count in (2, group_count))
        rows = EncodedDataset(rng.normal(size=shape).astype("f4"), labels, groups, group_count)
        before = {name: value.clone() for name, value in self._module.state_dict().items()}
        indices, gradients = np.arange(_PROBE_ROW_COUNT), []
        for batch in (indices, indices + indices % 2 * _PROBE_ROW_COUNT):  # odd rows are replaced
            with torch.random.fork_rng(devices=[]):  # both batches get the same dropout masks
                gradients.append(self.compute(rows[batch])[::2])
        after = self._module.state_dict()
        is_stateless = all(torch.equal(value, after[name]) for name, value in before.items())
        if not (is_stateless and torch.allclose(gradients[0], gradients[1], atol=1e-6)):
            raise UserError(
                "create_module: the module mixes the rows of a batch, or changes its state in "
                "`forward`, so clipping cannot bound one row's effect. Compute each row's output "
                "from that row alone."
            )


def _train_epochs(
    config: OpacusClassifier, module: nn.Module, train: EncodedDataset, context: FitContext
) -> Iterator[None]:
    """Train `module` with the rest of the training budget, and yield after each epoch."""
    gradients = RowGradients(config, module)
    gradients.validate_independence(train.features.shape[1], train.group_count)
    budget: Any = context.budgets.training  # only a budget under ε takes `sample_rate`
    steps_per_epoch = math.ceil(budget.row_count / config.batch_size)
    sample_rate, step_count = 1 / steps_per_epoch, config.epochs * steps_per_epoch
    sums = budget.reserve(sample_rate=sample_rate, steps=step_count) if context.budgets else None
    expected_batch_size = sample_rate * (sums or budget).row_count
    optimizer = config.create_optimizer(gradients.parameters)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    for step in range(1, step_count + 1):
        if sums:
            # With known dropout masks, one row would change which masks the later rows receive.
            torch.default_generator.manual_seed(secrets.randbits(63))
            total = gradients.sum_gradients(train[sums.sample_rows(len(train))], config.clip)
            total = sums.release(total, sensitivity=config.clip)
        else:
            is_sampled = torch.rand(len(train)).numpy() < sample_rate
            total = gradients.sum_gradients(train[is_sampled], math.inf)
        means = torch.from_numpy(total / expected_batch_size).split(gradients.sizes)
        for parameter, mean in zip(gradients.parameters, means, strict=True):
            parameter.grad = mean.view(parameter.shape).to(parameter)
        optimizer.step()
        scheduler.step()
        if step % steps_per_epoch == 0:
            yield
