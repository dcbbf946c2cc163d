"""Add to each model's card the privacy totals, which depend on the whole study."""

from fairveil.core.system.atomic import write_atomic
from fairveil.runner.analysis.privacy import TotalPrivacy
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.storage.directory import get_model_path
from fairveil.tasks.artifacts.model_card import CARD_FILE, format_section

TITLE = "Publishing this model"


def update_model_cards(results: StudyResults) -> None:
    total, key_holder_total = results.total_privacy, results.describe_key_holder_cost()
    if not (total or key_holder_total):
        return
    recommended = {
        recommendation.model: recommendation.privacy
        for recommendation in list_recommendations(results)
    }
    for trial, _ in results.finished:
        model, lines = get_model_path(trial.index), []
        if total and trial.configuration.privacy.covers_model:
            is_adaptive = bool(results.manifest.proposed_points)
            lines.append(recommended.get(model) or _describe_comparison(total, is_adaptive))
        if key_holder_total:
            lines.append(key_holder_total)
        if lines and (path := results.directory / model / CARD_FILE).exists():
            card = path.read_text().partition("\n" + format_section(TITLE, []))[0]
            write_atomic(path, f"{card}\n{format_section(TITLE, lines)}".encode())


def _describe_comparison(total: TotalPrivacy, is_adaptive: bool) -> str:
    if is_adaptive and total.unprotected_count:
        return "Its settings came from trials that have no guarantee, so no ε holds."
    if is_adaptive:
        return f"Its settings came from other trials, so it costs {total.format_cost()}."
    text = (
        "The ε above is for this model alone. Publishing it after comparing it with the study's "
        f"other private trials costs up to {total.format_cost()}."
    )
    if total.unprotected_count:
        text += " No ε covers a choice that also reads the trials that have no guarantee."
    return text
