"""Reasoning traces, and the examples that the two supervised stages make of them."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...common.samples import Conversation, assistant, user
from ...common.system.errors import UserError, log, some
from ...common.system.files import read_jsonl, write_jsonl
from ...common.teacher import ask
from .builtin import gta, trees
from .calls import parse_call
from .config import TrimpiSettings
from .data import Query
from .prompts import Prompts
from .reward import BOX, reply

STAGE = "traces"
FILE = "traces.jsonl"
ANSWER_NOTE = "\n\nThe right answer is {}. Work it out from the policy, citing its rules, and do not mention this note."


def oracle_trace(query: Query, settings: TrimpiSettings) -> str | None:
    """A trace written by a program, for ClevrPolicy and GTAPolicy. None for a custom policy."""
    if query.policy:
        checks, _ = trees.follow(trees.named_tree(query.policy, settings.clevr), query.objects)
        return trees.trace(checks, settings.clevr.style)
    if query.profile and (call := parse_call(query.answer or "")):
        return gta.trace(call.name, query.profile)
    return None


def traceable(queries: Sequence[Query], settings: TrimpiSettings) -> list[Query]:
    """The rows that have a trace or can get one."""
    if settings.teacher.model or not settings.reasoning:
        return list(queries)
    found = [query for query in queries if query.trace or query.kind != "custom"]
    if queries and not found:
        raise UserError(
            "Pretraining and SFT need reasoning traces for your own policy. Name a model that writes them with "
            "--set teacher.model=NAME, add a 'trace' column, or train on answers alone with --set reasoning=false."
        )
    return found


def reasoning_of(text: str) -> str:
    """A reply without its tags and its answer."""
    thought, closed, rest = text.partition("</think>")
    if not (closed and thought.replace("<think>", "").strip()):
        thought = (rest if closed else text).partition(BOX)[0]
    return re.sub(r"</?think>", "", thought).strip()


def teacher_traces(queries: Sequence[Query], prompts: Prompts) -> list[str | None]:
    """The teacher sees P. Unless it was told the answer, a trace counts only if it reaches that answer."""
    show = prompts.settings.traces.show_answer
    told = [query.kind == "gta" if show is None else show for query in queries]
    requests = [
        [user(*prompts.with_policy(query)[0].parts, *[ANSWER_NOTE.format(query.answer)] * has_answer)]
        for query, has_answer in zip(queries, told, strict=True)
    ]
    texts = ask(requests, prompts.settings.teacher) if queries else []
    return [
        (reasoning_of(text) or None) if has_answer or prompts.scorer.accuracy(query, text) == 1 else None
        for query, has_answer, text in zip(queries, told, texts, strict=True)
    ]


def write_traces(queries: Sequence[Query], prompts: Prompts, folder: Path) -> None:
    """One line per row. It uses the row's `trace` column, or else the teacher, or without one the oracle."""
    settings, missing = prompts.settings, [query for query in queries if not query.trace]
    made = teacher_traces(missing, prompts) if settings.teacher.model else [oracle_trace(q, settings) for q in missing]
    written = iter(made)
    traces = [reasoning_of(query.trace) if query.trace else next(written) for query in queries]
    if not any(traces):
        raise UserError(
            f"The teacher reasoned its way to the answer on none of {len(queries):,} rows. Name a stronger "
            "teacher.model, raise teacher.max_new_tokens, or tell it the answers with --set traces.show_answer=true."
        )
    dropped = [query.id for query, trace in zip(queries, traces, strict=True) if not trace]
    rest = f" The teacher missed the others, which stay out of pretraining and SFT (ids {some(dropped)})."
    log.info(f"{len(queries) - len(dropped):,} of {len(queries):,} rows have a trace.{rest if dropped else ''}")
    write_jsonl(folder / FILE, ({"id": query.id, "trace": trace} for query, trace in zip(queries, traces, strict=True)))


def _written(stages: Path) -> list[str | None]:
    return [line["trace"] for line in read_jsonl(stages / STAGE / FILE)]


def traced(queries: Sequence[Query], stages: Path) -> list[Query]:
    """Those of the rows given to `write_traces` that ended with a trace."""
    return [query for query, trace in zip(queries, _written(stages), strict=True) if trace]


def answer_examples(
    queries: Sequence[Query], asked: Sequence[Query], prompts: Prompts, stages: Path
) -> list[Conversation]:
    """I, Q and the answer alone, for each row without a trace. The prompt is the one that evaluation uses."""
    done = set(map(id, traced(asked, stages)))
    return [[*prompts.context(q), assistant(reply(q.answer or ""))] for q in queries if id(q) not in done]


def examples(queries: Sequence[Query], prompts: Prompts, stages: Path, with_policy: bool) -> list[Conversation]:
    """P, I, Q, trace, answer for pretraining, and the same without P for SFT."""
    context, reasoning = prompts.with_policy if with_policy else prompts.context, prompts.settings.reasoning
    pairs = zip(queries, _written(stages) if reasoning else [None] * len(queries), strict=True)
    return [[*context(q), assistant(reply(q.answer or "", trace))] for q, trace in pairs if trace or not reasoning]
