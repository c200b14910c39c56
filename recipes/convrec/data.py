"""Dialogues with the items that were recommended in them, and the prompt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...common.data.turns import flatten
from ...common.rows.row import Row
from ...common.samples import Conversation, user
from ...common.settings.fields import fill
from ...common.system.errors import UserError, log, some
from ...common.task import Problem, Purpose, Wording
from . import redial
from .catalog import Catalog
from .config import ConvRecSettings
from .items import Item, named, plain_id

FIELDS = {
    "dialogue": ("dialog", "conversation", "input", "prompt", "messages", "context", "query", "text", "conversations"),
    "targets": ("target", "groundtruth_with_release_year", "ground_truth", "groundtruth", "gt_list", "rec", "items"),
    "seen": ("seen_titles", "prev_list", "prev_entity"),
    "demonstration": ("completion",),
    "suggestions": (),
    "instruction": (),
    "thread": ("dialog_id", "conversationid"),
    "mentions": ("moviementions",),
    "recommender": ("respondentworkerid",),
    "forms": ("respondentquestions",),
}
_END_OF_INSTRUCTION = "Here is the conversation:"
"""Where the dialogue starts in a Reddit-v2 prompt."""
_SEPARATOR = re.compile(r"[\n|;]|(?<=\(\d{4}\)),")


@dataclass(kw_only=True)
class Dialogue(Problem):
    dialogue: str
    targets: list[Item] = field(default_factory=list)
    seen: list[Item] = field(default_factory=list)
    """Items that the dialogue already names."""
    demonstration: list[str] = field(default_factory=list)
    """A finished list for SFT."""
    suggestions: list[str] = field(default_factory=list)
    """A teacher's zero-shot list."""
    instruction: str | None = None
    thread: str | None = None
    """Ties together the rows that are turns of one conversation, so that they are held out together."""

    def identity(self) -> str:
        return self.thread or " ".join(self.dialogue.casefold().split())

    def wording(self) -> Wording:
        return Wording(self.dialogue, repr(sorted(map(repr, self.targets))))


def prompt_for(problem: Dialogue, settings: ConvRecSettings) -> Conversation:
    if settings.keep_instruction and problem.instruction:
        return [user(f"{problem.instruction} {problem.dialogue}")]
    return [user(fill(settings.prompt, dialogue=problem.dialogue, count=settings.list_length, things=settings.things))]


def _dialogue(row: Row) -> str:
    value = row.nested("dialogue")
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        return "\n".join(filter(None, row.texts("dialogue")))
    return flatten(row.messages("dialogue"))


def _lines(row: Row, name: str) -> list[str]:
    """A list given as text, as lines, or as an assistant's message."""
    texts = (row.as_text(v.get("content", v.get("value")) if isinstance(v, dict) else v, name) for v in row.items(name))
    return [line.strip() for text in texts for line in text.split("\n") if line.strip()]


def _values(row: Row, name: str, catalog: Catalog | None) -> list[Any]:
    """A field's values. One text cell may hold several, separated by `;` or `|`."""
    if isinstance(cell := row.nested(name), str) and not (catalog and catalog.exact(cell) is not None):
        if catalog and all(plain_id(part.strip()) in catalog.ids for part in cell.split(",")):
            return cell.split(",")
        return [part for part in _SEPARATOR.split(cell) if part.strip()]
    return row.items(name)


def _is_seen_title(row: Row, text: str, catalog: Catalog) -> bool:
    """Seen titles come without a year, so `300` is the film, unless the row names other items by id."""
    values = [*_values(row, "targets", catalog), *_values(row, "seen", catalog)]
    others = {plain_id(str(value).strip()) for value in values} - {text}
    return bool(catalog.matching(named(text))) and not any(other in catalog.ids for other in others)


