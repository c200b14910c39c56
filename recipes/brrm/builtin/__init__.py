"""BR-RM's `builtin:` sources, and the tiny models that go with its toy tasks."""

from functools import partial
from typing import Any

import numpy as np

from ....common.data.sources import read_rows
from ....common.data.text import Broken
from ....common.rows.row import RowError, Schema
from ....common.stages import TinyModel
from ..config import BrrmSettings
from ..data import FIELDS
from . import demo, kinds, rubric, tiny


def code_sample(settings: BrrmSettings) -> list[Any]:
    """The rows that `Dataset.shuffle(seed)` puts first."""
    sample = settings.code_sample
    rows = list(read_rows(sample.source, Schema(FIELDS)))
    drawn = (rows[i] for i in np.random.default_rng(sample.seed).permutation(len(rows))[: sample.rows])
    return [Broken(row) if isinstance(row, RowError) else dict(row.values) for row in drawn]


def rows(name: str, settings: BrrmSettings) -> list[dict[str, Any]] | None:
    if name == "code-sample":
        return code_sample(settings)
    return tiny.rows(name) or rubric.rows(name) or demo.rows(name) or kinds.rows(name, settings)


def tiny_model(settings: BrrmSettings) -> TinyModel:
    on_faults = any(source.startswith("builtin:faults/") for source in settings.data)
    if settings.criteria == list(rubric.FAULTS) and not on_faults:
        return rubric.model(settings)
    if not on_faults and "{format}" in settings.prompts.branch:
        conversation = partial(tiny.format_conversation, settings=settings)
        return TinyModel(conversation, steps=300, batch_size=4, hidden=64, layers=2, vocabulary=800)
    conversation = partial(tiny.warm_up_conversation, settings=settings)
    return TinyModel(conversation, steps=750, learning_rate=2e-3, hidden=64, vocabulary=800)
