"""The commands of a data owner, who needs the public key and nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import (
    Overwrite,
    PublicKeyPath,
    add_reader_options,
    parse_collection,
    validate_output_path,
)

if TYPE_CHECKING:
    from fairveil.core.parsing.options import ParserOptions
    from fairveil.core.parsing.percentages import ColumnSetting
    from fairveil.tasks.multiparty.index_files import PersonIndex
    from fairveil.tasks.multiparty.owner_table import OwnerTable

TablePath = Annotated[Path, typer.Argument(help="Rows, or labels that name image files.")]
OutputPath = Annotated[Path, typer.Option(help="The file to write.")]
SubjectColumn = Annotated[
    str | None, typer.Option(help="A column that names the person, of whom one row is kept.")
]


def _declare_index(description: str, *flags: str, **limits: Any) -> Any:
    return typer.Option(*flags, help=description, rich_help_panel="Split columns", **limits)


def _declare_audit(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="For an audit")


@add_reader_options
def encrypt(
    public_key: PublicKeyPath,
    table: TablePath,
    out: OutputPath,
    to_score: Annotated[bool, typer.Option("--to-score", help="For predict: no labels.")] = False,
    subject_id: SubjectColumn = None,
    groups: Annotated[
        str | None, typer.Option(help="Leave out the rows of other groups than these: F,M.")
    ] = None,
    id_column: Annotated[str | None, _declare_index("The column of identifiers.", "--id")] = None,
    index_out: Annotated[Path | None, _declare_index("Feature owner: the index to write.")] = None,
    index: Annotated[Path | None, _declare_index("Attribute owner: the index to follow.")] = None,
    test_share: Annotated[float, _declare_index("Of the index.", min=0, max=0.9)] = 0.3,
    validation_share: Annotated[float, _declare_index("Of the rest.", min=0.01, max=0.9)] = 0.25,
    prediction: Annotated[str | None, _declare_audit("The column of a model's decisions.")] = None,
    score: Annotated[str | None, _declare_audit("The column of its probabilities.")] = None,
    threshold: Annotated[
        float | None,
        _declare_audit("A row is positive if its --score is strictly over this; 0.5 by default."),
    ] = None,
    as_is: Annotated[
        bool, typer.Option("--as-is", help="Accept columns that are outside the schema.")
    ] = False,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Owner: encrypt rows, their groups alone, or a model's decisions."""
    is_audit = bool(prediction or score or threshold)
    if bool(id_column) != (bool(index) + bool(index_out)):
        raise UserError("--id goes with one of --index-out and --index.")
    if to_score and (subject_id or groups or id_column or is_audit):
        raise UserError("--to-score keeps every row, in order, and takes no other column option.")
    for path in filter(None, [out, index_out]):
        validate_output_path(path, overwrite, table)
    if out.resolve() in [path.resolve() for path in (public_key, index, index_out) if path]:
        raise UserError(f"{out} is the key or the index. Choose another --out.")

    from fairveil.tasks.multiparty.index_files import read_index, write_index
    from fairveil.tasks.multiparty.owner_writer import OwnerWriter
    from fairveil.tasks.splits.extra_columns import OutputColumns

    outputs = OutputColumns(prediction, score, threshold) if is_audit else None
    is_rows = not (index or is_audit)
    owner = _read_table(
        public_key,
        table,
        parser_options,
        id_column,
        subject_id,
        is_rows,
        outputs.list_settings() if outputs else (),
    )
    if groups:
        owner = owner.select_groups(parse_collection(groups, "--groups"))
    people = read_index(index, owner.public_bundle) if index else None
    owner = _select_people(owner, subject_id, id_column, people)
    new_index = None
    if id_column and people:
        arrangement = owner.arrange_by_index(id_column, people)
    elif id_column:
        shares = (0, 0) if is_audit or not test_share else (validation_share, test_share)
        arrangement, new_index = owner.arrange_in_new_index(id_column, *shares)
    else:
        arrangement = owner.arrange_without_index(shuffle=not to_score)
    writer = OwnerWriter(owner, arrangement, out, overwrite)
    if outputs:
        writer.encrypt_audit(outputs)
    elif index:
        writer.encrypt_groups()
    else:
        writer.encrypt_rows(has_labels=not to_score, as_is=as_is)
    if new_index and index_out:
        write_index(index_out, new_index, owner.public_bundle, overwrite=overwrite)
        print(f"Keep {index_out}. Only an attribute owner may get a copy: it shows who is in it.")


