"""An owner's encrypted file: write it, and read and validate its plaintext header.

The header has the digests of the key and the schema, and each block's size and part.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import chain, combinations
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from fairveil.core.errors import UserError
from fairveil.models.ckks.parameters import SLOT_COUNT
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.tasks.io.container import (
    Part,
    create_corruption_error,
    read_container,
    write_container,
)
from fairveil.tasks.io.limits import MAX_ROWS
from fairveil.tasks.multiparty.key_files import PublicKeyBundle

BlockSize = Annotated[int, Field(gt=0, le=SLOT_COUNT)]
AUDIT_COLUMN_SET = "audit"
TRAINING_CONTENTS = ("rows", "sums")


class BlockLayout(BaseModel, frozen=True, extra="forbid", validate_by_name=True):
    """The sizes and parts of a file's blocks.

    Files with the same `index_id` have the same people in the same order.
    """

    block_sizes: tuple[BlockSize, ...] = Field(alias="block_rows", min_length=1)
    block_parts: tuple[RowPart, ...] = ()  # empty if no row is held out
    index_id: str | None = None

    @property
    def row_count(self) -> int:
        return sum(self.block_sizes)

    @property
    def row_parts(self) -> list[RowPart]:
        """The parts that have rows, in the order of their blocks."""
        return list(dict.fromkeys(self.block_parts or ["training"]))

    def list_blocks(self, *parts: RowPart) -> list[int]:
        """List the indices of the blocks of these parts, or of all."""
        names = self.block_parts or ("training",) * len(self.block_sizes)
        return [index for index, name in enumerate(names) if name in parts or not parts]

    def count_rows(self, *parts: RowPart) -> int:
        return sum(self.block_sizes[index] for index in self.list_blocks(*parts))

    def get_slice(self, block: int) -> slice:
        """Return the range of the file's rows that are in `block`."""
        start = sum(self.block_sizes[:block])
        return slice(start, start + self.block_sizes[block])


class RowFile(BlockLayout, frozen=True):
    """The header of an owner's file.

    A field's alias is its stored key. Format 1 lacks the fields that have defaults.

    A file of scores has, for each of `column_sets` in turn, its held-out blocks. The blocks are
    followed by `moment_section_count` sections of moments for each of `row_parts`. A file of sums
    has those alone. A file of scores ends with the histograms of each column set in turn.
    """

    name: str
    digest: str
    key_id: str
    schema_digest: str = Field(alias="terms_digest")
    has_labels: bool = Field(alias="labelled")
    content: Literal["rows", "sums", "groups", "audit", "scores"] = "rows"
    has_groups: bool = True
    has_scores: bool = False  # whether an audit file has scores besides its decisions
    column_sets: tuple[str, ...] = ()
    has_null_rows: bool = False  # from format 3: `--groups` may have replaced rows by zeros
    table_digest: str = ""  # from format 3: equal if one owner encrypts one table again
    # From format 3: see `compute_people_keys`. A server with a limit never sends them.
    people_keys: tuple[str, ...] = ()
    # From format 3, in scores: the number of each column set's histograms, one for each candidate
    # if it has several, and the number of the trials that asked.
    histogram_counts: tuple[NonNegativeInt, ...] = ()
    trial_count: PositiveInt = 1
    moment_section_count: Annotated[int, Field(ge=0)] = 0  # from format 3: see `encrypt_moments`
    # From format 3, in rows to score: the start and stop index of each run of the table's rows that
    # are no records, and so are not in the file.
    omitted_ranges: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()

    @property
    def has_moments(self) -> bool:
        return self.moment_section_count > 0

    @property
    def part_count(self) -> int:
        """The number of the container's parts."""
        section_count = self.moment_section_count * len(self.row_parts) + sum(self.histogram_counts)
        return len(self.list_stored_blocks()) + section_count

    @property
    def table_row_count(self) -> int:
        """The number of the table's rows, including those in `omitted_ranges`."""
        return self.row_count + sum(stop - start for start, stop in self.omitted_ranges)

    def list_table_indices(self) -> np.ndarray:
        """List the index in the owner's table of each row to score."""
        is_record = np.ones(self.table_row_count, bool)
        for start, stop in self.omitted_ranges:
            is_record[start:stop] = False
        return np.flatnonzero(is_record)

    def list_stored_blocks(self) -> list[tuple[str, int]]:
        """List the column set and the index of each block that the file holds."""
        if self.content == "sums":
            return []
        if self.content == "scores":
            blocks = self.list_blocks("validation", "test")
            return [(name, block) for name in self.column_sets for block in blocks]
        column_set = AUDIT_COLUMN_SET if self.content == "audit" else ""
        return [(column_set, block) for block in self.list_blocks()]

    def list_histograms(self) -> list[tuple[str, int]]:
        """List the column set and the candidate of each histogram that the file holds."""
        pairs = zip(self.column_sets, self.histogram_counts, strict=False)
        return [(name, candidate) for name, count in pairs for candidate in range(count)]

    def describe(self) -> str:
        subject = "decisions" if self.content == "audit" else self.content
        scope = (
            "for an index of" if self.index_id and self.content not in TRAINING_CONTENTS else "of"
        )
        return (
            f"{self.name}: encrypted {subject} {scope} {self.row_count:,} people, "
            f"digest {self.digest[:16]}"
        )


