"""From a source (a file, a folder or a Hub id) to rows."""

import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from .rows import Row, RowError, Schema, is_blank, normal
from .text import Broken, Records, json_records, table_records

BUILTIN = "builtin:"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


class Unreachable(UserError):
    """A source is not here and could not be fetched. A dry run goes on without it."""


def embedded(name: str) -> Path:
    """A file of the package's `data` folder."""
    return Path(str(resources.files("grpo_recipes.data") / name))


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(source: str, schema: Schema, split: str = "train") -> Iterator[Row | RowError]:
    """Every row of the source, with an error in place of each broken one.

    `split` is the one to prefer in a source that has several and names none.
    """
    path = Path(source).expanduser()
    folder, _, named = source.rpartition("@")
    if not path.exists() and folder and Path(folder).is_dir():
        yield from as_rows(_saved_dataset(Path(folder), named), source, schema)
    elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        yield from as_rows(_saved_dataset(path, split), source, schema)
    elif path.is_dir():
        files = sorted(file for file in path.rglob("*") if suffix_of(file) in SUFFIXES and file.is_file())
        if not files:
            raise UserError(f"{source} holds no data file ({', '.join(SUFFIXES)}). Name another folder.")
        for file in files:
            yield from as_rows(_file(file, schema), str(file), schema, file)
    elif path.exists():
        yield from as_rows(_file(path, schema), source, schema, path)
    elif (hub := _HUB_ID.fullmatch(source)) and suffix_of(Path(hub["repo"])) not in SUFFIXES:
        yield from as_rows(_hub(hub["repo"], hub["config"], hub["split"], split), source, schema)
    else:
        raise UserError(f"{source}: no such file or folder. Check the path, or give a Hub id as OWNER/NAME.")


def as_rows(records: Records, source: str, schema: Schema, path: Path | None = None) -> Iterator[Row | RowError]:
    known = schema.known()
    for place, record in records:
        if isinstance(record, Broken):
            yield RowError(f"{source}, {place}: {record}")
        elif not isinstance(record, dict):
            yield RowError(f"{source}, {place}: expected an object with named fields, not {str(record)[:60]}.")
        elif (inner := _wrapped(record, known)) is not None:
            yield from as_rows(numbered(inner, "item"), source, schema, path)
        elif not all(is_blank(value) for value in record.values()):
            yield Row(record, source, place, schema, path)


def _wrapped(record: dict[str, Any], known: set[str]) -> list[Any] | None:
    """The rows inside a document such as `{"data": [...]}`, or one that maps ids to rows."""
    if not record or any(normal(name) in known for name in record):
        return None
    if all(isinstance(value, dict) and known & set(map(normal, value)) for value in record.values()):
        return [{"id": name, **value} for name, value in record.items()]
    lists = [v for v in record.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 and known & set(map(normal, lists[0][0])) else None


def numbered(records: Any, word: str = "row") -> Records:
    return ((f"{word} {number}", record) for number, record in enumerate(records, 1))


def _file(path: Path, schema: Schema) -> Records:
    suffix = suffix_of(path)
    if suffix in (".pkl", ".pickle"):
        raise UserError(
            f"{path} is a pickle, and opening one can run code. If you trust it, convert it yourself: "
            "load it with pickle.load, then write its rows with csv.writer under a header line."
        )
    if suffix == ".parquet":
        return numbered(_parquet(path))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_records(path)
    if suffix in (".csv", ".tsv", ".txt"):
        return table_records(path, schema.known())
    raise UserError(f"{path}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}.")


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.input_stream(path) as stream:
            file = pyarrow.BufferReader(stream.read()) if path.suffix == ".gz" else path
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({first_line(error)}). Export it again.") from error


def _saved_dataset(path: Path, split: str) -> Records:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a whole `datasets` folder ({first_line(error)}).") from error
    return _split_rows(loaded, str(path), split)


def _hub(repo: str, config: str | None, split: str | None, preferred: str) -> Records:
    import datasets

    config = config or {"openai/gsm8k": "main", "cais/mmlu": "all"}.get(repo)
    try:
        loaded = datasets.load_dataset(repo, config, split=split)
    except Exception as error:  # The Hub client's errors share no base class.
        raise Unreachable(
            f"{repo} is not a local path, and the Hub did not serve it ({first_line(error)}). "
            "Check the id (OWNER/NAME[:CONFIG][@SPLIT]) and the network, or give a file with --data."
        ) from error
    return _split_rows(loaded, repo, preferred)


def _split_rows(loaded: Any, source: str, split: str) -> Records:
    import datasets

    if isinstance(loaded, dict):
        if split not in loaded and len(loaded) > 1:
            raise UserError(f"{source} has the splits {', '.join(loaded)}. Name one, as {source}@SPLIT.")
        loaded = loaded[split] if split in loaded else next(iter(loaded.values()))
    for name, feature in loaded.features.items():
        if isinstance(feature, datasets.Image):
            loaded = loaded.cast_column(name, datasets.Image(decode=False))
    return numbered(loaded)
