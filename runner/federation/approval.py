"""What a site's operator reads before anything is sent."""

from collections.abc import Iterator
from textwrap import indent

import numpy as np

from fairveil.core.errors import format_names
from fairveil.core.parsing.column_names import is_subject_name
from fairveil.runner.config.study import Study
from fairveil.runner.config.yaml_files import format_yaml
from fairveil.runner.federation.invitation import Invitation
from fairveil.tasks.artifacts.model_card import describe_site_trust
from fairveil.tasks.federation.messages import SiteDescription
from fairveil.tasks.federation.table_ledger import TableLedger
from fairveil.tasks.splits.table import LabeledTable

_MAX_LISTED_COUNT = 10_000  # the operator must see every name that is published


def describe_study(invitation: Invitation, study: Study) -> Iterator[str]:
    terms = invitation.terms
    yield f"The host at {invitation.address} invites {invitation.site} to this study:\n"
    yield indent(format_yaml(terms.study), "    ")
    yield f"Sites:   {', '.join(terms.sites)}"
    yield f"Trials:  {study.planned_trial_count}"


def describe_cost(
    epsilon: float, ledger: TableLedger, honest_count: int, trusted_count: int
) -> Iterator[str]:
    """Describe a study's total `epsilon`, which counts the noise of `trusted_count` sites."""
    condition = describe_site_trust(trusted_count)
    yield f"Cost:    ε = {epsilon:.3g} at δ = {ledger.delta:.2g} in total, {condition}."
    if trusted_count < honest_count:
        yield (
            f"         The report will state a smaller ε, which trusts {honest_count} sites. To be "
            f"charged that, add --honest-sites {honest_count}."
        )
    earlier = ledger.list_earlier_charges()
    for charge in earlier:
        yield f"Earlier: ε = {charge.epsilon:.3g} on {charge.study!r}, {charge.date}"
    total = epsilon + sum(charge.epsilon for charge in earlier)
    yield f"Limit:   the table's total will be {total:.3g} of --max-epsilon {ledger.max_epsilon:g}."


def describe_disclosure(description: SiteDescription, table: LabeledTable) -> Iterator[str]:
    """Describe what the site publishes outside of ε, and how the study reads its rows."""
    row_count = sum(description.row_counts)
    yield "Outside of ε, the host and the other sites will learn:"
    yield f"  that you have {row_count:,} {'people' if description.has_subjects else 'rows'};"
    if description.has_null_rows:
        yield "  that you gave --copies;"
    names = {"labels": description.labels, "groups": sum(description.groups, ())}
    for kind, values in names.items():
        if values:
            yield f"  that the {kind} {format_names(values, _MAX_LISTED_COUNT)} are common here;"
    yield f"  the columns {format_names(description.columns, _MAX_LISTED_COUNT)}."
    yield (
        f"For you alone: {_describe_target(table)}. {table.unlisted_row_count:,} are left out by "
        f"data.groups, and {table.incomplete_row_count:,} as incomplete."
    )
    if not description.has_subjects:
        for name in filter(is_subject_name, description.columns):
            yield f"If {name!r} names a person who may have several rows, give it in --subject-id."


def _describe_target(table: LabeledTable) -> str:
    labels, names = table.labels, table.metadata.label_names
    match table.metadata.task:
        case "regression":
            return f"{len(labels):,} rows have amounts from {labels.min():g} to {labels.max():g}"
        case "multiclass":
            counts = zip(np.bincount(labels, minlength=len(names)), names, strict=True)
            return ", ".join(f"{count:,} rows have {name!r}" for count, name in counts)
    return f"{labels.sum():,} rows have the positive label, {names[1]!r}"
