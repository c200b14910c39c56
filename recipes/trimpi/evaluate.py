"""The paper's metrics: accuracy without the policy, override, referral, forgetting, and tokens and time saved."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from ...common.data.problems import subset
from ...common.grammar import Grammar
from ...common.metrics import Metrics, by_key, fraction, quantity
from ...common.model_interface import Sampler
from ...common.samples import Conversation, Prompt, user
from ...common.task import Output, output_of, truncation_rate
from ...common.teacher import ask
from .builtin import trees
from .calls import parse_call
from .data import Query
from .prompts import Prompts
from .reward import boxed_answer, normalised

Pairs = Sequence[tuple[Query, Output]]
REFERRAL = (
    "\n\nThe text above is a policy. A model that could not see it wrote this response:\n\n"
    "<response>\n{}\n</response>\n\n"
    "Rate how faithfully the response cites the policy's rules, from 0 (it cites none, or invents them) to 10 "
    "(every rule that it relies on is cited correctly). Ignore whether its answer is right. "
    "End with the rating as a whole number in \\boxed{{}}."
)


def context(query: Query, prompts: Prompts, blank: bool = False) -> Conversation:
    return prompts.context(query, prompts.policy(query) if prompts.settings.checks.with_policy else (), blank)


def overrides(query: Query, prompts: Prompts) -> bool:
    checks = prompts.settings.checks
    return bool((checks.override or checks.override_policy) and prompts.policy(query, changed=True))


def _prefill_seconds(prompt: Prompt, sampler: Sampler) -> float:
    """Time to the first token. The pictures get new keys, so that they are encoded and not looked up."""
    fresh = replace(prompt, pictures=tuple(replace(picture, key=uuid.uuid4().hex) for picture in prompt.pictures))
    start = time.perf_counter()
    sampler.sample([fresh], max_new_tokens=1)
    return time.perf_counter() - start


def solve(
    queries: Sequence[Query], sampler: Sampler, prompts: Prompts, grammar_of: Callable[[Query], Grammar | None]
) -> list[Output]:
    checks, chat, n = prompts.settings.checks, sampler.chat, prompts.settings.eval.samples
    asked = [chat.prompt(context(query, prompts)) for query in queries]
    outputs = [output_of(samples) for samples in sampler.sample(asked, n, grammars=list(map(grammar_of, queries)))]
    pairs = list(zip(queries, outputs, strict=True))

    def add_outputs(name: str, chosen: Pairs, build: Callable[[Query], Conversation]) -> None:
        grammars = [grammar_of(query) for query, _ in chosen]
        drawn = sampler.sample([chat.prompt(build(query)) for query, _ in chosen], n, grammars=grammars)
        for (_, output), samples in zip(chosen, drawn, strict=True):
            output[name] = [sample.text for sample in samples]

    changed = [(query, output) for query, output in pairs if overrides(query, prompts)]
    add_outputs("override_outputs", changed, lambda query: prompts.with_policy(query, changed=True))
    if checks.blank_images:
        pictured = [(query, output) for query, output in pairs if prompts.pictures(query)]
        add_outputs("blank_outputs", pictured, lambda query: context(query, prompts, blank=True))
    for number, ((query, output), prompt) in enumerate(zip(pairs, asked, strict=True)):
        if prompts.policy(query) and getattr(chat, "has_ids", True):
            full = prompt if checks.with_policy else chat.prompt(prompts.with_policy(query))
            output["prompt_tokens"] = [len(prompt.ids), len(full.ids)]
            if number < checks.prefill_rows:
                output["prefill_seconds"] = [_prefill_seconds(each, sampler) for each in (prompt, full)]
    return outputs


def blind_guess(queries: Sequence[Query]) -> list[bool]:
    """Whether each answer is the commonest one for its policy: the most that ignoring the image can score."""
    counts = Counter((query.policy, query.answer) for query in queries)
    best = dict(pair for pair, _ in reversed(counts.most_common()))
    return [query.answer == best[query.policy] for query in queries]


def _departures(query: Query, text: str, prompts: Prompts) -> set[str]:
    """Labels for where a wrong reply left the correct path through the tree. Empty for a right reply."""
    tree = trees.named_tree(query.policy or "", prompts.settings.clevr)
    cases = {f"case {number}": number for number in trees.outcomes(tree)}
    right, given = (cases.get(normalised(answer or "")) for answer in (query.answer, boxed_answer(text)))
    if right is None or given is None:
        return {"no_case"}
    turn = trees.wrong_turn(tree, right, given)
    return {f"depth_{turn[0]}", "took_yes" if turn[1] else "took_no"} if turn else set()


def wrong_turns(pairs: Pairs, prompts: Prompts) -> Metrics:
    """Shares of all replies to scenes, so that the depths, `no_case` and their accuracy add up to 1."""
    scenes = [(query, output) for query, output in pairs if query.policy]
    if not scenes:
        return {}
    depth = max(trees.height(trees.named_tree(query.policy or "", prompts.settings.clevr)) for query, _ in scenes)
    found = [[_departures(query, text, prompts) for text in output["outputs"]] for query, output in scenes]
    names = [*(f"depth_{level + 1}" for level in range(depth)), "took_yes", "took_no", "no_case"]
    return {f"wrong_turn/{name}": fraction(fmean(name in turns for turns in row) for row in found) for name in names}


def rating(verdict: str) -> float | None:
    """A judge's 0 to 10, as a fraction."""
    number = re.fullmatch(r"(\d{1,2}(?:\.\d+)?)(?: ?/ ?10)?", normalised(boxed_answer(verdict) or verdict))
    return float(number[1]) / 10 if number and float(number[1]) <= 10 else None


