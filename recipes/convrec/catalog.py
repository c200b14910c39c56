"""The catalog: loading it, and finding the item that a line of text names."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from ...common.data.intake import RowLoader
from ...common.data.sources import as_rows, numbered, read_rows
from ...common.data.text import lines_of
from ...common.rows.row import Row, Schema
from ...common.system.errors import UserError, log, some
from . import redial
from .config import ConvRecSettings
from .items import Item, folded, is_prose, named, plain_id, readings, spellings, splits, squeeze

FIELDS = {
    "title": ("name", "item", "movie", "moviename", "movie_name", "product", "product_name"),
    "year": ("release_year",),
    "id": ("item_id", "itemid", "movie_id", "movieid", "product_id", "sku"),
    "description": ("plot", "summary", "overview", "keywords", "genres", "genre"),
    "mentions": ("moviementions",),
}


class Entry(NamedTuple):
    item: Item
    id: str = ""
    description: str = ""


class Reading(NamedTuple):
    item: Item
    """As written, without numbering and marks."""
    position: int | None
    """Its index in the catalog, or None if it is not there."""


class Catalog:
    """A line names an item by its whole name, in any letter case. The year may be left out if that is unambiguous."""

    def __init__(self, entries: Iterable[Entry], year_tolerance: int = 0) -> None:
        self.entries: list[Entry] = []
        self.ids: dict[str, list[Item]] = {}
        self.repeats: list[str] = []
        self.year_tolerance = year_tolerance
        self._labels: dict[str, int] = {}
        self._titles: dict[str, list[int]] = {}
        for entry in entries:
            if entry.id and entry.item not in self.ids.setdefault(entry.id, []):
                self.ids[entry.id].append(entry.item)
            if entry.item.label in self._labels:
                self.repeats.append(entry.item.label)
                continue
            self._labels[entry.item.label] = len(self.entries)
            for key in self._keys(entry.item):
                self._titles.setdefault(key, []).append(len(self.entries))
            self.entries.append(entry)
        self.read = lru_cache(maxsize=2**16)(self._read)
        """Parse one line of a reply (cached)."""

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Item:
        return self.entries[index].item

    def _keys(self, item: Item) -> set[str]:
        """Lookup keys. A title with a year that is written `Postman, The` is also found as `The Postman`."""
        return {folded(item.title), *([item.key] if item.year else [])}

    def exact(self, label: str) -> int | None:
        return self._labels.get(squeeze(label))

    def with_id(self, name: str) -> Item:
        """Raises `ValueError` if several items share the id."""
        if len(items := self.ids[name]) > 1:
            listed = some([f"'{item.label[:60]}'" for item in items])
            raise ValueError(f"the id {name[:60]} names {len(items)} catalog items: {listed}. Give each its own id.")
        return items[0]

    def matching(self, item: Item) -> list[int]:
        """The items that a name may stand for."""
        if item.label in self._labels and not self.year_tolerance:
            return [self._labels[item.label]]
        titled = self._titles.get(folded(item.title), ())
        return [
            i for i in titled if not item.year or (self[i].year and self[i].years_from(item) <= self.year_tolerance)
        ]

    def find(self, item: Item) -> int | None:
        """The item of that title and the nearest year. None if several fit equally well."""
        if (index := self._labels.get(item.label)) is not None:
            return index
        gaps = {i: (self[i].year != item.year, self[i].years_from(item)) for i in self.matching(item)}
        nearest = [i for i, gap in gaps.items() if gap == min(gaps.values())]
        return nearest[0] if len(nearest) == 1 else None

    def is_hit(self, target: Item, written: Item, index: int) -> bool:
        return index in self.matching(target)

    @cached_property
    def _longest_suffixes(self) -> dict[str, int]:
        """For each name that other names extend in plain words (`Mug`, by `Mug - sky blue`): the most words added."""
        found: dict[str, int] = {}
        for start, words in (split for label in self._labels for split in splits(label)):
            if is_prose(words):
                found[folded(start)] = max(len(words), found.get(folded(start), 0))
        return found

    def _read(self, line: str) -> Reading:
        """A comment may follow the name, unless it could also name a variant of the item that the catalog lacks."""
        for name, after in spellings(line):
            index = self.exact(name)
            written = self[index] if index is not None else named(name or "?")
            if (index := self.find(written)) is not None:
                if not after or (is_prose(after) and len(after) > self._longest_suffixes.get(folded(name), 0)):
                    return Reading(written, index)
                break
        return Reading(list(readings(line))[-1], None)


class FilmCatalog(Catalog):
    """As in the authors' code: brackets and what follows the year are dropped, and years may differ."""

    def _keys(self, item: Item) -> set[str]:
        return {item.key}

    def matching(self, item: Item) -> list[int]:
        return [i for i in self._titles.get(item.key, ()) if self[i].matches(item, self.year_tolerance)]

    def find(self, item: Item) -> int | None:
        if (index := self._labels.get(item.label)) is not None:
            return index
        near = self.matching(item)
        if item.year is None and len(near) > 1:
            near = [i for i in near if self[i].year is None]
        return min(near, key=lambda i: (self[i].year is None, self[i].years_from(item)), default=None)

    def is_hit(self, target: Item, written: Item, index: int) -> bool:
        return target.matches(self[index] if written.year is None else written, self.year_tolerance)

    def _read(self, line: str) -> Reading:
        if (index := self.exact(line)) is not None:
            return Reading(self[index], index)
        for item in readings(line):
            if (index := self.find(item)) is not None:
                return Reading(self[index] if item.label == self[index].label else item, index)
        return Reading(item, None)


