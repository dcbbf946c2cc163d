"""State what privacy holds against whom, with one case for each set-up.

To add a set-up, add its `Setup`, detect it in `get_setup`, and give it a case in
`_list_training_protections`.
"""

import math
from enum import Enum, auto
from typing import assert_never

from fairveil.runner.analysis.privacy import TotalPrivacy, get_privacy_unit
from fairveil.runner.analysis.results import RecordedTrial, StudyResults
from fairveil.runner.analysis.wording import Fact, describe_epsilon, format_count
from fairveil.tasks.artifacts.model_card import describe_site_trust

_KEY_HOLDER = "the key holder (who ran the study and can decrypt)"
_WORKERS = "the workers (which computed on the encrypted rows)"
_ONLY_CIPHERTEXTS = "They saw only ciphertexts, if they followed the protocol."


class Setup(Enum):
    """Who held the rows during training, and in which form."""

    EXTERNAL = auto()  # the user's existing model, which was trained elsewhere
    PLAINTEXT = auto()
    OWN_WORKERS = auto()  # the user has the rows and the key, and workers got ciphertexts
    OWNER_FILES = auto()  # the key holder has the owners' encrypted files
    OWNER_CLUSTER = auto()  # another party's cluster has those files
    LIMITED_SERVER = auto()  # the feature owner serves those files under `--max-epsilon`
    SITES = auto()  # each site kept its rows, and sent noised sums


def get_setup(trial: RecordedTrial) -> Setup:
    """Return who held the training rows of `trial`, and in which form."""
    configuration = trial.configuration
    if configuration.is_existing:
        return Setup.EXTERNAL
    if trial.dataset.sites:
        return Setup.SITES
    if trial.dataset.server_max_epsilon:
        return Setup.LIMITED_SERVER
    if configuration.data["secret_key"]:
        return Setup.OWNER_CLUSTER if trial.dataset.is_remote else Setup.OWNER_FILES
    has_steps = trial.record.metrics.get("encrypted_steps", 1)  # format 2 has no count
    return Setup.OWN_WORKERS if configuration.tags.is_encrypted and has_steps else Setup.PLAINTEXT


def list_protections(
    results: StudyResults, trial: RecordedTrial, publishing_cost: TotalPrivacy | None
) -> list[Fact]:
    """Return each party that might learn about the rows, with what holds against it.

    `publishing_cost` is the cost of publishing the model of `trial`, or None if no ε covers that.
    """
    return [
        Fact("whoever gets the model", _describe_model_protection(results, trial, publishing_cost)),
        describe_report_protection(results, publishing_cost),
        *_list_training_protections(results, trial),
    ]


def _list_training_protections(results: StudyResults, trial: RecordedTrial) -> list[Fact]:
    match setup := get_setup(trial):
        case Setup.EXTERNAL:
            return []
        case Setup.PLAINTEXT:
            text = "None. They saw the rows unencrypted."
            if trial.configuration.tags.is_encrypted:
                text += " This fit had no step to encrypt."
            return [Fact("the machines that trained it", text)]
        case Setup.OWN_WORKERS:
            return [
                Fact(_WORKERS, f"{_ONLY_CIPHERTEXTS} That helps only on other machines."),
                Fact("the machine that ran the study", "None. It has the rows and the key."),
            ]
        case Setup.OWNER_FILES:
            return [
                Fact(_WORKERS, _ONLY_CIPHERTEXTS),
                Fact(_KEY_HOLDER, "None. It is trusted, as it has the owners' files and the key."),
            ]
        case Setup.OWNER_CLUSTER:
            text = "None. It decrypted exact sums, which can hold whole records."
            if cost := _get_key_holder_cost(results):
                text = (
                    f"ε = {cost[0]:.3g}, if it followed the protocol and did not collude with the "
                    f"workers. {describe_epsilon(*cost, 'row')}"
                )
            return [Fact(_WORKERS, _ONLY_CIPHERTEXTS), Fact(_KEY_HOLDER, text)]
        case Setup.LIMITED_SERVER:
            text = (
                f"ε ≤ {trial.dataset.server_max_epsilon:g} over all its studies, which the server "
                "enforced, if its keys and its file of groups came from unmodified fairveil."
            )
            groups = "It saw the groups only as ciphertexts, and the candidates that they gave."
            if ledger := trial.record.progress.ledger:
                groups += (
                    f" For a person's group, each trial has ε = {ledger.replacement_epsilon:.3g}."
                )
            else:
                groups += " Without method.epsilon, those may reveal a person's group."
            return [
                Fact(_KEY_HOLDER, text),
                Fact("the feature owner (who served the rows)", groups),
            ]
        case Setup.SITES:
            condition = describe_site_trust(trial.dataset.honest_site_count)
            text = f"The same as for this report, {condition}. No row left its site."
            return [Fact("the host and the other sites", text)]
        case _:
            assert_never(setup)


