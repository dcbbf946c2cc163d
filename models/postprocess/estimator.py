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
from fairveil.models.data import EncodedDataset
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.linear.networks import convert_to_features
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import create_linear_scorer
from fairveil.models.postprocess.config import PostprocessConfig
from fairveil.models.preprocessing.schema import SchemaHints, ScoreColumn, declare_score


@declare_parameters
class ScoreClassifier(PostprocessConfig, FairClassifier):
    """A classifier whose last input column is another model's score, which it adjusts to a bound.

    The other columns only estimate each row's group: by boosted trees, or by a linear fit to noised
    moments where the rows are protected.
    """

    def fit_predictor(
        self, config: PostprocessConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Fit the estimate of the group. See `FairClassifier.fit_predictor`."""
        schema, budget = context.schema, context.budgets.training
        is_score = [isinstance(c, ScoreColumn) for c in schema.columns for _ in c.feature_names]
        weights = np.append(is_score, 0.0)
        scorer, sums = create_linear_scorer(weights), budget.reserve()
        if not config.has_bound:
            return FitResult(scorer)
        if len(budget.filter_exact_rows(train)):
            return fit_adjustable(lambda _: scorer.to_arrays(), itemgetter(0), train, context)
        adjustment = MomentRegression.from_rows(schema, train, sums).create_adjustment(
            lambda shift, _: create_linear_scorer(weights + convert_to_features(shift, schema))
        )
        return FitResult(scorer, adjustment)

    def encode_other_columns(self, X: pd.DataFrame) -> np.ndarray:
        """Return the features of the rows of `X`, without the score."""
        return self._encode(self._read_table(X, reset=False))[:, :-1]

    def _create_schema_hints(
        self, config: FairEstimator, X: Any, table: pd.DataFrame
    ) -> SchemaHints:
        hints = super()._create_schema_hints(config, X, table)
        return replace(hints, declared=(*hints.declared, declare_score(table.columns[-1])))

    def _list_column_warnings(self, table: pd.DataFrame, policy: DisclosurePolicy) -> Iterator[str]:
        """Yield nothing: the wrapped model still reads a column that the adjustment cannot use."""
        return iter(())
