"""The wording of several classes, none of which is known to be better than another."""

from fairveil.models.goals import Criterion
from fairveil.models.target import MulticlassTarget
from fairveil.runner.analysis.disparity import Disparity
from fairveil.runner.analysis.task_wording.base import TaskWording, format_contrast
from fairveil.runner.analysis.wording import BINARY_TERMS, join_phrases, quote_name
from fairveil.tasks.output import Evaluation


class MulticlassWording(TaskWording[MulticlassTarget]):
    rates = {"parity": (["rate"], ["recall"]), "opportunity": (["recall"], ["rate"])}
    axis_names = {
        "accuracy": "accuracy",
        "balanced_accuracy": "balanced accuracy",
        "dp_gap": "gap in class rates (dp_gap)",
        "tpr_gap": "gap in class recalls (tpr_gap)",
    }
    definitions = dict.fromkeys(BINARY_TERMS) | {
        "validation rows": "held out from training, to choose models",
        "dp_gap": "the demographic-parity gap, unrelated to differential privacy: the highest "
        "rate of a class among the groups less the lowest, for the class where that is widest",
        "tpr_gap": "the highest recall of a class among the groups less the lowest, for the "
        "class where that is widest",
        "class rate": "the fraction of a group's rows for which that class is predicted",
        "recall": "the fraction of a class's true rows for which that class is predicted",
        "balanced accuracy": "the mean of the classes' recalls",
        "majority_accuracy": "that of always giving the commonest class",
        "AUC": "the chance that a class's score is higher for a row of that class than for "
        "another row, as a mean over the classes. Guessing gives 0.5",
        "collapsed": "nearly everyone gets one class, so the gaps are small because the model is "
        "useless",
    }
    baseline_phrase = "always giving the commonest class"
    period_group_note = "Each class's rate is by group."

    def describe_prediction(self) -> str:
        names = self.target.class_names
        listed = join_phrases(list(map(quote_name, names)), 5)
        return f"Each row gets one of {len(names)} classes: {listed}."

    def describe_disparity(self, disparity: Disparity, evaluation: Evaluation) -> str:
        contrast, name = format_contrast(disparity.values), self._get_class_name(disparity)
        if disparity.rate == "rate":
            return f"It predicts {quote_name(name)} for {contrast}."
        return f"Among {self.names.describe_label_rows(name)}, it is right for {contrast}."

    def describe_event(self, disparity: Disparity, evaluation: Evaluation) -> str:
        verb = "predicted" if disparity.rate == "rate" else "recognized"
        return f"how often {quote_name(self._get_class_name(disparity))} is {verb}"

    def describe_gap(self, criterion: Criterion, evaluation: Evaluation) -> str:
        return "The gap is that of the class whose groups differ most."

    def describe_constant_model(self, evaluation: Evaluation) -> str:
        assert evaluation.counts is not None
        overall = self.metrics.compute_group_rates(evaluation.counts.sum(axis=0))
        rate, name = max((overall[f"rate[{name}]"], name) for name in self.target.class_names)
        return (
            f"It predicts {quote_name(name)} for {rate:.1%} of rows, so its small gaps mean "
            "nothing."
        )

    def list_period_group_figures(self) -> list[str]:
        return [f"rate[{name}]" for name in self.target.class_names]

    def _get_class_name(self, disparity: Disparity) -> str:
        return self.target.class_names[disparity.comparison_index]
