"""One row of a user's data, read by field rather than by column name."""

import ast
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import UserError


class RowError(UserError):
    """One row is unusable. `bad_rows=skip` reports it and goes on."""


class KnownFlaw(RowError):
    """A fault that a public dataset is known to have in a few rows. It is reported, and the row is skipped."""


@lru_cache(maxsize=4096)
def normal(name: object) -> str:
    """A column name without its letter case, spaces and hyphens."""
    return re.sub(r"[\s_\-]+", "_", str(name).strip().casefold())


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's own mapping, which replaces a field's usual names."""

    def names(self, name: str) -> tuple[str, ...]:
        return (normal(self.columns[name]),) if name in self.columns else (name, *self.fields.get(name, ()))

    def known(self) -> set[str]:
        return {column for name in self.fields for column in self.names(name)}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def number_text(value: float) -> str:
    """43.0 → `43`, and never an exponent."""
    return format(Decimal(repr(value)).normalize(), "f")


class Row:
    def __init__(
        self, values: Mapping[str, Any], source: str, place: str, schema: Schema, path: Path | None = None
    ) -> None:
        self.values = {normal(name): value for name, value in values.items()}
        self.original = values
        """The cells under the names that they have in the file."""
        self.source, self.place, self.schema, self.path = source, place, schema, path
        self.number = 0
        """Its position among all rows being loaded, from 1."""

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place}"

    @property
    def id(self) -> str:
        return self.text("id", default=str(self.number))

    def error(self, message: str) -> RowError:
        return RowError(f"{self.where}: {message}")

    def get(self, name: str) -> Any:
        """The field's value, or None when it is absent or blank."""
        for column in self.schema.names(name):
            if not is_blank(value := self.values.get(column)):
                return value
        return None

    def has(self, name: str) -> bool:
        return self.get(name) is not None

    def need(self, name: str) -> Any:
        if (value := self.get(name)) is not None:
            return value
        if any(column in self.values for column in self.schema.names(name)):
            raise self.error(f"'{name}' is empty. Fill it in.")
        raise self.error(
            f"no '{self.schema.columns.get(name, name)}' among its columns ({', '.join(self.values)[:200]}). "
            f"Name the right one with --set columns.{name}=NAME."
        )

    def text(self, name: str, default: str | None = None) -> str:
        if default is not None and not self.has(name):
            return default
        return self.as_text(self.need(name), name)

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, float):
            return number_text(value)
        if isinstance(value, list | dict | bytes) or value is None:
            raise self.error(f"'{name}' must be text or a number, not {str(value)[:60]}.")
        # A lone surrogate is valid JSON but cannot be tokenised or written.
        return str(value).replace("\r\n", "\n").strip().encode(errors="replace").decode()

    def nested(self, name: str) -> Any:
        """The field, with a list or object that a spreadsheet cell holds as text read back."""
        value = self.get(name)
        if isinstance(value, str) and value.lstrip()[0] in "[{":
            for parse in (json.loads, ast.literal_eval):
                try:
                    return parse(value)
                except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    continue
        return value

    def items(self, name: str) -> list[Any]:
        """The field as a list. A single value is a list of one."""
        value = self.nested(name)
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    def texts(self, name: str) -> list[str]:
        return [self.as_text(item, name) for item in self.items(name)]

    def integer(self, name: str) -> int:
        text = self.text(name)
        if not re.fullmatch(r"[+-]?\d{1,18}(\.0*)?", text):
            raise self.error(f"'{name}' must be a whole number, not '{text[:60]}'.")
        return int(text.partition(".")[0])

    def messages(self, name: str) -> list[dict[str, str]]:
        """The field as chat messages. Plain text is one message from the user."""
        value = self.nested(name)
        if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
            return [{"role": "user", "content": self.text(name)}]
        if not all("role" in item and "content" in item for item in value):
            raise self.error(f"each message in '{name}' needs a 'role' and a 'content'.")
        return [{"role": str(m["role"]).lower(), "content": self.as_text(m["content"], name)} for m in value]
