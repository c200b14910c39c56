"""Chat Completions: answers as one object, or as a stream of server-sent events."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .fields import Json, Refusal
from .requests import Answer, Asked, Piece, read_request


class ChatCompletion:
    """One request, and the writer of its response."""

    def __init__(self, body: Any, key: str) -> None:
        self.asked: Asked = read_request(body, key)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self.asked.model}

    def whole(self, answers: Sequence[Answer]) -> Json:
        choices = []
        for index, answer in enumerate(answers):
            calls = _calls(answer)
            message: Json = {"role": "assistant", "content": answer.message.text or (None if calls else "")}
            message |= {"tool_calls": calls} if calls else {}
            choices.append(_choice(index, _finish_reason(answer), answer.logprobs, message=message))
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(answers)}

    def opening(self) -> Iterator[str]:
        for index in range(self.asked.choices):
            yield self._chunk([_choice(index, delta={"role": "assistant"})])

    def piece(self, index: int, piece: Piece) -> Iterator[str]:
        yield self._chunk([_choice(index, logprobs=piece.logprobs, delta={"content": piece.text})])

    def ending(self, answers: Sequence[Answer]) -> Iterator[str]:
        for index, answer in enumerate(answers):
            calls = [call | {"index": number} for number, call in enumerate(_calls(answer))]
            if calls or not answer.message.text:
                yield self._chunk([_choice(index, delta={"tool_calls": calls} if calls else {"content": ""})])
            yield self._chunk([_choice(index, _finish_reason(answer), delta={})])
        if isinstance(options := self.asked.body.get("stream_options"), dict) and options.get("include_usage"):
            yield self._chunk([], usage=_usage(answers))
        yield "data: [DONE]\n\n"

    def failure(self, error: Refusal) -> Iterator[str]:
        yield f"data: {json.dumps({'error': error.as_json()})}\n\n"

    def _chunk(self, choices: list[Json], **more: Json) -> str:
        return f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk', 'choices': choices} | more)}\n\n"


def _choice(index: int, reason: str | None = None, logprobs: Sequence[Json] | None = None, **content: Json) -> Json:
    listed = None if logprobs is None else {"content": logprobs}
    return {"index": index, **content, "finish_reason": reason, "logprobs": listed}


def _calls(answer: Answer) -> list[Json]:
    return [
        {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": vars(call)}
        for call in answer.message.calls
    ]


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.message.calls else "length" if answer.truncated else "stop"


def _usage(answers: Sequence[Answer]) -> Json:
    read, written = answers[0].prompt_tokens, sum(answer.completion_tokens for answer in answers)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
