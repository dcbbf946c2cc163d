"""Keyed digests of an owner's table, by which other parties detect the same people in two files."""

import hmac

import numpy as np
import pandas as pd

from fairveil.core.parsing.values import normalize_label, normalize_labels, parse_numeric
from fairveil.tasks.expressions import list_expression_columns
from fairveil.tasks.multiparty.key_files import PublicKeyBundle


def compute_table_digest(rows: pd.DataFrame, public_bundle: PublicKeyBundle, key: bytes) -> str:
    """Digest a table, whatever the order of its rows and columns and the file's format.

    If it has the schema's inputs, its other columns do not count. `key` is the owner's secret,
    without which the digest would confirm a guess about a row.
    """
    content = public_bundle.key_id.encode() + _hash_rows(_select_used_columns(rows, public_bundle))
    return hmac.new(key, content, "sha256").hexdigest()


def compute_people_keys(
    rows: pd.DataFrame, public_bundle: PublicKeyBundle, key: bytes, id_column: str | None
) -> tuple[str, ...]:
    """Return digests by which a server's ledger recognizes these people in a later file.

    They cover the columns that the schema reads, all the columns, and the identifiers alone. None
    depends on the public key, and only the first on the schema, as the key holder can replace both.
    """
    columns = _index_columns_by_name(rows)
    selections = [_select_used_columns(rows, public_bundle), columns]
    if (id_form := normalize_label(id_column or "")) in columns:
        selections.append({id_form: columns[id_form]})
    digests = (hmac.new(key, _hash_rows(selection), "sha256") for selection in selections)
    return tuple(dict.fromkeys(digest.hexdigest() for digest in digests))


def _index_columns_by_name(rows: pd.DataFrame) -> dict[str, pd.Series]:
    return {normalize_label(name): values for name, values in rows.items()}


def _select_used_columns(
    rows: pd.DataFrame, public_bundle: PublicKeyBundle
) -> dict[str, pd.Series]:
    """Select the schema's input and target columns, or all columns if an input is absent."""
    columns = _index_columns_by_name(rows)
    inputs = set(map(normalize_label, public_bundle.schema.input_columns))
    if inputs and inputs <= columns.keys():
        targets = map(normalize_label, list_expression_columns(public_bundle.schema.target))
        columns = {name: columns[name] for name in columns.keys() & {*inputs, *targets}}
    return columns


def _hash_rows(columns: dict[str, pd.Series]) -> bytes:
    """Return a hash of each row of `columns`, in ascending order."""
    hashes = np.zeros(1, np.uint64)
    for _, values in sorted(columns.items()):
        numbers = parse_numeric(values)
        texts = normalize_labels(values.where(np.isnan(numbers)))
        hashes = (
            31 * hashes + pd.util.hash_array(numbers) + pd.util.hash_array(texts.to_numpy(object))
        )
    return np.sort(hashes).tobytes()
