"""Running a model on problems, with the prompts and parsers of training."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.problems import with_room_for_answers, within_limit
from ..recipe import Recipe
from ..runs.folder import RunFolder
from ..runs.results import Evaluation
from ..runs.weights import check_base
from ..sampling.engines.choosing import load_engine
from ..sampling.generation import Engine, Sampler, Sampling
from ..sampling.policies import load_teacher
from ..scoring.frozen import FrozenScorer
from ..scoring.tiny_model import tiny_folder
from ..system import world
from ..system.seeds import derive
from ..task import Output, Purpose
from ..text.chat import Chat
from ..weights.locating import pinned, prompt_limit
from .agreement import scored_by_teacher
from .journal import CHUNK, Journal, in_chunks
from .shared_starts import replaying

ENGINE_CHUNK = 1024
"""Problems handed to the recipe at once under vLLM, which needs many to fill a GPU."""


def locate_model(recipe: Recipe, name: str) -> str:
    """The Hub id with its commit, or the absolute folder that `name` stands for. A run folder stands for its model."""
    if name == "tiny":
        return str(world.on_main(lambda: tiny_folder(recipe.task.tiny_model())))
    path = Path(name).expanduser()
    if (run := RunFolder(path)).exists():
        path = run.trained_model()
    check_base(path)
    return str(path.resolve()) if path.exists() else world.on_main(lambda: pinned(name))


def fitting(recipe: Recipe, chat: Chat, problems: list[Any], purpose: Purpose) -> list[Any]:
    """The problems whose prompts all fit the token limit. Prompts are checked up front, and never truncated."""
    if not problems:
        return []
    settings = recipe.settings
    problems = with_room_for_answers(recipe, problems, purpose, lambda texts: [len(chat.encode(t)) for t in texts])
    limit, fix = prompt_limit(recipe.settings, recipe.task.generated_tokens(), chat.positions)

    def longest(problem: Any) -> int:
        return max(len(chat.prompt(context).ids) for context in recipe.all_contexts(problem, purpose))

    lengths = world.split_work(problems, lambda share: [longest(problem) for problem in share])
    fault = f"{purpose} rows have prompts over {limit:,} tokens"
    return within_limit(problems, lengths, limit, settings.bad_rows, fault, fix)


def open_teacher(recipe: Recipe, chat: Chat, start: str | None = None) -> FrozenScorer:
    """The teacher that the settings name, or else the model that RL starts from: `start`, if that is not `model`."""
    settings = recipe.settings
    source = locate_model(recipe, settings.distill.model or start or settings.model)
    return load_teacher(source, chat, settings, recipe.method.policies())


def _sampler(recipe: Recipe, engine: Engine, chat: Chat, confine: bool) -> Sampler:
    seed = derive(recipe.settings.seed, "evaluation", world.rank())
    return Sampler(engine, chat, replace(Sampling.for_evaluation(recipe.settings), confine=confine), seed)


def solve(
    recipe: Recipe,
    problems: list[Any],
    engine: Engine,
    chat: Chat,
    journal: Journal | None = None,
    confine: bool = True,
) -> list[Output]:
    """One output per problem, each made on exactly one process."""
    sampler, chunk = _sampler(recipe, engine, chat, confine), CHUNK if engine.exact else ENGINE_CHUNK
    with engine.session():
        return world.split_work(problems, lambda share: in_chunks(recipe, share, sampler, journal, chunk))


def evaluate(
    recipe: Recipe,
    problems: list[Any],
    engine: Engine,
    chat: Chat,
    model: str,
    confine: bool = True,
    teacher: FrozenScorer | None = None,
) -> Evaluation:
    """`teacher` is that of a distillation run, if it is loaded."""
    found = Evaluation.of(recipe, model, problems, solve(recipe, problems, engine, chat, confine=confine))
    return scored_by_teacher(
        found, engine, _sampler(recipe, engine, chat, confine), lambda: teacher or open_teacher(recipe, chat)
    )


def with_agreement(evaluation: Evaluation, engine: Engine, chat: Chat, run: RunFolder | None) -> Evaluation:
    """An evaluation of `run`'s model, with the teacher's scores if it has no others."""
    recipe, start = evaluation.recipe, ((run and run.evaluation("before")) or {}).get("model")
    sampler = _sampler(recipe, engine, chat, confine=True)
    return scored_by_teacher(evaluation, engine, sampler, lambda: open_teacher(recipe, chat, start))


def evaluate_model(
    recipe: Recipe, problems: list[Any], model: str, chat: Chat, confine: bool = True, is_start: bool = False
) -> Evaluation:
    engine = load_engine(recipe.workload(), model, chat)
    with replaying(engine, model, recipe.settings, trainable=False) if is_start else nullcontext():
        return evaluate(recipe, problems, engine, chat, model, confine)
