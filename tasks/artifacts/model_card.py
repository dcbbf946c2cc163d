"""What a model is, what is guaranteed of it against whom, and what was measured."""

import re
from collections.abc import Mapping
from textwrap import fill

from fairveil.models.fairness.metrics.regression import is_amount_metric
from fairveil.models.goals import FairnessGoal
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.models.target import AmountTarget, BinaryTarget, MulticlassTarget
from fairveil.tasks.artifacts.saved_model import ModelMetadata, SavedModel
from fairveil.tasks.methods import Method
from fairveil.tasks.output import Evaluation, TrialOutput
from fairveil.tasks.splits.table import DatasetMetadata

CARD_FILE = "model-card.txt"
CARD_WIDTH = 88
UNCOVERED_SCORER = (
    "That ε covers the adjustment, with each row's score taken as given. It does not cover the "
    "wrapped model that gave the scores, and does not hold for a row that it was trained on."
)
CARD_METRICS = (
    "r2",
    "rmse",
    "mae",
    "accuracy",
    "majority_accuracy",
    "balanced_accuracy",
    "auc",
    "selection_rate_ratio",
    "dp_gap",
    "mean_gap",
    "tpr_gap",
    "eo_gap",
    "eo_gap_sum",
    "leak_auc",
)
GROUP_METRICS = (
    *("accuracy", "positive_rate", "tpr", "fpr", "rate", "recall"),
    *("mean_prediction", "mean_amount", "mean_error", "mae"),
)


def list_guarantees(
    method: Method,
    ledger: PrivacyLedger | None,
    model: SavedModel,
    data: DatasetMetadata,
    fit_metrics: Mapping[str, float],
) -> list[str]:
    """List one statement for each party that might learn about the rows."""
    workers = "Against the machines that train: none. They saw the rows in plaintext."
    if data.sites:
        workers = (
            "Against the host and the other sites: the study's total ε, "
            f"{describe_site_trust(data.honest_site_count)}. Each site kept its rows, and sent "
            "noised sums. Nothing ran on ciphertexts."
        )
    elif method.tags.is_encrypted:
        work = describe_encrypted_work(fit_metrics, has_owners=bool(data.encrypted_files))
        if data.task == "multiclass" and fit_metrics.get("encrypted_steps"):
            work += " The steps trained the hidden layer. The last layer was fitted in plaintext."
        workers = f"Against the machines that train: none. {work}"
        if fit_metrics.get("encrypted_steps") or data.encrypted_files:
            workers = (
                "Against workers that follow the protocol: all that they got of features, labels, "
                "groups and weights were CKKS ciphertexts (IND-CPA, 128 bits). Workers learn "
                f"shapes and row counts. {work} "
            ) + describe_key_holder(
                data.key_holder_epsilon, data.server_max_epsilon, is_remote=data.is_remote
            )
    if model.image_encoder and data.encrypted_files:
        workers += (
            " Each owner ran its images through the backbone in plaintext, before encrypting."
        )
    if ledger and method.privacy.epsilon:
        recipients = _describe_privacy(
            method.privacy.epsilon, ledger, data, has_images=bool(model.image_encoder)
        )
        recipients += f" {UNCOVERED_SCORER}" if "scored_table" in method.tags.input_types else ""
    elif method.privacy.epsilon:
        recipients = "none. Part of the training read the rows without noise, so no ε holds."
    elif data.key_holder_epsilon:
        recipients = (
            "the key holder's total ε, except against whoever ran the workers and knows the noise. "
            "The key holder's own holdout, if any, has no guarantee."
        )
    elif not model.metadata.has_estimator_file:
        recipients = "none. It may reveal its training rows."
    else:
        recipients = (
            "none. The saved estimator holds all that its class keeps, which may be training rows."
        )
    return [workers, f"Against whoever gets the model: {recipients}"]


def describe_site_trust(honest_count: int) -> str:
    """Return the condition of a site's ε, where any `honest_count` sites add all the noise."""
    if honest_count == 1:
        return "whatever the host and the other sites do"
    return f"if {honest_count - 1} other site(s) add their noise and keep it secret"


