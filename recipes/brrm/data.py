"""Preference data and benchmarks, read into one kind of row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from os.path import commonprefix
from typing import Any

from ...common.data.turns import earlier_turns, flatten
from ...common.rows.messages import is_chat
from ...common.rows.row import Row
from ...common.task import Problem, Purpose, Wording
from . import benchmarks, labels
from .config import BrrmSettings
from .protocol import Case

_RESPONSE_COLUMNS = (
    *("response{number}", "output_{number}", "response_{letter}", "response{letter}", "conversation_{letter}"),
    *("answer_{letter}", "answer_{number}", "output_{letter}", "completion_{letter}"),
)
FIELDS: dict[str, tuple[str, ...]] = {
    "id": ("pair_uid", "bon_uid"),
    "prompt": ("context", "conversation_input", "question", "input.messages", "input", "query", "conversations"),
    "history": (),
    "system": ("instruction",),
    "chosen": ("full_chosen", "accepted", "bon_best", "preferred_output"),
    "rejected": ("full_rejected", "reject", "loser_list", "non_preferred_output"),
    "initial_reason_steps": (),
    "response_1": tuple(name.format(number=1, letter="a") for name in _RESPONSE_COLUMNS),
    "response_2": tuple(name.format(number=2, letter="b") for name in _RESPONSE_COLUMNS),
    "response_0": ("response0",),
    "responses": ("candidates",),
    "preferred": ("label", "preference", "winner", "better_response_id", "better", "choice"),
    "overall_preference": (),
    "strength": (),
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
    """The 1-based numbers of the responses that beat all the others. Empty without a label."""
    strength: int | None = None
    """By how much the preferred responses win, from 1 to 3."""
    benchmark: str | None = None
    subset: str | None = None

    def identity(self) -> str:
        return repr((self.prompt, sorted(self.responses)))

    def family(self) -> str:
        return self.prompt

    def parts(self) -> list[str]:
        return [repr((self.prompt, sorted(self.responses[number - 1] for number in pair))) for pair in self.pairs()]

    def wording(self) -> Wording:
        """Near duplicates have a similar prompt and the same responses."""
        preferred = sorted(" ".join(self.responses[number - 1].casefold().split()) for number in self.preferred)
        others = [text for number, text in enumerate(self.responses, 1) if number not in self.preferred]
        return Wording(self.prompt, repr(preferred), repr(sorted(" ".join(text.casefold().split()) for text in others)))

    def pairs(self) -> list[Order]:
        """Each preferred response with each of the rest, or without a label, every two responses."""
        every = combinations(range(1, len(self.responses) + 1), 2)
        return [(a, b) for a, b in every if not self.preferred or (a in self.preferred) != (b in self.preferred)]

    def orders(self) -> list[Order]:
        """Each pair in the row's order, and then swapped."""
        return [order for a, b in self.pairs() for order in ((a, b), (b, a))]

    def case(self, order: Order) -> Case:
        return Case(self.prompt, self.responses[order[0] - 1], self.responses[order[1] - 1])


def _system(row: Row) -> list[dict[str, str]]:
    """Code-Preference-Pairs' `instruction` is not part of its request."""
    if not row.has("system") or "accepted" in row.values:
        return []
    texts = dict.fromkeys([row.text("system"), row.text("instruction", "")])
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}]


def _request(row: Row) -> str:
    """The prompt's text. Where a row has both a question and a context or input, they are joined."""
    whole = row.text("prompt")
    if "prompt" in row.schema.columns:
        return whole
    parts = [row.text(name) for name in ("question", "query", "input") if isinstance(row.get(name), str)]
    for part in filter(None, parts):
        whole = whole if part in whole else f"{whole}\n\n{part}"
    context = row.as_text(row.get("context"), "context") if isinstance(row.nested("context"), str) else ""
    return whole if context in whole else f"{context}\n\n{whole}"


def _context(row: Row) -> list[dict[str, str]]:
    """The messages before the responses, from the row's system, history and prompt columns."""
    system, earlier = _system(row), earlier_turns(row)
    if "instruction" in row.values and system and not row.has("prompt"):
        if not (earlier and row.has("instruction")):
            return earlier + system
        system_message = system if row.column("system") == "system" else []
        return [*system_message, *earlier, {"role": "user", "content": row.text("instruction")}]
    if is_chat(row.nested("prompt")):
        return system + earlier + row.messages("prompt")
    return [*system, *earlier, {"role": "user", "content": _request(row)}]


def _candidates(row: Row, name: str, many: bool) -> list[str]:
    """The responses in one field. A string that looks like JSON stays one response, unless `many` expects a list."""
    raw, value = row.need(name), row.nested(name)
    if many or not isinstance(raw, str):
        items = row.items(name)
    else:
        items = [value if isinstance(value, dict) and "llm_name" in value else raw]
    if is_chat(value) and not many:
        return [flatten(row.messages(name))]
    return [row.checked(row.as_text(_response_text(item), name), name) for item in items]


