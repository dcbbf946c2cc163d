"""The index: keyed digests of a feature owner's identifiers, in the order of its encrypted rows.

The file includes its own key, so whoever has it can test whether a person is in it, and learns
nothing else. Only the attribute owner may receive it.
"""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.models.ckks.layout import split_into_blocks
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.tasks.io.container import create_corruption_error, read_container, write_container
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.row_files import BlockLayout
from fairveil.tasks.splits.identifiers import normalize_identifiers

DIGEST_SIZE = 16
NULL_DIGEST = bytes(DIGEST_SIZE)


@dataclass(frozen=True)
class PersonIndex:
    """The digest of the identifier of each slot's person, under the HMAC key `key`."""

    layout: BlockLayout
    key: bytes = field(repr=False)
    digests: np.ndarray = field(repr=False)

    @property
    def is_null(self) -> np.ndarray:
        """A mask of the slots whose people `--groups` or `--copies` excluded."""
        return self.digests == np.array([NULL_DIGEST], object)

    def contains_people(self, identifiers: pd.Series) -> np.ndarray:
        """Return a mask of the normalized `identifiers` that are in the index."""
        return pd.Index(_compute_digests(identifiers, self.key)).isin(self.digests)

    def find_rows(self, identifiers: pd.Series) -> np.ndarray:
        """Return the position in `identifiers` of each slot's person, or −1 if it is absent."""
        return pd.Index(_compute_digests(identifiers, self.key)).get_indexer(self.digests)


def read_unique_identifiers(values: pd.Series, location: str) -> pd.Series:
    """Normalize the identifiers in `values`, or raise `UserError` if one is invalid or repeated."""
    forms = normalize_identifiers(values, location)
    if (is_repeated := forms.duplicated()).any():
        rows = values.astype("str")[forms == forms[is_repeated].iloc[0]]
        raise UserError(
            f"{location}: {is_repeated.sum():,} row(s) repeat an identifier in {values.name!r}, "
            f"first rows {rows.index[0]} and {rows.index[1]}: {rows.iloc[0]!r} and "
            f"{rows.iloc[1]!r}. Keep one row of each person, as --subject-id does."
        )
    return forms


def create_index(
    identifiers: pd.Series, is_included: np.ndarray, fractions: Mapping[RowPart, float]
) -> tuple[PersonIndex, np.ndarray]:
    """Shuffle `identifiers` into parts of the given `fractions`. Return the index and the order.

    A person for whom `is_included` is false keeps a slot, whose digest is `NULL_DIGEST`.
    """
    order, key = np.random.default_rng().permutation(len(identifiers)), secrets.token_bytes(32)
    ends = np.round(np.cumsum(list(fractions.values())) * len(order)).astype(int)
    blocks = [
        (part, len(block))
        for part, rows in zip(fractions, np.split(order, ends[:-1]), strict=True)
        if len(rows)
        for block in split_into_blocks(rows)
    ]
    parts, sizes = zip(*blocks, strict=True)
    layout = BlockLayout(block_rows=sizes, block_parts=parts, index_id=secrets.token_hex(16))
    digests = _compute_digests(identifiers, key)
    digests[~is_included] = np.array([NULL_DIGEST], object)
    return PersonIndex(layout, key, digests[order]), order


def write_index(
    path: Path, index: PersonIndex, public_bundle: PublicKeyBundle, *, overwrite: bool
) -> None:
    header = {"key_id": public_bundle.key_id, "layout": index.layout.model_dump(mode="json")}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_container(
        path, "index", header, [index.key, b"".join(index.digests)], overwrite=overwrite
    )


def read_index(path: Path, public_bundle: PublicKeyBundle) -> PersonIndex:
    """Read the index at `path`, or raise `UserError` if it is corrupt or for another key."""
    container = read_container(path, "index", verify=False)
    try:
        key, digests = (part.read() for part in container.parts)
        key_id, layout = container.header["key_id"], BlockLayout(**container.header["layout"])
        array = np.frombuffer(digests, f"V{DIGEST_SIZE}").reshape(layout.row_count)
    except (ValueError, LookupError, TypeError):
        raise create_corruption_error(path) from None
    if key_id != public_bundle.key_id:
        raise UserError(
            f"{path} was made for another key than {public_bundle.path}. Get the index and the "
            "public key that the feature owner used."
        )
    return PersonIndex(layout, key, array.astype(object))


def _compute_digests(identifiers: pd.Series, key: bytes) -> np.ndarray:
    digests = [hmac.digest(key, text.encode(), "sha256")[:DIGEST_SIZE] for text in identifiers]
    return np.array(digests, object)
