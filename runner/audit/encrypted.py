"""`fairveil audit` of owners' encrypted decisions, from totals that the cluster has noised."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.bounds import resolve_bounds
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.privacy.cluster_noise import compute_logged_epsilon
from fairveil.runner.analysis.wording import TargetNames
from fairveil.runner.audit.figures import measure_gaps
from fairveil.runner.audit.result import (
    AuditResult,
    build_result,
    validate_audit_directory,
    write_audit,
)
from fairveil.runner.audit.settings import BoundOptions
from fairveil.runner.audit.verdicts import check_bounds
from fairveil.runner.backends.location import open_owner_location
from fairveil.runner.reporting.audit_report import AuditPage
from fairveil.runner.storage.directory import NOISE_LOG_FILE
from fairveil.tasks.config import DataConfig
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.multiparty.count_client import CountClient, Selection
from fairveil.tasks.multiparty.counted_columns import (
    NoisedSums,
    decode_measurement,
    validate_group_sizes,
)
from fairveil.tasks.multiparty.row_files import AUDIT_COLUMN_SET


def run_encrypted_audit(
    data: DataConfig, bound_options: BoundOptions, directory: Path, *, overwrite: bool
) -> AuditResult:
    """Audit the owners' encrypted decisions, and write the outputs to `directory`.

    No person belongs to two owners, so each owner's totals may spend the whole ε. The bounds
    are checked on all owners' rows together.
    """
    validate_audit_directory(directory, data.encrypted, overwrite=overwrite)
    location = open_owner_location(data, verify=False)
    schema, log_path = location.keys.public_bundle.schema, directory / NOISE_LOG_FILE
    if not (files := [file for file in location.files if file.content == "audit"]):
        raise UserError(
            f"{location.files[0].name} holds no decisions, and no other file does. An owner "
            "encrypts decisions with `fairveil encrypt --prediction COLUMN`."
        )
    attributes = list_attributes(schema.sensitive, schema.groups)
    bounds = resolve_bounds(bound_options.get_goal(), attributes)  # before any ε is spent
    row_count = sum(file.row_count for file in files)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    noise = location.create_noise(data, row_count, log_path, "audit")
    client = CountClient(
        location.keys.secret_key, len(schema.groups), location.get_count_service(), noise
    )
    totals = {}
    for index, file in enumerate(files):
        selection = Selection([file], AUDIT_COLUMN_SET, batch=(len(files), index))
        decisions = client.count_decisions(selection, [0], has_scores=file.has_scores)
        totals[file.name] = decisions, client.count_scores(selection) if file.has_scores else None
    if len(files) > 1:
        all_decisions, all_scores = zip(*totals.values(), strict=True)
        overall = _add_sums(all_decisions), _add_sums(all_scores) if all(all_scores) else None
        totals = {"all owners": overall} | totals
    measurements = {name: decode_measurement(*pair) for name, pair in totals.items()}
    overall_measurement = next(iter(measurements.values()))
    validate_group_sizes(overall_measurement, schema.groups, "the audited decisions")
    evaluations = {
        name: evaluate_measurement(measurement, attributes, bound_options.fairness)
        for name, measurement in measurements.items()
    }
    subject = (
        f"the encrypted decisions in {', '.join(Path(file.name).name for file in files)}, for "
        f"{schema.target} = {schema.labels[1]!r}, on {'about ' if noise else ''}"
        f"{overall_measurement.counts.sum():,.0f} rows, by {schema.sensitive}"
    )
    privacy = "The counts are exact, and have no privacy guarantee."
    if noise and (cost := compute_logged_epsilon(log_path, has_one_split=True)):
        std = next(iter(totals.values()))[0].count_noise_std
        noise_source = "cluster" if data.cluster else "key holder, who has the files and the key"
        total = (
            f"All audits in this directory together have ε = {cost[0]:.3g} at δ = {cost[1]:.2g}, "
            f"against everyone but the {noise_source}."
        )
        if math.isinf(cost[0]):
            total = "No ε holds for this directory: an earlier audit decrypted exact counts."
        if limit := location.limit:
            total += (
                f" The server holds all its replies to ε = {limit.max_epsilon:g} in total, if "
                "fairveil wrote the keys and the groups. Its operator knows the noise, so keep "
                "this report from them."
            )
        privacy = f"Each count of decisions has noise of standard deviation {std:.2g}. {total}"
    matrices = overall_measurement.counts
    counts = WeightedCounts(matrices, matrices, overall_measurement.count_noise)
    gaps, names = measure_gaps(counts, attributes), TargetNames(schema.target, schema.labels)
    effect = bound_options.positive_is
    page = AuditPage(evaluations, subject, privacy, attributes, gaps, counts, names, effect)
    result = build_result(page, check_bounds(bounds, counts, {}))
    write_audit(result, directory)
    return replace(result, findings=[*result.findings, privacy])


def _add_sums(terms: Sequence[NoisedSums]) -> NoisedSums:
    """Add independently noised sums. The variances of their noise add up too."""
    sums, stds = zip(*terms, strict=True)
    return NoisedSums(np.sum(sums, axis=0), float(np.linalg.norm(stds)))
