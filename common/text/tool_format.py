"""How a model writes tool calls: as its own chat template has it, or else in one plain format of ours."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

from ..samples import Message, ToolCall

PLAIN = resources.files(__package__).joinpath("plain_tools.jinja").read_text(encoding="utf-8").rstrip()
"""Put before a chat template that has no tools. It changes no conversation without them."""
OPEN, CLOSE = "<tool_call>", "</tool_call>"
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]")
UNREADABLE = ToolCall("", "")
"""Stands for a call that does not parse."""
TRIAL = ToolCall("trial_tool", '{"word": "trial"}')
TRIAL_SCHEMA = {
    "type": "function",
    "function": {
        "name": TRIAL.name,
        "description": "A trial.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
    },
}

Reader = Callable[[Sequence[int], Sequence[int], list[Any]], Message]
"""A parser of tool calls. It takes a reply's ids, its prompt's ids, and the schemas of the available tools."""


def is_plain(template: object) -> bool:
    return str(template).startswith(PLAIN.partition("\n")[0])


def read_plain(text: str) -> Message:
    """Each call is a JSON object after `<tool_call>`."""
    said, calls, start = text.partition(OPEN)[0], [], text.find(OPEN)
    while start >= 0:
        try:
            call, end = json.JSONDecoder().raw_decode(text, re.compile(r"\s*").match(text, start + len(OPEN)).end())  # type: ignore[union-attr]
            calls.append(ToolCall.of(call))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return Message("assistant", (text,), (UNREADABLE,))
        start = text.find(OPEN, end)
    return Message("assistant", (said.rstrip() if calls else said,), tuple(calls))


def template_reader(processor: Any) -> Reader | None:
    """The parser that the tokenizer brings, or that TRL has for its template."""
    from trl.chat_template_utils import add_response_schema, parse_response

    tokenizer = getattr(processor, "tokenizer", processor)
    if not getattr(tokenizer, "response_template", None):
        try:
            add_response_schema(processor)
        except ValueError:
            return None

    def read(ids: Sequence[int], prompt: Sequence[int], tools: list[Any]) -> Message:
        with suppress(KeyError, TypeError, AttributeError, RecursionError):
            parsed = parse_response(tokenizer, list(ids), list(prompt), tools or None)
            thought = parsed.get("reasoning_content") or parsed.get("thinking")
            return Message.of(parsed | {"content": f"<think>{thought}</think>" * bool(thought) + parsed["content"]})
        return Message("assistant", ("",))

    return read
