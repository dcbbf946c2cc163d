"""Encrypt an owner's file: of rows, of groups, of decisions to audit, or of scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fairveil.core.errors import UserError
from fairveil.core.system.progress import create_progress_bar
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.moment_sums import encrypt_moments, encrypt_section
from fairveil.models.ckks.owner import (
    encrypt_counted_columns,
    encrypt_groups,
    encrypt_rows,
    validate_rows,
)
from fairveil.models.ckks.parameters import SUM_LEVEL
from fairveil.models.data import EncodedDataset
from fairveil.models.encrypted.config import MIN_BATCH_SIZE
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.models.quadratic.aggregator import PlaintextAggregator, create_plaintext_aggregator
from fairveil.tasks.multiparty.counted_columns import count_score_bins, encode_columns
from fairveil.tasks.multiparty.index_files import PersonIndex
from fairveil.tasks.multiparty.owner_table import OwnerTable, RowOrder
from fairveil.tasks.multiparty.row_files import create_row_file, read_row_file, write_row_file
from fairveil.tasks.multiparty.scoring_requests import CandidateModels, ScoringRequest
from fairveil.tasks.splits.extra_columns import OutputColumns
from fairveil.tasks.splits.roles import evaluate_expression


class OutputFile(NamedTuple):
    path: Path
    overwrite: bool


@dataclass(frozen=True)
class OwnerWriter:
    """Encrypts the rows of `table` in `order`, and writes them to `output`.

    With `as_is`, a method accepts input columns that `OwnerTable.validate_inputs` would refuse.
    """

    table: OwnerTable
    order: RowOrder
    output: OutputFile

    def encrypt_training_rows(self, *, as_is: bool) -> None:
        """Write the rows, followed by their moments."""
        rows = self._encode_training_rows(as_is=as_is)
        blocks = encrypt_rows(rows, self.table.public_bundle.public_key.create_encryptor())
        self._write_with_moments(blocks, rows, content="rows")

    def encrypt_sums(self, *, as_is: bool) -> None:
        """Write the rows' moments alone, which serve a fit that takes no gradient step."""
        if not self._includes_groups:
            raise UserError(
                f"{self.table.source} has no groups, so the cluster needs its rows to sum them by "
                "the attribute owner's groups. Leave out --sums-only."
            )
        rows = self._encode_training_rows(as_is=as_is)
        validate_rows(rows.x)
        self._write_with_moments([], rows, content="sums")

    def encrypt_rows_to_score(self, is_record: np.ndarray, *, as_is: bool) -> None:
        """Write the rows' features, with label 0 and group 0 for every row.

        `is_record` has an entry for each row of the owner's file, which is true if `table` has that
        row.
        """
        zeros = np.zeros(len(self.table.rows), int)
        rows = self._encode_rows(zeros, zeros, as_is=as_is)
        blocks = encrypt_rows(rows, self.table.public_bundle.public_key.create_encryptor())
        edges = np.flatnonzero(np.diff(is_record, prepend=True, append=True))
        self._write(blocks, has_labels=False, omitted_ranges=edges.reshape(-1, 2).tolist())

    def encrypt_groups(self) -> None:
        """Write a slot for every person in the index, so that the file hides who has a group."""
        names = self.table.public_bundle.schema.groups
        groups = self.table.encode_slot_groups(self.order)
        sizes = np.bincount(groups, minlength=len(names) + 1)
        if sizes[:-1].sum() < MIN_BATCH_SIZE:
            raise UserError(
                f"{self.table.source}: only {sizes[:-1].sum()} of the index's people have a group, "
                f"and an overlap under {MIN_BATCH_SIZE} is too small to measure."
            )
        pairs = zip([*map(repr, names), "no group"], sizes, strict=True)
        self.table.log(
            f"In the index: {', '.join(f'{size:,} with {name}' for name, size in pairs)}."
        )
        layout = self.order.layout
        encrypt = self.table.public_bundle.public_key.create_encryptor()
        blocks = (
            Block(
                features=[],
                indicators=encrypt_groups(groups[layout.get_slice(block)], len(names), encrypt),
            ).to_bytes()
            for block in layout.list_blocks()
        )
        self._write(blocks, content="groups")

    def encrypt_audit(self, outputs: OutputColumns) -> None:
        """Write the decisions in `outputs`, and its binned scores if they are probabilities."""
        schema = self.table.public_bundle.schema
        target = evaluate_expression(self.table.rows, schema.target, self.table.source)
        decisions, scores = outputs.read(
            self.table.rows, self.table.source, schema.labels, target, self.table.labels
        )
        if rule := outputs.describe_rule(scores):
            self.table.log(rule)
        if scores is not None and (is_outside := (scores < 0) | (scores > 1)).any():
            if is_outside.mean() < 0.5:  # the file's header must not show that one row is outside
                raise UserError(
                    f"{self.table.source}: {outputs.score!r} is outside [0, 1] in only "
                    f"{is_outside.sum():,} row(s). Correct them, or give decisions in --prediction."
                )
            self.table.log(
                f"{outputs.score!r} is not a probability, so only the decisions are encrypted."
            )
            scores = None

        def get_columns(rows: np.ndarray) -> np.ndarray:
            return encode_columns(decisions[None, rows], None if scores is None else scores[rows])

        blocks = self._encrypt_counted_blocks(self.order.layout.list_blocks(), [get_columns])
        self._write_counted(blocks, content="audit", has_scores=scores is not None)

    def encrypt_scores(self, request: ScoringRequest, index: PersonIndex) -> None:
        """Write each candidate's decisions on the held-out rows, and its scores on the test rows.

        If a trial has one candidate, its score bins are columns, which the cluster counts by group.
        Several candidates would need too many columns, so each has one histogram over all groups.
        """
        if not (held_out := self.order.layout.list_blocks("validation", "test")):
            raise UserError(
                "--index has no held-out rows. Give the index that `encrypt` wrote with your rows."
            )
        start = self.order.layout.count_rows("training")
        rows = np.sort(self.order.rows[start:][~index.is_null[start:]])
        if missing_count := np.count_nonzero(rows < 0):
            raise UserError(
                f"{self.table.source} lacks {missing_count:,} of the {len(rows):,} people "
                "whom the index holds out. Give the table that the index was made from."
            )
        features = self.table.public_bundle.encode_inputs(
            self.table.rows.iloc[rows], self.table.source
        )

        def create_column_getter(candidates: CandidateModels) -> Callable[[np.ndarray], np.ndarray]:
            def get_columns(block_rows: np.ndarray) -> np.ndarray:
                block = features[np.searchsorted(rows, block_rows)]
                scores = np.array(
                    [network.predict(block).scores for network in candidates.networks]
                )
                binned_scores = scores[0] if len(scores) == 1 else None
                return encode_columns(scores > candidates.threshold, binned_scores)

            return get_columns

        test_rows = self.order.rows[self.order.layout.count_rows("training", "validation") :]
        test_rows = test_rows[np.isin(test_rows, rows)]
        test_features, labels = features[np.searchsorted(rows, test_rows)], self.table.labels
        encrypt = self.table.public_bundle.public_key.create_encryptor(SUM_LEVEL)
        candidate_sets = request.candidate_sets
        histogram_networks = [
            candidates.networks if len(candidates.networks) > 1 else []
            for candidates in candidate_sets
        ]
        histograms = (
            count_score_bins(np.asarray(network.predict(test_features).scores), labels[test_rows])
            for network in chain.from_iterable(histogram_networks)
        )
        self._write_counted(
            chain(
                self._encrypt_counted_blocks(
                    held_out, list(map(create_column_getter, candidate_sets))
                ),
                (encrypt_section(histogram, encrypt) for histogram in histograms),
            ),
            content="scores",
            column_sets=[candidates.digest for candidates in candidate_sets],
            histogram_counts=list(map(len, histogram_networks)),
            trial_count=request.trial_count,
        )

    def _encode_training_rows(self, *, as_is: bool) -> PlaintextAggregator:
        table = self.table
        training_rows = self.order.rows[: self.order.layout.count_rows("training")]
        if (row_count := np.count_nonzero(training_rows >= 0)) < MIN_BATCH_SIZE:
            raise UserError(
                f"{self.output.path} would hold {row_count} training rows, and sums over fewer "
                f"than {MIN_BATCH_SIZE} come close to revealing single rows. Add rows."
            )
        labels, groups = table.labels, np.zeros(len(table.rows), int)
        if self._includes_groups:
            groups = table.public_bundle.schema.encode_groups(table.rows, table.source)
        return self._encode_rows(labels, groups, as_is=as_is)

    def _encode_rows(
        self, labels: np.ndarray, groups: np.ndarray, *, as_is: bool
    ) -> PlaintextAggregator:
        """Return the network's inputs in the file's order, with one batch for each block."""
        table, bundle = self.table, self.table.public_bundle
        if not bundle.schema.input_columns:
            raise UserError(
                f"{bundle.path} names no input columns, so it serves only --prediction."
            )
        group_count = len(bundle.schema.groups) if self._includes_groups else 1
        features = bundle.encode_inputs(table.rows, table.source)
        if not bundle.schema.encoder:
            table.validate_inputs(as_is)
        is_included = self.order.rows >= 0
        dataset = EncodedDataset(features, labels, groups, group_count)
        dataset = replace(dataset[self.order.rows[is_included]], is_included=is_included)
        return create_plaintext_aggregator(
            dataset, bundle.schema.inputs, self.order.layout.block_sizes
        )

    def _write_with_moments(
        self, blocks: Iterable[bytes], rows: PlaintextAggregator, content: str
    ) -> None:
        layout, bundle = self.order.layout, self.table.public_bundle
        encrypt, constant = bundle.public_key.create_encryptor(SUM_LEVEL), rows.constant

        def encrypt_part(part: RowPart) -> Iterator[bytes]:
            indices = np.concatenate([rows.batches[block] for block in layout.list_blocks(part)])
            return encrypt_moments(rows.compute_moments(indices), constant, encrypt)

        self._write(
            chain(blocks, *map(encrypt_part, layout.row_parts)),
            content=content,
            has_groups=self._includes_groups,
            has_null_rows=self.table.excluded is not None,
            moment_section_count=rows.group_count + 1,
        )

    def _encrypt_counted_blocks(
        self,
        blocks: Sequence[int],
        column_getters: Sequence[Callable[[np.ndarray], np.ndarray]],
    ) -> Iterator[bytes]:
        """Yield each of `blocks` for each getter, which maps row indices to [column, row]."""
        key = self.table.public_bundle.public_key
        group_count = len(self.table.public_bundle.schema.groups)
        encrypt, encrypt_at_sum_level = key.create_encryptor(), key.create_encryptor(SUM_LEVEL)
        groups = self.table.encode_slot_groups(self.order) if self._includes_groups else None
        for get_columns in column_getters:
            for block in blocks:
                rows, indicators = self.order.get_block(block), []
                columns = get_columns(rows.clip(0)) * (rows >= 0)
                if groups is not None:
                    block_groups = groups[self.order.layout.get_slice(block)]
                    indicators = encrypt_groups(block_groups, group_count, encrypt)
                features = encrypt_counted_columns(
                    columns, self.table.labels[rows], encrypt_at_sum_level
                )
                yield Block(features=features, indicators=indicators).to_bytes()

    def _write_counted(self, blocks: Iterator[bytes], **fields: Any) -> None:
        self._write(blocks, has_groups=self._includes_groups, **fields)

    def _write(self, parts: Iterable[bytes], **fields: Any) -> None:
        """Write the file of `parts`. `fields` are those of its `RowFile` header."""
        bundle = self.table.public_bundle
        header = create_row_file(
            bundle,
            self.order.layout,
            table_digest=self.table.table_digest,
            people_keys=self.table.people_keys,
            **fields,
        )
        with create_progress_bar("Encrypting", header.part_count, "part") as progress:

            def count_part(part: bytes) -> bytes:
                progress.update()
                return part

            path, overwrite = self.output
            write_row_file(path, header, map(count_part, parts), overwrite=overwrite)
        file = read_row_file(self.output.path, verify=False)[0]
        size = self.output.path.stat().st_size
        self.table.log(f"Wrote {file.describe()} ({size / 1e6:,.1f} MB).")
        if not file.has_groups and file.content != "scores":
            self.table.log("It has no groups: the attribute owner encrypts those with the index.")

    @property
    def _includes_groups(self) -> bool:
        """Whether the file has groups. Only one with an index may leave them to another party."""
        return not self.order.layout.index_id or self.table.has_groups
