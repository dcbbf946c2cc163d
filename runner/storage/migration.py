"""Update the models that fairveil 0.1 wrote, in output directories and in MLflow's artifacts.

Their `MLmodel` files name a loader module that has moved. Nothing else in them needs a change.
"""

import os
import re
import shutil
from pathlib import Path

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import open_atomic, remove_abandoned_files

LOADER_MODULE = "fairveil.mlflow_model"
_FORMAT_1_LOADER = re.compile(rb"^( +loader_module: )runner\.mlflow_model(?=\r?$)", re.MULTILINE)


def migrate_directory(directory: Path) -> list[Path]:
    """Update every `MLmodel` file of fairveil 0.1 under `directory`, and return their paths.

    All files are read and checked first, and each is replaced atomically. An interrupted call can
    be repeated.
    """
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Name one that holds results or mlruns/.")
    updated = {}
    for path in sorted(filter(Path.is_file, directory.rglob("MLmodel"))):
        remove_abandoned_files(path.parent)  # also beside a model that needs no update
        content, match_count = _FORMAT_1_LOADER.subn(
            rb"\1" + LOADER_MODULE.encode(), path.read_bytes()
        )
        if match_count and (path.parent / "model.json").exists():
            updated[path.resolve()] = content
    if read_only := [path.parent for path in updated if not os.access(path.parent, os.W_OK)]:
        raise UserError(f"{read_only[0]} is not writable, so nothing was changed.")
    for path, content in updated.items():
        with open_atomic(path) as file:
            file.write(content)
            shutil.copymode(path, file.name)
    return list(updated)
