"""Collect the distinct values of a table's text columns, so that each is normalized once."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.core.system.threads import map_in_threads

_MAX_DICTIONARY_SIZE = 1000  # a column with more distinct values does not get the dtype `category`


class DistinctValues:
    """The distinct values of all columns in one series, so that one call processes all columns.

    Attributes:
        names: The columns' names.
        values: The distinct values of each column in turn. The methods take subsets of this series,
            and find each value's column by its index.
        column_ids: For each of `values`, the index of its column in `names`.
    """

    def __init__(self, columns: Mapping[str, pd.Series], source: str) -> None:
        self.names, self._source = list(columns), source
        row_count = len(next(iter(columns.values())))
        encoded = map_in_threads(_encode_dictionary, columns.values(), row_count=row_count)
        self._codes, uniques = zip(*encoded, strict=True)
        self.values = pd.Series(pa.concat_arrays(uniques), dtype="str")
        self._sizes = list(map(len, uniques))
        self.column_ids = np.repeat(np.arange(len(columns)), self._sizes)

    def has_common_column(self, values: pd.Series, others: pd.Series) -> np.ndarray:
        """Return whether each of `values` is in the same column as one of `others`."""
        return np.isin(self.column_ids[values.index], self.column_ids[others.index])

    def describe_first_value(self, values: pd.Series) -> str:
        """Return the start of an error message: the table, the column and the first of `values`."""
        name = self.names[self.column_ids[values.index[0]]]
        return f"{self._source}: in column {name!r}, {values.iloc[0]!r}"

    def expand_columns(self, normalized: pd.Series, index: pd.Index) -> dict[str, pd.Series]:
        """Return the columns, with each value replaced by its entry in `normalized`."""
        replacements, columns, start = pa.array(normalized), {}, 0
        for name, codes, size in zip(self.names, self._codes, self._sizes, strict=True):
            dictionary, start = replacements[start : start + size], start + size
            if size > _MAX_DICTIONARY_SIZE:
                values = pd.array(dictionary.take(codes), "str")
            else:
                ids, categories = pd.factorize(pd.array(dictionary, "str"))
                dtype = pd.CategoricalDtype(categories)
                values = pd.Categorical.from_codes(
                    ids.astype(np.int16)[codes], dtype=dtype, validate=False
                )
            columns[name] = pd.Series(values, index, copy=False)
        return columns


def _encode_dictionary(values: pd.Series) -> tuple[np.ndarray, pa.Array]:
    """Return each value's dictionary index, and the dictionary, in which null is an entry."""
    encoded = pc.dictionary_encode(pa.array(values), null_encoding="encode")
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    dtype = np.min_scalar_type(len(encoded.dictionary))
    return encoded.indices.to_numpy().astype(dtype), encoded.dictionary.cast(pa.large_string())
