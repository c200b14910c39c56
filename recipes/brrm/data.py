"""Preference data and benchmarks, read into one kind of row."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from os.path import commonprefix
from typing import Any

import numpy as np

from ...common.data.rows import Row, RowError, Schema
from ...common.data.sources import read_rows
from ...common.data.text import Broken
from ...common.recipe import Problem, Purpose
from . import benchmarks
from .config import BrrmSettings
from .protocol import Case

FIELDS: dict[str, tuple[str, ...]] = {
    "id": ("pair_uid", "bon_uid"),
    "prompt": ("context", "conversation_input", "question", "input"),
    "system": ("instruction",),
    "chosen": ("full_chosen", "accepted", "bon_best"),
    "rejected": ("full_rejected", "reject", "loser_list"),
    "initial_reason_steps": (),
    "response_1": ("response1", "output_1", "response_a"),
    "response_2": ("response2", "output_2", "response_b"),
    "responses": ("candidates",),
    "preferred": ("label", "preference"),
    "overall_preference": (),
    "benchmark": (),
    "subset": (),
    "domain": (),
    "category_path": (),
    "source": (),
}
Order = tuple[int, int]
"""The numbers of the responses shown first and second."""


@dataclass(kw_only=True)
class Comparison(Problem):
    prompt: str
    responses: list[str]
    preferred: list[int] = field(default_factory=list)
    """The numbers, from 1, of the responses that beat all the rest. Empty without a label."""
    benchmark: str | None = None
    subset: str | None = None

    def identity(self) -> str:
        return repr((self.prompt, sorted(self.responses)))

    def family(self) -> str:
        return self.prompt

    def parts(self) -> list[str]:
        return [repr((self.prompt, sorted(self.responses[number - 1] for number in pair))) for pair in self.pairs()]

    def pairs(self) -> list[Order]:
        """Each preferred response with each of the rest, or without a label, every two responses."""
        every = combinations(range(1, len(self.responses) + 1), 2)
        return [(a, b) for a, b in every if not self.preferred or (a in self.preferred) != (b in self.preferred)]

    def orders(self) -> list[Order]:
        """Each pair as it stands in the row, and then swapped."""
        return [order for a, b in self.pairs() for order in ((a, b), (b, a))]

    def case(self, order: Order) -> Case:
        return Case(self.prompt, self.responses[order[0] - 1], self.responses[order[1] - 1])


def flatten(messages: list[dict[str, str]]) -> str:
    """One message's own text, or a conversation as role-prefixed lines."""
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)


