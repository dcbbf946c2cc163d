"""Bayesian linear regression from moments that may be noisy."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import exprel, logit

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.adjustment import ScoreAdjustment, ShiftFunction
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.goals import Criterion
from fairveil.models.linear.inputs import compute_norm_bound, transform_inputs
from fairveil.models.linear.moments import (
    LABEL_FRACTION,
    get_entry_noise_std,
    release_moments,
)
from fairveil.models.preprocessing.schema import NumericColumn, Schema
from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.target import BINARY_TARGET, AmountTarget, BinaryTarget, Target

# These variances are those of a binary label. See `compute_label_scale`.
PRIOR_VARIANCE = 0.2  # of the columns' effects on the label's probability, summed
PRIOR_SCALES = 2.0 ** np.arange(8)
FREEDOM_FACTOR = 1.4  # in cross-validation, against too weak a prior
RESIDUAL_VARIANCE = 0.17
SQUARED_WEIGHT_NORM = 0.2  # by which noise in the covariance enters the normal equations
MAX_COVARIANCE_ERROR = 0.005  # that the expected covariance makes, where noise hides the real one
VARIANCE_FLOOR = 1e-3
MIN_NOISE_VARIANCE = 1e-8  # of CKKS
MIN_STRATUM_SIZE = 0.5


def compute_label_scale(target: Target) -> float:
    """Return the standard deviation of a label or a class's indicator, over a binary label's.

    Labels and classes are taken to be balanced.
    """
    if isinstance(target, AmountTarget):
        return 2 * target.label_std
    return 2 * (target.class_count - 1) ** 0.5 / target.class_count


@dataclass(frozen=True)
class MomentRegression:
    """The linear fits that a table's moments give.

    `moments` [stratum, width, width] are of the rows of `transform_inputs`, scaled to end in 1.
    `noise_std` is that of their release, before that scaling. If `total_moments` gives their
    sum over the strata, `moments` needs only the last row of each stratum.
    """

    schema: Schema
    moments: np.ndarray
    group_count: int  # any further strata are of the people who have no group
    noise_std: float = 0.0
    prior_scale: float = 1.0  # of the slopes' prior variance
    total_moments: np.ndarray | None = None

    @classmethod
    def from_terms(cls, schema: Schema, rows: EncodedDataset, terms: np.ndarray) -> Self:
        """Return the exact regression on `terms` [row, term], which end in 1.

        It stores no second moments by stratum, so its memory does not grow with the classes.
        """
        sums = rows.sum_by_stratum(terms)
        return cls(schema, sums[:, None], rows.group_count, total_moments=terms.T @ terms)

    @classmethod
    def from_rows(cls, schema: Schema, train: EncodedDataset, sums: RowSums) -> "MomentRegression":
        """Return the regression on the moments of `train`, which `sums` releases once."""
        norm_bound = compute_norm_bound(schema)
        moments = train.compute_moments(transform_inputs(train.features, schema))
        if not sums.noise_multiplier:  # each stratum then keeps its own covariance
            return cls(schema, moments * norm_bound**2, train.group_count)
        row_count = train.public_row_count if train.is_included is None else None
        noised = release_moments(moments, 1 / norm_bound, row_count, sums, target=schema.target)
        noised *= norm_bound**2
        return cls(schema, noised, train.group_count, sums.noise_multiplier)

    def create_adjustment(self, apply_shift: ShiftFunction) -> ScoreAdjustment:
        """Return the adjustment that estimates the group by a linear fit to these moments."""
        precision = self._compute_precision(BINARY_TARGET)  # a group's indicator has that spread
        freedom = float(np.sum(precision * self.covariance))
        return ScoreAdjustment(
            self.moments[:, -1], precision, apply_shift, degrees_of_freedom=freedom
        )

    @cached_property
    def row_count(self) -> float:
        return float(self.moments[:, -1, -1].sum())

    @cached_property
    def mean(self) -> np.ndarray:
        return self.moments[:, -1, :-1].sum(axis=0) / self.row_count

    @cached_property
    def entry_noise_std(self) -> float:
        """The standard deviation of the noise in an entry of the covariance."""
        return (
            get_entry_noise_std(self.noise_std)
            * compute_norm_bound(self.schema) ** 2
            / self.row_count
        )

    @cached_property
    def covariance(self) -> np.ndarray:
        """The features' covariance: what the means imply, and what else exceeds the noise."""
        total = self.moments.sum(axis=0) if self.total_moments is None else self.total_moments
        covariance = total[:-1, :-1] / self.row_count - np.outer(self.mean, self.mean)
        if not self.noise_std:
            return covariance
        expected = self._compute_expected_covariance()
        values, axes = np.linalg.eigh(covariance - expected)
        noise_edge = 2 * self.entry_noise_std * np.sqrt(len(values))  # of a Wigner matrix
        shrunk = np.sign(values) * np.sqrt((values**2 - noise_edge**2).clip(0))
        values, axes = np.linalg.eigh(expected + axes * shrunk @ axes.T)
        return axes * values.clip(0) @ axes.T

    @cached_property
    def covariance_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """A matrix R and its inverse, with x = R·u for uncorrelated u of unit variance and a 1."""
        root = np.eye(len(self.mean) + 1)
        root[:-1, :-1] = np.linalg.cholesky(self.covariance + VARIANCE_FLOOR * root[:-1, :-1])
        root[:-1, -1] = self.mean
        return root, np.linalg.inv(root)

    @cached_property
    def precision(self) -> np.ndarray:
        """The map from the features' covariance with the label to the label's posterior slopes."""
        return self._compute_precision(self.schema.target)

    def _compute_precision(self, target: Target) -> np.ndarray:
        """Compute `precision` for `target`, whose spread matters only in relation to the noise."""
        covariance, width = self.covariance, len(self.mean)
        label_noise_std = (
            self.noise_std
            * compute_norm_bound(self.schema)
            / LABEL_FRACTION**0.5
            * (1 - 1 / target.class_count)
            / self.row_count
            / compute_label_scale(target)
        )
        variance = (
            label_noise_std**2
            + MIN_NOISE_VARIANCE
            + min(SQUARED_WEIGHT_NORM * self.entry_noise_std**2, MAX_COVARIANCE_ERROR / width)
        )
        gain = covariance @ self.compute_prior()
        noise = variance * np.eye(width) + RESIDUAL_VARIANCE / self.row_count * covariance
        return np.linalg.solve(gain @ covariance + noise, gain).T

    def fit_prior_scale(self) -> Self:
        """Return a copy whose prior predicts the label best, by generalized cross-validation.

        Noised moments cannot tell that, and keep their prior.
        """
        if self.noise_std:
            return self
        root = np.linalg.cholesky(self.compute_prior())
        variances, axes = np.linalg.eigh(root.T @ self.covariance @ root)
        _, slopes = self._label_moments
        squared_effects = np.atleast_2d((slopes.T @ root @ axes) ** 2).sum(axis=0)
        squared_effects /= variances.clip(1e-12)
        signals = np.outer(PRIOR_SCALES, variances.clip(0))
        shrinkages = signals / (signals + RESIDUAL_VARIANCE / self.row_count)
        errors = self.label_variance - shrinkages * (2 - shrinkages) @ squared_effects
        remaining = 1 - FREEDOM_FACTOR * (1 + shrinkages.sum(axis=1)) / self.row_count
        scale = PRIOR_SCALES[np.argmin(errors / remaining.clip(1e-6) ** 2)]
        return replace(self, prior_scale=self.prior_scale * scale)

    def fit_label(self, criterion: Criterion = "parity", fairness_weight: float = 0) -> np.ndarray:
        """Return the weights, intercept last, of the label's probability.

        For an amount they give its fraction, and for several classes they are [weight, class].
        The fairness term is the head's weighted one: an eighth of the squared gap in mean scores.
        """
        rate, covariances = self._label_moments
        slopes = self.precision @ covariances
        if fairness_weight:
            means = self.compute_group_means(self.moments[:, -1, :-1], criterion)
            terms = (np.cov(group_means.T) for group_means in means)
            penalty = fairness_weight / 4 * sum(terms, np.zeros_like(self.covariance))
            slopes = np.linalg.solve(np.eye(len(slopes)) + self.precision @ penalty, slopes)
        if self.noise_std and isinstance(self.schema.target, BinaryTarget):
            slopes *= self._compute_threshold_scale(slopes, float(rate))
        return np.concatenate([slopes, [rate - slopes.T @ self.mean]])

    def compute_group_means(self, sums: np.ndarray, criterion: Criterion) -> list[np.ndarray]:
        """Return the means [group, value] in each comparison, given `sums` [stratum, value].

        A group that has no rows in a comparison is skipped, as is a comparison of one group.
        """
        target = self.schema.target
        comparisons = build_comparisons(criterion, self.group_count, target.class_count)
        count = target.count_strata(self.group_count)
        totals = comparisons @ np.column_stack([sums, self.moments[:, -1, -1]])[:count]
        present = (groups[groups[:, -1] > MIN_STRATUM_SIZE] for groups in totals)
        return [groups[:, :-1] / groups[:, -1:] for groups in present if len(groups) > 1]

    @cached_property
    def class_rates(self) -> np.ndarray:
        """The fraction of the rows that each class has."""
        sizes = self.schema.target.unstack_strata(self.moments[:, -1, -1]).sum(axis=0)
        return sizes / self.row_count

    @cached_property
    def label_variance(self) -> float:
        """The variance of the label, summed over the indicators of several classes."""
        if isinstance(target := self.schema.target, AmountTarget):
            return target.label_std**2
        rate, _ = self._label_moments
        return float(np.sum(rate * (1 - rate)))

    @cached_property
    def _label_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The label's mean and its covariance with each feature, by class if there are several."""
        target = self.schema.target
        sums = target.unstack_strata(self.moments[:, -1]).sum(axis=0) / self.row_count
        sums = sums.T if target.score_shape else sums[-1]
        return sums[-1], sums[:-1] - np.multiply.outer(self.mean, sums[-1])

    def _compute_threshold_scale(self, slopes: np.ndarray, base_rate: float) -> float:
        """Scale the slopes to LDA's threshold, as least squares underpredicts a rare label."""
        variance = (rate := float(np.clip(base_rate, 0.01, 0.99))) * (1 - rate)
        explained = min(slopes @ self.covariance @ slopes / variance, 1)
        return float(
            1 / (explained + (1 - explained) * variance * (2 / rate) / exprel(logit(1 - rate)))
        )

    def compute_prior(self) -> np.ndarray:
        """Return the slopes' prior covariance. A numeric effect is a trend plus a random walk."""
        prior = np.eye(self.schema.feature_count)
        for column, indices in zip(
            self.schema.columns, self.schema.split_by_column(np.arange(len(prior))), strict=True
        ):
            if isinstance(column, NumericColumn):
                hats = indices[: column.segment_count]
                steps = np.linspace(0, 1, len(column.edges))[1:]
                span = 4 if column.knots else 1  # a number without knots spans [−1, 1]
                prior[np.ix_(hats, hats)] = span * (
                    np.outer(steps, steps) + np.minimum.outer(steps, steps) / 2
                )
        return self.prior_scale * PRIOR_VARIANCE / len(self.schema.columns) * prior

    def _compute_expected_covariance(self) -> np.ndarray:
        """Return the covariance of independent columns, where a row has one category or segment."""
        blocks = []
        for column, mean in zip(
            self.schema.columns, self.schema.split_by_column(self.mean), strict=True
        ):
            rates = mean.clip(0.002)
            if isinstance(column, NumericColumn) and not column.knots:
                blocks.append(
                    np.diag([0.3 * (1 - min(mean[0] ** 2, 0.9)), *rates[1:].clip(max=0.25)])
                )
                continue
            rates /= max(1, rates.sum())
            block = np.diag(rates) - np.outer(rates, rates)
            if isinstance(column, NumericColumn):
                differences = np.diff(np.eye(len(rates))[: column.segment_count], axis=0)
                overlaps = (
                    np.minimum(rates[: len(differences)], rates[1 : len(differences) + 1]) / 6
                )
                block -= differences.T * overlaps @ differences
            blocks.append(block)
        return block_diag(*blocks)
