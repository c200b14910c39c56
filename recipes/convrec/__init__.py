"""ConvRec-R1: a recommender cloned from a teacher's lists, grounded in a catalog, then tuned rank by rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.data.problems import hold_out, load
from ...common.data.rows import Row
from ...common.errors import UserError, log, suggest
from ...common.loss import Term, grpo_terms
from ...common.metrics import Metrics
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Conversation, Group
from ...common.stages import Preparation, Reinforcement, Stage, Supervised, TinyModel
from ...common.teacher import ask, check_teacher
from . import data, demonstrations, evaluate, films, loss, redial, tiny
from .catalog import Catalog, load_catalog
from .config import ConvRecSettings
from .data import Census, Dialogue
from .embeddings import check_embedder
from .rollout import roll_out

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler

_CATALOGS = {tiny.SHELF: tiny.entries, films.CATALOG: films.entries}


class ConvRec(Recipe[ConvRecSettings, Dialogue]):
    name = "convrec"
    title = "ConvRec-R1"
    paper = "arXiv 2510.20150"
    summary = "Answers a dialogue with ranked catalog items, and gives each rank its own credit."
    headline = "recall@5"
    settings_type = ConvRecSettings
    fields = data.FIELDS

    @cached_property
    def catalog(self) -> Catalog:
        name = self.settings.catalog
        if not name:
            raise UserError("No catalog. Name a CSV or JSONL file with a 'title' column: --set catalog=FILE.")
        if not name.startswith("builtin:"):
            return load_catalog(self.settings)
        if name not in _CATALOGS:
            raise UserError(f"Setting catalog: there is no '{name}'. {suggest(name, _CATALOGS)}")
        return Catalog(_CATALOGS[name](), self.settings.year_tolerance)

    @cached_property
    def _census(self) -> Census:
        return Census()

    def read(self, row: Row, purpose: Purpose) -> Iterator[Dialogue]:
        catalog = self.catalog if self.settings.catalog else None
        for problem in data.read(row, purpose, catalog):
            if catalog and purpose != "prepare":
                self._census.add(problem, purpose, catalog)
            yield problem

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        return tiny.rows(name) or films.rows(name)

    def side_files(self) -> list[Path]:
        path = Path(self.settings.catalog)
        if redial.is_entity_file(path):
            return [path, path.with_name(redial.ENTITIES), path.with_name(redial.ITEMS)]
        return sorted(path.rglob("*")) if self.settings.catalog and path.is_dir() else [path]

    def check(self, purpose: Purpose) -> None:
        settings, own, size = self.settings, self.settings.demonstrations, len(self.catalog)
        self._census.report(settings)
        if purpose != "train":
            return
        if size < settings.list_length:
            raise UserError(
                f"The catalog {settings.catalog} has {size} items, too few for lists of {settings.list_length}. "
                "Lower list_length."
            )
        if not settings.sft.enabled or (own.use_given and self._census.demonstrated):
            return
        if own.remap:
            check_embedder(own)
        asks = self._census.lacks_suggestions or own.reflect or (own.remap and own.describe)
        if asks and settings.teacher.model != tiny.SHELF:
            check_teacher(settings.teacher)

    def tiny_model(self) -> TinyModel:
        conversation = partial(tiny.warm_up_conversation, settings=self.settings)
        return TinyModel(conversation, steps=800, learning_rate=2e-3, layers=2, vocabulary=480)

    def conversation(self, problem: Dialogue) -> Conversation:
        return data.recommending(problem, self.settings)

    def stages(self, problems: list[Dialogue]) -> list[Stage]:
        settings = self.settings
        if not settings.sft.enabled:
            return [Reinforcement()]
        teacher = tiny.teacher if settings.teacher.model == tiny.SHELF else partial(ask, settings=settings.teacher)
        size = len(demonstrations.chosen(problems, settings))
        return [
            Preparation(
                demonstrations.STAGE,
                lambda folder: demonstrations.prepare(folder, problems, self.catalog, settings, teacher),
            ),
            Supervised("sft", settings.sft, size, partial(demonstrations.conversations, settings=settings)),
            Reinforcement(),
        ]

    def rollout(self, problems: Sequence[Dialogue], sampler: Sampler, step: Step[Dialogue]) -> list[Group]:
        return roll_out(problems, sampler, self.catalog, self.settings, step.tally)

    def credit(self, group: Group) -> None:
        loss.assign(group, self.settings)

    def loss(self, step: Step[Dialogue]) -> list[Term]:
        settings = self.settings
        return grpo_terms(settings, loss.by_rank(settings.list_length) if settings.average == "segment" else None)

    @cached_property
    def _training_rows(self) -> list[Dialogue]:
        """For the popularity baseline. Read again, so that `eval --run` reports what the run did."""
        settings, reader = self.settings, type(self)(self.settings)
        reader.catalog = self.catalog
        if any(name.startswith("builtin:") and name.partition("/")[0] != settings.catalog for name in settings.data):
            log.info("For a popularity baseline, name this catalog's training rows with --set data=FILE.")
            return []
        try:
            rows = load(reader, settings.data, "prepare")
            return rows if settings.eval_data else hold_out(rows, settings.eval.holdout).train
        except UserError as error:
            log.info(f"No popularity baseline, as the training rows cannot be read: {error}")
            return []

    def score(self, problems: Sequence[Dialogue], outputs: Sequence[Output]) -> Metrics:
        catalog, scored = self.catalog, {problem.identity() for problem in problems}
        self._census.report(self.settings)
        popular = evaluate.most_popular((row for row in self._training_rows if row.identity() not in scored), catalog)
        return evaluate.score(problems, outputs, catalog, self.settings, popular)

    def answer(self, problem: Dialogue, output: Output) -> dict[str, Any]:
        ranked = evaluate.recommendations(output["outputs"][0], problem, self.catalog, self.settings)
        return {"recommendations": ranked, **output}


RECIPE = ConvRec