def describe_encrypted_work(metrics: Mapping[str, float], *, has_owners: bool) -> str:
    """Describe which part of a fit of `kind: encrypted` ran on ciphertexts, by its `metrics`."""
    if step_count := metrics.get("encrypted_steps"):
        text = f"{step_count:,.0f} gradient steps ran on ciphertexts"
        text += (
            ", as did the sum of the moments."
            if has_owners
            else ". The machine that has the rows computed their moments in plaintext."
        )
        if (fraction := metrics.get("retained_step_fraction", 1)) == 0:
            return f"{text} They did not help on held-out rows, so the model is the linear fit."
        if fraction < 1:
            return f"{text} The model keeps {fraction:.0%} of the steps' change to the linear fit."
        return text
    if has_owners:
        return (
            "No gradient step ran: the model is a linear fit to the moments of the owners' rows. "
            "Those were added up as ciphertexts, from sums that an owner computed in plaintext "
            "wherever its file has them."
        )
    return (
        "Nothing ran on ciphertexts: the model is a linear fit to the moments, which the machine "
        "that has the rows computed in plaintext."
    )


def describe_key_holder(
    epsilon: float | None, max_epsilon: float | None, *, is_remote: bool
) -> str:
    """Describe what the key holder can learn, given its `epsilon` and the server's limit."""
    if not epsilon:
        return "The key holder is trusted."
    if max_epsilon:
        return (
            "The key holder decrypted only sums that the server had noised, with "
            f"ε = {epsilon:.3g} for each of the owners' rows. The server holds all its replies to "
            f"ε = {max_epsilon:g} in total, if fairveil wrote the keys and any file of groups."
        )
    if not is_remote:
        return (
            f"The key holder is trusted: its sums for one trial were noised, with ε = {epsilon:g} "
            "for each of the owners' rows, but it had their files and could decrypt them."
        )
    return (
        f"For one trial, the key holder decrypted only noised sums, with ε = {epsilon:g} for each "
        "of the owners' rows, if it followed the protocol and did not collude with the cluster."
    )


def render_model_card(
    metadata: ModelMetadata, output: TrialOutput, goal: FairnessGoal, serialization_error: str
) -> str:
    """Return the text of `CARD_FILE`. `serialization_error` is empty if the model was saved."""
    unused_keys = () if isinstance(output.evaluation.target, BinaryTarget) else ("threshold",)
    settings = {key: value for key, value in metadata.method.items() if key not in unused_keys}
    model_lines = [
        f"Kind {settings['kind']}, trained on {metadata.trained_on}.",
        *_describe_outputs(metadata, output.evaluation),
    ]
    if serialization_error:
        model_lines.append(f"This directory cannot predict, as {serialization_error}")
    test_lines = _describe_test_results(output, goal)
    sections = {
        "Model": model_lines,
        "Privacy guarantees": output.guarantees,
        "Measured on the test rows, and no guarantee for other populations": test_lines,
        "Groups": [
            f"{row['group']}: {row['rows']} rows, "
            + ", ".join(
                _format_figure(name, value)
                for name, value in row.items()
                if name.partition("[")[0] in GROUP_METRICS
            )
            for row in output.evaluation.list_group_rows()
        ],
        "Settings": [f"{key}: {value}" for key, value in settings.items() if value is not None],
    }
    return "\n".join(format_section(title, lines) for title, lines in sections.items())


