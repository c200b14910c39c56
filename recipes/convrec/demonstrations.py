"""Stage 1: a teacher's zero-shot lists → Remap → Reflect → Adjust → the lists that SFT clones."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from ...common.samples import Conversation, assistant, user
from ...common.settings.fields import fill
from ...common.stages import Preparation, Stage, Supervised
from ...common.system.errors import UserError, log, some
from ...common.system.files import read_jsonl, write_json, write_jsonl
from ...common.system.seeds import rng
from ...common.teacher import ask, check_teacher
from .builtin import tiny
from .catalog import Catalog
from .config import ConvRecSettings
from .data import Dialogue, RowStats, prompt_for
from .embeddings import Embed, check_embedder, load_embedder
from .items import Item
from .lists import Lines, judge
from .task import RankingTask

if TYPE_CHECKING:
    from .grounding import Scores

Ask = Callable[[Sequence[Conversation]], list[str]]
STAGE = "demonstrations"
FILE = "demonstrations.jsonl"
_RATING = re.compile(r"\W*(\d{1,6})\b.*?[\s:=]\(?([+-]?[0-2])\W*")


def uses_given(problems: Sequence[Dialogue], settings: ConvRecSettings) -> bool:
    return settings.demonstrations.use_given and any(problem.demonstration for problem in problems)


def chosen(problems: Sequence[Dialogue], settings: ConvRecSettings) -> list[Dialogue]:
    """The training rows that get a demonstration. They do not depend on the seed, so the teacher is paid once."""
    options, given = settings.demonstrations, uses_given(problems, settings)
    pool = [problem for problem in problems if problem.demonstration or not given]
    count = min(len(pool) if given else math.ceil(options.share * len(pool)), options.limit or len(pool))
    return [pool[i] for i in sorted(rng(STAGE).sample(range(len(pool)), len(pool))[:count])]


def parse_ratings(reply: str, count: int) -> dict[int, float]:
    """Lines such as `3: -1` or `3. Heat (1995): 2` → candidate (from 0) → rating. Other lines are ignored."""
    ratings: dict[int, float] = {}
    for line in Lines.of(reply.replace("−", "-").replace("*", "")).items:
        if (match := _RATING.fullmatch(line[:500])) and 1 <= int(match[1]) <= count:
            ratings.setdefault(int(match[1]) - 1, float(match[2]))
    return ratings


@dataclass
class Writer:
    """Writes demonstrations for `rows`, which must be training rows: Adjust reads their targets."""

    rows: list[Dialogue]
    catalog: Catalog
    settings: ConvRecSettings
    ask: Ask
    embed: Embed | None = None
    """Unset: the embedder that the settings name."""
    summary: dict[str, float] = field(default_factory=dict)
    """How each step went. Recalls are at N, on `rows`."""

    def write(self) -> list[Dialogue]:
        from . import grounding

        options, catalog, length = self.settings.demonstrations, self.catalog, self.settings.list_length
        if options.remap:  # Before the teacher is paid, in case it cannot be loaded.
            self.embed = self.embed or load_embedder(options)
        seen = [
            [i for item in row.seen if self.settings.exclude_seen for i in catalog.matching(item)] for row in self.rows
        ]
        floor = -np.inf if options.remap else 0.0  # Without Remap, an item that the teacher left out has no score.
        labels = [entry.item.label for entry in catalog.entries]

        def best(ranked: list[list[int]], step: str) -> list[list[str]]:
            lists = [[labels[i] for i in row[:length]] for row in ranked]
            self._measure(step, lists)
            return lists

        suggestions = self._suggestions()
        self._measure("teacher", suggestions)
        scores = self._remap(suggestions)
        ranked = grounding.top(scores, max(length, options.candidates), seen, floor)
        lists = best(ranked, "remap" if options.remap else "exact_matches")
        usable = list(map(bool, suggestions))
        if options.reflect:
            candidates = [
                row[: options.candidates] if listed else [] for row, listed in zip(ranked, usable, strict=True)
            ]
            ratings = self._ratings(candidates)
            usable = [bool(row) and _mostly_rated(rated, row) for rated, row in zip(ratings, candidates, strict=True)]
            scores = grounding.reflect(scores, grounding.matrix(ratings, len(catalog)), options.rating_weight)
            lists = best(grounding.top(scores, length, seen, floor), "reflect")
        if options.adjust:
            found = [{i: 1.0 for i in map(catalog.find, row.targets) if i is not None} for row in self.rows]
            targets = grounding.matrix(found, len(catalog))
            scores = grounding.adjust(
                scores, targets, options.weight_penalty, options.bias_penalty, options.adjust_iterations
            )
            lists = best(grounding.top(scores, length, seen), "adjust")
        return [
            replace(row, suggestions=suggested, demonstration=lines if whole else [])
            for row, suggested, lines, whole in zip(self.rows, suggestions, lists, usable, strict=True)
        ]

    def _question(self, prompt: str, **slots: str) -> Conversation:
        return [user(fill(prompt, count=self.settings.list_length, things=self.settings.things, **slots))]

    def _measure(self, step: str, lists: list[list[str]]) -> None:
        self.summary[f"recall/{step}"] = fmean(
            sum(line.verdict == "hit" for line in judge(lines, row, self.catalog, self.settings.exclude_seen))
            / len(row.targets)
            for row, lines in zip(self.rows, lists, strict=True)
        )

    def _suggestions(self) -> list[list[str]]:
        """The teacher's lists, for the rows that include none."""
        prompt = self.settings.demonstrations.list_prompt
        questions = [self._question(prompt, dialogue=row.dialogue) for row in self.rows if not row.suggestions]
        replies = iter(self.ask(questions) if questions else [])
        lists = [row.suggestions or Lines.of(next(replies)).items for row in self.rows]
        if not any(lists):
            raise UserError("The teacher wrote no list at all. Check teacher.model, or raise teacher.max_new_tokens.")
        # An opening such as "Here are my picks:" is not an item, and would get the largest weight.
        return [[line for line in lines if not line.endswith(":")][: self.settings.list_length] for lines in lists]

    def _remap(self, suggestions: list[list[str]]) -> Scores:
        from . import grounding

        options, catalog = self.settings.demonstrations, self.catalog
        outside: dict[Item, int] = {}  # The teacher's other items are numbered after the catalog's.

        def number(line: str) -> int:
            item, index = catalog.read(line)
            return outside.setdefault(item, len(catalog) + len(outside)) if index is None else index

        lists = [list(map(number, lines)) for lines in suggestions]
        self.summary["teacher_in_catalog"] = fmean([i < len(catalog) for row in lists for i in row] or [0])
        p = grounding.positions(lists, len(catalog) + len(outside))
        identity = grounding.matrix([{i: 1.0} for i in range(len(catalog))] + [{}] * len(outside), len(catalog))
        if not options.remap:
            return grounding.exact_matches(p, identity)
        assert self.embed is not None
        named = [(entry.item, entry.description) for entry in catalog.entries] + [(item, "") for item in outside]
        items, dialogues = self.embed(self._described(named)), self.embed([row.dialogue for row in self.rows])
        return grounding.remap(p, identity, items, dialogues, items[: len(catalog)], options.context_weight)

    def _described(self, named: list[tuple[Item, str]]) -> list[str]:
        options = self.settings.demonstrations
        bare = [item for item, description in named if options.describe and not description]
        replies = self.ask([self._question(options.describe_prompt, item=item.label) for item in bare]) if bare else []
        written = dict(zip(bare, replies, strict=True))
        return [f"{item.label}\n{description or written.get(item, '')}".strip() for item, description in named]

    def _ratings(self, candidates: list[list[int]]) -> list[dict[int, float]]:
        def question(row: Dialogue, items: list[int]) -> Conversation:
            listed = "\n".join(f"{k}. {self.catalog[i].label}" for k, i in enumerate(items, 1))
            return self._question(self.settings.demonstrations.rating_prompt, dialogue=row.dialogue, candidates=listed)

        replies = iter(
            self.ask([question(row, items) for row, items in zip(self.rows, candidates, strict=True) if items])
        )
        ratings = [
            {items[k]: rating for k, rating in parse_ratings(next(replies), len(items)).items()} if items else {}
            for items in candidates
        ]
        rated = self.summary["rated"] = sum(map(len, ratings)) / (sum(map(len, candidates)) or 1)
        if any(candidates) and not any(map(_mostly_rated, ratings, candidates)):
            raise UserError(
                f"The teacher rated {rated:.0%} of the candidates, too few for Reflect. Raise teacher.max_new_tokens, "
                "lower demonstrations.candidates, choose a stronger teacher, or set demonstrations.reflect=false."
            )
        return ratings