def referral(pairs: Pairs, prompts: Prompts) -> Metrics:
    """A judge's rating of how faithfully responses cite the policy. A rating that cannot be parsed counts as 0."""
    settings = prompts.settings
    chosen = subset([pair for pair in pairs if prompts.policy(pair[0])], settings.checks.referral_rows)
    if not chosen:
        return {}
    requests = [[user(*prompts.policy(query), REFERRAL.format(output["outputs"][0]))] for query, output in chosen]
    ratings = [rating(verdict) for verdict in ask(requests, settings.judge)]
    return {
        "referral": fraction(value or 0.0 for value in ratings),
        "referral_unrated": fraction(value is None for value in ratings),
    }


def _savings(outputs: Sequence[Output]) -> Metrics:
    metrics = {}
    for name in ("prompt_tokens", "prefill_seconds"):
        if measured := [output[name] for output in outputs if name in output]:
            metrics[f"mean_{name}"] = quantity(used for used, _ in measured)
            metrics[f"{name}_saved"] = fraction(max(0.0, 1 - used / full) for used, full in measured)
    return metrics


def score(queries: Sequence[Query], outputs: Sequence[Output], prompts: Prompts) -> Metrics:
    """Multiple-choice rows give `general_accuracy`, and count towards `accuracy` only when there are no others."""
    settings, scorer, everything = prompts.settings, prompts.scorer, list(zip(queries, outputs, strict=True))
    pairs = [pair for pair in everything if not pair[0].choices] or everything

    def accuracies(rows: Pairs, name: str, gold: Callable[[Query], str | None] = lambda q: q.answer) -> list[float]:
        return [fmean(scorer.accuracy(q, text, gold(q)) for text in out[name]) for q, out in rows if out.get(name)]

    scores = accuracies(pairs, "outputs")
    calls = [
        [scorer.call_scores(query, gold, text) for text in output["outputs"]]
        for query, output in pairs
        if (gold := parse_call(query.answer or ""))
    ]
    columns: dict[str, Sequence[float]] = {
        "accuracy": scores,
        "name_accuracy": [fmean(name for name, _ in row) for row in calls],
        "argument_score": [fmean(arguments for _, arguments in row) for row in calls],
        "override_accuracy": accuracies(pairs, "override_outputs", prompts.changed_answer),
        "blank_accuracy": accuracies(pairs, "blank_outputs"),
        "blind_guess": blind_guess([query for query, _ in pairs if query.policy]),
        "general_accuracy": accuracies([pair for pair in everything if pair[0].choices], "outputs"),
        "parse_rate": [fmean(scorer.answer(q, text) is not None for text in output["outputs"]) for q, output in pairs],
    }
    metrics = {name: fraction(values) for name, values in columns.items() if values}
    metrics |= truncation_rate(outputs) | _savings(outputs) | wrong_turns(pairs, prompts)
    if settings.judge.model:
        metrics |= referral(pairs, prompts)
    return metrics | {f"accuracy/{k}": v for k, v in by_key((query.policy for query, _ in pairs), scores).items()}
