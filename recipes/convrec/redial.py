"""ReDial as collected, and ReDial and INSPIRED as processed by He et al., where items are entity numbers."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...common.data.text import Broken, json_records
from ...common.rows.row import Row
from ...common.system.errors import UserError
from .items import Item, named, squeeze

ENTITIES, ITEMS = "entity2id.json", "item_ids.json"
_QUALIFIER = re.compile(r" \((?:(\d{4})\b[^()]*|[^()]*\b(?:film|series|miniseries|franchise|novel|musical))\)$")


def entity_item(name: str) -> Item:
    """`<http://dbpedia.org/resource/Water_(1985_film)>` or `Water (1985)` → Water, 1985."""
    title = squeeze(unquote(name.strip("<>").partition("/resource/")[2]).replace("_", " ") or name)
    match = _QUALIFIER.search(title)
    return Item(title[: match.start()], int(match[1]) if match[1] else None) if match else Item(title)


def _values(path: Path) -> list[Any]:
    records = list(json_records(path))
    for place, value in records:
        if isinstance(value, Broken):
            raise UserError(f"{path}, {place}: {value}")
    return [value for _, value in records]


@lru_cache(maxsize=4)
def _entities(path: Path, modified: int) -> dict[str, Item]:
    values = _values(path)
    if len(values) != 1 or not isinstance(values[0], dict):
        raise UserError(f"{path} must hold one object that maps names to ids. Fetch it again.")
    return {str(number): entity_item(name) for name, number in values[0].items()}


def entities(path: Path) -> dict[str, Item]:
    return _entities(path, path.stat().st_mtime_ns)


def entities_beside(row: Row) -> dict[str, Item] | None:
    """For a processed row: the items that its entity numbers refer to, from the file beside it."""
    if "rec" in row.values and row.path and (file := row.path.with_name(ENTITIES)).is_file():
        return entities(file)
    return None


def is_entity_file(path: Path) -> bool:
    return path.is_file() and (path.name == ITEMS or path.name.endswith(ENTITIES))


def catalog_items(path: Path) -> dict[str, Item]:
    """The entities that `item_ids.json` lists as items, or all of them where there is no such list."""
    if path.name not in (ITEMS, ENTITIES) or not (listed := path.with_name(ITEMS)).is_file():
        return entities(path)
    if not (file := path.with_name(ENTITIES)).is_file():
        raise UserError(f"{path} holds only numbers. Put the {ENTITIES} that names them beside it.")
    names, numbers = entities(file), list(map(str, _values(listed)))
    if unknown := [number for number in numbers if number not in names]:
        raise UserError(f"{listed}: {file.name} does not name the id {unknown[0][:30]}. Use the two files of one set.")
    return {number: names[number] for number in numbers}


def _by_film(row: Row, name: str) -> dict[str, Any]:
    """The original files map ids to values, and the Hub's copy lists records with a `movieId`."""
    value = row.nested(name) or {}
    if isinstance(value, dict):
        return {str(number): entry for number, entry in value.items()}
    if not (isinstance(value, list) and all(isinstance(entry, dict) and "movieId" in entry for entry in value)):
        raise row.error(f"'{name}' must map film ids to values, as ReDial's does.")
    return {str(entry["movieId"]): entry.get("movieName", entry) for entry in value}


def mentioned(row: Row) -> dict[str, Item]:
    names = _by_film(row, "mentions").items()
    return {number: named(name) for number, name in names if isinstance(name, str) and name.strip()}


def turns(row: Row) -> Iterator[tuple[str, list[Item], list[Item]]]:
    """For each message in which the recommender suggests new films: what was said, those films, the earlier ones."""
    films, forms, recommender = mentioned(row), _by_film(row, "forms"), row.text("recommender")
    said: list[str] = []
    seen: dict[str, Item] = {}
    for message in row.items("dialogue"):
        if not (isinstance(message, dict) and "text" in message and "senderWorkerId" in message):
            raise row.error("each of ReDial's messages needs a 'text' and a 'senderWorkerId'.")
        text, recommends = row.as_text(message["text"], "text"), str(message["senderWorkerId"]) == recommender
        new = {number: films[number] for number in re.findall(r"@(\d+)", text) if number in films.keys() - seen}
        suggested = [
            film
            for number, film in new.items()
            if not isinstance(form := forms.get(number), dict) or form.get("suggested", 1)
        ]
        if recommends and suggested and said:
            yield "\n".join(said), suggested, list(seen.values())
        text = re.sub(r"@(\d+)", lambda match: films[match[1]].label if match[1] in films else match[0], text)
        said.append(f"{'Recommender' if recommends else 'User'}: {text}")
        seen |= new
