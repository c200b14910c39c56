"""A trained judge as a reward function for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ...common.layers import Choice, resolve
from ...common.runs.folder import RunFolder
from .data import Comparison, flatten
from .evaluate import readings, win_shares

Text = str | list[dict[str, str]]
Entry = tuple[str, str, str | None]
"""A prompt, a completion, and the reference that the completion is set against."""


def _text(value: Text) -> str:
    return value if isinstance(value, str) else flatten(value)


def contests(entries: Sequence[Entry]) -> list[tuple[Comparison, list[int]]]:
    """The comparisons to judge, each with the places of the entries that its first responses stand for."""
    groups: dict[str | int, list[int]] = {}
    for place, (prompt, _, reference) in enumerate(entries):
        groups.setdefault(prompt if reference is None else place, []).append(place)
    found = []
    for places in groups.values():
        prompt, _, reference = entries[places[0]]
        responses = [entries[place][1] for place in places] + ([] if reference is None else [reference])
        if len(responses) < 2:
            raise UserError("A judge needs two responses. Give each prompt several completions, or a reference.")
        found.append((Comparison(id=str(places[0] + 1), prompt=prompt, responses=responses), places))
    return found


def judge_reward(judge: str | Path, reference: str | None = None, **settings: Any) -> Callable[..., list[float]]:
    """A reward in [0, 1]: the share of its judgements, over both orders, that a completion wins.

    `judge` is a run folder, which brings its prompts, or a model, which gets those of the `gpu` preset.
    Completions of one prompt meet each other, or each meets the text in the dataset column `reference`.
    `settings` replace the judge's own, such as `max_prompt_tokens=8192`. A longer pair is an error.
    """
    from ...common import commands, evaluation, world
    from ...common.model.loading import load_chat
    from . import RECIPE

    # A second vLLM engine in the process would compete with the policy's.
    choice, run = Choice(flags={"engine": "local", **settings, "bad_rows": "error"}), RunFolder(Path(judge))
    if run.exists():
        recipe, model = commands.for_run(RECIPE, run, choice), str(run.trained_model())
    else:
        recipe = resolve(RECIPE, Choice("gpu", flags=choice.flags))
        model = evaluation.locate_model(recipe, str(judge))
    world.start()
    chat = load_chat(model, recipe.settings)
    engine = evaluation.load_engine(recipe, model, chat)

    def brrm_judge(prompts: list[Text], completions: list[Text], **columns: Any) -> list[float]:
        if reference and reference not in columns:
            raise UserError(f"The dataset has no column '{reference}'. Name the one that holds reference answers.")
        rivals = map(_text, columns[reference]) if reference else [None] * len(prompts)
        # TRL gives each process a share of the batch, which may cut a group in two.
        shares = world.gather(list(zip(map(_text, prompts), map(_text, completions), rivals, strict=True)))
        found = contests([entry for share in shares for entry in share])
        problems = evaluation.fitting(recipe, chat, [problem for problem, _ in found], "predict")
        rewards: dict[int, float] = {}
        for (problem, places), output in zip(found, evaluation.solve(recipe, problems, engine, chat), strict=True):
            rewards.update(zip(places, win_shares(problem, readings(problem, output, recipe.settings)), strict=False))
        start = sum(map(len, shares[: world.rank()]))
        return [rewards[start + i] for i in range(len(prompts))]

    return brrm_judge
