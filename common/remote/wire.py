"""The client side of OpenAI's chat format: writing requests and parsing responses."""

import hashlib
import json
from dataclasses import astuple, dataclass
from typing import Any, Literal

from ..data.images import data_uri
from ..samples import Conversation, Picture, ToolCall, images_after_results

Failure = Literal["rejected", "filtered", "refused", "no_content", "server_error"]
"""Why there is no reply to score."""
DECLINED: dict[str, Failure] = {
    "content_filter": "filtered",
    "content_policy_violation": "filtered",
    "context_length_exceeded": "rejected",
    "invalid_prompt": "rejected",
}
"""Error codes that concern one conversation."""
_CUT_OFF = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")


@dataclass(frozen=True)
class ChatReply:
    text: str = ""
    truncated: bool = False
    tokens: int = 0
    """As the server counts them, if it does."""
    calls: tuple[ToolCall, ...] = ()
    failure: Failure | None = None
    reason: str = ""
    """The failure, in the server's words."""
    ignored: tuple[str, ...] = ()
    """Sampling parameters that the server rejected, so that its own values applied."""


class Unreadable(Exception):
    """A response with status 200 that holds no reply. A retry may help."""


def tidy(text: str) -> str:
    """Replace lone surrogates, which are valid JSON but cannot be tokenised."""
    return text.encode(errors="replace").decode()


def written(conversation: Conversation, image_size: int | None = None) -> dict[str, Any]:
    """A request's `messages` and `tools`. Tool results are matched to the preceding calls in order."""

    def content(part: str | Picture) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        image = part.load().copy()
        if image_size:
            image.thumbnail((image_size, image_size))
        return {"type": "image_url", "image_url": {"url": data_uri(image)}}

    messages: list[dict[str, Any]] = []
    waiting: list[str] = []
    for place, message in enumerate(images_after_results(conversation)):
        plain = all(isinstance(part, str) for part in message.parts)
        entry: dict[str, Any] = {
            "role": message.role,
            "content": message.text if plain else [*map(content, message.parts)],
        }
        if message.role == "tool":  # A server refuses a result that answers no call.
            entry |= {"tool_call_id": waiting.pop(0)} if waiting else {"role": "user"}
        else:
            waiting = [f"c{place:05}{number:03}" for number in range(len(message.calls))]  # Mistral's have 9 letters.
        if message.calls:
            entry["content"] = entry["content"] or None
            entry["tool_calls"] = [
                {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for name, call in zip(waiting, message.calls, strict=True)
            ]
        messages.append(entry)
    tools = [json.loads(tool) for message in conversation[:1] for tool in message.tools]
    return {"messages": messages} | ({"tools": tools} if tools else {})


def read(body: str) -> ChatReply:
    try:
        return _reply(json.loads(body))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Unreadable(f"no reply in {body!r}") from None


def _reply(answer: dict[str, Any]) -> ChatReply:
    if error := answer.get("error") or answer["choices"][0].get("error"):
        if isinstance(error, dict) and (failure := DECLINED.get(error.get("code", ""))):
            return ChatReply(failure=failure, reason=str(error))
        raise Unreadable(str(error))
    choice = answer["choices"][0]
    message, ending = choice.get("message") or {}, choice.get("finish_reason")
    if ending == "content_filter":
        return ChatReply(failure="filtered", reason="a content filter ended the reply")
    content, refusal = message.get("content"), message.get("refusal")
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in content]
        refusal = refusal or "".join(part.get("refusal") or "" for part in parts)
        texts = [part["text"] for part in parts if part.get("type", "text") in ("text", "output_text")]
        content = "".join(texts) if texts else None
    if refusal or ending == "refusal":
        return ChatReply(failure="refused", reason=str(refusal or "it refused"))
    text, calls = tidy("" if content is None else content), tuple(map(ToolCall.of, message.get("tool_calls") or ()))
    if ending in _BROKEN_OFF or not (message and (ending or text.strip() or calls)):
        raise Unreadable(f"an unfinished reply, with the finish_reason {ending}")
    if content is None and not calls and ending not in _CUT_OFF:  # Hidden reasoning can use up all the tokens.
        return ChatReply(failure="no_content", reason="its content is null")
    return ChatReply(text, ending in _CUT_OFF, int((answer.get("usage") or {}).get("completion_tokens") or 0), calls)


def fingerprint(conversation: Conversation) -> str:
    """A hash of a conversation's text, pixels, tool calls and tools."""

    def content(part: str | Picture) -> Any:
        if isinstance(part, str):
            return part
        image = part.load()
        return [image.size, hashlib.sha256(image.tobytes()).hexdigest()]

    messages = [[m.role, *map(content, m.parts), *map(astuple, m.calls), *m.tools] for m in conversation]
    return hashlib.sha256(json.dumps(messages).encode()).hexdigest()[:32]
