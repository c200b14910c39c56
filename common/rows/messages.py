"""Chat messages and tools as other programs store them, in the one layout that chat templates take."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

from .cells import as_json, json_text, normal, unpacked

Turn = dict[str, Any]
"""`role` and `content`; also an assistant's `tool_calls`, and its `weight` unless that is 1, and the `name` of the tool
that gave a result."""
ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "bot", "model", "ai", "chatgpt"),
    "tool": ("function", "observation", "ipython", "tool_response", "tool_result", "function_response"),
    "call": ("function_call", "tool_call", "tool_calls"),
}
_ROLE_OF = {other: role for role, others in _OTHER_NAMES.items() for other in others}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss_mask", "step_loss_mask", "loss_weight", "loss", "train", "training", "trainable")
_MESSAGE_KEYS = {
    *_ROLE_KEYS,
    *_CONTENT_KEYS,
    *_CALL_KEYS,
    *_THOUGHT_KEYS,
    *_WEIGHT_KEYS,
    "masked",
    "name",
    "tool_call_id",
}
_START = r"(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin▁of▁sentence\uff5c>)?\s*"
_HEADER = re.compile(
    r"(?:<\|im_start\|>|<start_of_turn>)(\w+)(?:<\|im_sep\|>)?|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|<\|(system|user|assistant)\|>|<\uff5c(User|Assistant)\uff5c>|(\[/?INST\])"
)
_TURN_END = re.compile(r"<\|(?:im_end|eot_id|end|endoftext)\|>|<end_of_turn>|</s>|<\uff5cend▁of▁sentence\uff5c>")


def _first_of(message: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next(
        (value for key in keys for name, value in message.items() if value is not None and normal(name) == key), None
    )


def role_of(message: dict[str, Any]) -> str:
    role = str(_first_of(message, _ROLE_KEYS)).strip().lower()
    return _ROLE_OF.get(normal(role), role)


def is_chat(value: Any) -> bool:
    """Whether a cell is a list of messages, as OpenAI or ShareGPT writes them."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, dict) and _first_of(item, _ROLE_KEYS) is not None for item in value)


def is_conversation(value: Any) -> bool:
    """Whether a list is one conversation, and not rows that happen to have a `role` column."""
    return is_chat(value) and all(message.keys() <= _MESSAGE_KEYS for message in value)


def unwrapped(value: Any) -> Any:
    """The messages inside a request, or inside a list of one conversation. Any other value stays."""
    inner = value.get("messages") if isinstance(value, dict) else value
    inner = inner[0] if isinstance(inner, list) and len(inner) == 1 and isinstance(inner[0], list) else inner
    return inner if is_chat(inner) else value