def describe_report_protection(
    results: StudyResults, publishing_cost: TotalPrivacy | None = None
) -> Fact:
    """Return what holds against the report's readers. It does not repeat `publishing_cost`."""
    total, datasets = results.total_privacy, results.manifest.datasets.values()
    if not total:
        text = "None. Its figures are exact."
        if results.key_holder_cost:
            text = "No guarantee is claimed."
    elif total.unprotected_count:
        trials = format_count(total.unprotected_count, "trial")
        text = f"None. This report is not covered, as it includes {trials} with no guarantee."
    elif any(dataset.is_public for dataset in datasets):
        text = "None. The data set is public, so the figures are exact."
    else:
        text = f"ε = {total.epsilon:.3g} for all the study's models and figures together."
        if not publishing_cost:
            unit = get_privacy_unit(datasets)
            text += f" {describe_epsilon(total.epsilon, total.delta, unit)}"
        elif f"{total.epsilon:.3g}" == f"{publishing_cost.epsilon:.3g}":
            text = "The same guarantee."
        if any(dataset.has_public_holdout for dataset in datasets):
            text += " The held-out rows were declared public, and have none."
    return Fact("readers of this report", text)


def describe_image_stages(trial: RecordedTrial) -> str:
    """Return sentences on the stages of `trial` that read images in plaintext, if it has images."""
    configuration, output = trial.configuration, trial.record.output
    if not (output and {"backbone", "pixel_mean"} <= output.settings.keys()):
        return ""
    text = (
        "Every image passed unencrypted through the backbone, the network that extracts features."
    )
    if "image" in configuration.tags.input_types:
        return f"{text} Training was unencrypted too."
    if configuration.data["pretrain_path"]:
        text += " The public images of data.pretrain_path pretrained its last layers"
    elif trial.dataset.is_public or not configuration.privacy.epsilon:
        text += " Images that were set aside pretrained its last layers"
    else:
        text += " A random projection replaced its pretraining, so it learned from no image."
    if not text.endswith("."):
        text += ", unencrypted and with no privacy guarantee, and those layers are in the model."
    if get_setup(trial) is Setup.PLAINTEXT:
        return f"{text} Training on the features was unencrypted too."
    return f"{text} Only the extracted features were encrypted."


def _describe_model_protection(
    results: StudyResults, trial: RecordedTrial, cost: TotalPrivacy | None
) -> str:
    configuration = trial.configuration
    if configuration.is_existing:
        return "Unknown, as fairveil did not train it."
    if cost:
        unit = get_privacy_unit([trial.dataset])
        text = (
            f"Differential privacy at ε = {cost.epsilon:.3g}, the figure to sign. "
            f"{describe_epsilon(cost.epsilon, cost.delta, unit)}"
        )
        if trial.dataset.has_public_holdout:
            text += " That covers the training rows only."
        if "scored_table" in configuration.tags.input_types:
            text += " That covers the adjustment, and not your own model inside it."
        return text
    if configuration.privacy.covers_model:
        return "None, as the search that chose it read trials with no guarantee."
    if key_holder_cost := _get_key_holder_cost(results):
        return (
            f"ε = {key_holder_cost[0]:.3g} for the owners' rows, except against whoever ran the "
            f"workers. {describe_epsilon(*key_holder_cost, 'row')}"
        )
    return "None. It may reveal the people whom it was trained on."


def _get_key_holder_cost(results: StudyResults) -> tuple[float, float] | None:
    """Return the ε and δ against the key holder, or None if no finite ε holds."""
    cost = results.key_holder_cost
    return cost if cost and math.isfinite(cost[0]) else None
