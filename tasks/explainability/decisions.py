"""Explain single decisions: of rows by their columns, and of images by Grad-CAM."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import select_columns
from fairveil.core.parsing.options import DEFAULT_OPTIONS, ParserOptions
from fairveil.core.parsing.values import factorize_values
from fairveil.tasks.artifacts.saved_model import ImageEncoder, SavedModel
from fairveil.tasks.explainability.attributions import scale_to_peak
from fairveil.tasks.explainability.shapley import ShapleyExplainer
from fairveil.tasks.explainability.value_labels import format_amount, format_value_label
from fairveil.tasks.output import LocalExplanation

if TYPE_CHECKING:
    from fairveil.models.vision.images import ImageFile
    from fairveil.models.vision.network import FeatureStore


def explain_file(
    model: SavedModel, path: Path, row_number: int, options: ParserOptions = DEFAULT_OPTIONS
) -> LocalExplanation:
    """Explain the decision on the image at `path`, or on a table's row `row_number` (from 1)."""
    if model.image_encoder:
        from fairveil.models.vision.images import load_image_files

        files = load_image_files([path])
        return explain_images(
            model, files, model.image_encoder.run_frozen_layers(files), [path.name]
        )[0]
    file = model.read_table(path, options, warn=lambda _: None)
    table, row_numbers = file.table, file.row_numbers
    if row_number > len(row_numbers):
        raise UserError(f"--row is {row_number}, but {path} has {len(row_numbers)} rows.")
    row, source = table[table.index == row_numbers[row_number - 1]], str(path)
    if row.empty:
        raise UserError(
            f"--row is {row_number}, but that row of {path} is empty or holds no record."
        )
    features, groups = model.encode(row, source), model.read_groups(row, source)
    names = model.metadata.input_columns
    labels = [
        format_value_label(name, [*texts, None][codes[0]])
        for name, values in zip(names, select_columns(row, names, source), strict=True)
        for codes, texts in [factorize_values(values)]
    ]
    groups = np.zeros(1, int) if groups is None else groups
    explainer = ShapleyExplainer(model)
    return explain_rows(explainer, features, groups, [f"row {row_number}"], [labels])[0]


def explain_rows(
    explainer: ShapleyExplainer,
    features: np.ndarray,
    groups: np.ndarray,
    names: list[str],
    value_labels: list[list[str]],
) -> list[LocalExplanation]:
    """Explain a few encoded rows. Each has a name, and a label for each column's value."""
    return [
        LocalExplanation(
            title=title,
            values=values,
            labels=labels,
            base_score=base_score,
            task=explainer.target.task,
        )
        for title, values, labels, base_score in zip(
            _format_titles(explainer.model, features, groups, names),
            explainer.compute_values(features, groups),
            value_labels,
            explainer.compute_base_scores(features, groups),
            strict=True,
        )
    ]


def explain_images(
    model: SavedModel, files: "Sequence[ImageFile]", features: "FeatureStore", names: list[str]
) -> list[LocalExplanation]:
    from fairveil.models.vision.images import read_image
    from fairveil.models.vision.network import load_described_backbone

    maps, encoder = compute_attention(model, features), _get_image_encoder(model)
    preprocessing = load_described_backbone(encoder.state.description).preprocessing
    images = (read_image(file, preprocessing).permute(1, 2, 0).numpy() for file in files)
    titles = _format_titles(
        model, encoder.network.compute_representations(features).numpy(), None, names
    )
    return [
        LocalExplanation(title=title, values=values, image=image)
        for title, values, image in zip(titles, maps, images, strict=True)
    ]


def compute_attention(model: SavedModel, features: "FeatureStore") -> np.ndarray:
    """Return the Grad-CAM map for each image's decision, scaled to a peak of 1."""
    import torch

    from fairveil.models.vision.grad_cam import compute_attention_maps

    if not (network := model.network):
        raise UserError("Grad-CAM needs a differentiable model, and this one has no gradient.")

    def compute_logits(representation: torch.Tensor) -> torch.Tensor:
        if (outputs := network(representation)).shape[1] > 2:
            # A bound's shifts can decide for another class than that of the highest output.
            decisions = model.predictor.predict(representation.detach().numpy()).decisions
            centered = outputs - outputs.mean(dim=1, keepdim=True)
            return centered.gather(1, torch.from_numpy(decisions)[:, None])
        margin = network.compute_margin(representation)
        return torch.stack([-margin, margin], dim=1)

    return scale_to_peak(
        compute_attention_maps(_get_image_encoder(model).network, features, compute_logits)
    )


def _get_image_encoder(model: SavedModel) -> ImageEncoder:
    assert model.image_encoder
    return model.image_encoder


def _format_titles(
    model: SavedModel, features: np.ndarray, groups: np.ndarray | None, names: list[str]
) -> list[str]:
    predictions = model.format_predictions(model.predictor.predict(features, groups))
    if "score" not in predictions:
        return [
            f"{name}\nprediction: {format_amount(amount)}"
            for name, amount in zip(names, predictions["prediction"], strict=True)
        ]
    return [
        f"{name}\ndecision: {label}" + ("" if np.isnan(score) else f" (score {score:.2f})")
        for name, label, score in zip(
            names, predictions["prediction"], predictions["score"], strict=True
        )
    ]
