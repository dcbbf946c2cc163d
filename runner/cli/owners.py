"""The commands of a data owner, who needs the public key and nothing else."""

from collections.abc import Callable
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

TablePath = Annotated[Path, typer.Argument(help="Rows, or labels that name image files.")]
OutputPath = Annotated[Path, typer.Option(help="The file to write.")]
SubjectColumn = Annotated[
    str | None, typer.Option(help="A column that names the person, of whom one row is kept.")
]
Copies = Annotated[
    bool | None,
    typer.Option(
        "--copies/--no-copies",
        help="Whether equal rows are one person. Required if chance does not explain them.",
    ),
]


def _declare_index_option(description: str, *flags: str, **limits: Any) -> Any:
    return typer.Option(*flags, help=description, rich_help_panel="Split columns", **limits)


def _declare_audit_option(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="For an audit")


@add_reader_options
def encrypt(
    public_key: PublicKeyPath,
    table: TablePath,
    out: OutputPath,
    to_score: Annotated[
        bool, typer.Option("--to-score", help="Write rows without labels, for `fairveil predict`.")
    ] = False,
    sums_only: Annotated[
        bool,
        typer.Option(
            "--sums-only",
            help="Write only the rows' moments: a small file for a study that takes no steps.",
        ),
    ] = False,
    subject_id: SubjectColumn = None,
    copies: Copies = None,
    groups: Annotated[
        str | None, typer.Option(help="Leave out the rows of other groups than these: F,M.")
    ] = None,
    id_column: Annotated[
        str | None, _declare_index_option("The column of identifiers.", "--id")
    ] = None,
    index_out: Annotated[
        Path | None, _declare_index_option("Feature owner: the index to write.")
    ] = None,
    index: Annotated[
        Path | None, _declare_index_option("Attribute owner: the index to follow.")
    ] = None,
    test_share: Annotated[
        float, _declare_index_option("The fraction of the people in the test set.", min=0, max=0.9)
    ] = 0.3,
    validation_share: Annotated[
        float,
        _declare_index_option(
            "The fraction of the people outside the test set who are used for validation.",
            min=0.01,
            max=0.9,
        ),
    ] = 0.25,
    prediction: Annotated[
        str | None, _declare_audit_option("The column of a model's decisions.")
    ] = None,
    score: Annotated[str | None, _declare_audit_option("The column of its probabilities.")] = None,
    threshold: Annotated[
        float | None,
        _declare_audit_option(
            "A row is positive if its --score is strictly over this; 0.5 by default."
        ),
    ] = None,
    as_is: Annotated[
        bool, typer.Option("--as-is", help="Accept columns that are outside the schema.")
    ] = False,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Owner: encrypt rows, their sums or groups alone, or a model's decisions."""
    is_audit = bool(prediction or score) or threshold is not None
    if bool(id_column) != (bool(index) + bool(index_out)):
        raise UserError("--id goes with one of --index-out and --index.")
    if to_score and (subject_id or copies or groups or id_column or is_audit):
        raise UserError("--to-score keeps every row, in order, and takes no other column option.")
    if copies and (subject_id or (index and not is_audit)):
        raise UserError("--copies cannot be used where --subject-id or --index names the people.")
    if sums_only and (to_score or index or is_audit):
        raise UserError(
            "--sums-only is for training rows, and not for --to-score, --index or an audit."
        )
    if out.resolve() in [path.resolve() for path in (public_key, index, index_out) if path]:
        raise UserError(f"{out} is the key or the index. Choose another --out.")
    if index_out and index_out.resolve() in (public_key.resolve(), table.resolve()):
        raise UserError(f"{index_out} is the key or the table. Choose another --index-out.")
    validate_output_path(out, overwrite, table)
    if index_out:
        validate_output_path(index_out, overwrite, table, "--index-out")

    from fairveil.runner import owner
    from fairveil.tasks.multiparty.owner_writer import OutputFile
    from fairveil.tasks.splits.extra_columns import OutputColumns

    kept_groups = parse_collection(groups, "--groups")
    source = owner.OwnerInput(
        public_key, table, parser_options, id_column, subject_id, kept_groups, copies
    )
    output = OutputFile(out, overwrite)
    ordering: owner.Ordering = owner.RandomOrder()
    if id_column and index:
        ordering = owner.ExistingIndex(id_column, index)
    elif id_column and index_out:
        shares = () if is_audit else (validation_share, test_share)
        ordering = owner.NewIndex(id_column, OutputFile(index_out, overwrite), *shares)

    if is_audit:
        owner.encrypt_audit(source, ordering, OutputColumns(prediction, score, threshold), output)
    elif isinstance(ordering, owner.ExistingIndex):
        owner.encrypt_groups(source, ordering, output)
    elif to_score:
        owner.encrypt_rows_to_score(source, output, as_is=as_is)
    elif sums_only:
        owner.encrypt_sums(source, ordering, output, as_is=as_is)
    else:
        owner.encrypt_training_rows(source, ordering, output, as_is=as_is)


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

    from fairveil.runner.owner import ExistingIndex, OwnerInput, encrypt_scores
    from fairveil.tasks.multiparty.owner_writer import OutputFile

    rows = OwnerInput(public_key, table, parser_options, id_column, subject_id)
    encrypt_scores(rows, ExistingIndex(id_column, index), request, OutputFile(out, overwrite))


COMMANDS: list[Callable[..., None]] = [encrypt, score]
