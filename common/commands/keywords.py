"""Converting the Python API's keyword arguments into the settings and data sources that a command takes."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel

from ..data.images import data_uri
from ..episodes.config import EPISODE_OPTIONS
from ..grading.rewards import Classifier
from ..resolving.precedence import Choice
from ..resolving.yamltext import SettingsTree, merge, nested
from ..settings import usercode
from ..system.errors import UserError
from ..system.files import digest, write_text

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]
"""A source, several of them, a list of dicts, or a `datasets.Dataset`."""
_SOURCES = ("data", "eval_data", "validation_data")


def _cell(value: Any) -> Any:
    """Convert a value that JSON cannot encode."""
    if isinstance(value, Image.Image):
        return data_uri(value if value.mode in ("RGB", "RGBA", "L") else value.convert("RGBA"))
    if isinstance(value, bytes):
        return f"data:image;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _rooted(value: Any) -> Any:
    """Make image paths absolute, since they would otherwise be read relative to the saved rows' file."""
    if isinstance(value, Mapping):
        return {key: _rooted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rooted(item) for item in value]
    if isinstance(value, str | os.PathLike) and len(name := os.fspath(value)) < 255:
        file = Path(name)
        return str(file.resolve()) if file.suffix.lower() in Image.registered_extensions() and file.is_file() else name
    return value


def sources(data: Data, name: str, folder: Path) -> list[str]:
    """The data sources for an argument. Rows in memory are first saved in `folder`, under a hash of their content."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        split = f", such as {name}=dataset['train']" if hasattr(data, "column_names") else ""
        raise UserError(f"{name} is a {type(data).__name__}. Give a source, a list of dicts or one Dataset{split}.")
    if any(hasattr(feature, "int2str") for feature in (getattr(data, "features", None) or {}).values()):
        return [_with_class_names(data, folder)]
    rows: list[Any] = data.to_dict("records") if hasattr(data, "iloc") else list(data)  # type: ignore[union-attr]
    if not rows:
        raise UserError(f"{name} has no rows.")
    if all(isinstance(row, str | os.PathLike) for row in rows):
        return [os.fspath(row) for row in rows]
    text = "".join(json.dumps(_rooted(row), default=_cell) + "\n" for row in rows)
    file = folder / digest(text)[:16] / "rows.jsonl"
    write_text(file, text)
    return [str(file)]


def _with_class_names(dataset: Any, folder: Path) -> str:
    """Parquet keeps the names of a `ClassLabel`, which JSON would lose."""
    dataset.to_parquet(buffer := io.BytesIO())
    file = folder / hashlib.sha256(buffer.getvalue()).hexdigest()[:16] / "rows.parquet"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(buffer.getvalue())
    return str(file)


def plain(value: Any, taken: list[str]) -> Any:
    """A value as a setting. Functions, classes and other objects are registered, and replaced by their names."""
    if isinstance(value, BaseModel) and not hasattr(value, "extract"):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return reduce(merge, (nested(str(key), plain(item, taken)) for key, item in value.items()), SettingsTree())
    if isinstance(value, list | tuple):
        return [plain(item, taken) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    taken.append(usercode.register(value, taken))
    return taken[-1]


def _with_tokenizers(rewards: Any, tokenizers: Any) -> list[Any]:
    rewards, tokenizers = (
        list(given) if isinstance(given, list | tuple) else [given] for given in (rewards, tokenizers)
    )
    if len(rewards) != len(tokenizers):
        raise UserError(f"reward_processing_classes needs one item, or None, for each of the {len(rewards)} rewards.")
    pairs = zip(rewards, tokenizers, strict=True)
    return [
        Classifier(reward, tokenizer) if tokenizer and hasattr(reward, "config") else reward
        for reward, tokenizer in pairs
    ]


def choice(settings: dict[str, Any], folder: Path, scored: Data | None = None) -> Choice:
    """`settings` are keywords. `scored` is what `evaluate` or `predict` reads."""
    settings = dict(settings)
    preset, variant, config = (settings.pop(name, None) for name in ("preset", "variant", "config"))
    for name, setting in (("with_", "parts"), ("reward", "reward"), ("model", "model")):
        if (value := settings.pop(name, None)) is not None:
            settings[setting] = value
    if (tokenizers := settings.pop("reward_processing_classes", None)) is not None:
        settings["reward"] = _with_tokenizers(settings.get("reward", []), tokenizers)
    data = {name: sources(value, name, folder) for name in _SOURCES if (value := settings.pop(name, None)) is not None}
    shown = None if isinstance(settings.get("demonstrations"), Mapping) else settings.pop("demonstrations", None)
    if isinstance(settings.get("env"), Mapping):  # TRL's factories by name, which are no section of the settings.
        settings["env"] = usercode.register(settings["env"])
    if (teacher := settings.pop("distill", None)) is not None:  # A name, a path, a `Run`, or the whole section.
        is_section = isinstance(teacher, Mapping | BaseModel)
        settings["distill"] = teacher if is_section else {"model": getattr(teacher, "path", teacher)}
    settings = {name: value for name, value in settings.items() if value is not None or name not in EPISODE_OPTIONS}
    flags: SettingsTree = plain(settings, []) | data
    if shown is not None:
        flags = merge(flags, {"warm_start": {"data": sources(shown, "demonstrations", folder)}})
    rows = [] if scored is None else sources(scored, "data", folder)
    return Choice(preset, variant, Path(config) if config else None, flags, rows=rows)


def is_live(value: Any) -> bool:
    """Whether a setting's value is, or lists, an object of this process."""
    if isinstance(value, list | tuple):
        return any(map(is_live, value))
    return callable(value) or hasattr(value, "extract")
