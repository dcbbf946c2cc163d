"""The `published` key of a study file: a paper's figures for some of the configurations."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field, FiniteFloat

from fairveil.core.errors import UserError, suggest_name
from fairveil.core.settings import ConfigSection


class PublishedEntry(ConfigSection):
    name: str
    where: dict[str, Any] = {}  # maps a dotted key to its value, or to a list of allowed values
    metrics: Annotated[dict[str, FiniteFloat], Field(min_length=1)]  # by column of results.csv

    def matches(self, data: Mapping[str, Any], method: Mapping[str, Any]) -> bool:
        """Return whether a configuration with these sections has every setting of `where`."""
        sections = {"data": data, "method": method}
        for key, expected in self.where.items():
            section, _, name = key.partition(".")
            value = sections[section].get(name)
            if value != expected and not (isinstance(expected, list) and value in expected):
                return False
        return True


class PublishedFigures(ConfigSection):
    source: str
    figures: Annotated[list[PublishedEntry], Field(min_length=1)]

    def validate_keys(self, known_keys: Collection[str]) -> None:
        """Raise `UserError` if a `where` has a key that is not among the dotted `known_keys`."""
        for entry in self.figures:
            if unknown := [key for key in entry.where if key not in known_keys]:
                raise UserError(
                    f"published.figures: `where` of {entry.name!r} has the unknown key "
                    f"{unknown[0]!r}. {suggest_name(unknown[0], sorted(known_keys))}"
                )