def create_row_file(
    public_bundle: PublicKeyBundle, layout: BlockLayout, *, has_labels: bool = True, **fields: Any
) -> RowFile:
    """Return the header of a file to write. `fields` are those of `RowFile` that have defaults."""
    return RowFile(
        name="",
        digest="",
        key_id=public_bundle.key_id,
        terms_digest=public_bundle.schema_digest,
        labelled=has_labels,
        **layout.model_dump(include=set(BlockLayout.model_fields)),
        **fields,
    )


def write_row_file(
    path: Path, file: RowFile, parts: Iterable[bytes], *, overwrite: bool = False
) -> None:
    header = file.model_dump(mode="json", by_alias=True, exclude={"name", "digest"})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_container(path, "encrypted-rows", header, parts, overwrite=overwrite)


def read_row_file(path: Path, *, verify: bool = True) -> tuple[RowFile, list[Part]]:
    """Read a file's header and locate its parts. Without `verify`, each is checked when read."""
    container = read_container(path, "encrypted-rows", verify=verify)
    try:
        file = RowFile(name=str(path), digest=container.digest, **container.header)
    except (ValidationError, TypeError):
        raise create_corruption_error(path) from None
    is_consistent = len(file.block_parts) in (0, len(file.block_sizes))
    is_consistent &= len(file.histogram_counts) in (0, len(file.column_sets))
    is_consistent &= file.content != "sums" or (file.has_moments and file.has_groups)
    if edges := list(chain.from_iterable(file.omitted_ranges)):
        is_consistent &= edges == sorted(edges) and edges[-1] <= file.table_row_count <= MAX_ROWS
    if not is_consistent or len(container.parts) != file.part_count:
        raise create_corruption_error(path)
    return file, container.parts


def compute_fingerprint(files: Sequence[RowFile]) -> str:
    """Return a digest of those `files` that training reads."""
    digests = (file.digest for file in files if file.content in (*TRAINING_CONTENTS, "groups"))
    return sha256("".join(digests).encode()).hexdigest()


def validate_row_files(
    files: Sequence[RowFile], public_bundle: PublicKeyBundle, *, needs_labels: bool
) -> None:
    """Raise `UserError` unless `files` can be used together under `public_bundle`.

    They must have its key and schema, count no person twice, and include the groups of every index.
    With `needs_labels`, files of rows to score are refused.
    """
    hint = (
        f"Have its owner encrypt it again, with the public key that goes with {public_bundle.path}."
    )
    names_by_digest: dict[str, str] = {}
    for file in files:
        if file.key_id != public_bundle.key_id:
            raise UserError(f"{file.name} is encrypted under another key. {hint}")
        if file.schema_digest != public_bundle.schema_digest:
            raise UserError(f"{file.name} is encoded by another schema. {hint}")
        if needs_labels and not file.has_labels:
            raise UserError(f"{file.name} has no labels. Encrypt it again without --to-score.")
        if file.digest in names_by_digest:
            raise UserError(
                f"{file.name} is the same file as {names_by_digest[file.digest]}, so its rows "
                "would count twice. Give it once."
            )
        names_by_digest[file.digest] = file.name
    for file, other in combinations(files, 2):
        is_same_table = file.table_digest and file.table_digest == other.table_digest
        contents = {file.content, other.content}
        if is_same_table and (contents <= set(TRAINING_CONTENTS) or contents == {"audit"}):
            raise UserError(
                f"{file.name} and {other.name} were encrypted from the same table, so its people "
                "would count twice. Give one of them."
            )
    for file in files:
        if file.index_id:
            same_index = (other for other in files if other.index_id == file.index_id)
            _validate_partners(file, [other for other in same_index if other != file])


def _validate_partners(file: RowFile, partners: list[RowFile]) -> None:
    """Validate `file` against `partners`, the other files that have its index."""
    for other in partners:
        is_repeated = other.content == file.content != "scores"
        if is_repeated or {file.content, other.content} == set(TRAINING_CONTENTS):
            raise UserError(
                f"{file.name} and {other.name} hold the {file.content} of the same index, so its "
                "people would count twice. Give one of them."
            )
        if (other.block_sizes, other.block_parts) != (file.block_sizes, file.block_parts):
            raise create_corruption_error(Path(other.name))
    contents = {other.content for other in partners}
    if not file.has_groups and "groups" not in contents:
        raise UserError(
            f"{file.name} has no groups, and no other file has those of its index. Add the file "
            "that the attribute owner encrypted with that index, and not with an earlier one."
        )
    if file.content == "groups" and all(other.has_groups for other in partners):
        problem = f"{partners[0].name} has its own" if partners else "no other file has that index"
        raise UserError(
            f"{file.name} holds the groups of an index, but {problem}. Add the file that the "
            "feature owner wrote with that index, or leave this one out."
        )
    if file.content == "scores" and contents.isdisjoint(TRAINING_CONTENTS):
        raise UserError(f"{file.name} scores the people of another index. Leave it out.")