def catalog_of(entries: Iterable[Entry], settings: ConvRecSettings) -> Catalog:
    films = settings.matching == "films"
    tolerance = 2 * films if settings.year_tolerance is None else settings.year_tolerance
    return (FilmCatalog if films else Catalog)(entries, tolerance)


def _entries(row: Row) -> list[Entry]:
    if row.has("mentions"):
        return [Entry(item, number) for number, item in redial.mentioned(row).items()]
    if not any(column in row.values for column in row.schema.names("title")):
        raise UserError(
            f"{row.where}: the catalog has no 'title' among its columns ({', '.join(row.values)[:200]}). "
            "Add a header line, or name the column with --set catalog_columns.title=NAME."
        )
    try:
        item = named(row.text("title"), row.get("year"))
    except ValueError as error:
        raise row.error(str(error)) from error
    return [Entry(item, plain_id(row.text("id", default="")), ", ".join(row.texts("description")))]


def _read(settings: ConvRecSettings) -> Iterator[Entry]:
    if redial.is_entity_file(path := Path(settings.catalog)):
        yield from (Entry(item, number) for number, item in redial.catalog_items(path).items())
        return
    schema = Schema(FIELDS, {str(k): v for k, v in settings.catalog_columns.items()})
    intake = RowLoader(settings.catalog, settings.bad_rows == "skip", "catalog rows")
    if path.suffix == ".dat":  # MovieLens 1M and 10M
        cells = (dict(zip(("id", "title", "genres"), line.split("::"), strict=False)) for line in lines_of(path))
        rows = as_rows(numbered(cells, "line"), settings.catalog, schema, path)
    else:
        rows = read_rows(settings.catalog, schema, passed=intake.passed)
    yield from intake.take(rows, _entries)


def load_catalog(settings: ConvRecSettings) -> Catalog:
    catalog = catalog_of(_read(settings), settings)
    if not len(catalog):
        raise UserError(f"The catalog {settings.catalog} has no items. Give it a 'title' column, with a row each.")
    if repeats := list(dict.fromkeys(catalog.repeats)):
        log.info(
            f"{settings.catalog}: {len(repeats):,} items are listed more than once and count once: {some(repeats)}"
        )
    return catalog
