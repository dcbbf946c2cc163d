"""Store a plug-in's fitted object with skops, which runs no code that the file supplies."""

import sys
import zipfile
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import skops.io

from fairveil.core.errors import UserError, format_names
from fairveil.models.data import Predictor
from fairveil.models.external import ExternalPredictor
from fairveil.tasks.artifacts.pandas_state import PandasState, replace_pandas_objects
from fairveil.tasks.plugins import PluginLoader

# They hold only data. The user's class inside a `ModulePredictor` still needs trust.
_OWN_CLASSES = (
    f"{PandasState.__module__}.{PandasState.__name__}",
    "fairveil.models.dp_sgd.ModulePredictor",
)


def serialize_predictor(predictor: Predictor) -> bytes:
    """Serialize `predictor` with skops, which raises for an attribute that it cannot store."""
    stored = vars(predictor) if isinstance(predictor, ExternalPredictor) else predictor
    return skops.io.dumps(replace_pandas_objects(stored), compression=zipfile.ZIP_DEFLATED)


def load_predictor(path: Path, trusted: Sequence[str]) -> Predictor:
    """Load a predictor from the skops file at `path`.

    `trusted` names the modules or packages whose classes the file may import and instantiate.
    scikit-learn's own estimators and NumPy's arrays need no trust.

    Raises:
        UserError: If the file names code that is untrusted, is in the file's own directory, or
            cannot be imported.
    """
    data = path.read_bytes()
    names = skops.io.get_untrusted_types(data=data)
    trusted = [*trusted, *_OWN_CLASSES]
    if untrusted := [
        name for name in names if not any(f"{name}.".startswith(f"{t}.") for t in trusted)
    ]:
        packages = sorted({name.partition(".")[0] for name in untrusted})
        raise UserError(
            f"{path} names {format_names(untrusted)}, and loading it would import and run that "
            "code. If you trust the model's source, add "
            f"{' '.join(f'--trust {name}' for name in packages)} (in Python, trust={packages})."
        )
    with PluginLoader([Path.cwd()]).extend_import_path():
        if supplied := [name for name in names if _is_supplied_by(name, path.parent.resolve())]:
            raise UserError(
                f"{path} names {format_names(supplied)} in its own directory, whose code is never "
                "run."
            )
        try:
            stored = deepcopy(skops.io.loads(data, trusted=names))
        except (ImportError, AttributeError) as error:
            raise UserError(f"{path} needs code that cannot be imported here: {error}.") from error
    return ExternalPredictor(**stored) if isinstance(stored, dict) else stored


def _is_supplied_by(name: str, directory: Path) -> bool:
    """Return whether importing the dotted `name` could read a file in `directory`."""
    parts = name.split(".")
    prefixes = (
        Path(entry, *parts[:count]).resolve()
        for entry in sys.path
        for count in range(1, len(parts) + 1)
    )
    return any(
        prefix.is_relative_to(directory)
        and (prefix.is_dir() or any(prefix.parent.glob(f"{prefix.name}.*")))
        for prefix in prefixes
    )
