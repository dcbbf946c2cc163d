"""Declare settings as typed attributes, and validate them with one message for all problems."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, dataclass_transform

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from fairveil.core.errors import UserError, suggest_name

Label = str | bool | int | float
Labels = Annotated[tuple[Label, ...], BeforeValidator(lambda v: [v] if isinstance(v, Label) else v)]
Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]

_VALIDATION = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ConfigSection(BaseModel):
    """A section of a settings file."""

    model_config = _VALIDATION | ConfigDict(frozen=True)


def create_optional_field(default: Any) -> Any:
    """Create a pydantic field that is omitted from the JSON while it equals `default`.

    A file that predates the field therefore keeps its JSON and its digest.
    """
    return Field(default, exclude_if=lambda value: value == default)


@dataclass_transform(kw_only_default=True, eq_default=False)
def declare_parameters[Config](cls: type[Config]) -> type[Config]:
    """Make the annotated attributes of a class its keyword-only constructor arguments.

    Use it as the decorator of a `FairClassifier` or `FairRegressor` subclass. The constructor only
    stores the arguments. `fit` validates them against their annotations.

    Args:
        cls: The class to decorate. It inherits the arguments of its decorated base classes.

    Returns:
        The same class, as a dataclass.
    """
    cls.__pydantic_config__ = _VALIDATION  # type: ignore[attr-defined]
    return dataclass(kw_only=True, eq=False, repr=False)(cls)


def list_keys(settings_class: Any) -> list[str]:
    """Return the field names of `settings_class`, which is a pydantic model or a dataclass."""
    if issubclass(settings_class, BaseModel):
        return list(settings_class.model_fields)
    return [field.name for field in fields(settings_class)]


def get_values(config: Any) -> dict[str, Any]:
    """Return the value of each field of `config`, which is a pydantic model or a dataclass."""
    return {key: getattr(config, key) for key in list_keys(type(config))}


def validate_settings[Settings](
    settings_class: type[Settings], values: Mapping[str, Any], prefix: str = "", owner: str = ""
) -> Settings:
    """Validate `values`, and build a dataclass or a `ConfigSection` from them.

    Args:
        settings_class: The class to build.
        values: The value of each key. None leaves a key at its default.
        prefix: The text before each key in the error message, such as `method.`.
        owner: The description of the class in the message for an unknown key.

    Raises:
        UserError: If any key or value is invalid. The one message lists every problem.
    """
    given = {key: _to_builtin(value) for key, value in values.items() if value is not None}
    try:
        return _get_adapter(settings_class).validate_python(given)
    except ValidationError as error:
        messages: dict[str, list[str]] = {}
        for detail in error.errors():
            key = str(detail["loc"][0]) if detail["loc"] else ""
            text = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                text = f"no such key{owner}. {suggest_name(key, list_keys(settings_class))}"
            elif key and detail["type"] != "missing":
                text += f" (found {detail['input']!r:.60})"
            messages.setdefault((prefix + key).rstrip("."), []).append(text)
        lines = (f"{key}: {', or '.join(texts)}" for key, texts in messages.items())
        raise UserError("\n".join(lines)) from None


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array, as a parameter grid holds them, to built-in types."""
    return value.tolist() if hasattr(value, "tolist") else value


_get_adapter: Any = cache(TypeAdapter)
