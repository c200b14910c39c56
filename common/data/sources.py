"""From a source (a file, a folder, a pattern or a Hub id) to rows."""

import json
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from ..rows.cells import Named, is_blank, normal
from ..rows.messages import is_conversation
from ..rows.row import Origin, Row, RowError, Schema
from ..system.errors import UserError, first_line
from .folders import SUFFIXES, WORKBOOKS, data_files, is_pattern, place_and_part, suffix_of
from .script_sets import SCRIPT_SETS, load_script_set
from .tables import Table, delimited, workbook
from .text import Broken, Records, json_records, lines_of

BUILTIN = "builtin:"
_LISTED = ("question", "query", "dialogue", "title")
"""The fields that a plain list of lines can be."""
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


class Unreachable(UserError):
    """A source is not here and could not be fetched. A dry run goes on without it."""


def embedded(name: str) -> Path:
    """A file of the package's `data` folder."""
    return Path(str(resources.files("grpo_recipes.data") / name))


def read_rows(
    source: str, schema: Schema, split: str | None = None, passed: list[str] | None = None
) -> Iterator[Row | RowError]:
    """Every row of the source, with an error in place of each broken one.

    `split` is the one to prefer in a source that has several and names none. What is passed over is added to `passed`.
    """
    passed = [] if passed is None else passed
    places, part = place_and_part(source)
    single = places[0] if len(places) == 1 else None
    if single and ((single / "state.json").exists() or (single / "dataset_dict.json").exists()):
        yield from _rows_of(_saved_dataset(single, part or split or "train"), source, schema)
    elif single and single.is_file():
        yield from _file_rows(single, str(single) if is_pattern(source) else source, schema, part, passed)
    elif places:
        files, others = data_files(source, places, part, split)
        passed += others
        for file in files:
            yield from _file_rows(file, str(file), schema, None, passed)
    elif (hub := _HUB_ID.fullmatch(source)) and suffix_of(Path(hub["repo"])) not in (*SUFFIXES, *WORKBOOKS, ".txt"):
        yield from _rows_of(_hub(hub["repo"], hub["config"], hub["split"], split or "train"), source, schema)
    elif is_pattern(source):
        raise UserError(f"{source}: no file matches this pattern. Check the path.")
    else:
        raise UserError(f"{source}: no such file or folder. Check the path, or give a Hub id as OWNER/NAME.")


def _file_rows(path: Path, name: str, schema: Schema, part: str | None, passed: list[str]) -> Iterator[Row | RowError]:
    table = _file(path, schema, part)
    yield from _rows_of(table, name, schema, path)
    passed += dict.fromkeys(table.passed)


def _rows_of(table: Table, source: str, schema: Schema, path: Path | None = None) -> Iterator[Row | RowError]:
    def again() -> Iterator[Row]:
        return (row for row in _rows_of(table, source, schema, path) if isinstance(row, Row))

    origin = Origin(source, again, table.delimiter)
    for row in as_rows(table.records(), source, schema, path):
        if isinstance(row, Row):
            row.origin = origin
        yield row


def as_rows(records: Records, source: str, schema: Schema, path: Path | None = None) -> Iterator[Row | RowError]:
    known = schema.known()
    for place, record in records:
        if isinstance(record, Broken):
            yield RowError(f"{source}, {place}: {record}")
        elif is_conversation(record):
            yield Row({"messages": record}, source, place, schema, path)
        elif not isinstance(record, dict):
            yield RowError(f"{source}, {place}: expected an object with named fields, not {str(record)[:60]}.")
        elif isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list):
            yield Row(_annotated(record) | record, source, place, schema, path)
        elif (inner := _wrapped(record, known)) is not None:
            yield from as_rows(numbered(inner, "item"), source, schema, path)
        elif not all(is_blank(value) for value in record.values()):
            row = Row(record, source, place, schema, path)
            names = [normal(name) for name in record] if len(row.values) < len(record) else []
            twice = [name for name in names if name in known and names.count(name) > 1]
            yield row.error(f"two columns are named '{twice[0]}'. Rename or remove one.") if twice else row


def _annotated(task: dict[str, Any]) -> dict[str, Any]:
    """Flatten a Label Studio task: its data, plus its annotations as `label`."""

    def objects(value: Any) -> list[dict[str, Any]]:
        return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

    kept = (annotation for annotation in objects(task["annotations"]) if not annotation.get("was_cancelled"))
    fields: dict[str, list[Any]] = {}
    for result in (result for annotation in kept for result in objects(annotation.get("result"))):
        value = result["value"] if isinstance(result.get("value"), dict) else {}
        if isinstance(given := value.get("choices") or value.get("text"), list):
            fields.setdefault(str(result.get("from_name")), []).extend(given)
    return task["data"] | ({"label": next(iter(fields.values()))} if len(fields) == 1 else {}) | fields


