"""The privacy cost of a whole study. Every attempt that started is charged in full."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from fairveil.models.goals import DEFAULT_DELTA
from fairveil.models.privacy.ledger import PrivacyLedger, compose_ledgers
from fairveil.runner.storage.directory import SITE_DIRECTORY, UNFINISHED_DIRECTORY
from fairveil.runner.storage.records import DatasetRecord, StudyManifest, TrialRecord


@dataclass(frozen=True)
class TotalPrivacy:
    epsilon: float
    delta: float
    model_count: int  # the private trials that finished
    unfinished_attempt_count: int  # stopped, failed or interrupted
    unprotected_count: int  # the trials that started without a guarantee

    def format_cost(self) -> str:
        return f"ε = {self.epsilon:.3g} at δ = {self.delta:.2g}"


def compute_total_privacy(
    manifest: StudyManifest,
    records: Mapping[int, TrialRecord],
    attempt_counts: Mapping[int, int],
    indices: Collection[int] | None = None,
) -> TotalPrivacy | None:
    """Return the total ε and δ of the trials with `indices`, or of all trials if that is None.

    The result is None if no private trial among them has started.

    The accountant assumes that all releases were fixed in advance, and a plain sum of ε and δ does
    not (Rogers et al., 2016). So the accountant composes only the ledgers within one extension of
    the study. The costs of the extensions are summed, as are those of attempts without a ledger and
    of all attempts in an adaptive search.
    """
    by_key = {configuration.key: configuration for configuration in manifest.configurations}
    by_extension: dict[int, list[PrivacyLedger]] = defaultdict(list)
    epsilon = delta = 0.0
    model_count = finished_count = attempt_total = unprotected_count = 0
    for entry in manifest.trials:
        if indices is not None and entry.index not in indices:
            continue
        configuration, record = by_key[entry.configuration], records.get(entry.index)
        goal = configuration.privacy
        attempt_count = attempt_counts.get(entry.index, int(record is not None))
        if not (goal.epsilon and goal.covers_figures):
            unprotected_count += attempt_count > 0
            continue
        model_count += bool(record and record.output and goal.covers_model)
        finished_count += bool(record and record.output)
        attempt_total += attempt_count
        ledger = record.progress.ledger if record else None
        if ledger and not manifest.proposed_points:
            # An encrypted fit replays the noised training sums of its earlier attempts.
            repeated = replace(ledger, training=()) if configuration.tags.is_encrypted else ledger
            by_extension[entry.extension] += [ledger, *[repeated] * (attempt_count - 1)]
        else:
            epsilon += attempt_count * goal.epsilon
            delta += attempt_count * (ledger.delta if ledger else goal.delta or DEFAULT_DELTA)
    if not attempt_total:
        return None
    for ledgers in by_extension.values():
        epsilon += compose_ledgers(ledgers, has_one_split=manifest.has_one_split)
        delta += max(ledger.delta for ledger in ledgers)
    return TotalPrivacy(
        epsilon, delta, model_count, attempt_total - finished_count, unprotected_count
    )


def get_privacy_unit(datasets: Iterable[DatasetRecord]) -> str:
    """Return what ε protects in all of `datasets`: "person" or "row"."""
    return "person" if all(dataset.has_subjects for dataset in datasets) else "row"


def describe_coverage(
    total: TotalPrivacy | None, manifest: StudyManifest, *, is_complete: bool
) -> str:
    """Return a sentence on whether the study's outputs, taken together, have a guarantee.

    The result is empty if `total` is None, which means that no trial has a guarantee.
    """
    if not total:
        return ""
    if total.unprotected_count and manifest.proposed_points:
        return "Nothing here is differentially private: the search read trials with no guarantee."
    if total.unprotected_count:
        return (
            f"This report is not covered by differential privacy: {total.unprotected_count} "
            "trial(s) have no guarantee, and the tables and MLflow hold their exact figures too. "
            "Each private model's directory, with its card, is covered."
        )
    datasets = manifest.datasets.values()
    unit = get_privacy_unit(datasets)
    if any(dataset.is_public for dataset in datasets):
        return (
            "The data set is public, so this report shows exact figures and real rows. "
            "ε covers the training of the models."
        )
    if any(dataset.has_public_holdout for dataset in datasets):
        unit += " that no trial held out (the others were declared public)"
    excepted = [] if is_complete else [f"{UNFINISHED_DIRECTORY}/"]
    excepted += [f"{SITE_DIRECTORY}/"] if any(dataset.sites for dataset in datasets) else []
    exception = f", apart from {' and '.join(excepted)}," if excepted else ""
    return (
        f"Everything that this study wrote{exception} is differentially private for each {unit}, "
        f"with {total.format_cost()} in total."
    )


def describe_total_privacy(total: TotalPrivacy | None, manifest: StudyManifest) -> list[str]:
    """Return sentences on what `total` charges beyond one model's ε, or none if it is None."""
    if not total:
        return []
    lines = []
    if total.model_count + total.unfinished_attempt_count > 1:
        lines.append(
            f"epsilon_spent is for one model. Publishing all {total.model_count} private model(s) "
            f"of this study, or their figures, costs {total.format_cost()}."
        )
    if any(entry.extension for entry in manifest.trials) and not manifest.proposed_points:
        lines.append(
            "Each extension adds its own ε, as it may have been chosen by earlier results."
        )
    if total.unfinished_attempt_count:
        lines.append(
            f"That total charges in full the {total.unfinished_attempt_count} attempt(s) that have "
            "no model: stopped early, failed, interrupted or waiting for scores."
        )
    if not (
        manifest.has_one_split
        or all(dataset.has_public_holdout for dataset in manifest.datasets.values())
    ):
        lines.append(
            "The splits differ, so a row trains some models and scores others. The total is higher "
            "for that."
        )
    return lines
