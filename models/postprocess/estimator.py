"""Make a column of scores fair. A study's trial and `FairPostprocessor` both fit this estimator."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from fairveil.core.settings import declare_parameters
from fairveil.models.base import FairEstimator
from fairveil.models.boosting.cross_fitting import fit_adjustable
from fairveil.models.classifier import FairClassifier
from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.shifts import LinearTerms, ShiftedPredictor
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.linear.networks import convert_to_features
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network, create_linear_scorer
from fairveil.models.postprocess.class_scores import ClassScorePredictor
from fairveil.models.postprocess.config import PostprocessConfig
from fairveil.models.preprocessing.schema import SchemaHints, ScoreColumn, declare_score
from fairveil.models.regressor import FairRegressor

SCORE_NAME = "the wrapped model's score"  # in `fit`, the prefix of the names of the scores' columns


@declare_parameters
class ScoreEstimator(PostprocessConfig, FairEstimator):
    """An estimator whose last input columns are another model's scores, which it adjusts.

    The other columns only estimate each row's group: by boosted trees, or by a linear fit to noised
    moments where the rows are protected.
    """

    def fit_predictor(
        self, config: PostprocessConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Fit the estimate of the group. See `FairEstimator.fit_predictor`."""
        schema, budget = context.schema, context.budgets.training
        is_score = [isinstance(c, ScoreColumn) for c in schema.columns for _ in c.feature_names]
        weights = np.append(is_score, 0.0)
        scorer: Predictor = ClassScorePredictor(np.flatnonzero(is_score))
        if not schema.target.score_shape:
            scorer = create_linear_scorer(weights)
        sums = budget.reserve()
        if not config.has_bound:
            return FitResult(scorer)
        if len(budget.filter_exact_rows(train)):
            base = scorer.to_arrays() if isinstance(scorer, Network) else scorer
            return fit_adjustable(lambda _: base, itemgetter(0), train, context)

        def apply_shift(shift: np.ndarray, rule: DecisionRule) -> Predictor:
            coefficients = convert_to_features(shift.T, schema).T
            if shift.ndim > 1:
                return ShiftedPredictor.from_rule(scorer, LinearTerms(), coefficients, rule)
            return create_linear_scorer(weights + coefficients)

        regression = MomentRegression.from_rows(schema, train, sums)
        return FitResult(scorer, regression.create_adjustment(apply_shift))

    def encode_other_columns(self, X: pd.DataFrame) -> np.ndarray:
        """Return the features of the rows of `X`, without the scores."""
        score_count = sum(isinstance(column, ScoreColumn) for column in self.schema_.columns)
        return self._encode(self._read_table(X, reset=False))[:, :-score_count]

    def _create_schema_hints(
        self, config: FairEstimator, X: Any, table: pd.DataFrame
    ) -> SchemaHints:
        hints = super()._create_schema_hints(config, X, table)
        is_amount = isinstance(self, FairRegressor)
        scores = [declare_score(n, is_amount=is_amount) for n in table if n.startswith(SCORE_NAME)]
        return replace(hints, declared=(*hints.declared, *scores))

    def _list_column_warnings(self, table: pd.DataFrame, policy: DisclosurePolicy) -> Iterator[str]:
        """Yield nothing: the wrapped model still reads a column that the adjustment cannot use."""
        return iter(())


@declare_parameters
class ScoreClassifier(ScoreEstimator, FairClassifier):
    """A `ScoreEstimator` of two labels, with one column of scores, or of several classes."""


@declare_parameters
class ScoreRegressor(ScoreEstimator, FairRegressor):
    """A `ScoreEstimator` whose column of scores holds predicted amounts."""
