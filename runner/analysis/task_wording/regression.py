"""The wording of an amount, whose errors and means are given in its own unit."""

import math
from collections.abc import Sequence

import numpy as np

from fairveil.models.fairness.metrics.regression import is_amount_metric
from fairveil.models.goals import Criterion
from fairveil.models.target import AmountTarget
from fairveil.runner.analysis.disparity import Disparity
from fairveil.runner.analysis.task_wording.base import TaskWording, format_contrast
from fairveil.runner.analysis.wording import (
    BINARY_TERMS,
    Fact,
    format_amount,
    join_phrases,
    quote_name,
)
from fairveil.tasks.output import Evaluation


class RegressionWording(TaskWording[AmountTarget]):
    rates = {"parity": (["exceedance"], [])}
    axis_names = {
        "r2": "R²",
        "rmse": "root mean squared error (rmse)",
        "dp_gap": "gap in predicted amounts (dp_gap)",
        "mean_gap": "gap in mean predictions (mean_gap)",
    }
    definitions = dict.fromkeys(
        [*BINARY_TERMS, "balanced accuracy", "majority_accuracy", "AUC", "calibration_error"]
    ) | {
        "validation rows": "held out from training, to choose models",
        "logistic": "for an amount, linear regression, with no fairness and no privacy",
        "probe": "a linear regression on the model's inner representation",
        "dp_gap": "the demographic-parity gap, unrelated to differential privacy: the largest "
        "difference between two groups' shares of people who are predicted over some amount. It "
        "is also called the Kolmogorov-Smirnov distance",
        "R²": "also r2, the fraction of the amount's variance that the predictions explain. "
        "Always predicting the mean gives 0, and a perfect model 1",
        "rmse": "the root of the mean squared error, in the amount's unit",
        "mae": "the mean distance between prediction and true amount, in the amount's unit",
        "mean_gap": "the highest mean prediction among the groups less the lowest, in the "
        "amount's unit",
        "mean_error": "the mean prediction less the mean true amount",
        "collapsed": "nearly everyone gets one amount, so the gaps are small because the model is "
        "useless",
    }
    baseline_phrase = "always predicting the mean amount"
    period_group_note = "The mean prediction, and any mean error, are by group."
    performance_label = "Error"
    linear_model_name = "linear regression"
    tradeoff_note = (
        "Where the groups' true amounts differ, closing the gap predicts too much for one group "
        "and too little for another."
    )

    def describe_prediction(self) -> str:
        unit = f"the unit of {quote_name(self.names.target)}" if self.names.target else "its unit"
        return f"Each row gets an amount, and errors are in {unit}."

    def describe_disparity(self, disparity: Disparity, evaluation: Evaluation) -> str:
        amount = self.format_edge(disparity, evaluation)
        return f"It predicts over {amount} for {format_contrast(disparity.values)}."

    def describe_event(self, disparity: Disparity, evaluation: Evaluation) -> str:
        return f"how often the prediction is over {self.format_edge(disparity, evaluation)}"

    def describe_gap(self, criterion: Criterion, evaluation: Evaluation) -> str:
        text = (
            "The gap is the largest difference between two groups' shares of people who are "
            "predicted over some amount"
        )
        if evaluation.count_noise:
            return f"{text}. Under ε, it is measured at {len(evaluation.edges)} amounts."
        return f"{text}."

    def describe_constant_model(self, evaluation: Evaluation) -> str:
        assert evaluation.counts is not None
        mean = self.metrics.compute_group_rates(evaluation.counts.sum(axis=0))["mean_prediction"]
        return (
            f"It predicts one amount for nearly every row, {self._format_amount(float(mean))} on "
            "average, so its small gaps mean nothing."
        )

    def list_period_group_figures(self) -> list[str]:
        return ["mean_prediction", "mean_error"]

    def describe_performance(self, evaluation: Evaluation, *, is_balanced: bool = False) -> str:
        metrics = evaluation.metrics
        mae, low, high = (
            self._format_amount(metrics[f"mae{end}"]) for end in ("", "_low", "_high")
        )
        text = (
            f"It is off by {mae} on average ({low} to {high}). Its R² is {metrics['r2']:.3f} "
            f"({metrics['r2_low']:.3f} to {metrics['r2_high']:.3f}), where {self.baseline_phrase} "
            "gives 0."
        )
        if evaluation.count_noise:
            low, high = map(self._format_amount, (self.target.low, self.target.high))
            text += (
                " Under ε, errors are those of amounts clipped to the declared or estimated "
                f"range, {low} to {high}."
            )
        return text

    def describe_private_figures(self) -> str:
        return (
            "Noised errors are those of amounts clipped to their range, so they can look smaller "
            "than the exact errors of a model without ε."
        )

    def list_group_facts(self, evaluation: Evaluation, groups: Sequence[str]) -> list[Fact]:
        """Return the mean prediction and the mean error of the highest and the lowest groups."""
        rates = evaluation.group_rates
        ordered = sorted(groups, key=lambda group: -rates[group]["mean_prediction"])
        shown = ordered if len(ordered) <= 3 else [ordered[0], ordered[-1]]

        def describe_mean(group: str) -> str:
            mean, error = rates[group]["mean_prediction"], rates[group]["mean_error"]
            text = f"{self._format_amount(mean)} for {quote_name(group)}"
            if math.isnan(error):
                return text
            size = self._format_amount(abs(error))
            return f"{text} ({size} {'over' if error >= 0 else 'under'} its true mean)"

        if not (means := list(map(describe_mean, shown))):
            return []
        text = f"is {join_phrases(means)}"
        if len(shown) < len(ordered):
            text = f"ranges from {means[1]} to {means[0]}"
        return [Fact("Means", f"Its mean prediction {text}.")]

    def format_edge(self, disparity: Disparity, evaluation: Evaluation) -> str:
        """Format the predicted amount at which `disparity` compares the groups."""
        fraction = evaluation.edges[disparity.comparison_index]
        return self._format_amount(float(self.target.restore_amounts(np.array(fraction))))

    def format_figure(self, metric: str, value: float) -> str:
        return self._format_amount(value) if is_amount_metric(metric) else f"{value:.3f}"

    def format_score_change(self, change: float) -> str:
        return f"{abs(change):.3f}" if round(change, 3) else ""

    def format_tolerance(self, tolerance: float) -> str:
        return f"{tolerance:g}"

    def _format_amount(self, amount: float) -> str:
        """Format `amount` with the decimals that suit the standard deviation of the amounts."""
        return format_amount(amount, (self.target.high - self.target.low) * self.target.label_std)
