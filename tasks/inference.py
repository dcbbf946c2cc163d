"""Apply a saved model to new rows."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.non_records import (
    drop_rows,
    find_non_records,
    format_non_record_notice,
)
from fairveil.core.parsing.normalization import convert_to_pandas, find_empty_rows
from fairveil.models.fairness.shifts import ShiftedPredictor
from fairveil.models.preprocessing.shift import detect_distribution_shift
from fairveil.tasks.artifacts.saved_model import SavedModel

if TYPE_CHECKING:  # it imports PyTorch, which a plain prediction does not need
    from fairveil.models.nn.network import Network


def predict_table(
    model: SavedModel,
    table: pd.DataFrame,
    source: str,
    *,
    encrypted: bool = False,
    latent: bool = False,
    typed: bool = False,
    reason_count: int = 0,
    warn: Callable[[str], None] = warnings.warn,
) -> pd.DataFrame:
    """Return the columns of `SavedModel.format_predictions` for each row of a normalized `table`.

    A predicted label or class is text or, with `typed`, has its own type.
    """
    features, metadata = model.encode(table, source), model.metadata
    if not metadata.image_column:  # a table of images has no column for a feature
        means = np.array(metadata.baseline_features)
        for message in detect_distribution_shift(
            metadata.inputs, table, features, means, metadata.baseline_error
        ):
            warn(f"{source}: {message}")
    groups = model.read_groups(table, source)
    if encrypted:
        from fairveil.models.encrypted.local import predict_under_encryption

        network, shifted = _get_quadratic_network(model), _get_shifted(model)
        predictions = metadata.rule.convert(
            predict_under_encryption(network, metadata.inputs, features, shifted)
        )
    else:
        predictions = model.predictor.predict(features, groups)
    result = model.format_predictions(predictions, typed=typed)
    if reason_count:
        from fairveil.tasks.explainability.reasons import list_reasons

        result = result.join(
            list_reasons(model, table, features, groups, predictions.decisions, reason_count)
        )
    if not latent:
        return result
    if not model.network:
        raise UserError("this model has no representation. Remove --latent.")
    if not model.network.quantizer:
        warn(
            "This model's representation is not built to hide the group. That of `kind: laftr` is, "
            "with fairness on."
        )
    return result.join(
        pd.DataFrame(model.network.compute_representation(features)).add_prefix("latent_")
    )


def predict_frame(
    model: SavedModel,
    frame: pd.DataFrame,
    source: str,
    *,
    typed: bool = False,
    reason_count: int = 0,
) -> pd.DataFrame:
    """Return the result of `predict_table` for a user's `frame`, under its index.

    A row that is empty or is not a record gets missing values. Each row that is not a record also
    gets a warning.
    """
    frame = convert_to_pandas(frame)
    table = model.normalize_frame(frame, source).reset_index(drop=True)
    literal_values = model.metadata.parser_options.literal_values
    table = drop_rows(table, find_empty_rows(frame, table, literal_values))
    causes = find_non_records(table)
    for index, cause in causes.items():
        row_name = frame.index[table.index[index]]
        warnings.warn(format_non_record_notice(source, row_name, cause), stacklevel=3)
    table = drop_rows(table, list(causes))
    result = predict_table(
        model,
        table.set_axis(frame.index[table.index]),
        source,
        typed=typed,
        reason_count=reason_count,
    )
    return result.set_axis(table.index).reindex(range(len(frame))).set_axis(frame.index)


def predict_encrypted_rows(model: SavedModel, path: Path, key_path: Path | None) -> pd.DataFrame:
    """Return `prediction` and `score` for each row of the owner's encrypted file at `path`.

    Only the model's outputs are decrypted, with the secret key at `key_path`. The result has a row
    for each row of the owner's table, with missing values where that is not a record.
    """
    from fairveil.models.ckks.layout import Layout
    from fairveil.models.ckks.shards import BlockSource
    from fairveil.models.encrypted.local import predict_blocks
    from fairveil.tasks.multiparty.key_files import read_secret_bundle
    from fairveil.tasks.multiparty.row_files import read_row_file, validate_row_files

    if key_path is None:
        raise UserError(
            f"{path} is not a plaintext table. To score encrypted rows, add --key secret.key."
        )
    secret_bundle = read_secret_bundle(key_path)
    public_bundle, schema = secret_bundle.public_bundle, model.metadata.inputs
    file, parts = read_row_file(path)
    if file.has_labels:
        raise UserError(f"{path} is shuffled for training. Encrypt the table with --to-score.")
    validate_row_files([file], public_bundle, needs_labels=False)
    model_tensors, key_tensors = (
        encoder.state.tensors if encoder else {}
        for encoder in (model.image_encoder, public_bundle.image_encoder)
    )
    has_same_encoder = model_tensors.keys() == key_tensors.keys() and all(
        model_tensors[name].equal(key_tensors[name]) for name in model_tensors
    )
    if schema != public_bundle.schema.inputs or not has_same_encoder:
        raise UserError(
            f"{path} was encoded with a different schema from the model's. Use another model."
        )
    keys = secret_bundle.secret_key, public_bundle.evaluation_keys
    layout = Layout(schema.feature_count + 1, len(public_bundle.schema.groups), ())
    blocks = zip(
        file.block_sizes, (BlockSource(0, str(path), part.read) for part in parts), strict=True
    )
    result = model.format_predictions(
        model.metadata.rule.convert(
            predict_blocks(
                _get_quadratic_network(model), schema, keys, layout, blocks, _get_shifted(model)
            )
        )
    )
    return result.set_axis(file.list_table_indices()).reindex(range(file.table_row_count))


def _get_shifted(model: SavedModel) -> ShiftedPredictor | None:
    """Return the model's predictor if a bound shifts its scores of classes or of an amount."""
    return model.raw_predictor if isinstance(model.raw_predictor, ShiftedPredictor) else None


def _get_quadratic_network(model: SavedModel) -> "Network":
    if model.network and model.metadata.layers["encoder"] == ["linear", "square"]:
        return model.network
    raise UserError(
        f"a model of kind {model.metadata.method['kind']!r} cannot run under encryption. Give it a "
        "plain table, and drop --encrypted."
    )
