"""A saved model: a directory of JSON and tensors, which holds no code."""

import json
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import safetensors.numpy
from pydantic import BaseModel, Field

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import select_columns
from fairveil.core.parsing.normalization import normalize_frame
from fairveil.core.parsing.options import DEFAULT_OPTIONS, FORMAT_2_OPTIONS, ParserOptions
from fairveil.core.parsing.percentages import ColumnSetting
from fairveil.core.parsing.values import normalize_label
from fairveil.core.settings import Label, create_optional_field
from fairveil.models.data import Predictions, Predictor
from fairveil.models.fairness.decision_rule import DecisionRule, ThresholdedPredictor
from fairveil.models.fairness.shifts import get_unshifted
from fairveil.models.nn.array_network import ArrayNetwork, LayerName
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.target import AmountTarget
from fairveil.tasks.artifacts.predictor_tensors import (
    add_prefix,
    get_layer_names,
    join_predictor,
    select_prefix,
    split_predictor,
)
from fairveil.tasks.io.column_settings import list_input_settings
from fairveil.tasks.io.tables import TableFile, read_table_file, resolve_image_paths
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.splits.roles import encode_known_classes, evaluate_expression

if TYPE_CHECKING:  # PyTorch and scikit-learn are slow to import
    from torch import Tensor

    from fairveil.models.base import FairEstimator
    from fairveil.models.nn.network import Network
    from fairveil.models.vision.images import ImageFile
    from fairveil.models.vision.network import ImageNetwork, ImageNetworkState

FORMAT_VERSION = 3
METADATA_FILE, WEIGHTS_FILE, ESTIMATOR_FILE = "model.json", "weights.safetensors", "estimator.skops"
VISION_PREFIX, BACKGROUND_NAME = "vision.", "background"
IMAGE_BATCH_SIZE = 256


@runtime_checkable
class TrainsImageNetwork(Protocol):
    """An estimator that trains an image network, whose state a saved model must include."""

    image_state_: "ImageNetworkState"


@runtime_checkable
class MayReadGroups(Protocol):
    """A predictor whose decisions may depend on each row's group."""

    @property
    def needs_groups(self) -> bool:
        """Whether `predict` must be given `sensitive_features`."""


class ModelMetadata(
    BaseModel, frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
):
    """The content of `model.json`. Format 1 lacks the fields from `label_values` on."""

    format: int = FORMAT_VERSION
    method: dict[str, Any]
    trained_on: str
    labels: tuple[str, ...]  # the negative and the positive one, the classes, or none
    inputs: Schema
    baseline_features: list[float] = Field(
        validation_alias="typical", serialization_alias="typical"
    )
    layers: dict[str, list[LayerName]]  # empty unless the predictor is or adjusts a network
    parser_options: ParserOptions = Field(
        DEFAULT_OPTIONS, validation_alias="reading", serialization_alias="reading"
    )
    # A model of images has the column of their paths, and the network that computes their features.
    image_column: str | None = None
    vision: dict[str, Any] | None = None
    label_values: tuple[Label, ...] | None = None  # `labels`, in the type that a DataFrame had
    # A plug-in whose `predict` reads the group has the group's expression, columns and values.
    sensitive: str | None = None
    sensitive_columns: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    group_members: dict[str, tuple[Label, ...]] = create_optional_field({})  # `data.groups`
    rule: DecisionRule = DecisionRule()
    has_estimator_file: bool = False
    baseline_error: float = 0.05  # the error of each baseline feature; 1 if the mean is unknown
    checksum: str | None = None  # a digest of the other fields and of the model's other files

    @property
    def input_columns(self) -> list[str]:
        return [self.image_column] if self.image_column else self.inputs.column_names

    @property
    def required_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.input_columns, *self.sensitive_columns]))

    def get_label_values(self) -> np.ndarray:
        """Return the labels in their original type.

        Labels that came from a text file get the type that `pandas.read_csv` would give them.
        """
        values: Sequence[Label] = self.label_values or self.labels
        if not self.label_values and {label.lower() for label in self.labels} == {"true", "false"}:
            values = [label.lower() == "true" for label in self.labels]
        elif not self.label_values:
            numbers = pd.to_numeric(pd.Series(self.labels), errors="coerce")
            values = values if numbers.isna().any() else numbers.tolist()
        return pd.Series(values).to_numpy()