def _mostly_rated(ratings: dict[int, float], candidates: list[int]) -> bool:
    """A few unrated candidates count as 0. With many, the ranking would reflect where the teacher's reply ended."""
    return len(ratings) >= 0.8 * len(candidates)


def as_confined(row: Dialogue, catalog: Catalog, settings: ConvRecSettings) -> list[str]:
    """A row's own list as the grammar writes it: the catalog's spellings, without unknown, seen or repeated items."""
    judged = judge(row.demonstration, row, catalog, settings.exclude_seen)
    return [catalog[index].label for verdict, index in judged if index is not None and verdict in ("hit", "miss")]


def prepare(
    folder: Path, problems: Sequence[Dialogue], catalog: Catalog, settings: ConvRecSettings, teacher: Ask
) -> None:
    """The file holds whole rows, so that another run can take it as `--data` and ask no teacher."""
    rows = chosen(problems, settings)
    if uses_given(problems, settings):
        log.info(f"{len(rows):,} of {len(problems):,} rows bring a demonstration, so no teacher is asked.")
        if settings.confines_to_catalog:
            rows = [replace(row, demonstration=as_confined(row, catalog, settings)) for row in rows]
    else:
        writer = Writer(rows, catalog, settings, teacher)
        rows = writer.write()
        write_json(folder / "summary.json", writer.summary)
        figures = ", ".join(f"{name} {value:.1%}" for name, value in writer.summary.items())
        log.info(f"{sum(bool(row.demonstration) for row in rows):,} demonstrations from {len(rows):,} rows: {figures}")
    if empty := [row.id for row in rows if not row.demonstration]:
        log.warning(f"{len(empty):,} rows get no demonstration, for lack of a usable list or ratings: {some(empty)}")
    write_jsonl(folder / FILE, (row.record() for row in rows if row.demonstration))