def _response_text(item: Any) -> Any:
    """The text of a response that is an object: RMB's, or one message."""
    keys = ("answer", "content", "value", "text", "response") if isinstance(item, dict) else ()
    return next((item[key] for key in keys if key in item), item)


def _split_chats(row: Row, names: Sequence[str] = ("chosen", "rejected")) -> tuple[str, list[str]]:
    """Two conversations: the messages that they share are context, and the rest are the responses."""
    chosen, rejected = map(row.messages, names)
    shared = next(i for i, (a, b) in enumerate(zip([*chosen[:-1], 0], [*rejected[:-1], 1], strict=False)) if a != b)
    whole = shared and chosen[0]["role"] != "assistant"
    shared_texts = [message["content"] for message in chosen[:shared]]
    before = [message for message in _system(row) if message["content"] not in shared_texts] if whole else _context(row)
    context = before + chosen[:shared]
    return flatten(context), [flatten(chosen[shared:]), flatten(rejected[shared:])]


def _split_texts(row: Row, responses: list[str]) -> tuple[str, list[str]]:
    """Two texts that start with their prompt: it ends at the last turn marker or space that they share."""
    shared = commonprefix(responses)  # noqa: RUF071
    head, marker, _ = shared.rpartition("\n\nAssistant:")
    end = len(head + marker) if marker else max(shared.rfind(" "), shared.rfind("\n"), 0)
    return (head or shared[:end]).strip() or row.text("prompt"), [text[end:].strip() for text in responses]


def _has_implicit_prompt(row: Row) -> bool:
    """Whether the prompt is the responses' common prefix. Not if some unrecognised text column might hold it."""
    others = row.schema.known() - {*row.schema.names("prompt"), *row.schema.names("system"), "history"}
    return "prompt" not in row.schema.columns and all(
        name in others or isinstance(value, int | float) for name, value in row.values.items()
    )


def _read_chosen_rejected(row: Row) -> tuple[str, list[str], list[int]]:
    """The prompt, responses and preferred numbers of a row with `chosen` and `rejected`."""
    if is_chat(row.nested("chosen")) and is_chat(row.nested("rejected")):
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


def _arena_table(row: Row) -> tuple[str, list[str]] | None:
    """Arena's tables list the turns of the prompt and of each side in three cells."""
    asked, *sides = (row.nested(name) for name in ("prompt", "response_1", "response_2"))
    if not (labels.is_one_hot(row) and all(isinstance(cell, list) and cell for cell in (asked, *sides))):
        return None
    questions = [{"role": "user", "content": text} for text in row.texts("prompt")]

    def after_first(name: str) -> str:
        replies = [{"role": "assistant", "content": text} for text in row.texts(name)]
        return flatten([turn for pair in zip(questions, replies, strict=False) for turn in pair][1:])

    return questions[0]["content"], [after_first("response_1"), after_first("response_2")]


def _read_listed(row: Row) -> tuple[str, list[str]]:
    """The prompt and responses of a row that has a label to say which is preferred."""
    names = labels.response_fields(row)
    if len(names) == 2 and all(is_chat(row.nested(name)) for name in names):
        return _split_chats(row, names)
    if table := _arena_table(row):
        return table
    responses = [text for name in names for text in _candidates(row, name, many=name == "responses")]
    return flatten(_context(row)), responses


def read(row: Row, purpose: Purpose, settings: BrrmSettings) -> Iterator[Comparison]:
    preferred: list[int] | None = []
    listed = not row.has("chosen") and any(map(row.has, ("responses", "response_1", "response_2")))
    if listed:
        prompt, responses = _read_listed(row)
    else:
        prompt, responses, preferred = _read_chosen_rejected(row)
    if len(responses) < 2:
        raise row.error("a comparison needs at least two responses. Add one.")
    if not prompt:
        raise row.error("'prompt' is empty. Fill it in.")
    if purpose == "predict":
        yield Comparison(id=row.id, prompt=prompt, responses=responses)
        return
    if listed:
        preferred = labels.preferred(row, len(responses))
    if preferred is None or row.get("source") in settings.skip_sources:
        return
    if not 0 < len(preferred) < len(responses):
        raise row.error("some responses must be preferred, and some not. Correct the label.")
    benchmark, subset = benchmarks.recognise(row, len(responses), preferred)
    problem = Comparison(
        id=row.id, prompt=prompt, responses=responses, preferred=preferred, benchmark=benchmark, subset=subset
    )
    problem.strength = labels.strength(row) if getattr(settings, "graded", False) else None
    if any(responses[a - 1] == responses[b - 1] for a, b in problem.pairs()):
        row.remarks.append("the preferred response and another are identical, so a judge can only guess")
    yield problem
