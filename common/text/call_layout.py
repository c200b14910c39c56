"""The fixed text around a tool call's name and arguments, found by having the chat template write trial calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..samples import ToolCall
from .tool_format import TAG

_NAME, _KEY, _LATER_KEY, _TEXT, _NUMBER = "trial_tool", "trial_a", "trial_z", "trial_text", 7305
_OTHER_NAME = "trial_other"


@dataclass(frozen=True)
class Pairs:
    """Arguments that are not one JSON object. Each is `key`, `assign`, the value, and `close`."""

    first: str
    separator: str
    assign: str
    close: str
    quotes: tuple[str, str]
    """Around a string. Both are empty where strings are written raw, as between XML tags."""
    constants: tuple[str, str, str]
    """The spellings of true, false and null."""
    nests_json: bool
    """Whether an object inside an argument is JSON, rather than pairs again."""
    sorts: bool


@dataclass(frozen=True)
class CallLayout:
    """A turn is `head`, the name, `after_name`, the arguments, and `tail`, which includes the token that ends it."""

    head: str
    after_name: str
    tail: str
    between: str | None
    """From one call's arguments to the next call's name. None where a turn holds only one call."""
    pairs: Pairs | None


def call_layout(write: Callable[..., str], parallel: bool) -> CallLayout:
    """`write` gives the text of a turn with these `ToolCall`s. Raises `ValueError` for a layout of another kind."""

    def call(arguments: dict[str, Any], name: str = _NAME) -> ToolCall:
        return ToolCall(name, json.dumps(arguments))

    def cut(text: str, *marks: object) -> list[str]:
        """The text before, between and after the marks."""
        pieces = []
        for mark in marks:
            before, text = text.split(str(mark), 1)
            pieces.append(before)
        return [*pieces, text]

    one = {_KEY: _NUMBER}
    single, pairs = write(call(one)), None
    if json.dumps(one) in single:
        head, after_name, tail = cut(single, _NAME, last := json.dumps(one))
    else:
        two = write(call(one | {_LATER_KEY: _NUMBER}))
        head, opening, assign, gap, _, ending = cut(two, _NAME, _KEY, _NUMBER, _LATER_KEY, _NUMBER)
        tag = TAG.search(gap)
        close = gap[: tag.end()] if tag and ending.startswith(gap[: tag.end()]) else ""
        tail, last = ending.removeprefix(close), f"{_NUMBER}{close}"
        after_name = cut(write(call({})), _NAME)[1].removesuffix(tail)

        def spelled(value: Any) -> str:
            return cut(write(call({_KEY: value})), _KEY + assign)[1].removesuffix(ending)

        opening_quote, closing_quote = cut(spelled(_TEXT), _TEXT)
        reversed_keys = write(call({_LATER_KEY: _NUMBER} | one))
        pairs = Pairs(
            first=opening.removeprefix(after_name),
            separator=gap.removeprefix(close),
            assign=assign,
            close=close,
            quotes=(opening_quote, closing_quote),
            constants=(spelled(True), spelled(False), spelled(None)),
            nests_json=spelled(one) == json.dumps(one),
            sorts=reversed_keys == two,
        )
    between = cut(write(call(one), call(one, _OTHER_NAME)), last, _OTHER_NAME)[1] if parallel else None
    return CallLayout(head, after_name, tail, between, pairs)
