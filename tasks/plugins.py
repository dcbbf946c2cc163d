"""Import the methods, data sets and metrics that a study names as `package.module:name`."""

import copyreg
import importlib
import inspect
import pkgutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import MISSING, dataclass, field
from hashlib import sha256
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from fairveil.core.errors import UserError


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ":" in name


@dataclass(eq=False)
class PluginLoader:
    """An importer that searches `directories`, and then `sys.path`.

    A pickled copy holds every object that was loaded. It carries the code of modules that are not
    installed, so other nodes need no files.
    """

    directories: Sequence[Path] = ()
    _objects: dict[str, Any] = field(default_factory=dict)

    def load(self, path: str, key: str) -> Any:
        """Import the class or function at `path`. `key` names the setting in error messages."""
        if path not in self._objects:
            try:
                with self.extend_import_path():
                    self._objects[path] = pkgutil.resolve_name(path)
            except (Exception, SystemExit) as error:
                raise UserError(
                    f"{key}: cannot import {path!r} ({type(error).__name__}: {error}). The module "
                    "must be installed, beside the study file, or in the working directory."
                ) from error
            self._validate_import_is_current(path.partition(":")[0].partition(".")[0], key)
        if not callable(self._objects[path]):
            raise UserError(f"{key}: {path!r} is neither a class nor a function.")
        return self._objects[path]

    @contextmanager
    def extend_import_path(self) -> Iterator[None]:
        importlib.invalidate_caches()
        original, sys.path = sys.path, [*map(str, self.directories), *sys.path]
        try:
            yield
        finally:
            sys.path = original

    def compute_source_digest(self, paths: Iterable[str]) -> str | None:
        """Return a digest of the source code of the loaded objects at `paths`.

        Only objects from local files count. The result is None if there are none.
        """
        sources = []
        for value in map(self._objects.__getitem__, paths):
            if _get_local_root(inspect.getmodule(value)):
                with suppress(OSError, TypeError):
                    sources.append(inspect.getsource(value))
        return sha256("".join(sources).encode()).hexdigest() if sources else None

    def _validate_import_is_current(self, module_name: str, key: str) -> None:
        """Refuse a module that was imported from another file, or whose file has since changed.

        Python imports a module only once, so a later study would otherwise run the wrong code.
        """
        module = sys.modules.get(module_name)
        spec = PathFinder.find_spec(module_name, list(map(str, self.directories)))
        if not (module and module.__spec__ and spec and spec.origin):
            return
        source = Path(spec.origin).read_bytes()
        imported = vars(module.__spec__).setdefault("fairveil_source", source)  # a reload resets it
        if (
            imported != source
            or Path(module.__spec__.origin or "").resolve() != Path(spec.origin).resolve()
        ):
            raise UserError(
                f"{key}: this process has imported {module_name!r} from another or an older file "
                f"than {spec.origin}. Restart Python, or call importlib.reload."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        from unittest.mock import patch  # slow to import

        modules = map(inspect.getmodule, self._objects.values())
        roots = set(filter(None, map(_get_local_root, modules)))
        registered = cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as stack:
            # A dataclass's fields are compared with this sentinel by identity, so it is not copied.
            reducers = {type(MISSING): lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",))}
            stack.enter_context(patch.dict(copyreg.dispatch_table, reducers))
            for name, module in list(sys.modules.items()) if roots else ():
                if (
                    name not in registered
                    and _get_local_root(module) in roots
                    and module.__name__ == name
                ):
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return _restore_loader, (cloudpickle.dumps(self._objects),)
            except Exception as error:
                raise UserError(
                    f"the plug-ins {', '.join(self._objects)} cannot be sent to Ray's workers "
                    f"({error}). Remove the global that they use, or install their package."
                ) from error


def _restore_loader(data: bytes) -> PluginLoader:
    return PluginLoader((), cloudpickle.loads(data))


def _get_local_root(module: ModuleType | None) -> Path | None:
    """Return the `sys.path` entry of `module`, or None if it is installed or is fairveil's."""
    attributes = vars(module) if isinstance(module, ModuleType) else {}
    name, file = attributes.get("__name__", ""), attributes.get("__file__") or ""
    depth, parents = name.count(".") + ("__path__" in attributes), Path(file).absolute().parents
    if not file.endswith(".py") or name.partition(".")[0] == "fairveil" or depth >= len(parents):
        return None
    root = parents[depth]
    is_installed = root.name.endswith("-packages") or root == Path(sysconfig.get_path("stdlib"))
    return None if is_installed else root
