"""The owners' files on the machine that stores them, with each block joined to its groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Self

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.tasks.io.container import Part
from fairveil.tasks.io.stored_blocks import StoredBlock
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.row_files import RowFile, read_row_file, validate_row_files


@dataclass(frozen=True)
class OwnerFiles:
    """The headers of validated files, and the locations of their parts."""

    files: list[RowFile]
    parts: dict[str, list[Part]]  # by the file's digest

    @classmethod
    def read(
        cls, paths: Sequence[Path], public_bundle: PublicKeyBundle, *, verify: bool = True
    ) -> Self:
        pairs = [read_row_file(path, verify=verify) for path in paths]
        files = [file for file, _ in pairs]
        validate_row_files(files, public_bundle, needs_labels=True)
        return cls(files, {file.digest: parts for file, parts in pairs})

    def find_files(self, digests: Sequence[str]) -> list[RowFile]:
        """Return the files with `digests`, which must be known and distinct."""
        files = [file for file in self.files if file.digest in digests]
        if len(files) != len(digests):
            reason = "it names an unknown file, or one file twice"
            raise MalformedDataError.describe("the request", reason)
        return files

    def find_groups(self, file: RowFile) -> RowFile:
        """Return the attribute owner's file for the index of `file`, which has no groups."""
        return next(f for f in self.files if f.index_id == file.index_id and f.content == "groups")

    def list_training_blocks(self, parts: Sequence[RowPart]) -> list[StoredBlock]:
        rows = (file for file in self.files if file.content == "rows")
        return [block for file in rows for block in self.list_blocks(file, "", parts)]

    def list_blocks(
        self, file: RowFile, column_set: str, parts: Sequence[RowPart]
    ) -> list[StoredBlock]:
        """List the blocks of `file` that are in `parts`, or in any part if there are none."""
        groups = None if file.has_groups else self.parts[self.find_groups(file).digest]
        selected = set(file.list_blocks(*parts))
        stored = zip(file.list_stored_blocks(), self.parts[file.digest], strict=False)
        return [
            StoredBlock(part, groups[block] if groups else None)
            for (name, block), part in stored
            if name == column_set and block in selected
        ]

    def find_histogram(self, file: RowFile, column_set: str, candidate: int) -> Part:
        """Locate the histogram of a candidate's scores on the test rows of `file`."""
        if (column_set, candidate) not in (histograms := file.list_histograms()):
            reason = f"{file.name} has no histogram for that candidate"
            raise MalformedDataError.describe("the request", reason)
        return self.parts[file.digest][histograms.index((column_set, candidate)) - len(histograms)]

    def list_moment_sections(self, file: RowFile, parts: Sequence[RowPart]) -> list[list[Part]]:
        """List the sections of moments in `file` for each of `parts`, or else for every part."""
        stored = self.parts[file.digest][len(file.list_stored_blocks()) :]
        by_part = zip(file.row_parts, batched(stored, file.moment_section_count), strict=True)
        return [list(sections) for part, sections in by_part if part in parts or not parts]
