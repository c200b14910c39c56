"""How a model writes tool calls: as its own chat template has it, or else in one plain format of ours."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

from ..grammar import schema_branches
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
OTHER_CALL_ENDS = ("<|eom_id|>",)
"""Tokens that a model may end a call with, though its template does not."""
_HARMONY_HEADER = re.compile(r"(?: ?to=[^\s<]+ ?)?<\|channel\|>(?:[^<]|<\|constrain\|>)*<\|message\|>")
_LLAMA_CALL = re.compile(
    r"""\s*(?:<\|python_tag\|>)?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"""
    r""""(?:parameters|arguments)":\s*(?P<rest>.*\})\s*<\|eo[mt]_id\|>""",
    re.DOTALL,
)
_GEMMA_VALUE = re.compile(r'<\|"\|>.*?<\|"\|>|(?<=[:,\[])None(?=[,}\]])', re.DOTALL)
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')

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
    from trl.chat_template_utils import add_response_schema

    tokenizer = getattr(processor, "tokenizer", processor)
    if not getattr(tokenizer, "response_template", None):
        try:
            add_response_schema(processor)
        except ValueError:
            return None
    template = copy.deepcopy(tokenizer.response_template)
    _keep_exact(calls := template.get("fields", {}).get("tool_calls", {}))
    raw_strings = calls.get("content") == "xml-inline"

    def read(ids: Sequence[int], prompt: Sequence[int], tools: list[Any]) -> Message:
        text, prefix = in_usual_form(tokenizer.decode(list(ids))), tokenizer.decode(list(prompt))
        text = "\n" * prefix.endswith("<think>") + text  # Else a thought that opens with a call's tag is a call.
        for attempt in dict.fromkeys([text, _tags_escaped(text)]):
            with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
                typed = [_argument_types(tool, raw_strings) for tool in tools]
                parsed = tokenizer.parse_response(attempt, template, prefix=prefix, tools=typed or None)
                thought = parsed.get("reasoning_content") or parsed.get("thinking")
                content = (parsed.get("content") or "").removesuffix(tokenizer.eos_token)
                return Message.of(parsed | {"content": f"<think>{thought}</think>" * bool(thought) + content})
        return Message("assistant", ("",))

    return read


def _keep_exact(calls: dict[str, Any]) -> None:
    """Amend a parser's rule for calls, so that names and arguments stay whole."""
    if "open_pattern" in calls:
        calls["open_pattern"] = calls["open_pattern"].replace(r"(?P<name>\w+)", r"(?P<name>[\w.-]+)")
    options = calls.get("content_args", {})
    if calls.get("content") != "xml-inline" or options.get("value_parser", {"name": "text"})["name"] != "text":
        return
    # The template puts a value on lines of its own. Any further white space belongs to the value.
    options["tag_pattern"] = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    options["value_parser"] = {"name": "text", "args": {"strip": False}}


def _argument_types(tool: dict[str, Any], raw_strings: bool) -> dict[str, Any]:
    """What the parser casts arguments to. It follows no `$ref` or `enum`, and would cast a quoted string too."""
    function = tool.get("function", tool)
    root, properties = function.get("parameters") or {}, {}
    for branch in schema_branches(root, root):
        for name, schema in (branch.get("properties") or {}).items():
            kinds = [part.get("type", "string") for part in schema_branches(schema, root)]
            properties[name] = {"type": kinds if raw_strings or "string" not in kinds else []}
    return {"name": function["name"], "parameters": {"properties": properties}}


def in_usual_form(text: str) -> str:
    """Models write calls in more ways than their parsers know. This rewrites them in the known way."""
    text = _HARMONY_HEADER.sub(_harmony_header, text)
    if "<|tool_call>" in text:  # Gemma's template writes null as Python does.
        text = _GEMMA_VALUE.sub(lambda value: "null" if value[0] == "None" else value[0], text)
    if bare := _LLAMA_CALL.fullmatch(text):
        return f'{{"name": "{bare["name"]}", "parameters": {bare["rest"]}<|eot_id|>'
    return text


def _harmony_header(header: re.Match) -> str:
    recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header[0])
    return f" to=functions.{recipient[1]}<|channel|>commentary json<|message|>" if recipient else header[0]


def _tags_escaped(text: str) -> str:
    """A closing tag inside one of a call's JSON strings does not end the call."""
    before, opener, rest = text.partition(OPEN)
    return before + opener + _JSON_STRING.sub(lambda string: string[0].replace("<", "\\u003c"), rest)


def begins_call(text: str, opener: str, tools: list[Any]) -> bool:
    """Whether a reply sets out to call a tool. Where a call is bare JSON, not every object with a `name` is one."""
    text = in_usual_form(text).rpartition("</think>")[2]
    if not opener.startswith("{"):
        return opener in text
    named = (f'{opener}{tool.get("function", tool)["name"]}"' in text for tool in tools)
    return text.startswith("<|python_tag|>") or (opener in text and '"parameters"' in text) or any(named)