def _is_chat(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _system(row: Row) -> list[dict[str, str]]:
    """Code-Preference-Pairs' `instruction` is not part of its request."""
    has_system = row.has("system") and "accepted" not in row.values
    return [{"role": "system", "content": row.text("system")}] if has_system else []


def _context(row: Row) -> list[dict[str, str]]:
    """The row's own prompt."""
    system = _system(row)
    if "instruction" in row.values and system and not row.has("prompt"):
        return system
    if _is_chat(row.nested("prompt")):
        return system + row.messages("prompt")
    return [*system, {"role": "user", "content": row.text("prompt")}]


def _candidates(row: Row, name: str, many: bool) -> list[str]:
    """A field's responses. Text that only looks like JSON stays text, unless `many` says that a list is due."""
    raw, value = row.need(name), row.nested(name)
    if many or not isinstance(raw, str):
        items = row.items(name)
    else:
        items = [value if isinstance(value, dict) and "llm_name" in value else raw]
    if _is_chat(value) and not many:
        return [flatten(row.messages(name))]
    return [row.as_text(item.get("answer", item) if isinstance(item, dict) else item, name) for item in items]


def _split_chats(row: Row) -> tuple[str, list[str]]:
    """Two conversations: the messages that they share are context, and the rest are the responses."""
    chosen, rejected = row.messages("chosen"), row.messages("rejected")
    shared = next(i for i, (a, b) in enumerate(zip([*chosen[:-1], 0], [*rejected[:-1], 1], strict=False)) if a != b)
    whole = shared and chosen[0]["role"] != "assistant"
    said = [message["content"] for message in chosen[:shared]]
    before = [message for message in _system(row) if message["content"] not in said] if whole else _context(row)
    context = before + chosen[:shared]
    return flatten(context), [flatten(chosen[shared:]), flatten(rejected[shared:])]


def _split_texts(row: Row, responses: list[str]) -> tuple[str, list[str]]:
    """Two texts that start with their prompt: it ends at the last turn marker or space that they share."""
    shared = commonprefix(responses)  # noqa: RUF071
    head, marker, _ = shared.rpartition("\n\nAssistant:")
    end = len(head + marker) if marker else max(shared.rfind(" "), shared.rfind("\n"), 0)
    return (head or shared[:end]).strip() or row.text("prompt"), [text[end:].strip() for text in responses]


def _has_implicit_prompt(row: Row) -> bool:
    """Only when no column could be the prompt: one with an unknown name must not be passed over."""
    others = row.schema.known() - {*row.schema.names("prompt"), *row.schema.names("system")}
    return "prompt" not in row.schema.columns and all(
        name in others or isinstance(value, int | float) for name, value in row.values.items()
    )


def _ranked(row: Row) -> tuple[str, list[str], list[int]]:
    """The prompt, responses and preferred numbers of a row with `chosen` and `rejected`."""
    if _is_chat(row.nested("chosen")) and _is_chat(row.nested("rejected")):
        return *_split_chats(row), [1]
    if "full_chosen" in row.values and "chosen" not in row.schema.columns:
        start = row.get("initial_reason_steps") or ""
        endings = [row.values.get(name) for name in ("full_chosen", "full_rejected")]
        if not all(endings):
            raise row.error("'full_chosen' or 'full_rejected' is empty. Fill it in.")
        return flatten(_context(row)), [row.as_text(f"{start}{ending}", "chosen") for ending in endings], [1]
    styled = benchmarks.has_styles(row)
    good = _candidates(row, "chosen", styled)
    responses = good + _candidates(row, "rejected", styled or "loser_list" in row.values)
    if len(responses) == 2 and _has_implicit_prompt(row):
        return *_split_texts(row, responses), [1] * len(good)
    return flatten(_context(row)), responses, list(range(1, len(good) + 1))


def _label(row: Row, count: int) -> list[int] | None:
    """The preferred numbers of a row that lists its responses. None for a tie."""
    if row.has("overall_preference"):
        strength = row.integer("overall_preference")
        return [1 if strength < 0 else 2] if strength else None
    row.need("preferred")
    numbers = {str(number): number for number in range(1, count + 1)} | {"a": 1, "b": 2}
    labels = [text.casefold().removesuffix(".0") for text in row.texts("preferred")]
    if not all(label in numbers for label in labels):
        raise row.error(f"'preferred' is {', '.join(labels)[:60]}. Number the responses from 1 to {count}.")
    return sorted({numbers[label] for label in labels})


def read(row: Row, purpose: Purpose, settings: BrrmSettings) -> Iterator[Comparison]:
    preferred: list[int] | None = []
    listed = not row.has("chosen") and any(map(row.has, ("responses", "response_1", "response_2")))
    if listed:
        names = ("responses",) if row.has("responses") else ("response_1", "response_2")
        responses = [text for name in names for text in _candidates(row, name, many=name == "responses")]
        prompt = flatten(_context(row))
    else:
        prompt, responses, preferred = _ranked(row)
    if len(responses) < 2:
        raise row.error("a comparison needs at least two responses. Add one.")
    if not prompt:
        raise row.error("'prompt' is empty. Fill it in.")
    if purpose == "predict":
        yield Comparison(id=row.id, prompt=prompt, responses=responses)
        return
    if listed:
        preferred = _label(row, len(responses))
    if preferred is None or row.get("source") in settings.skip_sources:
        return
    if not 0 < len(preferred) < len(responses):
        raise row.error("some responses must be preferred, and some not. Correct the label.")
    benchmark, subset = benchmarks.recognise(row, len(responses), preferred)
    yield Comparison(
        id=row.id, prompt=prompt, responses=responses, preferred=preferred, benchmark=benchmark, subset=subset
    )


def code_sample(settings: BrrmSettings) -> list[Any]:
    """The rows that `Dataset.shuffle(seed)` puts first."""
    sample = settings.code_sample
    rows = list(read_rows(sample.source, Schema(FIELDS)))
    drawn = (rows[i] for i in np.random.default_rng(sample.seed).permutation(len(rows))[: sample.rows])
    return [Broken(row) if isinstance(row, RowError) else row.values for row in drawn]
