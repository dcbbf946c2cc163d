"""Read and write the records of an output directory. Every write is atomic.

records/study.json             the `StudyManifest`
records/trial-0007.json        a `TrialRecord`, written after the trial's model
records/trial-0007.attempts    how often the trial has started
records/cluster-noise.jsonl    each draw of noise that the key holder has requested
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import remove_abandoned_files, write_atomic
from fairveil.runner.storage.directory import MANIFEST_FILE, STUDY_FILE
from fairveil.runner.storage.records import FORMAT_VERSION, StudyManifest, TrialRecord


class DirectoryLockedError(UserError):
    """Another process is writing to the output directory."""


@dataclass(frozen=True)
class RecordStore:
    directory: Path

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory, and remove the temporary files that killed commands left in it."""
        try:
            acquired_lock = FileLock(self.directory / ".lock").acquire(blocking=False)
        except Timeout:
            raise DirectoryLockedError(
                f"another study is running in {self.directory}. Wait, or choose another --out."
            ) from None
        with acquired_lock:
            for pattern in ("records/", "figures/", "models/trial-*/"):
                for subdirectory in self.directory.glob(pattern):
                    remove_abandoned_files(subdirectory)
            yield

    def read_manifest(self) -> StudyManifest:
        path = self.directory / MANIFEST_FILE
        if not path.exists():
            is_format_1 = (self.directory / STUDY_FILE).exists()
            reason = (
                "was written by fairveil 0.1, which kept no trial records"
                if is_format_1
                else "holds no study"
            )
            raise UserError(f"{self.directory} {reason}, so its outputs cannot be rebuilt.")
        with _report_corruption(path):
            content = path.read_bytes()
            if json.loads(content)["format"] > FORMAT_VERSION:
                raise UserError(
                    f"{self.directory} was written by a newer fairveil. Upgrade to read it."
                )
            return StudyManifest.model_validate_json(content)

    def read_trials(self, manifest: StudyManifest) -> tuple[dict[int, TrialRecord], dict[int, int]]:
        """Read the stored records and attempt counts, as two mappings by trial index."""
        records, attempt_counts = {}, {}
        for index in (entry.index for entry in manifest.trials):
            if (path := self._get_path(index, "json")).exists():
                with _report_corruption(path):
                    records[index] = TrialRecord.model_validate_json(path.read_bytes())
            if (path := self._get_path(index, "attempts")).exists():
                with _report_corruption(path):
                    attempt_counts[index] = int(path.read_bytes())
        return records, attempt_counts

    def write_manifest(self, manifest: StudyManifest) -> None:
        (self.directory / MANIFEST_FILE).parent.mkdir(exist_ok=True)
        write_atomic(self.directory / MANIFEST_FILE, manifest.model_dump_json(indent=1).encode())
        write_atomic(self.directory / STUDY_FILE, manifest.study_yaml.encode())

    def write_record(self, index: int, record: TrialRecord) -> None:
        write_atomic(self._get_path(index, "json"), record.model_dump_json().encode())

    def write_attempt_count(self, index: int, attempt_count: int) -> None:
        write_atomic(self._get_path(index, "attempts"), b"%d\n" % attempt_count)

    def _get_path(self, index: int, suffix: str) -> Path:
        return self.directory / "records" / f"trial-{index:04d}.{suffix}"


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ValueError, LookupError, TypeError, EOFError:
        raise UserError(
            f"{path} is corrupt. Restore it, or run the study with --overwrite."
        ) from None