def format_section(title: str, lines: list[str]) -> str:
    """Return a section of a card, with each of `lines` wrapped at `CARD_WIDTH` characters."""
    wrapped = (
        fill(_join_equations(line), CARD_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
        if line
    )
    return "\n".join([title, "-" * len(title), *wrapped, ""]).replace("\0", " ")


def replace_first_section(card: str, title: str, lines: list[str]) -> str:
    """Return `card` with a new first section `title`, and without any earlier one of that title."""
    pattern = rf"(?m)^{re.escape(format_section(title, []))}(.+\n)*\n?"
    return f"{format_section(title, lines)}\n{re.sub(pattern, '', card).rstrip()}\n"


def _describe_outputs(metadata: ModelMetadata, evaluation: Evaluation) -> list[str]:
    """Return the lines that say what the model predicts, and from which columns."""
    columns = ", ".join(metadata.required_columns)
    match target := evaluation.target:
        case MulticlassTarget():
            names = ", ".join(map(repr, target.class_names))
            return [f"It predicts one of the {target.class_count} classes {names}, by: {columns}."]
        case AmountTarget():
            limits = f"{target.low:.6g} to {target.high:.6g}"
            lines = [
                f"It predicts an amount, by: {columns}.",
                f"It was trained on amounts clipped to the range {limits}.",
            ]
            if evaluation.count_noise:
                lines.append(
                    "The errors below are those of the clipped amounts, and dp_gap is measured at "
                    f"{len(evaluation.edges)} amounts."
                )
            return lines
    negative, positive = metadata.labels
    return [
        f"It distinguishes {positive!r} from {negative!r}, by: {columns}.",
        f"It decides {positive!r} where the score is over {metadata.rule.threshold:.4g}.",
    ]


def _describe_test_results(output: TrialOutput, goal: FairnessGoal) -> list[str]:
    """Return the lines with the test metrics, their privacy noise and the verdict."""
    metrics = output.metrics
    lines = [
        ", ".join(_format_figure(name, metrics[name]) for name in CARD_METRICS if name in metrics)
    ]
    if noise := ", ".join(f"{std:.2g} in {name}" for name, std in output.noise_stds.items()):
        lines.append(
            "All come from noised counts, the groups' rows too. The noise's standard "
            f"deviation is {noise}."
        )
    by_attribute = [
        _format_figure(name, value)
        for name, value in output.evaluation.metrics.items()
        if "[" in name and name.partition("[")[0] in CARD_METRICS
    ]
    if by_attribute:
        lines.append(", ".join(by_attribute))
    if output.unmerged:
        lines += output.unmerged.warnings
    if output.verdict:
        bound = f"{goal.format_bound()} " if output.constraint_status else ""
        lines.append(bound + output.verdict)
    return lines


def _format_figure(name: str, value: float) -> str:
    """Format a metric after its name. A small amount keeps three significant digits."""
    return f"{name} {value:{'.3g' if is_amount_metric(name) and abs(value) < 1 else '.3f'}}"


def _join_equations(line: str) -> str:
    """Replace the spaces within `ε = 1` by null characters, at which no line is wrapped."""
    return re.sub(r"([εδ]) = ", "\\1\0=\0", line)


def _describe_privacy(
    epsilon: float, ledger: PrivacyLedger, data: DatasetMetadata, *, has_images: bool
) -> str:
    unit = "person" if data.has_subjects else "row"
    scope = (
        " that it was trained on"
        if data.public_rows != "none"
        else ", in the weights and in every figure"
    )
    text = (
        f"(ε = {epsilon:g}, δ = {ledger.delta:.2g}) differential privacy for each {unit}{scope}. "
        f"That compares with blanking the {unit}'s values; against replacing them by others, "
        f"ε = {ledger.replacement_epsilon:.3g}."
    )
    text += (
        " One row of each person was used."
        if data.has_subjects
        else " A person with several rows is protected less."
    )
    if data.public_rows == "all":
        text += " The data set is public, so its held-out figures are exact, and the probes"
        text += " and the bottleneck" if has_images else ""
        text += " read training rows without noise."
    elif data.public_rows == "holdout":
        text += " The validation and test rows were declared public, so their figures are exact."
    if data.time_column:
        text += f" Each row's {data.time_column!r} decides the split, and is not protected."
    return text + (
        " Treated as public: how many rows and people are used; the names of columns, labels and "
        "groups; a declared or published schema; and run times."
    )