@dataclass(frozen=True)
class ImageEncoder:
    """An encoder from a column of image paths to features."""

    column: str
    state: "ImageNetworkState"

    @cached_property
    def network(self) -> "ImageNetwork":
        return self.state.build_network()

    def encode(self, table: pd.DataFrame, source: str) -> np.ndarray:
        """Return the features of the images in `table`, whose paths are relative to `source`."""
        from fairveil.models.vision.images import load_image_files

        (paths,) = select_columns(table, [self.column], source)
        batches = batched(
            load_image_files(resolve_image_paths(paths, Path(source))), IMAGE_BATCH_SIZE
        )
        return np.vstack(
            [
                self.network.compute_representations(self.run_frozen_layers(batch))
                for batch in batches
            ]
        )

    def run_frozen_layers(self, files: "Sequence[ImageFile]") -> "Tensor":
        """Return the output of the backbone's frozen layers for the images in `files`."""
        from fairveil.models.vision.feature_cache import compute_features
        from fairveil.models.vision.network import load_described_backbone

        return compute_features(load_described_backbone(self.state.description), files)


@dataclass(frozen=True)
class SavedModel:
    metadata: ModelMetadata
    raw_predictor: Predictor  # the predictor before `metadata.rule` is applied to its scores
    image_encoder: ImageEncoder | None = None
    # The synthetic rows [row, feature] that attributions compare with. Formats 1 and 2 have none.
    background: np.ndarray | None = None

    @property
    def predictor(self) -> Predictor:
        return ThresholdedPredictor(self.raw_predictor, self.metadata.rule)

    @cached_property
    def network(self) -> "Network | None":
        """The model's network, without any shift of several classes' or an amount's scores."""
        import torch

        from fairveil.models.nn.network import Network

        if isinstance(predictor := get_unshifted(self.raw_predictor), ArrayNetwork):
            state = {name: torch.tensor(array) for name, array in predictor.state.items()}
            return Network.from_state(predictor.layer_names, state)
        return predictor if isinstance(predictor, Network) else None

    def read_table(
        self,
        path: Path,
        options: ParserOptions = DEFAULT_OPTIONS,
        warn: Callable[[str], None] = warnings.warn,
        kept_names: Sequence[str] = (),
    ) -> TableFile:
        """Read the file at `path`. `options` override those of the study.

        Columns that the model does not use are left as they are. A row that is no record is left
        out, and `warn` receives a message about it.
        """
        return read_table_file(
            path,
            options,
            self._is_required,
            expected=self.metadata.required_columns,
            defaults=self.metadata.parser_options,
            settings=self._list_settings(),
            kept_names=kept_names,
            on_non_record=warn,
        )

    def normalize_frame(self, frame: pd.DataFrame, source: str) -> pd.DataFrame:
        """Normalize the model's columns of `frame`, and keep every row."""
        options = self.metadata.parser_options.model_copy(update={"check_rows": False})
        return normalize_frame(frame, source, options, self._is_required, self._list_settings())

    def encode(self, table: pd.DataFrame, source: str) -> np.ndarray:
        if self.image_encoder:
            return self.image_encoder.encode(table, source)
        return self.metadata.inputs.encode(table, source, order="F")

    def read_groups(self, table: pd.DataFrame, source: str) -> np.ndarray | None:
        """Return each row's group index, or None if the predictor does not read the group."""
        if not self.metadata.sensitive:
            return None
        sensitive = evaluate_expression(table, self.metadata.sensitive, source)
        return encode_known_classes(
            sensitive, self.metadata.groups, source, self.metadata.group_members
        )

    def format_predictions(self, predictions: Predictions, *, typed: bool = False) -> pd.DataFrame:
        """Return the column `prediction`, and for labels `score`.

        That is the positive label's score or, with several classes, the predicted one's. Each class
        then also has a column such as `score_low`.
        """
        metadata, scores = self.metadata, predictions.scores
        values = metadata.inputs.target.decode_predictions(*predictions)
        if isinstance(metadata.inputs.target, AmountTarget):
            return pd.DataFrame({"prediction": values})
        labels = metadata.get_label_values() if typed else pd.array(metadata.labels, "str")
        result = pd.DataFrame({"prediction": labels.take(values)})
        if scores is None or scores.ndim == 1:
            return result.assign(score=np.nan if scores is None else scores)
        by_class = pd.DataFrame(scores, columns=list(metadata.labels)).add_prefix("score_")
        return result.assign(score=scores[np.arange(len(values)), values]).join(by_class)

    def serialize(self) -> tuple[dict[str, bytes], str]:
        """Return the model's files by name, and an error message, which is usually empty.

        The message says why a plug-in's fitted object could not be stored among the files.
        """
        tensors, external = split_predictor(self.raw_predictor)
        if self.image_encoder:
            vision = self.image_encoder.state.tensors
            tensors |= add_prefix(
                VISION_PREFIX, {n: t.numpy(force=True) for n, t in vision.items()}
            )
        if self.background is not None:
            tensors[BACKGROUND_NAME] = self.background
        files, serialization_error = {}, ""
        if external:
            from fairveil.tasks.artifacts.estimator_files import serialize_predictor

            try:
                files[ESTIMATOR_FILE] = serialize_predictor(external)
            except Exception as error:  # the trial's metrics are still valid
                serialization_error = f"skops cannot store the fitted estimator: {error!r:.300}"
        files[WEIGHTS_FILE] = safetensors.numpy.save(
            {name: np.asarray(array, order="C") for name, array in tensors.items()}
        )
        stored = self.metadata.model_dump(mode="json")
        stored["checksum"] = _compute_checksum(stored, files)
        files[METADATA_FILE] = json.dumps(stored, indent=1, ensure_ascii=False).encode()
        return files, serialization_error

    @cached_property
    def _required_names(self) -> set[str]:
        return set(map(normalize_label, self.metadata.required_columns))

    def _list_settings(self) -> list[ColumnSetting]:
        """Return the input bounds that the reader checks against columns of percentages.

        A bound above 1 suggests that the training rows had 12 where new rows have 12%.
        """
        return list_input_settings(self.metadata.inputs, "the model's range", min_bound=1)

    def _is_required(self, column: str) -> bool:
        return normalize_label(column) in self._required_names


