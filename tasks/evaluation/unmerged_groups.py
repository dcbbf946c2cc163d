"""Measure a model on the values that `data.groups` merged, whose gap the merging can hide."""

from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.fairness.bounds import MaxGap
from fairveil.models.fairness.postprocessor import PostprocessedModel
from fairveil.tasks.evaluation.measurement import Measurement, measure_exactly
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.methods import Method
from fairveil.tasks.output import UnmergedEvaluation
from fairveil.tasks.splits.encoded import DatasetSplits


def evaluate_unmerged_groups(
    model: PostprocessedModel, method: Method, measurement: Measurement, splits: DatasetSplits
) -> UnmergedEvaluation | None:
    """Evaluate the test rows of `measurement` by their values before merging.

    Returns None if nothing was merged, or under ε, where only the declared groups are public.
    """
    policy, unmerged = splits.metadata.create_policy(method.privacy), splits.unmerged_test_groups
    if not (unmerged and len(group_ids := policy.filter_training_rows(unmerged.ids))):
        return None
    rows = measurement.rows.with_groups(group_ids, len(unmerged.names))
    task_metrics = measurement.metrics
    attributes = list_attributes(splits.metadata.sensitive, unmerged.names)
    separated = measure_exactly(measurement.predictions, rows, attributes)
    criterion, counts = method.fairness.measured_criterion, separated.counts
    unadjusted_counts = counts
    if model.candidate and (first := model.candidate.unadjusted):
        raw = first.predictor.predict(rows.features, measurement.rows.sensitive_features)
        unadjusted = model.predictor.rule.convert(raw)
        unadjusted_counts = measure_exactly(unadjusted, rows, attributes).counts

    def describe_widening(apart: Attribute, merged: Attribute) -> str:
        bound = MaxGap(apart, criterion, 1, task_metrics)
        check, before = bound.check(counts), bound.check(unadjusted_counts).value
        merged_gap = MaxGap(merged, criterion, 1, task_metrics).check(measurement.counts).value
        if len(apart.values) == len(merged.values) or not check.low > min(merged_gap, before):
            return ""
        text = (
            f"Among the {len(apart.values)} values of {apart.name} that data.groups merged into "
            f"{len(merged.values)}, {bound.base_metric} is {check.value:.3f} ({check.low:.3f} to "
            f"{check.high:.3f}), against {merged_gap:.3f} among the merged groups."
        )
        return text + (f" The bound widened it from {before:.3f}." if check.value > before else "")

    evaluation = evaluate_measurement(separated, attributes, criterion)
    return UnmergedEvaluation(
        evaluation=evaluation,
        gaps={
            f"unmerged_{name}": value
            for name, value in evaluation.metrics.items()
            if name.partition("[")[0] in task_metrics.names.gaps
        },
        warnings=list(filter(None, map(describe_widening, attributes, splits.metadata.attributes))),
    )
