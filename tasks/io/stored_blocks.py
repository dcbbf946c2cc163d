"""Locate a stored block of ciphertexts. Workers import this module, so it imports no key file."""

from typing import NamedTuple

from fairveil.models.ckks.shards import BlockSource
from fairveil.tasks.io.container import Part


class StoredBlock(NamedTuple):
    rows: Part
    groups: Part | None = None  # the rows' groups, if an attribute owner's file holds them

    def to_source(self) -> BlockSource:
        read_groups = self.groups.read if self.groups else None
        return BlockSource(0, str(self.rows.path), self.rows.read, read_groups)
