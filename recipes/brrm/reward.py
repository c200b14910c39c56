"""A trained judge as a reward function: for `--reward judge:RUN`, and for TRL's `GRPOTrainer`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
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
from .evaluate import readings
from .method import sample_traces
from .protocol import Case, read_trace

Text = str | list[dict[str, str]]
Entry = tuple[str, str, str | None]
"""A prompt, a completion, and the reference that the completion is compared with."""
Match = tuple[Case, tuple[int | None, int | None]]
"""A case to judge, and the batch indices of the completions that it shows first and second (None: a reference)."""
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
    """Refuse a run whose evaluation shows that its verdicts follow the order of the responses, not their content."""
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


class Judge:
    """What both rewards share: the judge's model, loaded on first use, and the step from verdicts to win rates."""

    def __init__(self, recipe: Recipe, model: str, name: str | Path) -> None:
        self.recipe, self.model = recipe, model
        self.position_check = PositionCheck(f"The judge {name}", _TRAIN_LONGER)

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The sampling engine and the chat template."""
        from ...common.evaluation import solving
        from ...common.weights.loading import load_chat

        chat = load_chat(self.model, self.recipe.settings)
        return solving.load_engine(self.recipe.workload(), self.model, chat), chat

    def win_rates(self, judged: Sequence[tuple[Match, int | None]]) -> dict[int | None, float]:
        """By batch index, the share of its matches that a completion won. Raises if the judge goes by position."""
        valid = {case: verdict for (case, _), verdict in judged if verdict and case.response_1 != case.response_2}
        in_both_orders = [case for case in valid if Case(case.request, case.response_2, case.response_1) in valid]
        self.position_check.add([{_POSITIONS[valid[case]]} for case in in_both_orders])
        wins = defaultdict(list)
        for (_, indices), verdict in judged:
            for side, index in enumerate(indices, 1):
                wins[index].append(side == verdict)
        return {index: fmean(won) for index, won in wins.items()}


def _comparison(entries: Sequence[Entry], indices: list[int], reference: str | None) -> Comparison:
    """The completions at these batch indices, which share a prompt, and then the reference if there is one."""
    responses = [entries[index][1] for index in indices] + ([] if reference is None else [reference])
    if len(responses) < 2:
        raise UserError("A judge needs two responses. Give each prompt several completions, or a reference.")
    return Comparison(id=str(indices[0] + 1), prompt=entries[indices[0]][0], responses=responses)


def _matches(problem: Comparison, indices: list[int], orders: Iterable[tuple[int, int]]) -> list[Match]:
    index_of = dict(enumerate(indices, 1)).get
    return [(problem.case((a, b)), (index_of(a), index_of(b))) for a, b in orders]


def judge_reward(judge: str | Path, reference: str | None = None, **settings: Any) -> Callable[..., list[float]]:
    """A reward in [0, 1]: the share of its judgements, over both orders, that a completion wins.

    `judge` is a run folder, which brings its prompts, or a model, which gets those of the `gpu` preset.
    Completions of one prompt are compared with each other, or each with the text in the dataset column `reference`.
    `settings` replace the judge's, such as `max_prompt_tokens=8192`. A longer pair is an error.
    """
    from ...common.commands.opening import for_run
    from ...common.evaluation import solving
    from ...common.system import world
    from . import RECIPE

    # A second vLLM engine in the process would compete with the policy's.
    choice, run = Choice(flags={"engine": "local", **settings, "bad_rows": "error"}), RunFolder(Path(judge))
    recipe = for_run(RECIPE, run, choice) if run.exists() else resolve(RECIPE, Choice("gpu", flags=choice.flags))
    scorer = Judge(recipe, solving.locate_model(recipe, str(judge)), judge)
    world.start()
    engine, chat = scorer.loaded

    def brrm_judge(prompts: list[Text], completions: list[Text], **columns: Any) -> list[float]:
        if reference and reference not in columns:
            raise UserError(f"The dataset has no column '{reference}'. Name the one that holds reference answers.")
        references = map(_text, columns[reference]) if reference else [None] * len(prompts)
        # TRL gives each process a shard of the batch, which may cut a group in two.
        shards = world.gather(list(zip(map(_text, prompts), map(_text, completions), references, strict=True)))
        entries, groups = [entry for shard in shards for entry in shard], defaultdict(list)
        for index, (prompt, _, _) in enumerate(entries):
            groups[index if reference else prompt].append(index)
        problems = [_comparison(entries, indices, entries[indices[0]][2]) for indices in groups.values()]
        outputs = solving.solve(recipe, solving.fitting(recipe, chat, problems, "predict"), engine, chat)
        judged: list[tuple[Match, int | None]] = []
        for problem, indices, output in zip(problems, groups.values(), outputs, strict=True):
            verdicts = [reading.verdict for reading in readings(problem, output, recipe.settings)]
            judged += zip(_matches(problem, indices, problem.orders()), verdicts, strict=True)
        rates, start = scorer.win_rates(judged), sum(map(len, shards[: world.rank()]))
        return [rates[start + i] for i in range(len(prompts))]

    return brrm_judge


def reference_of(columns: dict[str, Any], index: int, column: str | None = None) -> str:
    named = columns if column else {name.casefold(): values for name, values in columns.items()}
    for value in (named[name][index] for name in ([column] if column else REFERENCES) if name in named):
        if isinstance(value, list) and value and all(isinstance(m, dict) and "content" in m for m in value):
            return value[-1]["content"]
        if isinstance(value, str | int | float) and str(value).strip():
            return str(value)
    return BASELINE


def run_reward(recipe: Recipe, model: str, reference: str | None = None) -> Callable[..., list[float | None]]:
    """A reward in [0, 1]: the share of its valid judgements, over both orders, that a completion wins.

    It is compared with the row's reference and with adjacent completions of the same prompt, so a lone completion
    has a score too. None if no judgement was valid. Each process judges its batch without waiting for the others.
    """
    from ...common.sampling.generation import Sampler, Sampling

    _check_evaluation(model)
    settings, scorer, warn = recipe.settings, Judge(recipe, model, model), cache(log.warning)

    def fits(case: Case) -> bool:
        pair = Comparison(id="", prompt=case.request, responses=[case.response_1, case.response_2])
        return len(scorer.loaded[1].prompt(recipe.all_contexts(pair, "predict")[0]).ids) <= settings.max_prompt_tokens

    def brrm_judge(prompts: list[Text], completions: list[Text], **columns: Any) -> list[float | None]:
        if reference and reference not in columns:
            raise UserError(f"Setting judge.reference: the rows have no column '{reference}'. Name one that they have.")
        references = [reference_of(columns, index, reference) for index in range(len(prompts))]
        entries = list(zip(map(_text, prompts), map(_text, completions), references, strict=True))
        matches = []
        for (_, text), group in groupby(range(len(entries)), lambda index: entries[index][::2]):
            problem = _comparison(entries, indices := list(group), text or BASELINE)
            matches += _matches(problem, indices, permutations(range(1, len(problem.responses) + 1), 2))
        distinct = dict.fromkeys(case for case, _ in matches)
        if len(cases := list(filter(fits, distinct))) < len(distinct):
            warn(
                f"Pairs over the judge's {settings.max_prompt_tokens:,} prompt tokens are not judged. "
                "Lower max_new_tokens, or train the judge with a higher max_prompt_tokens."
            )
        sampler = Sampler(*scorer.loaded, Sampling.for_evaluation(settings), derive(settings.seed, "judge", entries))
        verdicts = {
            case: read_trace(trace.replies, trace.sample.truncated, settings).verdict
            for case, (trace,) in zip(cases, sample_traces(cases, 1, sampler, settings, training=False), strict=True)
        }
        rates = scorer.win_rates([(match, verdict) for match in matches if (verdict := verdicts.get(match[0]))])
        if cases and not rates:
            warn("The judge gave no valid verdict on a batch. `predict brrm` on such pairs shows how it fails.")
        return [rates.get(index) for index in range(len(entries))]

    return brrm_judge
