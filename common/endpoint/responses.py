"""The Responses API: a request as the same one in Chat Completions, and its answer as items or as events."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from ..rows.responses import chat_request
from .fields import Json, Refusal, unsupported
from .requests import Answer, Asked, Piece, read_request

_RENAMED = {"max_output_tokens": "max_completion_tokens", "text.format": "response_format"}
_IN_MESSAGE = {"output_index": 0, "content_index": 0}


def _as_chat(body: Any) -> Json:
    try:
        for name in ("previous_response_id", "conversation"):
            if body.get(name):
                raise unsupported(name, "is not supported, since nothing is stored. Send the whole history as input")
        chat = chat_request(body)
        for outer in ("text", "reasoning"):
            chat |= {f"{outer}.{name}": value for name, value in (chat.pop(outer, None) or {}).items()}
        if chat.get("top_logprobs") or "message.output_text.logprobs" in (chat.get("include") or ()):
            chat["logprobs"] = True
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"This is not a request with an 'input' ({type(error).__name__}: {error}).") from error
    return {_RENAMED.get(name, name): value for name, value in chat.items() if name != "n"}


class ModelResponse:
    """One request, and the writer of its response. Any text is the first item, and the calls follow."""

    def __init__(self, body: Any, key: str) -> None:
        self.asked: Asked = replace(read_request(_as_chat(body), key), uses_responses=True)
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.asked.model,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "error": None,
        }
        self._message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._numbers, self._has_text = count(), False

    def whole(self, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        message, read, written = answer.message, answer.prompt_tokens, answer.completion_tokens
        is_cut = answer.truncated and not message.calls
        status, items = "incomplete" if is_cut else "completed", []
        if message.text or self._has_text or not message.calls:
            items.append(self._message | {"status": status, "content": [_text(message.text, answer.logprobs)]})
        for call in message.calls:
            names = {"id": f"fc_{secrets.token_hex(12)}", "call_id": f"call_{secrets.token_hex(6)}"}
            items.append(names | {"type": "function_call", "status": "completed"} | vars(call))
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        return self._head | {"status": status, "incomplete_details": details, "output": items, "usage": usage}

    def opening(self) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._head | {"status": "in_progress", "output": []})

    def piece(self, index: int, piece: Piece) -> Iterator[str]:
        yield from self._open_message()
        place = _IN_MESSAGE | {"item_id": self._message["id"]}
        yield self._event("output_text.delta", **place, delta=piece.text, logprobs=piece.logprobs or [])

    def ending(self, answers: Sequence[Answer]) -> Iterator[str]:
        whole = self.whole(answers)
        for index, item in enumerate(whole["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "message":
                (part,), place = item["content"], place | _IN_MESSAGE
                yield from self._open_message()
                yield self._event("output_text.done", **place, text=part["text"], logprobs=part["logprobs"])
                yield self._event("content_part.done", **place, part=part)
            else:
                begun = item | {"status": "in_progress", "arguments": ""}
                yield self._event("output_item.added", output_index=index, item=begun)
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield self._event(
                    "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
                )
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(whole["status"], response=whole)

    def failure(self, error: Refusal) -> Iterator[str]:
        failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": str(error)}}
        yield self._event("failed", response=self._head | failed)

    def _open_message(self) -> Iterator[str]:
        if not self._has_text:
            self._has_text, item = True, self._message | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=0, item=item)
            yield self._event("content_part.added", **_IN_MESSAGE, item_id=item["id"], part=_text(""))

    def _event(self, kind: str, **fields: Any) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _text(text: str, logprobs: Sequence[Json] | None = None) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs or []}
