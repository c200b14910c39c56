"""A trained judge as a reward function: for `--reward judge:RUN`, and for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import groupby, permutations
from pathlib import Path
from statistics import fmean
from typing import Any

from ...common.data.turns import flatten
from ...common.recipe import Recipe
from ...common.resolving.precedence import Choice, resolve
from ...common.runs.folder import RunFolder
from ...common.system.errors import UserError, log
from ...common.system.seeds import derive
from ...common.teacher.position import PositionCheck
from .data import Comparison
from .evaluate import readings, win_shares
from .protocol import Case, read_trace
from .rollout import judge as trace_cases

Text = str | list[dict[str, str]]
Entry = tuple[str, str, str | None]
"""A prompt, a completion, and the reference that the completion is set against."""
REFERENCES = ("reference", "reference_answer", "chosen", "completion", "solution", "answer")
"""The columns that `judge:RUN` takes a reference reply from, best first, unless `judge.reference` names one."""
BASELINE = "I am not sure how to answer that."
"""The reference of a row that has none."""
ONE_POSITION = 0.95
"""A judge that gave this share of its verdicts to one position in its evaluation is refused."""
_POSITIONS = {1: "first", 2: "second"}
_TRAIN_LONGER = "Train the judge for longer or from a larger model, until `eval brrm` shows order_consistency rise."


def _text(value: Text) -> str:
    return value if isinstance(value, str) else flatten(value)


def _check_evaluation(model: str) -> None:
    """Refuse a run whose own evaluation shows that it goes by position."""
    run = RunFolder.around(Path(model))
    scored = run.evaluation("after") if run and Path(model).resolve() == run.model.resolve() else None
    metrics = {name: metric["value"] for name, metric in scored["metrics"].items()} if scored else {}
    if run and (valid := 1 - metrics.get("format_failure_rate", 1)) > 0:
        first = metrics["picks_first_rate"] / valid
        if max(first, 1 - first) >= ONE_POSITION or not metrics["order_consistency"]:
            raise UserError(
                f"The judge {run.path} picked the reply shown {_POSITIONS[1 if first > 0.5 else 2]} in "
                f"{max(first, 1 - first):.0%} of its verdicts (order_consistency {metrics['order_consistency']:.0%}), "
                f"so every reply would get the same reward. {_TRAIN_LONGER}"
            )


def _positions(verdicts: Mapping[Case, int | None]) -> list[set[str]]:
    """Of the winners, where two different responses were judged in both orders."""
    return [
        {_POSITIONS[verdict]}
        for case, verdict in verdicts.items()
        if verdict
        and case.response_1 != case.response_2
        and verdicts.get(Case(case.request, case.response_2, case.response_1))
    ]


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
    from ...common.commands.opening import for_run
    from ...common.evaluation import solving
    from ...common.system import world
    from ...common.weights.loading import load_chat
    from . import RECIPE

    # A second vLLM engine in the process would compete with the policy's.
    choice, run = Choice(flags={"engine": "local", **settings, "bad_rows": "error"}), RunFolder(Path(judge))
    recipe = for_run(RECIPE, run, choice) if run.exists() else resolve(RECIPE, Choice("gpu", flags=choice.flags))
    model = solving.locate_model(recipe, str(judge))
    position_check = PositionCheck(f"The judge {judge}", _TRAIN_LONGER)
    world.start()
    chat = load_chat(model, recipe.settings)
    engine = solving.load_engine(recipe.workload(), model, chat)

    def brrm_judge(prompts: list[Text], completions: list[Text], **columns: Any) -> list[float]:
        if reference and reference not in columns:
            raise UserError(f"The dataset has no column '{reference}'. Name the one that holds reference answers.")
        rivals = map(_text, columns[reference]) if reference else [None] * len(prompts)
        # TRL gives each process a share of the batch, which may cut a group in two.
        shares = world.gather(list(zip(map(_text, prompts), map(_text, completions), rivals, strict=True)))
        found = contests([entry for share in shares for entry in share])
        problems = solving.fitting(recipe, chat, [problem for problem, _ in found], "predict")
        rewards: dict[int, float] = {}
        verdicts: dict[Case, int | None] = {}
        for (problem, places), output in zip(found, solving.solve(recipe, problems, engine, chat), strict=True):
            read = readings(problem, output, recipe.settings)
            rewards.update(zip(places, win_shares(problem, read), strict=False))
            verdicts |= {problem.case(order): r.verdict for order, r in zip(problem.orders(), read, strict=True)}
        position_check.add(_positions(verdicts))
        start = sum(map(len, shares[: world.rank()]))
        return [rewards[start + i] for i in range(len(prompts))]

    return brrm_judge


def reference_of(columns: dict[str, Any], place: int, column: str | None = None) -> str:
    named = columns if column else {name.casefold(): values for name, values in columns.items()}
    for value in (named[name][place] for name in ([column] if column else REFERENCES) if name in named):
        if isinstance(value, list) and value and all(isinstance(m, dict) and "content" in m for m in value):
            return value[-1]["content"]
        if isinstance(value, str | int | float) and str(value).strip():
            return str(value)
    return BASELINE


def group_contests(entries: Sequence[Entry]) -> dict[Case, list[tuple[int | None, int | None]]]:
    """Each case to judge → the places of the completions that it shows first and second; None for a reference."""
    cases: dict[Case, list[tuple[int | None, int | None]]] = {}
    for (prompt, reference), places in groupby(range(len(entries)), lambda place: entries[place][::2]):
        field = [*((place, entries[place][1]) for place in places), (None, reference or BASELINE)]
        for (a, first), (b, second) in permutations(field, 2):
            cases.setdefault(Case(prompt, first, second), []).append((a, b))
    return cases


def run_reward(recipe: Recipe, model: str, reference: str | None = None) -> Callable[..., list[float | None]]:
    """A reward in [0, 1]: the share of its valid judgements, over both orders, that a completion wins.

    It meets the row's reference and the adjacent completions of the same prompt, so one alone has a score too.
    None if no judgement was valid. Each process judges on its own, and waits for no other.
    """
    from ...common.evaluation import solving
    from ...common.sampling.generation import Sampler, Sampling
    from ...common.weights.loading import load_chat

    settings = recipe.settings
    _check_evaluation(model)
    warn, position_check = cache(log.warning), PositionCheck(f"The judge {model}", _TRAIN_LONGER)

    @cache
    def loaded() -> tuple[Any, Any]:
        chat = load_chat(model, settings)
        return solving.load_engine(recipe.workload(), model, chat), chat

    def fits(case: Case) -> bool:
        pair = Comparison(id="", prompt=case.request, responses=[case.response_1, case.response_2])
        return len(loaded()[1].prompt(recipe.all_contexts(pair, "predict")[0]).ids) <= settings.max_prompt_tokens

    def brrm_judge(prompts: list[Text], completions: list[Text], **columns: Any) -> list[float | None]:
        if reference and reference not in columns:
            raise UserError(f"Setting judge.reference: the rows have no column '{reference}'. Name one that they have.")
        references = [reference_of(columns, place, reference) for place in range(len(prompts))]
        entries = list(zip(map(_text, prompts), map(_text, completions), references, strict=True))
        found = group_contests(entries)
        cases = list(filter(fits, found))
        if len(cases) < len(found):
            warn(
                f"Pairs over the judge's {settings.max_prompt_tokens:,} prompt tokens are not judged. "
                "Lower max_new_tokens, or train the judge with a higher max_prompt_tokens."
            )
        engine, chat = loaded()
        sampler = Sampler(engine, chat, Sampling.for_evaluation(settings), derive(settings.seed, "judge", entries))
        verdicts = {
            case: read_trace(trace.replies, trace.sample.truncated, settings).verdict
            for case, (trace,) in zip(cases, trace_cases(cases, 1, sampler, settings, training=False), strict=True)
        }
        position_check.add(_positions(verdicts))
        results: dict[int | None, list[bool]] = {}
        for case, verdict in verdicts.items():
            if verdict:
                for places in found[case]:
                    for side, place in enumerate(places, 1):
                        results.setdefault(place, []).append(side == verdict)
        if cases and not results:
            warn("The judge gave no valid verdict on a batch. `predict brrm` on such pairs shows how it fails.")
        return [fmean(results[place]) if place in results else None for place in range(len(entries))]

    return brrm_judge
