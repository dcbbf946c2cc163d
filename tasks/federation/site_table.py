"""A site's table: what the site publishes about it, and its rows in the sites' common form."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.columns import find_columns
from fairveil.core.parsing.copies import validate_copies
from fairveil.core.parsing.options import DEFAULT_OPTIONS, ParserOptions
from fairveil.core.parsing.values import normalize_label
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.preprocessing.schema import Schema
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.datasets.source import DatasetSource
from fairveil.tasks.federation.classes import AgreedClasses, unite_names
from fairveil.tasks.federation.messages import Roster, SiteDescription
from fairveil.tasks.splits.partition import PART_NAMES, Partition, draw_partition
from fairveil.tasks.splits.roles import MIN_GROUP_SIZE
from fairveil.tasks.splits.table import LabeledTable, extract_labels_and_groups
from fairveil.tasks.splits.targets import validate_class_count

SPLIT_NAMES = PART_NAMES[:3]


@dataclass(frozen=True)
class TableSettings:
    """The settings of a table that its site chooses, since the site's guarantee depends on them."""

    path: Path
    parser_options: ParserOptions = DEFAULT_OPTIONS
    subject_id: str | None = None
    copies: bool | None = None


@dataclass(frozen=True, eq=False)
class SiteTable:
    """A site's rows as its file has them. `data` has the study's keys and the site's own."""

    source: DatasetSource
    data: DataConfig
    policy: DisclosurePolicy

    @classmethod
    def read(cls, settings: TableSettings, data: DataConfig, policy: DisclosurePolicy) -> Self:
        """Read a site's file for a study whose `data` section the host wrote."""
        if not settings.path.exists():
            raise UserError(f"{settings.path}: no such file.")
        own = settings.parser_options.model_dump(exclude_defaults=True) | {
            "path": settings.path,
            "subject_id": tuple(filter(None, [settings.subject_id])),
            "copies": settings.copies,
        }
        data = data.model_copy(update=own)
        # The reader takes the row that has the study's column names as the header, and the header
        # is published. So it must not get names by which the host could choose a person's row.
        source = load_source(data.model_copy(update={"target": None, "sensitive": None}))
        dropped = set(map(normalize_label, data.drop)) - set(map(normalize_label, data.subject_id))
        used = [name for name in source.table if normalize_label(name) not in dropped]
        # A file's own types must not make one site read a column differently from the others.
        source = replace(source, table=source.table[used], nominal=())
        return cls(source, data.model_copy(update={"drop": ()}), policy)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that the study may read. An identifier is not among them."""
        table = self.source.table
        subject_columns = find_columns(table.columns, self.data.subject_id, "--subject-id")
        return tuple(name for name in table if name not in subject_columns)

    def describe(self, public_key: bytes) -> tuple[SiteDescription, LabeledTable]:
        """Return what the site publishes, and the rows as the study would read them here alone.

        Raises:
            UserError: If the table does not fit the study.
        """
        table, data, name = self.source.table, self.data, self.source.name
        labeled = _label_rows(self.source, data, AgreedClasses.observe(table, data, name, 1))
        _validate_rows(labeled, data)
        is_counted = labeled.file_rows.representatives == np.arange(len(table))  # once per person
        if data.copies:
            is_counted &= ~table.duplicated().to_numpy()
        published = AgreedClasses.observe(table[is_counted], data, name, MIN_GROUP_SIZE)
        row_counts = draw_partition(labeled, data, 0, self.policy).count_split_rows()
        if not all(row_counts):
            raise UserError(f"{name} has too few rows to train, validate and test on.")
        description = SiteDescription(
            public_key=public_key,
            row_counts=row_counts,
            columns=self.columns,
            labels=published.labels,
            groups=published.groups,
            has_subjects=labeled.metadata.has_subjects,
            has_null_rows=bool(data.copies),
        )
        return description, labeled

    def align(self, roster: Roster) -> LabeledTable:
        """Return the rows with the columns, labels and groups on which the `roster` agrees.

        A row whose label or group no site has named becomes a null row. Refusing it would let a
        host test for that row by offering rosters.

        Raises:
            UserError: If the table lacks a column, or the roster's names give no valid study.
        """
        sites, table, name = list(roster.sites.values()), self.source.table, self.source.name
        columns, own = list_shared_columns(roster), set(map(normalize_label, self.columns))
        if missing := [column for column in columns if normalize_label(column) not in own]:
            raise UserError(
                f"{name} lacks {format_names(missing)}, which at least half of the sites have. Add "
                "each column, even if it is empty, or have the host list it in data.drop."
            )
        if len({len(site.groups) for site in sites}) > 1:
            raise UserError("the roster's sites disagree on the number of sensitive attributes.")
        selected = [*columns, *self.data.subject_id]
        table = table[find_columns(table.columns, selected, name)].set_axis(selected, axis=1)
        classes = AgreedClasses(
            self.data,
            unite_names([site.labels for site in sites]),
            tuple(map(unite_names, zip(*(site.groups for site in sites), strict=True))),
        )
        if self.data.task == "binary" and len(classes.labels) > 2:
            raise UserError(
                f"the sites have the labels {format_names(classes.labels)}. Spell them alike, or "
                "have the host list the positive ones in brackets in data.positive."
            )
        # `describe` has looked for copies. A search among fewer rows could refuse the table.
        data = self.data.model_copy(update={"copies": bool(self.data.copies)})
        labeled = _label_rows(replace(self.source, table=table), data, classes)
        if classes.labels or any(classes.groups) or self.data.task == "multiclass":
            labeled = replace(labeled, file_rows=replace(labeled.file_rows, has_filter=True))
        if self.data.task == "multiclass":
            validate_class_count(labeled.metadata.label_names, self.data.target, "the sites")
        if len(names := labeled.metadata.group_names) < 2:
            raise UserError(
                f"all sites have only the group {format_names(names)}. A study needs two."
            )
        return labeled

    def partition(self, table: LabeledTable, seed: int, roster: Roster) -> Partition:
        """Split the rows that `align` returned, and count the other sites' rows in each part."""
        partition = draw_partition(table, self.data, seed, self.policy)
        sites = roster.sites.values()
        totals = np.sum([site.row_counts for site in sites], axis=0)
        remote_counts = (totals - partition.count_split_rows()).tolist()
        masks = partition.inclusion_masks
        if any(site.has_null_rows for site in sites):  # every site must then release its count
            masks = masks or {n: np.ones(partition.count_rows(n), bool) for n in SPLIT_NAMES}
        return replace(
            partition,
            inclusion_masks=masks,
            remote_counts=dict(zip(SPLIT_NAMES, remote_counts, strict=True)),
        )


