"""The wording of two labels, of which the positive one selects a row."""

import math

from fairveil.models.target import BinaryTarget
from fairveil.runner.analysis.disparity import Disparity
from fairveil.runner.analysis.task_wording.base import TaskWording, format_contrast
from fairveil.runner.analysis.wording import RATE_TITLES, quote_name
from fairveil.tasks.output import Evaluation


class BinaryWording(TaskWording[BinaryTarget]):
    rates = {
        "parity": (["positive_rate"], ["tpr", "fpr"]),
        "opportunity": (["tpr"], ["positive_rate", "fpr"]),
        "odds": (["tpr", "fpr"], ["positive_rate"]),
    }
    axis_names = {
        "accuracy": "accuracy",
        "dp_gap": "gap in selection rates (dp_gap)",
        "tpr_gap": "opportunity gap (tpr_gap)",
        "eo_gap": "odds gap (eo_gap)",
        "eo_gap_sum": "TPR gap + FPR gap (ΔEOD)",
        "acc_fair_dp": "accuracy / (1 + ΔDP)",
        "acc_fair_eo": "accuracy / (1 + ΔEOD)",
    }
    baseline_phrase = "always giving the commoner outcome"
    period_group_note = "positive_rate is by group."

    def describe_prediction(self) -> str:
        if not self.names.labels:
            return "To select a row is to give it the positive decision."
        return f"To select a row is to predict {quote_name(self.names.labels[1])}."

    def describe_disparity(self, disparity: Disparity, evaluation: Evaluation) -> str:
        rate = disparity.rate
        opening = "It" if rate == "positive_rate" else f"Among {self.names.describe_rows(rate)}, it"
        return f"{opening} selects {format_contrast(disparity.values)}."

    def describe_event(self, disparity: Disparity, evaluation: Evaluation) -> str:
        return f"how often they are {RATE_TITLES[disparity.rate].lower()}"

    def describe_constant_model(self, evaluation: Evaluation) -> str:
        rate = evaluation.metrics["positive_rate"]
        return f"It selects {rate:.1%} of rows, so its small gaps mean nothing."

    def list_period_group_figures(self) -> list[str]:
        return ["positive_rate"]

    def describe_performance(self, evaluation: Evaluation, *, is_balanced: bool = False) -> str:
        text, metrics = super().describe_performance(evaluation), evaluation.metrics
        if is_balanced and not math.isnan(metrics["balanced_accuracy"]):
            text += (
                " Its balanced accuracy, which weighs both outcomes equally, is "
                f"{metrics['balanced_accuracy']:.1%}."
            )
        if metrics["auc_high"] < 0.5:
            text += " Its ranking is worse than chance, so higher scores go with the other label."
        return text
