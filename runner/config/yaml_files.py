"""Read settings from YAML, from KEY=VALUE arguments, and from Python values."""

import inspect
import io
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter

from fairveil.core.errors import UserError
from fairveil.core.settings import validate_settings
from fairveil.runner.config.search import convert_domain
from fairveil.tasks.config import IN_MEMORY_PATH, SITE_PATH

# The limits of a YAML file. Its depth and its nodes are counted with its aliases expanded.
MAX_BYTES, MAX_DEPTH, MAX_NODE_COUNT = 2**20, 32, 200_000
PATH_KEYS = {
    *("data.path", "data.test_path", "data.attention_path", "data.pretrain_path"),
    *("data.encrypted", "data.scores", "data.certificate", "data.secret_key", "data.holdout"),
    "method.backbone_weights",
    *("like", "bottleneck"),  # the path keys of a schema file
}


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE arguments. Paths in the values are relative to the working directory."""
    changes = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"{override!r} is not an override. Write KEY=VALUE, as in repeats=3.")
        changes[key] = resolve_paths(key, parse_yaml(text, override), Path.cwd())
    return changes


def load_settings[Settings](path: Path, settings_class: type[Settings]) -> Settings:
    """Read the YAML file at `path` as `settings_class`. Its paths are relative to its directory."""
    raw = read_yaml(path)
    try:
        return validate_settings(
            settings_class, resolve_paths("", raw if isinstance(raw, dict) else {}, path.parent)
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def resolve_paths(key: str, value: Any, directory: Path) -> Any:
    """Return `value` with its paths resolved against `directory`. `key` is its dotted name."""
    if isinstance(value, dict):
        return {
            name: resolve_paths(f"{key}.{name}".lstrip("."), item, directory)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [resolve_paths(key, item, directory) for item in value]
    setting = key.removeprefix("grid.").removeprefix("search.space.").removesuffix(".choice")
    if (
        isinstance(value, str)
        and setting in PATH_KEYS
        and Path(value) not in (IN_MEMORY_PATH, SITE_PATH)
    ):
        return str((directory / Path(value).expanduser()).resolve())
    return value


def convert_to_plain(value: Any) -> Any:
    """Convert a study that Python code built to the values that its YAML file would give."""
    if isinstance(value, Mapping):
        return {convert_to_plain(key): convert_to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(convert_to_plain, value))
    if isinstance(value, Path):
        return str(value.resolve())
    if inspect.isclass(value) or inspect.isfunction(value):
        if "<" in value.__qualname__:
            raise UserError(
                f"a study cannot name {value.__qualname__}. Define it with `def` or `class`, at a "
                "module's top level."
            )
        return f"{value.__module__}:{value.__qualname__}"
    if hasattr(value, "tolist"):
        return convert_to_plain(value.tolist())
    if hasattr(value, "get_params"):
        defaults = inspect.signature(type(value)).parameters
        changed = {
            name: item
            for name, item in value.get_params(deep=False).items()
            if name not in defaults or repr(item) != repr(defaults[name].default)
        }
        return convert_to_plain({"kind": type(value), **changed})
    if hasattr(value, "get_sampler"):
        return convert_to_plain(convert_domain(value))
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"a study cannot store a {type(value).__name__}. Give it as "
        f"{{'kind': its class, ...its arguments}}."
    )


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        return parse_yaml(file.read(MAX_BYTES + 1), str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML 1.2, in which `yes` and `no` are text. A date becomes its ISO text."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} has more than {MAX_BYTES:,} bytes, the limit for settings.")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _validate_expansion(root, source)
        return _convert_dates(yaml.constructor.construct_document(root))
    except UserError:
        raise
    except MaxDepthExceededError:
        raise _create_depth_error(source) from None
    except DuplicateKeyError as error:
        line = error.problem_mark.line + 1
        raise UserError(f"{source}: the key in line {line} is given twice. Remove one.") from None
    except YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None
    except (ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        raise UserError(
            f"{source} is not valid YAML: {error}. Put a value in quotes if it is text."
        ) from None


class _Representer(RoundTripRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(
        self, tag: Any, value: Any, style: Any = None, anchor: Any = None
    ) -> ScalarNode:
        """Write unprintable text in double quotes, as no other style preserves U+0085."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def format_yaml(value: Any) -> str:
    """Return `value` as YAML 1.2, including the comments of any `CommentedMap`."""
    yaml, text = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = MAX_BYTES
    yaml.Representer = _Representer
    yaml.dump(value, text)
    return text.getvalue()


def _validate_expansion(root: Node, source: str) -> None:
    """Refuse a document that exceeds `MAX_DEPTH` or `MAX_NODE_COUNT` once aliases are expanded.

    Aliases share nodes, so a few lines can stand for billions of values, or for a cycle.
    """
    pending, node_count = [(root, 1)], 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _create_depth_error(source)
        if isinstance(node, CollectionNode):
            is_mapping = isinstance(node, MappingNode)
            children = [item for pair in node.value for item in pair] if is_mapping else node.value
            pending += [(child, depth + 1) for child in children]
            if (node_count := node_count + len(children)) > MAX_NODE_COUNT:
                raise UserError(
                    f"{source} expands to more than {MAX_NODE_COUNT:,} values, the limit. Remove "
                    "its nested aliases."
                )


def _create_depth_error(source: str) -> UserError:
    return UserError(
        f"{source} is nested more than {MAX_DEPTH} levels deep, the limit. Remove the extra "
        "brackets, or the alias that refers to its own value."
    )


def _convert_dates(value: Any) -> Any:
    if isinstance(value, dict):
        return {_convert_dates(key): _convert_dates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_dates, value))
    return value.isoformat() if isinstance(value, date) else value
