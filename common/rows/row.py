"""One row of a user's data, read by field rather than by column name."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from ..system.errors import UserError
from .cells import as_json, is_blank, is_spreadsheet_error, normal, number_text, unpacked
from .messages import Turn, is_chat, read_messages, role_of, unwrapped, without_nulls
from .responses import are_items, chat_messages, chat_request, is_request

ADDED_TO_PROMPT = ("instruction", "input", "body", "context", "system", "history")
"""Fields that are added to the prompt. They never use a column mapped to another field: it may be the answer."""
_OPTIONAL_FIELDS = {"reply", "level", "tools"}
"""Fields whose columns count as the user's extra columns unless they were read."""
_PRINTED_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""")


class RowError(UserError):
    """One row is unusable. `bad_rows=skip` reports it and goes on."""


class KnownFlaw(RowError):
    """A fault that a public dataset is known to have in a few rows. It is reported, and the row is skipped."""


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's own mapping, which replaces a field's usual names."""
    conventions: Mapping[str, Any] = field(default_factory=dict)
    """The settings that say what a file may leave open, such as `label_base`."""
    rewarded: bool = False
    """True when a reward of the user's gets every column."""
    whole: bool = True
    """Whether a problem also keeps the raw cells that its fields were read from, for a reward."""

    def names(self, name: str) -> tuple[str, ...]:
        if name in self.columns:
            return (normal(self.columns[name]),)
        names = (name, *self.fields.get(name, ()))
        if self.columns and name in ADDED_TO_PROMPT:
            return tuple(alias for alias in names if alias not in map(normal, self.columns.values()))
        return names

    @cached_property
    def present(self) -> Callable[[tuple[str, ...]], dict[str, list[str]]]:
        """A cache, per set of column names, of the columns that can supply each field."""
        return lru_cache(maxsize=64)(lambda columns: {})

    def known(self) -> set[str]:
        names = {column for name in self.fields for column in self.names(name)}
        return names | {column.partition(".")[0] for column in names}


@dataclass
class Origin:
    """The file or dataset that rows came from, for decisions that need all of its rows."""

    name: str
    rows: Callable[[], Iterable["Row"]]
    """Reads it again from the start."""
    delimiter: str | None = None
    """None unless it is a table of text cells. Empty for a workbook."""
    settled: dict[str, Any] = field(default_factory=dict)


class _Cells(dict[str, Any]):
    """Remembers which cells were asked for."""

    asked: set[str]

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)


def _inside(value: Any, path: list[str]) -> Any:
    for step in path:
        value = unpacked(value)
        if isinstance(value, list | tuple) and re.fullmatch(r"[0-9]{1,9}", step) and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict):
            value = next((item for name, item in value.items() if normal(name) == step), None)
        else:
            return None
    return value


class Row:
    def __init__(
        self, values: Mapping[str, Any], source: str, place: str, schema: Schema, path: Path | None = None
    ) -> None:
        self.values = _Cells({normal(name): value for name, value in values.items()})
        self.values.asked = set()
        self._present = schema.present(tuple(self.values))
        self.original = values
        """The cells under the names that they have in the file."""
        self.source, self.place, self.schema, self.path = source, place, schema, path
        self.number = 0
        """Its position among all rows being loaded, from 1."""
        self.origin: Origin | None = None
        self.remarks: list[str] = []
        """Warnings about a row that is kept. Rows with the same remark share one warning."""

    @property
    def where(self) -> str:
        return f"{self.source}, {self.place}"

    @property
    def id(self) -> str:
        return self.text("id", default=str(self.number))

    @property
    def full_chats(self) -> bool:
        """False in runs from before the setting of this name, whose rows must be read as they were."""
        return self.schema.conventions.get("full_chats", True)

    def error(self, message: str) -> RowError:
        return RowError(f"{self.where}: {message}")

    def _find(self, name: str) -> tuple[str | None, Any]:
        if (columns := self._present.get(name)) is None:
            columns = self._present[name] = [
                alias
                for alias in self.schema.names(name)
                if alias in self.values or alias.partition(".")[0] in self.values
            ]
        if name == "question" and len(columns) > 1:
            columns = sorted(columns, key=self._is_whole_prompt, reverse=True)
        for column in columns:
            if column in self.values:
                value = self.values[column]
            else:
                root, *path = column.split(".")
                value = _inside(self.values[root], path)
            if not is_blank(value):
                return column, value
        return None, None

    def _is_whole_prompt(self, column: str) -> bool:
        """Whether a column holds a full prompt, which takes precedence over a bare question column."""
        if column == "prompt" and self.schema.rewarded:
            return True
        value = unpacked(dict.get(self.values, column))
        roles = [role_of(message) for message in value] if is_chat(value) else []
        return len(roles) > 2 or "system" in roles

    def get(self, name: str) -> Any:
        """The field's value, or None when it is absent or blank. A dotted column name reaches into a cell."""
        return self._find(name)[1]

    def column(self, name: str) -> str | None:
        """The column that gives the field its value."""
        return self._find(name)[0]

    def unread(self) -> list[str]:
        """The columns with a value that reading the row did not look at."""
        left = self.values.keys() - self.values.asked
        return [name for name, value in self.original.items() if normal(name) in left and not is_blank(value)]

    def further_cells(self) -> dict[str, Any]:
        """The cells that supplied no field, as JSON. Call it after the row has been read."""
        asked = set(self.values.asked)
        given = asked | {
            (self.column(name) or "").partition(".")[0] for name in self.schema.fields.keys() - _OPTIONAL_FIELDS
        }
        self.values.asked = asked
        cells = {str(name): as_json(cell) for name, cell in self.original.items() if normal(name) not in given}
        return cells.pop("columns") | cells if isinstance(cells.get("columns"), dict) else cells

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
        return self.checked(self.as_text(self.need(name), name), name)

    def checked(self, text: str, name: str) -> str:
        if is_spreadsheet_error(text):
            raise self.error(f"'{name}' is missing: it holds the spreadsheet error {text}. Fill it in.")
        return text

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
        """The field, with a list or object that a spreadsheet cell holds as text read back.

        The Responses API's items and requests come in the layout of Chat Completions.
        """
        value = unpacked(self.get(name))
        try:
            if self.full_chats and name in ("question", "prompt") and is_request(value):
                return chat_request(value)
            return chat_messages(value) if self.full_chats and are_items(value) else value
        except ValueError as error:
            raise self.error(f"'{name}' {error}") from None

    def unpadded(self, name: str) -> Any:
        """As `nested`, without the nulls that a table format pads objects with."""
        is_json = self.path is not None and ".parquet" not in self.path.name.lower()
        return self.nested(name) if is_json else without_nulls(self.nested(name))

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

    def messages(self, name: str, images: list[Any] | None = None) -> list[Turn]:
        """The field as chat messages. Plain text is one message from the user.

        Images among a message's typed parts are added to `images`, and refused without it.
        """
        value = unwrapped(self.unpadded(name))
        if isinstance(value, str) and _PRINTED_CHAT.match(value):
            raise self.error(f"'{name}' starts like a list of messages but is cut short or damaged. Write it as JSON.")
        if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
            return [{"role": "user", "content": self.text(name)}]
        if all("type" in item for item in value) and not is_chat(value):
            value = [{"role": "user", "content": value}]
        try:
            return read_messages(value, lambda part: self.as_text(part, name), images, self.full_chats)
        except ValueError as error:
            raise self.error(f"'{name}' {error}") from None
