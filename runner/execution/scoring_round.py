"""Ask the owners to score the candidates of the trials that wait for them."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fairveil.runner.config.study import Trial
from fairveil.runner.execution.attempts import get_steps_directory
from fairveil.runner.storage.checkpoint import StudyCheckpoint
from fairveil.runner.storage.directory import SCORING_REQUEST_FILE
from fairveil.runner.storage.records import TrialStatus
from fairveil.tasks.multiparty.key_files import read_secret_bundle
from fairveil.tasks.multiparty.owner_scorer import CANDIDATES_FILE
from fairveil.tasks.multiparty.scoring_requests import write_scoring_request


def update_scoring_request(trials: Sequence[Trial], checkpoint: StudyCheckpoint) -> list[str]:
    """Write the scoring request for the waiting trials, and return the instructions for the user.

    If no trial is waiting, remove the answered request and return no instructions.
    """
    path, records = checkpoint.directory / SCORING_REQUEST_FILE, checkpoint.records
    waiting = [
        trial
        for trial in trials
        if trial.index in records and records[trial.index].status == TrialStatus.WAITING
    ]
    if not waiting:
        path.unlink(missing_ok=True)
        return []
    data = waiting[0].configuration.data
    assert data.secret_key
    contents = [
        (get_steps_directory(checkpoint.steps_root, trial.index) / CANDIDATES_FILE).read_bytes()
        for trial in waiting
    ]
    write_scoring_request(path, read_secret_bundle(data.secret_key).public_bundle.key_id, contents)
    directory = checkpoint.directory
    display_path = (
        directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory
    )
    last_step = (
        "Once `fairveil serve` is restarted with those files added, run this study again with"
        if data.cluster
        else "Then run this study again with 'data.scores=[OWNER.scores, ...]'"
    )
    return [
        f"{len(waiting)} trial(s) are trained, and {records[waiting[0].index].error}.",
        f"Send {display_path / SCORING_REQUEST_FILE} to each of them, who runs:",
        f"  fairveil score public.key TABLE {SCORING_REQUEST_FILE} --id COLUMN --index INDEX "
        "--out OWNER.scores",
        f"{last_step} --out {shlex.quote(str(display_path))}",
    ]
