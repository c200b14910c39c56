"""What `eval` and `predict` do: a recipe with the model that it is used on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ..data.problems import Splits, load, load_splits, load_to_predict, stream, subset
from ..grpo.mixture import Mixture
from ..grpo.saved_outputs import with_rows
from ..recipe import Recipe
from ..resolving.yamltext import flatten
from ..runs import weights
from ..runs.code import code_digest
from ..runs.collapse import refuse_collapsed
from ..runs.folder import RunFolder, config_of
from ..runs.models import other_models
from ..runs.outputs import OutputFile, inputs_of, is_stream, sources_of
from ..runs.results import Evaluation
from ..settings.fields import Resume, marked
from ..system.errors import UserError
from ..system.files import digest
from ..system.imports import importing_libraries
from ..system.progress import is_first_process
from ..task import Output, Purpose
from .journal import Journal
from .predictions import read_predictions

if TYPE_CHECKING:
    from .serving import Service


class _Kept(Protocol):
    """Partial results that are saved so that an interrupted command can resume."""

    def discard(self) -> None: ...


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key_env: str | None = None


@dataclass
class Subject:
    """A recipe with the model to evaluate. The model is loaded on first use, and stays loaded."""

    recipe: Recipe
    model: str
    run: RunFolder | None = None
    checkpoint: weights.Checkpoint | None = None
    endpoint: Endpoint | None = None
    inputs: Sequence[str | Path | None] = ()
    """Files that were read besides those in the settings."""
    step_named: bool = False
    """Whether the user chose `checkpoint`."""

    def evaluate(
        self,
        data: Sequence[str] = (),
        limit: int | None = None,
        out: Path | None = None,
        predictions: Path | None = None,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """What `eval --json` prints. `out` gets each row's outputs. `predictions` stands in for the model."""
        with self._towards(OutputFile(out, "eval", overwrite) if out else None, data, predictions) as write:
            problems = self.evaluation_rows(data)
            if predictions:
                pairs = subset(list(zip(problems, read_predictions(predictions, problems), strict=True)), limit)
                problems, outputs, kept = [pair[0] for pair in pairs], [pair[1] for pair in pairs], None
            else:
                problems, outputs, kept = self._solve(subset(problems, limit), "eval", out)
            evaluation = Evaluation.of(self.recipe, str(predictions or self.model), problems, outputs)
            if self.recipe.settings.distill.enabled and not (predictions or self.endpoint):
                from .solving import with_agreement

                evaluation = with_agreement(evaluation, self._engine, self._located[1], self.run)
            lines = with_rows(evaluation.records(), problems, self.recipe.harness, evaluation.headline) if out else []
            write(lines, kept)
        return evaluation.summary() | ({"checkpoint": self.checkpoint.label()} if self.checkpoint else {})

    def predict(self, data: Sequence[str], out: Path | None = None, overwrite: bool = False) -> list[dict[str, Any]]:
        self._refuse_collapsed()
        with self._towards(OutputFile(out, "predict", overwrite) if out else None, data) as write:
            problems, record = load_to_predict(self.recipe, data)
            problems, outputs, kept = self._solve(problems, "predict", out)
            rows = [record(p) | self._answered(p, output) for p, output in zip(problems, outputs, strict=True)]
            write(rows, kept)
        return rows

    def service(self) -> "Service":
        """The model, loaded, as `serve` runs it."""
        from .serving import Service

        if isinstance(task := self.recipe.task, Mixture):
            raise UserError(
                f"This run has the tasks {', '.join(task.members)}, and a request does not say which one it is for. "
                f"Serve one of them, as with --set task={next(iter(task.members))}."
            )
        self._refuse_collapsed()
        self.recipe.check_all("predict")
        return Service(self.recipe, self._engine, self._located[1])

    def _refuse_collapsed(self) -> None:
        """A collapsed last step can be evaluated, but predicts or serves only if the user names it."""
        run = self.run or RunFolder(Path(self.model))
        if not (self.endpoint or self.step_named) and run.exists():
            refuse_collapsed(run, folders=self.run is None)

    def _answered(self, problem: Any, output: Output) -> dict[str, Any]:
        failure = {"unanswered": output["unanswered"]} if "unanswered" in output else {}
        return self.recipe.task.answer(problem, output) | failure

    @contextmanager
    def _towards(
        self, out: OutputFile | None, data: Sequence[str], *more: Path | None
    ) -> Iterator[Callable[[list[dict[str, Any]], _Kept | None], None]]:
        """Check and lock `out`, and yield a function that writes the rows and then discards the partial results."""

        def write(rows: list[dict[str, Any]], kept: _Kept | None) -> None:
            if out and is_first_process():
                out.write_rows(rows)
            if kept:
                kept.discard()

        if out:
            out.check([*inputs_of(self.recipe), *self.inputs, *data, *more], [*sources_of(self.recipe), *data])
        with out.locked() if out and is_first_process() else nullcontext():
            yield write

    def evaluation_rows(self, data: Sequence[str]) -> list[Any]:
        """The rows named, or else those that the run or the preset holds out."""
        recipe = self.recipe
        if self.run and not data:
            problems = list(stream(recipe.task, [str(self.run.held_out)], "eval", columns={}))
            recipe.survey_all(problems, "eval")
            return problems
        sources = data or recipe.settings.eval_data
        return load(recipe, sources, "eval") if sources else load_splits(recipe).held_out

    def _journal(self, out: Path | None, problems: list[Any], *model: object, rank: int) -> Journal | None:
        if out is None or is_stream(out):
            return None
        recipe = self.recipe
        harmless = tuple(f"{name}." for name in marked(type(recipe.settings), Resume.ALWAYS))
        settings = {k: value for k, value in flatten(config_of(recipe)).items() if not f"{k}.".startswith(harmless)}
        rows = Splits([], problems, recipe.task.gives_columns).fingerprint(recipe.all_side_files())
        return Journal(out.resolve(), digest(settings, code_digest(recipe), other_models(recipe), rows, model), rank)

    def _solve(
        self, problems: list[Any], purpose: Purpose, out: Path | None
    ) -> tuple[list[Any], list[Output], _Kept | None]:
        recipe = self.recipe
        recipe.check_all(purpose)
        if self.endpoint:
            from ..remote.endpoint import RemoteModel

            remote = RemoteModel(recipe.settings, self.model, self.endpoint.base_url, self.endpoint.api_key_env, out)
            return problems, remote.solve(recipe.harness, problems), remote
        source, chat = self._located
        from ..system import world
        from . import solving

        problems = solving.fitting(recipe, chat, problems, purpose)
        journal = self._journal(out, problems, weights.stamp(source), world.size(), rank=world.rank())
        return problems, solving.solve(recipe, problems, self._engine, chat, journal), journal

    @cached_property
    def _located(self) -> tuple[str, Any]:
        with importing_libraries():
            from ..system import world
            from ..weights.loading import load_chat
            from . import solving

        world.start()
        source = solving.locate_model(self.recipe, self.model)
        return source, load_chat(source, self.recipe.settings)

    @cached_property
    def _engine(self) -> Any:
        source, chat = self._located
        from ..sampling.engines.choosing import load_engine

        return load_engine(self.recipe.workload(), source, chat)