@add_reader_options
def score(
    public_key: PublicKeyPath,
    table: TablePath,
    request: Annotated[Path, typer.Argument(metavar="scoring.request", help="From a study.")],
    id_column: Annotated[str, typer.Option("--id", help="The column of identifiers.")],
    index: Annotated[Path, typer.Option(help="The index that `encrypt` wrote with your rows.")],
    out: OutputPath,
    subject_id: SubjectColumn = None,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Owner: apply a study's models to your held-out rows, and encrypt their decisions."""
    for source in (table, index, request, public_key):
        validate_output_path(out, overwrite, source)

    from fairveil.tasks.multiparty.index_files import read_index
    from fairveil.tasks.multiparty.owner_writer import OwnerWriter
    from fairveil.tasks.multiparty.scoring_requests import read_scoring_request

    owner = _read_table(public_key, table, parser_options, id_column, subject_id, True)
    trials = read_scoring_request(request, owner.public_bundle)
    people = read_index(index, owner.public_bundle)
    owner = _select_people(owner, subject_id, id_column, people)
    arrangement = owner.arrange_by_index(id_column, people)
    OwnerWriter(owner, arrangement, out, overwrite).encrypt_scores(trials, people)


def _select_people(
    owner: OwnerTable, subject_id: str | None, id_column: str | None, index: PersonIndex | None
) -> OwnerTable:
    """With `subject_id`, keep each person's row that `index` names, or else a random one."""
    if not subject_id:
        return owner
    owner = replace(owner, cells=owner.cells.sample(frac=1))
    if id_column and index:
        owner = owner.sort_indexed_rows_first(id_column, index)
    return owner.keep_first_row_per_subject(subject_id)


def _read_table(
    public_key: Path,
    table: Path,
    options: ParserOptions,
    id_column: str | None,
    subject_id: str | None,
    has_inputs: bool,
    settings: Sequence[ColumnSetting] = (),
) -> OwnerTable:
    """Identifiers stay as they are written."""
    from fairveil.core.parsing.values import normalize_label
    from fairveil.runner.storage.fingerprint_key import load_fingerprint_key
    from fairveil.tasks.io.tables import read_table
    from fairveil.tasks.multiparty.key_files import compute_key_fingerprint, read_public_bundle
    from fairveil.tasks.multiparty.owner_table import OwnerTable, compute_table_digest

    bundle = read_public_bundle(public_key)
    print(
        f"The key's fingerprint is {compute_key_fingerprint(public_key)}. Compare it with the key "
        "holder's."
    )
    inputs, id_form = bundle.schema.input_columns, normalize_label(id_column or "")
    if id_form in map(normalize_label, inputs):
        raise UserError(f"--id {id_column} is one of the schema's inputs. Name another column.")
    expected = [*inputs * has_inputs, *filter(None, [id_column])]
    verbatim = {id_form, normalize_label(subject_id or "")} - set(map(normalize_label, inputs))
    cells = read_table(
        table,
        options,
        lambda name: normalize_label(name) not in verbatim,
        expected=expected,
        defaults=bundle.schema.parser_options,
        settings=[*bundle.schema.list_settings(), *settings],
    )
    digest = compute_table_digest(cells, bundle, load_fingerprint_key())
    return OwnerTable(bundle, cells, str(table), print, digest)


COMMANDS: list[Callable[..., None]] = [encrypt, score]
