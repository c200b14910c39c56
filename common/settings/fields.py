"""The base class of settings sections, and shared field types."""

import glob
import re
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_serializer,
)

from .usercode import stored

Fraction = Annotated[float, Field(gt=0, le=1)]

Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

Source = Annotated[str, AfterValidator(lambda name: _anchored(name))]
"""A Hub id, a built-in name or a local path. A path becomes absolute, so that a run can be used from anywhere."""

Sources = Annotated[Strings, AfterValidator(lambda names: [_anchored(name) for name in names])]


def _anchored(name: str) -> str:
    if name in ("", "tiny") or len(name) >= 255:
        return name
    path, (whole, _, part) = Path(name).expanduser(), name.rpartition("@")
    if path.exists():
        return str(path.resolve())
    if whole and Path(whole).expanduser().exists():
        return f"{_anchored(whole)}@{part}"
    if set(name) & set("*?[") and glob.glob(str(path), recursive=True):  # noqa: PTH207
        return str(glob.escape(str(Path.cwd())) / path)
    return name


def template(*slots: str) -> AfterValidator:
    """Marks a prompt setting that must hold each `{slot}`."""

    def check(text: str) -> str:
        for slot in slots:
            if f"{{{slot}}}" not in text:
                raise ValueError(f"the text must contain {{{slot}}}")
        return text

    return AfterValidator(check)


def fill(text: str, **values: object) -> str:
    """Fill `{slot}`s in one pass. Other braces, and slots inside the values, stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_serializer(mode="wrap", when_used="json")
    def _as_stored(self, plainly: Any) -> dict[str, Any]:
        return {name: stored(value) for name, value in plainly(self).items()}


class Resume(Enum):
    """Until when `--resume` may change a setting, or a whole section: `weight: Annotated[float, Resume.RL] = 1`.

    One without a mark is fixed once any stage has a checkpoint. An override keeps the mark of what it replaces.
    """

    ALWAYS = auto()
    """At any time: it affects memory, logging or paths, and not what is learned."""
    RL = auto()
    """Until the RL stage is finished: only RL reads it, and no checkpoint is shaped by it."""
    BEFORE_RL = auto()
    """Until the RL stage has a checkpoint."""
    BEFORE_TRAINING = auto()
    """Until a stage that trains has a checkpoint."""
    STAGE = auto()
    """Until the stage whose section holds it is finished."""


def marked(section: type[BaseModel], mark: Any, prefix: str = "") -> Iterator[str]:
    """The dotted names of the settings, and of the whole sections, that are annotated with `mark`."""
    for name, info in section.model_fields.items():
        declared = (getattr(kind, "model_fields", {}).get(name) for kind in section.__mro__)
        marks = (item for field in declared if field for item in field.metadata if type(item) is type(mark))
        if next(marks, None) == mark:
            yield prefix + name
        elif isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel):
            yield from marked(info.annotation, mark, f"{prefix}{name}.")
