"""Convert a predictor to named tensors and back. Only a plug-in's own object has no such form."""

from typing import TYPE_CHECKING

import numpy as np

from fairveil.models.data import Predictor
from fairveil.models.fairness.shifts import GroupTerms, LinearTerms, ShiftedPredictor
from fairveil.models.nn.array_network import ArrayNetwork, LayerName
from fairveil.models.postprocess.class_scores import ClassScorePredictor

if TYPE_CHECKING:
    from fairveil.models.boosting.trees import TreeEnsemble

TREES_PREFIX, GROUP_PREFIX, SHIFT_NAME = "trees.", "group_trees.", "group_shift"
COEFFICIENTS_NAME, KNOTS_NAME = "shift_coefficients", "shift_knots"
SCORE_FEATURES_NAME = "score_features"


def split_predictor(predictor: Predictor) -> tuple[dict[str, np.ndarray], Predictor | None]:
    """Return a predictor's tensors, and the plug-in's object that they do not hold, if any."""
    from fairveil.models.nn.network import Network  # PyTorch is slow to import

    if isinstance(predictor, ShiftedPredictor):
        tensors, external = split_predictor(predictor.base)
        tensors |= {COEFFICIENTS_NAME: predictor.coefficients, KNOTS_NAME: predictor.knots}
        if group_model := getattr(predictor.terms, "group_model", None):
            tensors |= _convert_trees(GROUP_PREFIX, group_model)
        return tensors, external
    if isinstance(predictor, ClassScorePredictor):
        return {SCORE_FEATURES_NAME: predictor.feature_indices}, None
    if isinstance(predictor, Network):
        predictor = predictor.to_arrays()
    if isinstance(predictor, ArrayNetwork):
        return dict(predictor.state), None
    from fairveil.models.boosting.adjusted import AdjustedPredictor  # Numba is slow to import
    from fairveil.models.boosting.trees import TreeEnsemble

    if isinstance(predictor, TreeEnsemble):
        return _convert_trees(TREES_PREFIX, predictor), None
    if not isinstance(predictor, AdjustedPredictor):
        return {}, predictor
    tensors, external = split_predictor(predictor.base)
    tensors[SHIFT_NAME] = np.array([*predictor.shift, predictor.threshold], float)
    return tensors | _convert_trees(GROUP_PREFIX, predictor.group_model), external


def get_layer_names(predictor: Predictor) -> dict[str, list[LayerName]]:
    """Return the layers of the network that `predictor` is or adjusts, or none."""
    from fairveil.models.nn.network import Network

    if isinstance(predictor, Network):
        return predictor.get_layer_names()
    if isinstance(predictor, ArrayNetwork):
        return predictor.layer_names
    return get_layer_names(base) if (base := getattr(predictor, "base", None)) else {}


def join_predictor(
    tensors: dict[str, np.ndarray], layers: dict[str, list[LayerName]], external: Predictor | None
) -> Predictor:
    """Rebuild a predictor from the results of `split_predictor` and `get_layer_names`."""
    base = external
    if layers:
        base = ArrayNetwork(layers, {k: v for k, v in tensors.items() if k.split(".")[0] in layers})
    elif SCORE_FEATURES_NAME in tensors:
        base = ClassScorePredictor(tensors[SCORE_FEATURES_NAME])
    base = base or _load_trees(TREES_PREFIX, tensors)
    if COEFFICIENTS_NAME in tensors:
        terms = _load_terms(tensors)
        return ShiftedPredictor(base, terms, tensors[COEFFICIENTS_NAME], tensors[KNOTS_NAME])
    if SHIFT_NAME not in tensors:
        return base
    from fairveil.models.boosting.adjusted import AdjustedPredictor  # Numba is slow to import

    shift, threshold = tensors[SHIFT_NAME][:-1], float(tensors[SHIFT_NAME][-1])
    return AdjustedPredictor(base, _load_trees(GROUP_PREFIX, tensors), shift, threshold)


def _load_terms(tensors: dict[str, np.ndarray]) -> GroupTerms:
    if not select_prefix(GROUP_PREFIX, tensors):
        return LinearTerms()
    from fairveil.models.boosting.adjusted import TreeTerms

    return TreeTerms(_load_trees(GROUP_PREFIX, tensors))


def _load_trees(prefix: str, tensors: dict[str, np.ndarray]) -> "TreeEnsemble":
    from fairveil.models.boosting.trees import TreeEnsemble

    return TreeEnsemble(**select_prefix(prefix, tensors))


def add_prefix(prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the `tensors` whose names start with `prefix`, with that prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _convert_trees(prefix: str, trees: "TreeEnsemble") -> dict[str, np.ndarray]:
    return add_prefix(prefix, vars(trees))