def _items(row: Row, name: str, catalog: Catalog | None) -> list[Item]:
    """Names, (title, year) pairs or ids."""
    values, entities = _values(row, name, catalog), redial.entities_beside(row)

    def item(value: Any) -> Item:
        if isinstance(value, dict):
            title = value.get("title") or value.get("name")
            value = [title, value.get("year")] if title or "id" not in value else value["id"]
        if isinstance(value, list | tuple) and len(value) in (1, 2):
            return named(row.as_text(value[0], name), *value[1:])
        text = row.checked(row.as_text(value, name), name)
        if catalog is None or catalog.exact(text) is None:
            text = plain_id(text) if entities is not None or (catalog and plain_id(text) in catalog.ids) else text
        if entities is not None and text.isdigit():
            if text not in entities:
                raise ValueError(f"{redial.ENTITIES} does not name the id {text}. Use the files of one set.")
            return entities[text]
        if catalog is None:
            return named(text)
        index = catalog.exact(text)
        if text in catalog.ids:
            is_title = index is not None or (name == "seen" and _is_seen_title(row, text, catalog))
            if not (is_title and isinstance(value, str)):
                return catalog.with_id(text)
        return named(text) if index is None else catalog[index]

    try:
        return list(dict.fromkeys(map(item, values)))
    except ValueError as error:
        raise row.error(f"in '{name}', {error}") from error


def read(row: Row, purpose: Purpose, catalog: Catalog | None) -> Iterator[Dialogue]:
    thread = row.text("thread", default="") or None
    if row.has("mentions"):
        for number, (said, targets, seen) in enumerate(redial.turns(row), 1):
            yield Dialogue(id=f"{row.id}.{number}", dialogue=said, targets=targets, seen=seen, thread=thread)
        return
    problem = Dialogue(id=row.id, dialogue=_dialogue(row), seen=_items(row, "seen", catalog), thread=thread)
    problem.instruction = row.text("instruction", default="") or None
    before, marker, after = problem.dialogue.partition(_END_OF_INSTRUCTION)
    if marker and not problem.instruction:
        problem.instruction, problem.dialogue = before + marker, after.strip()
    if not problem.dialogue:
        raise row.error("'dialogue' is empty. Fill it in.")
    if purpose != "predict":
        row.need("targets")
        problem.targets = _items(row, "targets", catalog)
        if not problem.targets:
            raise row.error("'targets' is empty. List the items that were recommended.")
        problem.demonstration, problem.suggestions = _lines(row, "demonstration"), _lines(row, "suggestions")
    yield problem


@dataclass
class RowStats:
    """Counts over the rows read so far, used to report a wrong catalog or a missing teacher before training."""

    targets: int = 0
    outside: list[str] = field(default_factory=list)
    already_seen: int = 0
    demonstrated: bool = False
    lacks_suggestions: bool = False

    def add(self, problem: Dialogue, purpose: Purpose, catalog: Catalog) -> None:
        self.targets += len(problem.targets)
        seen = {index for item in problem.seen for index in catalog.matching(item)}
        for target in problem.targets:
            if not (meant := catalog.matching(target)):
                self.outside.append(f"'{target.label[:60]}' (id {problem.id})")
            self.already_seen += not seen.isdisjoint(meant)
        if purpose == "train":
            self.demonstrated |= bool(problem.demonstration)
            self.lacks_suggestions |= not problem.suggestions

    def report(self, settings: ConvRecSettings) -> None:
        """Warn about targets that can never be hits, and reset the counts so that no warning repeats."""
        if self.outside and len(self.outside) == self.targets:
            raise UserError(
                f"No target is in the catalog {settings.catalog}: {some(self.outside, 3)}. "
                "Name the catalog of this data with --set catalog=FILE."
            )
        if self.outside:
            log.warning(
                f"{len(self.outside):,} of {self.targets:,} targets are not in the catalog {settings.catalog}, and "
                f"count as missed: {some(self.outside)}. Add them, or name another with --set catalog=FILE."
            )
        if self.already_seen and settings.exclude_seen:
            log.warning(
                f"{self.already_seen:,} of {self.targets:,} targets are already named in their dialogue, and count "
                "as missed. --set exclude_seen=false lets them be hits."
            )
        self.targets, self.outside, self.already_seen = 0, [], 0