def _label_rows(source: DatasetSource, data: DataConfig, classes: AgreedClasses) -> LabeledTable:
    return extract_labels_and_groups(source, data, classes.name_groups(source.table, source.name))


def _validate_rows(table: LabeledTable, data: DataConfig) -> None:
    """Raise `UserError` if the values in `table` do not fit the study.

    This is the only such check. After the site has joined, a refusal would tell the host about its
    rows.
    """
    name = table.metadata.name
    if not len(table):
        raise UserError(
            f"{name}: the study leaves none of its rows. Compare them with data.groups."
        )
    if isinstance(data.positive, tuple) and not table.labels.any():
        raise UserError(
            f"{name}: no row has the label {table.metadata.label_names[1]!r}. Spell the positive "
            "label as the study does."
        )
    if table.copies and table.copies.is_inferred:
        hint = "Add --copies or --no-copies, or name the person's column in --subject-id."
        validate_copies(table.copies.record_ids, name, hint)
    Schema(columns=tuple(table.hints.declared)).validate_table(table.inputs, name)


def list_shared_columns(roster: Roster) -> list[str]:
    """List the columns that at least half of the sites have, as the first such site spells them."""
    names = [name for site in roster.sites.values() for name in site.columns]
    counts, spellings = Counter(map(normalize_label, names)), dict[str, str]()
    for name in names:
        spellings.setdefault(normalize_label(name), name)
    return [name for form, name in spellings.items() if 2 * counts[form] >= len(roster.sites)]
