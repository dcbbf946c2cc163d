"""A running study's state in its output directory, so that the same command resumes or extends it.

The state consists of the records and `.unfinished/`. That directory holds the steps of encrypted
fits and the schemas, which are noised releases if a trial has an ε. Only the user who owns it can
open it, and it is removed once every trial is terminal.
"""

import hmac
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import write_atomic
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.privacy.cluster_noise import record_exact_decryption
from fairveil.runner.config.study import Study
from fairveil.runner.storage.directory import (
    NOISE_LOG_FILE,
    UNFINISHED_DIRECTORY,
    clear_outputs,
    get_default_directory,
    get_model_path,
    has_study,
    validate_output_directory,
)
from fairveil.runner.storage.extension import find_conflict
from fairveil.runner.storage.fingerprint_key import load_fingerprint_key
from fairveil.runner.storage.model_flavor import save_model
from fairveil.runner.storage.record_store import DirectoryLockedError, RecordStore
from fairveil.runner.storage.records import StudyManifest, TrialRecord, TrialStatus
from fairveil.tasks.config import DataConfig

Fingerprinter = Callable[[DataConfig], str]


class StudyCheckpoint:
    """The stored state of a study in its output directory.

    The files of a stored study are not replaced until `save_manifest` is called.
    """

    manifest: StudyManifest

    def __init__(
        self, directory: Path, study: Study, overwrite: bool, compute_fingerprint: Fingerprinter
    ) -> None:
        """Load the study in `directory`, if it is resumed, and give `study` its trial indices.

        Raises:
            UserError: If `overwrite` is false and `study` does not extend the stored study.
        """
        validate_output_directory(directory, overwrite)
        self.directory, self._store = directory.resolve(), RecordStore(directory.resolve())
        self.steps_root = self.directory / UNFINISHED_DIRECTORY
        self.is_resumed = has_study(directory) and not overwrite
        self.study_id, self._is_keyed = (
            uuid.uuid4().hex,
            DisclosurePolicy(study.privacy).protects_people,
        )
        self.overwritten_study_id: str | None = None
        self.records: dict[int, TrialRecord] = {}
        self.attempt_counts: dict[int, int] = {}
        self.schemas: dict[str, Schema] = {}
        self._extensions: dict[int, int] = {}  # each stored trial's extension number, by index
        self._needs_clearing = not self.is_resumed
        if self.is_resumed:
            self._resume(study, compute_fingerprint)
        else:
            with suppress(UserError):
                overwritten = self._store.read_manifest()
                self.overwritten_study_id = overwritten.study_id
                # Format 2 noted exact decryptions only in the manifest, which will be deleted.
                if overwritten.format == 2 and overwritten.has_exact_decryptions:
                    record_exact_decryption(self.directory / NOISE_LOG_FILE)

    @property
    def fingerprint_key_id(self) -> str | None:
        return self.protect_fingerprint("")[:16] if self._is_keyed else None

    def protect_fingerprint(self, fingerprint: str) -> str:
        """Return the HMAC of `fingerprint` if the study has an ε, or else `fingerprint` itself."""
        if not self._is_keyed:
            return fingerprint
        return hmac.new(
            self._fingerprint_key, (self.study_id + fingerprint).encode(), "sha256"
        ).hexdigest()

    def get_extension(self, trial_index: int) -> int:
        """Return how often the study had been extended when it gained the trial `trial_index`."""
        if trial_index in self._extensions:
            return self._extensions[trial_index]
        return max(self._extensions.values(), default=-1) + 1

    def is_terminal(self, trial_index: int) -> bool:
        return trial_index in self.records and self.records[trial_index].is_terminal

    def save_manifest(self, manifest: StudyManifest) -> None:
        if self._needs_clearing:
            clear_outputs(self.directory)
            self._needs_clearing = False
        self.steps_root.mkdir(mode=0o700, exist_ok=True)
        self._store.write_manifest(manifest)
        self.manifest = manifest
        for key, schema in self.schemas.items():
            if not (path := self.steps_root / f"schema-{key}.json").exists():
                write_atomic(path, schema.model_dump_json().encode())

    def record_attempt(self, trial_index: int) -> None:
        """Count a new attempt of a trial. A trial that waited for scores continues its attempt."""
        if trial_index in self.records and self.records[trial_index].status == TrialStatus.WAITING:
            return  # it replays all that it has released, however often it is resumed
        attempt_count = self.attempt_counts.get(trial_index, 0) + 1
        self._store.write_attempt_count(trial_index, attempt_count)
        self.attempt_counts[trial_index] = attempt_count

    def save_result(
        self, trial_index: int, record: TrialRecord, model_files: dict[str, bytes]
    ) -> None:
        if model_files:
            save_model(model_files, self.directory / get_model_path(trial_index))
        self._store.write_record(trial_index, record)
        self.records[trial_index] = record

    def finish_study(self) -> None:
        """Move the schemas to the records and remove `.unfinished/`, if every trial is terminal.

        Each schema has then been charged to a trial, so the study's total ε covers it.
        """
        if all(self.is_terminal(entry.index) for entry in self.manifest.trials):
            for path in self.steps_root.glob("schema-*.json"):
                path.replace(self.directory / "records" / path.name)
            shutil.rmtree(self.steps_root, ignore_errors=True)

    @cached_property
    def _fingerprint_key(self) -> bytes:
        return load_fingerprint_key()

    def _resume(self, study: Study, compute_fingerprint: Fingerprinter) -> None:
        stored = self._store.read_manifest()
        self.study_id, self._is_keyed = stored.study_id, stored.fingerprint_key_id is not None
        self.records, self.attempt_counts = self._store.read_trials(stored)
        finished_keys = {
            entry.configuration
            for entry in stored.trials
            if entry.index in self.records and self.records[entry.index].output
        }
        if stored.fingerprint_key_id != self.fingerprint_key_id:
            conflict: str | None = (
                "it has a method.epsilon, so only the user and machine that started it can verify "
                "its data"
            )
        else:
            conflict = find_conflict(
                stored,
                study,
                finished_keys,
                lambda data: self.protect_fingerprint(compute_fingerprint(data)),
            )
        self._extensions = {entry.index: entry.extension for entry in stored.trials}
        is_interrupted = not all(map(self.is_terminal, self.attempt_counts))
        if self._is_keyed and is_interrupted and not self.steps_root.exists():
            conflict = (
                f"it lacks {UNFINISHED_DIRECTORY}, so its noised releases would be made twice"
            )
        if conflict:
            raise UserError(
                f"{self.directory} holds a study that this one does not extend: {conflict}. Undo "
                "the change, choose another --out, or add --overwrite."
            )
        study.restore_trials(
            stored.proposed_points,
            {(entry.configuration, entry.repeat): entry.index for entry in stored.trials},
        )
        for path in (
            *self.directory.glob("records/schema-*.json"),
            *self.steps_root.glob("schema-*.json"),
        ):
            self.schemas[path.stem.removeprefix("schema-")] = Schema.model_validate_json(
                path.read_bytes()
            )


