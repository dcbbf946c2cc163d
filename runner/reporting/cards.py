"""Add to each private model's card what publishing it costs, which the whole study decides."""

from fairveil.models.system.atomic import write_atomic
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.storage.directory import get_model_path
from fairveil.tasks.artifacts.model_card import CARD_FILE, format_section

TITLE = "Publishing this model"


def update_model_cards(results: StudyResults) -> None:
    if not (total := results.total_privacy):
        return
    recommended = {each.model: each.privacy for each in list_recommendations(results)}
    otherwise = (
        "The ε above is for this model alone. Publishing it after comparing it with the study's "
        f"other private trials costs up to {total.format_cost()}."
    )
    if total.unprotected_count:
        otherwise += " No ε covers a choice that also reads the trials that have no guarantee."
    if results.manifest.proposed_points:
        otherwise = f"Its settings came from other trials, so it costs {total.format_cost()}."
        if total.unprotected_count:
            otherwise = "Its settings came from trials that have no guarantee, so no ε holds."
    for trial, _ in results.finished:
        model = get_model_path(trial.index)
        if (
            trial.configuration.tags.is_private
            and (path := results.directory / model / CARD_FILE).exists()
        ):
            card = path.read_text().partition("\n" + format_section(TITLE, []))[0]
            section = format_section(TITLE, [recommended.get(model, otherwise)])
            write_atomic(path, f"{card}\n{section}".encode())
