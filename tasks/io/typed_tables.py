"""Read the formats whose columns have types: Parquet, Stata, SPSS, SAS and ARFF.

Numbers stay numbers. A column of declared categories has the dtype `category`.
"""

import io
import re
from collections.abc import Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairveil.core.errors import UserError, format_key, format_names
from fairveil.core.parsing.missing import mask_codes
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import normalize_label
from fairveil.tasks.io.limits import MAX_CELLS, MAX_ROWS, validate_expansion, validate_size

ARFF_SUFFIX = ".arff"
PARQUET_SUFFIXES = {".parquet", ".pq"}
STATISTICAL_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
ValueLabels = dict[str, dict[float | str, str]]  # by column
_CELL_BYTES = 8  # the size of a number, or of a text's offset


def read_parquet(content: bytes, source: str) -> pd.DataFrame:
    """Read the Parquet file `content`, after checking its decoded size against the limits."""
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(pa.BufferReader(content))
    validate_size(source, row_count=metadata.num_rows, column_count=metadata.num_columns)
    chunks = [
        group.column(index)
        for group in map(metadata.row_group, range(metadata.num_row_groups))
        for index in range(group.num_columns)
    ]
    size = sum(chunk.num_values for chunk in chunks) * _CELL_BYTES
    validate_expansion(source, len(content), size)
    validate_expansion(source, len(content), sum(chunk.total_uncompressed_size for chunk in chunks))
    # A dictionary stores a long text once, so only its indices show the decoded size.
    names = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
    encoded = pq.ParquetFile(pa.BufferReader(content), metadata=metadata, read_dictionary=names)
    for batch in encoded.iter_batches(columns=names) if names else ():
        size += sum(length for column in batch.columns for length in _measure_text_sizes(column))
        validate_expansion(source, len(content), size)
    frame = pd.read_parquet(pa.BufferReader(content), dtype_backend="numpy_nullable")
    return frame.reset_index(drop=not any(frame.index.names))


def read_parquet_column(content: bytes, values: pd.Series) -> pa.ChunkedArray:
    """Read the column `values` of `read_parquet` again, in the type that the file stores."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(pa.BufferReader(content)).read([str(values.name)])
    return table.column(0) if table.num_columns else pa.chunked_array([pa.array(values)])


def _measure_text_sizes(values: pa.Array) -> Iterator[int]:
    """Yield the decoded size in bytes of each dictionary-encoded text array within `values`."""
    if pa.types.is_dictionary(values.type):
        if values.type.value_type in (pa.string(), pa.binary(), pa.large_string()):
            yield pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    elif pa.types.is_nested(values.type):
        parts = values.values if pa.types.is_map(values.type) else values.flatten()
        for part in parts if isinstance(parts, list) else [parts]:
            yield from _measure_text_sizes(part)


def read_statistical(
    content: bytes, suffix: str, encoding: str | None, source: str
) -> tuple[pd.DataFrame, ValueLabels]:
    """Return the table, with NaN for what the file declares missing, and its value labels."""
    import pyreadstat

    read = getattr(pyreadstat, STATISTICAL_READERS[suffix])
    keywords: dict[str, object] = {"encoding": encoding} if encoding and suffix != ".por" else {}
    try:
        _, metadata = read(io.BytesIO(content), metadataonly=True, **keywords)
        column_count, row_count = max(1, metadata.number_columns), metadata.number_rows or 0
        validate_size(source, row_count=row_count, column_count=column_count)
        validate_expansion(source, len(content), row_count * column_count * _CELL_BYTES)
        if not row_count:  # the format does not store it
            keywords["row_limit"] = min(MAX_ROWS, MAX_CELLS // column_count, len(content)) + 1
        frame, metadata = read(io.BytesIO(content), **keywords)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise UserError(
            f"{source} cannot be read as a {suffix} file ({error!s:.200}). Export it again, or set "
            f"{format_key('encoding')} if its text has another encoding."
        ) from None
    validate_size(source, row_count=len(frame), column_count=column_count)
    return frame, metadata.variable_value_labels


def apply_value_labels(
    frame: pd.DataFrame,
    value_labels: ValueLabels,
    options: ParserOptions,
    source: str,
) -> pd.DataFrame:
    """Replace the codes in `frame` by their labels, and refuse a partly labeled column.

    Such a column may be an amount with a top code, or categories with an unknown one. Deciding by
    the other values would let one row change the meaning of the others.
    """
    ignored = set(map(normalize_label, options.ignore_labels))
    frame, partly_labeled = frame.copy(deep=False), []
    for name, labels in value_labels.items():
        codes, values = pd.factorize(mask_codes(frame[name], name, options.missing_values))
        texts = [labels.get(value) for value in values]
        if normalize_label(name) in ignored or not any(texts):
            continue
        if not all(texts):
            partly_labeled.append(name)
        frame[name] = pd.array(texts, "str").take(codes, allow_fill=True)
    if partly_labeled:
        raise UserError(
            f"{source}: only some values of {format_names(partly_labeled)} have labels. To keep "
            f"the numbers, list those columns in {format_key('ignore_labels')}; or list the codes "
            f"that mean no answer in {format_key('missing_values')}."
        )
    return frame


def read_arff(text: str, source: str) -> pd.DataFrame:
    """Read the ARFF file `text`. Its nominal attributes get the dtype `category`."""
    import arff

    column_count = len(re.findall(r"(?im)^\s*@attribute\s", text))
    row_count = sum(1 for _ in re.finditer(r"(?m)^[ \t]*[^%@\s]", text))
    validate_size(source, row_count=row_count, column_count=column_count)
    validate_expansion(source, len(text), row_count * column_count * _CELL_BYTES)  # sparse rows
    # The library has no dates, and truncates an `integer`, which Weka reads as any other number.
    declaration = r"""(?im)^\s*@attribute\s+('[^'\n]*'|"[^"\n]*"|\S+)\s+"""
    text = re.sub(declaration + r"date\b.*", r"@attribute \1 string", text)
    text = re.sub(declaration + r"integer\b.*", r"@attribute \1 numeric", text)
    try:
        parsed = arff.loads(re.sub(r"(?im)^(\s*@\w+)\t", r"\1 ", text))
    except arff.ArffException as error:
        raise UserError(f"{source} is not valid ARFF: {error!s:.200} Correct that line.") from None
    dtypes = {
        name: "category" if isinstance(kind, list) else "str" if kind == "STRING" else "float64"
        for name, kind in parsed["attributes"]
    }
    return pd.DataFrame(parsed["data"], columns=list(dtypes), dtype=object).astype(dtypes)
