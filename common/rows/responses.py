"""The layout of OpenAI's Responses API, converted to that of Chat Completions. Raises `ValueError`."""

from typing import Any

from .messages import is_chat

Json = dict[str, Any]
_TEXT_TYPES = ("input_text", "output_text", "text", "summary_text", "reasoning_text")


def are_items(value: Any) -> bool:
    """Whether a list is a conversation with items that are not chat messages, such as calls or reasoning."""
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return False
    return any(item.get("type") and not is_chat([item]) for item in value) and any(
        item.get("role") or item.get("call_id") for item in value
    )


def is_request(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("input"), str | list) and "messages" not in value


def chat_request(body: Json) -> Json:
    """`input` and `instructions` become `messages`, and tools are nested. Other fields stay as they are."""
    request = {name: value for name, value in body.items() if name not in ("input", "instructions")}
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    request["messages"] = [*system, *chat_messages(body.get("input"))]
    if body.get("tools"):
        request["tools"] = list(map(_nested, body["tools"]))
    if isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") == "function":
        request["tool_choice"] = _nested(choice)
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = {"mode": choice.get("mode"), "tools": list(map(_nested, choice.get("tools") or ()))}
        request["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    return request


def chat_messages(items: Any) -> list[Json]:
    """Calls join the assistant's message before them, and reasoning becomes the next one's `reasoning_content`."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError("needs an 'input' that is a text or a list of items. Give one.")
    messages: list[Json] = []
    thoughts: list[str] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "reasoning":
            thoughts += [part.get("text") or "" for part in _parts(item.get("content") or item.get("summary") or [])]
            continue
        if kind == "message":
            messages.append(item | {"content": _content(item.get("content"))})
        elif kind == "function_call":
            if not messages or messages[-1].get("role") != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item.get("name"), "arguments": item.get("arguments") or "{}"}
            call = {"id": item.get("call_id") or item.get("id"), "type": "function", "function": function}
            messages[-1]["tool_calls"] = [*(messages[-1].get("tool_calls") or ()), call]
        elif kind == "function_call_output":
            output = _content(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        else:
            raise ValueError(f"holds an item of the type '{str(kind)[:40]}', which is not read here. Remove it.")
        if any(thoughts) and messages[-1].get("role") == "assistant":
            messages[-1]["reasoning_content"] = "\n\n".join(thoughts)
        thoughts = []
    return messages


def _content(content: Any) -> Any:
    return _parts(content) if isinstance(content, list) else content


def _parts(parts: Any) -> list[Json]:
    converted = []
    for part in parts if isinstance(parts, list) else [parts]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind is None or kind in _TEXT_TYPES or kind == "refusal":
            text = part.get("text", part.get("refusal", part)) if isinstance(part, dict) else part
            converted.append({"type": "text", "text": text})
        elif kind == "input_image":
            if not (url := part.get("image_url")):
                raise ValueError("holds an image without an 'image_url'. Give it as a data: URL.")
            converted.append({"type": "image_url", "image_url": url if isinstance(url, dict) else {"url": url}})
        else:
            converted.append(part)
    return converted


def _nested(tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        kind = tool.get("type") if isinstance(tool, dict) else tool
        raise ValueError(f"offers a tool of the type '{str(kind)[:40]}', and only functions are read. Remove it.")
    flat = {name: value for name, value in tool.items() if name != "type" and value is not None}
    return tool if "function" in tool else {"type": "function", "function": flat}
