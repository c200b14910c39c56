"""The task: answer a dialogue with a ranked list of catalog items."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...common.data.problems import hold_out, seeks_near_copies, stream
from ...common.grammar import Grammar
from ...common.metrics import Metrics
from ...common.rows.row import Row
from ...common.samples import Conversation
from ...common.stages import TinyModel
from ...common.system.errors import UserError, log, suggest
from ...common.task import Ability, Output, Purpose, Task
from . import data, evaluate, redial
from .builtin import films, reddit, tastes, tiny
from .catalog import Catalog, catalog_of, load_catalog
from .config import ConvRecSettings
from .data import Dialogue, RowStats

_CATALOGS = {tiny.SHELF: tiny.entries, films.CATALOG: films.entries, films.TITLES: films.titles}
MAX_CONFINED_ITEMS = 50_000
"""A larger catalog's grammar may be past llguidance's limits, which vLLM does not let a request raise."""


class RankingTask(Task[ConvRecSettings, Dialogue]):
    headline = "recall@5"
    fields = data.FIELDS

    @cached_property
    def catalog(self) -> Catalog:
        name = self.settings.catalog
        if not name:
            raise UserError("No catalog. Name a CSV or JSONL file with a 'title' column: --set catalog=FILE.")
        if name == reddit.CATALOG:
            file = reddit.located(reddit.CATALOG_FILE, self.settings)
            return load_catalog(self.settings.model_copy(update={"catalog": str(file)}))
        if not name.startswith("builtin:"):
            return load_catalog(self.settings)
        if name not in _CATALOGS:
            raise UserError(f"Setting catalog: there is no '{name}'. {suggest(name, [*_CATALOGS, reddit.CATALOG])}")
        return catalog_of(_CATALOGS[name](), self.settings)

    @cached_property
    def row_stats(self) -> RowStats:
        return RowStats()

    def read(self, row: Row, purpose: Purpose) -> Iterator[Dialogue]:
        catalog = self.catalog if self.settings.catalog else None
        for problem in data.read(row, purpose, catalog):
            if catalog and purpose != "prepare":
                self.row_stats.add(problem, purpose, catalog)
            yield problem

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        return tiny.rows(name) or tastes.rows(name) or films.rows(name) or reddit.rows(name, self.settings)

    def side_files(self) -> list[Path]:
        if self.settings.catalog == reddit.CATALOG:
            return [Path(self.settings.reddit_folder) / reddit.CATALOG_FILE]
        path = Path(self.settings.catalog)
        if redial.is_entity_file(path):
            return [path, path.with_name(redial.ENTITIES), path.with_name(redial.ITEMS)]
        return sorted(path.rglob("*")) if self.settings.catalog and path.is_dir() else [path]

    def check(self, purpose: Purpose) -> None:
        settings, size = self.settings, len(self.catalog)
        self.row_stats.report(settings)
        if purpose == "train" and size < settings.list_length:
            raise UserError(
                f"The catalog {settings.catalog} has {size} items, too few for lists of {settings.list_length}. "
                "Lower list_length."
            )

    def tiny_model(self) -> TinyModel:
        toy_task = (
            tastes if any(source.startswith(f"builtin:{tastes.PREFIX}") for source in self.settings.data) else tiny
        )
        conversation = partial(toy_task.warm_up_conversation, settings=self.settings)
        return TinyModel(conversation, steps=800, learning_rate=2e-3, layers=2, vocabulary=480)

    def conversation(self, problem: Dialogue) -> Conversation:
        return data.prompt_for(problem, self.settings)

    @cached_property
    def _any_list(self) -> Grammar:
        labels = [entry.item.label for entry in self.catalog.entries]
        return Grammar.of_lines(labels, min(self.settings.list_length, len(labels)))

    def grammar(self, problem: Dialogue) -> Grammar:
        """`list_length` different catalog items. Those that the dialogue names are ruled out, if enough are left."""
        catalog, settings = self.catalog, self.settings
        seen = {index for item in problem.seen if settings.exclude_seen for index in catalog.matching(item)}
        if len(catalog) - len(seen) < settings.list_length:
            return self._any_list
        return replace(self._any_list, used_lines=tuple(catalog[index].label for index in sorted(seen)))

    def settle_confinement(self, problems: list[Dialogue]) -> None:
        """A catalog that is too large turns the default off, and refuses `constrain=true`."""
        settings = self.settings
        if problems and settings.constrain is not False and not settings.reply_pattern and not self._fits_a_grammar:
            found = (
                f"The catalog {settings.catalog} is too large to confine replies to: it has {len(self.catalog):,} "
                f"items, and the limit is {MAX_CONFINED_ITEMS:,}, or fewer if their names are very long."
            )
            if settings.constrain:
                raise UserError(f"{found} Shorten it, or set constrain=false.")
            log.warning(f"{found} Replies are not confined.")
            settings.constrain = False
        super().settle_confinement(problems[:1])

    @cached_property
    def _fits_a_grammar(self) -> bool:
        first = "\n".join(entry.item.label for entry in self.catalog.entries[: self.settings.list_length])
        return len(self.catalog) <= MAX_CONFINED_ITEMS and self._any_list.accepts(first)

    def lacks(self, ability: Ability) -> str | None:
        return "its answer is a ranked list that earns credit in part, and no one list is the right one"

    @cached_property
    def _training_rows(self) -> list[Dialogue]:
        """For the popularity baseline. Read again, so that `eval --run` reports what the run did."""
        settings = self.settings
        family = settings.catalog.partition("/")[0]
        if any(name.startswith("builtin:") and name.partition("/")[0] != family for name in settings.data):
            log.info("For a popularity baseline, name this catalog's training rows with --set data=FILE.")
            return []
        try:
            rows = list(stream(self, settings.data, "prepare"))
            return (
                rows if settings.eval_data else hold_out(rows, settings.eval.holdout, seeks_near_copies(settings)).train
            )
        except UserError as error:
            log.info(f"No popularity baseline, as the training rows cannot be read: {error}")
            return []

    def score(self, problems: Sequence[Dialogue], outputs: Sequence[Output]) -> Metrics:
        catalog, scored = self.catalog, {problem.identity() for problem in problems}
        self.row_stats.report(self.settings)
        popular = evaluate.most_popular((row for row in self._training_rows if row.identity() not in scored), catalog)
        return evaluate.score(problems, outputs, catalog, self.settings, popular)

    def answer(self, problem: Dialogue, output: Output) -> dict[str, Any]:
        ranked = evaluate.recommendations(output["outputs"][0], problem, self.catalog, self.settings)
        return {"recommendations": ranked, **output}