def _wrapped(record: dict[str, Any], known: set[str]) -> list[Any] | None:
    """The rows inside a document such as `{"data": [...]}`, one that maps ids to rows, or pandas' `to_json`."""
    values = list(record.values())
    if values and all(
        isinstance(value, dict) and "0" in value and value.keys() == values[0].keys() for value in values
    ):
        return [{name: value[index] for name, value in record.items()} for index in values[0]]
    if not record or any(normal(name) in known for name in record):
        return None
    if all(isinstance(value, dict) and known & set(map(normal, value)) for value in values):
        return [{"id": name, **value} for name, value in record.items()]
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict) and not is_conversation(v)]
    return lists[0] if len(lists) == 1 and known & set(map(normal, lists[0][0])) else None


def numbered(records: Any, word: str = "row") -> Records:
    return ((f"{word} {number}", record) for number, record in enumerate(records, 1))


def _file(path: Path, schema: Schema, part: str | None) -> Table:
    suffix = suffix_of(path)
    if suffix in WORKBOOKS:
        return workbook(path, schema.known(), part)
    if part:
        raise UserError(f"{path} has no splits or sheets. Leave out @{part}.")
    if suffix in (".pkl", ".pickle"):
        raise UserError(
            f"{path} is a pickle, and opening one can run code. If you trust it, convert it yourself: "
            "load it with pickle.load, then write its rows with csv.writer under a header line."
        )
    if suffix == ".parquet":
        return Table(lambda: numbered(_parquet(path)))
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix == ".txt" and next(lines_of(path), "").startswith('{"')):
        return Table(lambda: json_records(path))
    if suffix in (".csv", ".tsv", ".txt"):
        listed = next((name for name in _LISTED if name in schema.fields and not schema.columns), None)
        return delimited(path, schema.known(), listed if suffix == ".txt" else None)
    raise UserError(f"{path}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}, .xlsx.")


def _as_typed(value: Any, kind: Any) -> Any:
    """An Arrow value with each float32 as it was typed: 1234.56, and not 1234.56005859375."""
    import numpy
    from pyarrow import types

    if value is None:
        return None
    if types.is_float32(kind) or types.is_float16(kind):
        return float(str((numpy.float32 if types.is_float32(kind) else numpy.float16)(value)))
    if types.is_struct(kind) and isinstance(value, dict):
        return value | {member.name: _as_typed(value.get(member.name), member.type) for member in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_typed(item, kind.value_type) for item in value]
    return value


def _named(value: Any, feature: Any) -> Any:
    """A value whose `ClassLabel` numbers, at any depth, know their names. `feature` is as `datasets` stores it."""
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(item, feature.get("feature", feature)) for item in value]
    if isinstance(feature.get("names"), list):
        return Named.among(value, feature["names"])
    if isinstance(value, dict):  # Older files hold a sequence of objects as an object of lists.
        fields = feature.get("feature", {}) if "_type" in feature else feature
        return {name: _named(item, fields.get(name)) for name, item in value.items()}
    return value


def _arrow_rows(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    narrow = [column for column in schema if "float" in str(column.type)]
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {name: kind for name, kind in features.items() if '"names"' in json.dumps(kind) and name in schema.names}
    for row in rows:
        typed = {column.name: _as_typed(row.get(column.name), column.type) for column in narrow}
        yield row | typed | {name: _named(row.get(name), kind) for name, kind in classes.items()}


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.input_stream(path) as stream:
            file = pyarrow.BufferReader(stream.read()) if path.suffix == ".gz" else path
        table = pyarrow.parquet.ParquetFile(file)
        for batch in table.iter_batches(1024):
            yield from _arrow_rows(batch.to_pylist(), table.schema_arrow)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({first_line(error)}). Export it again.") from error


def _saved_dataset(path: Path, split: str) -> Table:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a whole `datasets` folder ({first_line(error)}).") from error
    return _split_rows(loaded, str(path), split)


def _hub(repo: str, config: str | None, split: str | None, preferred: str) -> Table:
    import datasets

    config = config or {"openai/gsm8k": "main", "cais/mmlu": "all"}.get(repo)
    try:
        if repo in SCRIPT_SETS:
            loaded = load_script_set(repo, config, split, preferred)
        else:
            loaded = datasets.load_dataset(repo, config, split=split)
    except UserError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        raise Unreachable(
            f"{repo} is not a local path, and the Hub did not serve it ({first_line(error)}). "
            "Check the id (OWNER/NAME[:CONFIG][@SPLIT]) and the network, or give a file with --data."
        ) from error
    return _split_rows(loaded, repo, preferred)


def _split_rows(loaded: Any, source: str, split: str) -> Table:
    import datasets

    if isinstance(loaded, dict):
        if split not in loaded and len(loaded) > 1:
            raise UserError(f"{source} has the splits {', '.join(loaded)}. Name one, as {source}@SPLIT.")
        loaded = loaded[split] if split in loaded else next(iter(loaded.values()))
    for name, feature in loaded.features.items():
        if isinstance(feature, datasets.Image):
            loaded = loaded.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            loaded = loaded.cast_column(name, datasets.List(datasets.Image(decode=False)))
    return Table(lambda: numbered(_arrow_rows(loaded, loaded.features.arrow_schema)))