def without_nulls(value: Any) -> Any:
    """Drop null values, which Arrow adds so that all objects of a column have the same keys."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _decoded(arguments: Any) -> Any:
    """Arguments that were encoded as JSON more than once."""
    inner = arguments
    with suppress(ValueError, RecursionError):
        while isinstance(inner, str):
            inner = json.loads(inner)
    return inner if isinstance(inner, dict) else arguments


def _weight(message: dict[str, Any]) -> dict[str, Any]:
    """How much a reply is to be learned, under any of the names that trainers give that."""
    given = 0 if message.get("masked") is True else _first_of(message, _WEIGHT_KEYS)
    with suppress(ValueError):
        given = json.loads(given.lower()) if isinstance(given, str) else given
    return {"weight": float(given)} if isinstance(given, int | float) and given != 1 else {}


def _calls(value: Any, names: dict[str, str], full: bool) -> list[dict[str, Any]]:
    """Parse tool calls, and record each one's name under its id in `names`."""
    calls, value = [], unpacked(value)
    for call in value if isinstance(value, list) else [value]:
        function = unpacked(call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            raise ValueError(f"has a tool call without a 'name' ({str(call)[:60]}). Add one.")
        arguments = unpacked(_first_of(function, ("arguments", "parameters", "input", "args")) or {})
        function = {"name": name, "arguments": as_json(_decoded(arguments) if full else arguments)}
        calls.append({"type": "function", "function": function, "id": call.get("id")})
        names[str(call.get("id") or "")] = name
    return calls


def in_call_order(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort each run of tool results as their calls are, by id or else by name. Templates pair the two by position."""
    ordered: list[dict[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        alike = list(run)
        if not (are_results and ordered):
            ordered += alike
            continue
        calls = ordered[-1].get("tool_calls") or ()
        by_id = [call.get("id") for call in calls], [result.get("tool_call_id") for result in alike]
        by_name = [call["function"]["name"] for call in calls], [result.get("name") for result in alike]
        for made, answered in (by_id, by_name):
            if all(key and made.count(key) == 1 for key in answered):
                alike = [alike[place] for place in sorted(range(len(alike)), key=lambda i: made.index(answered[i]))]
                break
        ordered += alike
    return ordered


def read_messages(
    items: list[dict[str, Any]], text: Callable[[Any], str], images: list[Any] | None, full: bool = True
) -> list[Turn]:
    """Images among the typed parts are added to `images`, and refused without it. Raises `ValueError`.

    Thinking that is stored apart opens the content as a `<think>` block, in the replies to the last question only.
    Unless `full`, results keep their order, weights are not read, and arguments are decoded only once.
    """
    turns: list[Turn] = []
    names: dict[str, str] = {}
    thoughts: list[tuple[Turn, str]] = []

    def result(content: Any, name: Any, call: Any) -> Turn:
        parts = content if isinstance(content, list) else [content]
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts) or not parts:
            parts = [{"text": json_text(content) if isinstance(content, dict | list) else content or str(content)}]
        shown = "\n".join(text(_first_of(part, _CONTENT_KEYS)) for part in parts)
        if shown.count("<tool_response>") == 1:  # The chat template writes its own.
            shown = shown.removeprefix("<tool_response>").removesuffix("</tool_response>").strip()
        name = name or names.get(str(call or ""))
        return {"role": "tool", "content": shown, "tool_call_id": call} | ({"name": text(name)} if name else {})

    for item in items:
        role, content, called = role_of(item), _first_of(item, _CONTENT_KEYS), _first_of(item, _CALL_KEYS)
        if not is_chat([item]) or (content is None and not called):
            raise ValueError("has a message without a 'role' or a 'content'. Each needs both.")
        if role == "tool":
            turns.append(result(content, item.get("name"), item.get("tool_call_id")))
            continue
        if role == "call":
            role, content, called = "assistant", None, called or content
        calls, texts, before = _calls(called, names, full) if called else [], [], len(turns)
        thought = _first_of(item, _THOUGHT_KEYS)
        for part in content if isinstance(content, list) else [] if content is None else [content]:
            kind = str(part.get("type") or "text") if isinstance(part, dict) else None
            if kind is None or kind.endswith("text"):
                texts.append(text(part if kind is None else _first_of(part, _CONTENT_KEYS)))
            elif kind in _THOUGHT_KEYS:
                thought = _first_of(part, (*_THOUGHT_KEYS, *_CONTENT_KEYS))
            elif kind in ("tool_use", *_OTHER_NAMES["call"]):
                calls += _calls(part.get("value") or part, names, full)
            elif kind == "tool_result":
                turns.append(result(part.get("content") or "", None, part.get("tool_use_id")))
            elif "image" in kind and images is not None:
                # A part without an image of its own only marks the place of one in the row's image column.
                images.extend(filter(None, [_first_of(part, ("image", "image_url", "url", "path"))]))
            else:
                raise ValueError(f"holds a part of the type '{kind[:30]}', which is not read here. Remove it.")
        if len(turns) > before and not texts:
            continue
        weight = _weight(item) if full and role == "assistant" else {}
        if calls and not any(texts) and turns and turns[-1]["role"] == "assistant":  # One turn, stored in pieces
            turns[-1] |= {"tool_calls": [*turns[-1].get("tool_calls", ()), *calls]} | weight
            continue
        turns.append({"role": role, "content": "\n".join(texts)} | ({"tool_calls": calls} if calls else {}) | weight)
        if role == "user":
            thoughts.clear()
        elif thought and isinstance(thought, str):
            thoughts.append((turns[-1], text(thought)))
    for turn, thought in thoughts:
        turn["content"] = f"<think>{thought}</think>\n\n{turn['content']}".strip()
    turns = in_call_order(turns) if full else turns
    for turn in turns:  # From here on, position pairs a result with its call.
        turn.pop("tool_call_id", None)
        for call in turn.get("tool_calls", ()):
            del call["id"]
    return turns


def calls_as_json(turn: Turn) -> str:
    """One call as an object with `name` and `arguments`, and several as a list of those."""
    calls = [call["function"] for call in turn["tool_calls"]]
    return json_text(calls if calls[1:] else calls[0])


def said(turn: Turn) -> str:
    """All that a message holds, as text."""
    return f"{turn['content']}\n{calls_as_json(turn)}".strip() if "tool_calls" in turn else turn["content"]


def tool_schemas(value: Any) -> list[dict[str, Any]] | None:
    """Each tool in OpenAI's layout. None for a cell that holds something else."""
    schemas = []
    for tool in map(unpacked, value if isinstance(value, list) else [value]):
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        spec = {"parameters" if key == "input_schema" else key: item for key, item in function.items() if key != "type"}
        spec |= {"parameters": unpacked(spec["parameters"])} if "parameters" in spec else {}
        schemas.append({"type": "function", "function": as_json(spec)})
    return schemas


def untemplated(text: str) -> tuple[list[Turn], bool] | None:
    """The messages of a text that has been through a chat template, and whether the last is left open."""
    headers = list(_HEADER.finditer(text))
    if len(headers) < 2:
        return None
    lead = re.sub(f"^{_START}", "", text[: headers[0].start()]).strip()
    if lead and not headers[0][4]:  # Only DeepSeek's system message has no header.
        return None
    turns, closed = [{"role": "system", "content": lead}] if lead else [], False
    for header, end in zip(headers, [*(following.start() for following in headers[1:]), len(text)], strict=True):
        name = next(filter(None, header.groups()))
        content, *rest = _TURN_END.split(text[header.end() : end], maxsplit=1)
        if system := re.match(r"(?s)\s*<<SYS>>(.*?)<</SYS>>", content):
            turns, content = [*turns, {"role": "system", "content": system[1].strip()}], content[system.end() :]
        role, closed = role_of({"role": {"[INST]": "user", "[/INST]": "assistant"}.get(name, name)}), bool(rest)
        turns.append({"role": role, "content": content.strip()})
    return (turns, not closed) if any(turn["role"] == "user" for turn in turns) else None