def conversations(stages: Path, settings: ConvRecSettings) -> list[Conversation]:
    rows = (Dialogue(**record) for record in read_jsonl(stages / STAGE / FILE))
    return [
        [*prompt_for(row, settings), assistant("\n".join(row.demonstration[: settings.list_length]))] for row in rows
    ]


def check(row_stats: RowStats, settings: ConvRecSettings) -> None:
    """Fail before any weights load if the stage will need an embedder or a teacher that is not available."""
    options = settings.demonstrations
    if options.use_given and row_stats.demonstrated:
        return
    if options.remap:
        check_embedder(options)
    asks_teacher = row_stats.lacks_suggestions or options.reflect or (options.remap and options.describe)
    if asks_teacher and settings.teacher.model != tiny.SHELF:
        check_teacher(settings.teacher)


def stages(problems: list[Dialogue], task: RankingTask) -> list[Stage]:
    """Write the demonstrations, then train on them. The catalog loads only then, so a dry run works offline."""
    settings = task.settings
    teacher = tiny.teacher if settings.teacher.model == tiny.SHELF else partial(ask, settings=settings.teacher)
    return [
        Preparation(STAGE, lambda folder: prepare(folder, problems, task.catalog, settings, teacher)),
        Supervised("sft", settings.sft, len(chosen(problems, settings)), partial(conversations, settings=settings)),
    ]
