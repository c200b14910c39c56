"""OpenAI's chat format: a request as a conversation, and a reply as a completion or as a stream."""

import base64
import hashlib
import io
import json
import secrets
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from PIL import Image

from ..samples import Conversation, Message, Picture, ToolCall, offering

MAX_CHOICES = 16
MOST_PIXELS = 25_000_000
"""A small file can hold an image that takes gigabytes to decode."""
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
Json = dict[str, Any]


class Refusal(Exception):
    """An error that is returned to the client with an HTTP status."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Asked:
    key: str
    model: str
    conversation: Conversation
    stop: tuple[str, ...]
    body: Json


@dataclass(frozen=True)
class Answer:
    message: Message
    truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


def _part(part: Any) -> str | Picture:
    if isinstance(part, str) or part["type"] == "text":
        return (part if isinstance(part, str) else part["text"]).encode(errors="replace").decode()
    if part["type"] != "image_url" or not (url := part["image_url"]["url"]).startswith("data:"):
        raise Refusal("A message may hold text, and images as data: URLs. Nothing is fetched.")
    header = image_header(url)

    @cache
    def decoded() -> Image.Image:
        try:
            return header.convert("RGB")
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise Refusal(f"An image cannot be read ({error}).") from error

    return Picture(hashlib.sha256(base64.b64decode(url.partition(",")[2])).hexdigest(), decoded)


def image_header(url: str) -> Image.Image:
    """Open the image in a `data:` URL without decoding it, and check its size."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=_IMAGE_FORMATS)
    if image.width * image.height > MOST_PIXELS:
        told = f"An image has {image.width}×{image.height} pixels, and the limit is {MOST_PIXELS:,}. Shrink it."
        raise Refusal(told, 413, "request_too_large")
    return image


def read_request(body: Any, key: str) -> Asked:
    try:
        conversation: list[Message] = []
        names: dict[str, str] = {}
        for message in body["messages"]:
            role, content = {"developer": "system"}.get(message["role"], message["role"]), message.get("content") or ""
            if role not in ("system", "user", "assistant", "tool"):
                raise Refusal(f"The role '{str(role)[:40]}' is none of system, developer, user, assistant and tool.")
            calls = message.get("tool_calls") or ()
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            parts = tuple(map(_part, content if isinstance(content, list) else [content]))
            name = names.get(message.get("tool_call_id"), message.get("name") or "") if role == "tool" else ""
            conversation.append(Message(role, parts, tuple(map(ToolCall.of, calls)), name))
        tools = [] if body.get("tool_choice") == "none" else body.get("tools") or []
        stop = body.get("stop") or []
        if not 1 <= (body.get("n") or 1) <= MAX_CHOICES:
            raise Refusal(f"n must be from 1 to {MAX_CHOICES}.")
        stops = tuple(text for text in ([stop] if isinstance(stop, str) else stop) if text.strip() or text)
        return Asked(key, str(body.get("model") or ""), offering(conversation, tools), stops, body)
    except (KeyError, TypeError, ValueError, AttributeError, OSError, Image.DecompressionBombError) as error:
        raise Refusal(f"This is not a chat request with 'messages' ({type(error).__name__}: {error}).") from error


def shown(message: Message, stop: Sequence[str]) -> Message:
    """The message as the client receives it: cut at the stop string, and without unparsed tool calls."""
    end = min((message.text.index(text) for text in stop if text in message.text), default=None)
    return replace(message, parts=(message.text[:end],), calls=tuple(call for call in message.calls if call.name))


def completion(asked: Asked, answers: Sequence[Answer]) -> Json:
    choices = []
    for index, answer in enumerate(answers):
        calls = [
            {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": vars(call)}
            for call in answer.message.calls
        ]
        message = {"role": "assistant", "content": answer.message.text or (None if calls else "")}
        reason = "tool_calls" if calls else "length" if answer.truncated else "stop"
        message |= {"tool_calls": calls} if calls else {}  # type: ignore[dict-item]
        choices.append({"index": index, "message": message, "finish_reason": reason, "logprobs": None})
    read, written = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": asked.model,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def events(asked: Asked, whole: Json) -> Iterator[str]:
    """Server-sent events for a finished reply: one chunk with the content, and one with the finish reason."""
    head = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = []
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        for piece, reason in ((delta, None), ({}, choice["finish_reason"])):
            chunks.append(head | {"choices": [{"index": choice["index"], "delta": piece, "finish_reason": reason}]})
    if isinstance(options := asked.body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
