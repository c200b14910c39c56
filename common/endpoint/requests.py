"""A chat request as a conversation, and the answer to it."""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from PIL import Image

from ..model_interface import Chat
from ..rows.messages import in_call_order
from ..samples import Conversation, Message, Picture, ToolCall, offering
from .fields import Json, Refusal, unsupported
from .reply_format import ReplyFormat

MAX_CHOICES = 16
MOST_PIXELS = 25_000_000
"""A small file can hold an image that takes gigabytes to decode."""
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_plain: WeakValueDictionary[tuple[str, str], Message] = WeakValueDictionary()
"""The messages of text alone that are still in use, by role and text. An agent sends them all again at every turn."""


@dataclass(frozen=True)
class Piece:
    """What a streamed reply has gained."""

    text: str
    logprobs: Sequence[Json] | None = None


@dataclass(frozen=True)
class Asked:
    key: str
    model: str
    conversation: Conversation
    stop: tuple[str, ...]
    body: Json
    """In the layout of Chat Completions."""
    choices: int = 1
    choice: int = 0
    """Which of them is to be answered."""
    send: Callable[[Piece], None] | None = None
    """If the client streams. What is not sent here follows with the answer."""
    uses_responses: bool = False


@dataclass(frozen=True)
class Answer:
    message: Message
    truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    logprobs: Sequence[Json] | None = None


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


def _message(message: Any, names: dict[Any, str]) -> Message:
    """`names` has the tool of each earlier call by its id, and gets this message's."""
    role, content, calls = message["role"], message.get("content") or "", message.get("tool_calls") or ()
    key = (role, content) if isinstance(content, str) and role != "tool" and not calls else None
    if key and (known := _plain.get(key)):
        return known
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise Refusal(f"The role '{str(role)[:40]}' is none of system, developer, user, assistant and tool.")
    names |= {call.get("id"): call["function"]["name"] for call in calls}
    parts = tuple(map(_part, content if isinstance(content, list) else [content]))
    name = names.get(message.get("tool_call_id"), message.get("name") or "") if role == "tool" else ""
    read = Message("system" if role == "developer" else role, parts, tuple(map(ToolCall.of, calls)), name)
    return _plain.setdefault(key, read) if key else read


def read_request(body: Any, key: str) -> Asked:
    try:
        names: dict[Any, str] = {}
        conversation = [_message(message, names) for message in in_call_order(body["messages"])]
        tools = [] if body.get("tool_choice") == "none" else body.get("tools") or []
        if kinds := [str(tool["type"]) for tool in tools if tool.get("type", "function") != "function"]:
            raise unsupported("tools", f"holds one of the type {kinds[0][:40]}, and only functions are supported")
        stop, choices = body.get("stop") or [], int(body.get("n") or 1)
        if not 1 <= choices <= MAX_CHOICES:
            raise Refusal(f"n must be from 1 to {MAX_CHOICES}.", param="n")
        stops = tuple(text for text in ([stop] if isinstance(stop, str) else stop) if text.strip() or text)
        return Asked(key, str(body.get("model") or ""), offering(conversation, tools), stops, body, choices)
    except (KeyError, TypeError, ValueError, AttributeError, OSError, Image.DecompressionBombError) as error:
        raise Refusal(f"This is not a chat request with 'messages' ({type(error).__name__}: {error}).") from error


def shown(message: Message, stop: Sequence[str], reply_format: ReplyFormat | None, chat: Chat) -> Message:
    """The message as the client receives it: cut at the stop string, and without unparsed tool calls."""
    content = reply_format.content(message.text, chat) if reply_format else message.text
    end = min((content.index(text) for text in stop if text in content), default=None)
    return replace(message, parts=(content[:end],), calls=tuple(call for call in message.calls if call.name))