def create_saved_model(
    estimator: "FairEstimator",
    settings: dict[str, Any],
    splits: DatasetSplits,
    baseline_features: list[float],
    baseline_error: float,
    background: np.ndarray | None,
) -> SavedModel:
    """Build the `SavedModel` of a fitted estimator.

    Args:
        estimator: The fitted estimator.
        settings: The method's settings, which `model.json` records.
        splits: The data set that it was fitted to. No row of it is stored.
        baseline_features: An estimate of each feature's mean over the training rows.
        baseline_error: The error of each of those estimates, or 1 if the means are unknown.
        background: The synthetic rows [row, feature] that attributions compare with, if any.
    """
    predictor, source, images = estimator.predictor_.base, splits.metadata, splits.images
    state = images.network if images else None
    if isinstance(estimator, TrainsImageNetwork):
        state = estimator.image_state_
    needs_groups = isinstance(predictor, MayReadGroups) and predictor.needs_groups
    metadata = ModelMetadata(
        method=settings,
        trained_on=source.name,
        labels=source.label_names,
        label_values=source.label_values,
        inputs=splits.schema,
        baseline_features=baseline_features,
        baseline_error=baseline_error,
        rule=estimator.predictor_.rule,
        has_estimator_file=split_predictor(predictor)[1] is not None,
        parser_options=source.parser_options,
        layers=get_layer_names(predictor),
        image_column=images.column if images else None,
        vision=state.description if state else None,
        sensitive=source.sensitive if needs_groups else None,
        sensitive_columns=source.sensitive_columns if needs_groups else (),
        groups=source.group_names if needs_groups else (),
        group_members=source.group_members if needs_groups else {},
    )
    image_encoder = ImageEncoder(images.column, state) if images and state else None
    return SavedModel(metadata, predictor, image_encoder, background)


