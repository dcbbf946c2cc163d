"""Open each model's card with what depends on the whole study, such as its total ε."""

from fairveil.core.system.atomic import write_atomic
from fairveil.runner.analysis.privacy import TotalPrivacy, get_privacy_unit
from fairveil.runner.analysis.protections import describe_image_stages
from fairveil.runner.analysis.results import RecordedTrial, StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.analysis.wording import describe_epsilon
from fairveil.runner.storage.directory import get_model_path
from fairveil.tasks.artifacts.model_card import CARD_FILE, replace_first_section

TITLE = "Publishing this model"


def update_model_cards(results: StudyResults) -> None:
    """Rewrite the first section of each model card, on the privacy cost of publishing it."""
    total, key_holder_total = results.total_privacy, results.describe_key_holder_cost()
    recommended = {
        recommendation.model: recommendation for recommendation in list_recommendations(results)
    }
    for trial, _ in results.finished:
        model, lines = get_model_path(trial.index), []
        if total and trial.configuration.privacy.covers_model:
            if recommendation := recommended.get(model):
                lines += [
                    recommendation.privacy,
                    _describe_cost(recommendation.publishing_cost, trial),
                ]
            else:
                lines.append(_describe_comparison(total, bool(results.manifest.proposed_points)))
        lines = list(filter(None, [*lines, key_holder_total, describe_image_stages(trial)]))
        if lines and (path := results.directory / model / CARD_FILE).exists():
            write_atomic(path, replace_first_section(path.read_text(), TITLE, lines).encode())


def _describe_cost(cost: TotalPrivacy | None, trial: RecordedTrial) -> str:
    if not cost:
        return ""
    meaning = describe_epsilon(cost.epsilon, cost.delta, get_privacy_unit([trial.dataset]))
    return f"That is the figure to sign. {meaning}"


def _describe_comparison(total: TotalPrivacy, is_adaptive: bool) -> str:
    if is_adaptive and total.unprotected_count:
        return "Its settings came from trials that have no guarantee, so no ε holds."
    if is_adaptive:
        return f"Its settings came from other trials, so it costs {total.format_cost()}."
    text = (
        "Publishing it after comparing it with the study's other private trials costs up to "
        f"{total.format_cost()}. The ε below is for this model alone."
    )
    if total.unprotected_count:
        text += " No ε covers a choice that also reads the trials that have no guarantee."
    return text