@contextmanager
def open_checkpoint(
    study: Study, directory: Path | None, overwrite: bool, compute_fingerprint: Fingerprinter
) -> Iterator[StudyCheckpoint]:
    """Lock an output directory, and yield the checkpoint of `study` in it.

    If `directory` is None, use the latest unfinished directory of this study, or else a new one.
    """
    for candidate in [directory] if directory else _list_default_directories(study, overwrite):
        with ExitStack() as stack:
            is_new = not candidate.exists()
            candidate.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(RecordStore(candidate).lock())
                if is_new:
                    stack.callback(_remove_if_unused, candidate)
                checkpoint = StudyCheckpoint(candidate, study, overwrite, compute_fingerprint)
            except UserError as error:
                if directory or (is_new and not isinstance(error, DirectoryLockedError)):
                    raise
                continue
            yield checkpoint
            return


def _list_default_directories(study: Study, overwrite: bool) -> Iterator[Path]:
    new = get_default_directory(study.file.name)
    for marker in (
        [] if overwrite else sorted(new.parent.glob(f"*/{UNFINISHED_DIRECTORY}"), reverse=True)
    ):
        with suppress(UserError):
            if RecordStore(marker.parent).read_manifest().study_yaml == study.to_yaml():
                yield marker.parent
    numbered = (new.with_name(f"{new.name}-{number}") if number > 1 else new for number in count(1))
    yield from (candidate for candidate in numbered if not candidate.exists())


def _remove_if_unused(directory: Path) -> None:
    if [path.name for path in directory.iterdir()] == [".lock"]:
        shutil.rmtree(directory)