def load_model(directory: Path, trusted: Sequence[str] = ()) -> SavedModel:
    """Load format 1, 2 or 3. `trusted` names the modules that a plug-in's model may import."""
    try:
        stored = json.loads((directory / METADATA_FILE).read_bytes())
        if stored["format"] > FORMAT_VERSION:
            raise UserError(f"{directory} was saved by a newer fairveil. Upgrade to read it.")
        metadata = ModelMetadata.model_validate(stored)
        names = [WEIGHTS_FILE, ESTIMATOR_FILE] if metadata.has_estimator_file else [WEIGHTS_FILE]
        files = {name: (directory / name).read_bytes() for name in names}
        if (metadata.format > 1 or metadata.checksum) and metadata.checksum != _compute_checksum(
            stored, files
        ):
            raise ValueError(
                "its files do not match their checksum, so one is damaged or was edited"
            )
        metadata = _migrate_metadata(metadata)
        tensors = safetensors.numpy.load(files[WEIGHTS_FILE])
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise ValueError("its weights are not finite, so they are damaged")
        background = tensors.pop(BACKGROUND_NAME, None)
        if background is not None and not (
            background.size and background.shape[1:] == (metadata.inputs.feature_count,)
        ):
            raise ValueError(f"its background has the shape {background.shape}")
        return SavedModel(
            metadata,
            _load_predictor(directory, metadata, tensors, trusted),
            _load_image_encoder(metadata, tensors),
            background,
        )
    except UserError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        safetensors.SafetensorError,
        zipfile.BadZipFile,
    ) as error:
        raise UserError(
            f"{directory} is not a complete fairveil model ({error}). Give an intact copy of a "
            "directory that the `model` column of results.csv names, and see its model-card.txt."
        ) from None


def _migrate_metadata(metadata: ModelMetadata) -> ModelMetadata:
    """Return `metadata` in the current format, with the parser options of its own format."""
    if metadata.format > 2:
        return metadata
    options = metadata.parser_options.model_copy(
        update=FORMAT_2_OPTIONS.model_dump(exclude_none=True)
    )
    return metadata.model_copy(update={"format": FORMAT_VERSION, "parser_options": options})


def _compute_checksum(stored: dict[str, Any], files: dict[str, bytes]) -> str:
    """Return the SHA-256 of the fields in `stored`, other than `checksum`, and of `files`."""
    digests = {name: sha256(content).hexdigest() for name, content in files.items()}
    return sha256(json.dumps(stored | {"checksum": digests}, sort_keys=True).encode()).hexdigest()


def _load_predictor(
    directory: Path, metadata: ModelMetadata, tensors: dict[str, np.ndarray], trusted: Sequence[str]
) -> Predictor:
    external = None
    if metadata.has_estimator_file:
        from fairveil.tasks.artifacts.estimator_files import load_predictor

        external = load_predictor(directory / ESTIMATOR_FILE, trusted)
    return join_predictor(tensors, metadata.layers, external)


def _load_image_encoder(
    metadata: ModelMetadata, tensors: dict[str, np.ndarray]
) -> ImageEncoder | None:
    if not (metadata.image_column and metadata.vision):
        return None
    import torch

    from fairveil.models.vision.network import ImageNetworkState

    state = {name: torch.tensor(a) for name, a in select_prefix(VISION_PREFIX, tensors).items()}
    return ImageEncoder(metadata.image_column, ImageNetworkState(metadata.vision, state))
