"""The fields that a request may have. One that would change the reply is never dropped in silence."""

from collections.abc import Collection
from typing import Any

Json = dict[str, Any]

_HONOURED = (
    *("model", "messages", "n", "stop", "stream", "stream_options", "row"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
)
_SAMPLING = ("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "seed")
"""`serve` honours them, and training sets them itself."""
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "include", "reasoning.summary"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_NEUTRAL: dict[str, tuple] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "truncation": ("disabled",),
    "background": (False,),
    # The OpenAI Agents SDK sends "none" and "low" unasked.
    **dict.fromkeys(("reasoning_effort", "reasoning.effort"), ("none",)),
    **dict.fromkeys(("verbosity", "text.verbosity"), ("low", "medium")),
}


class Refusal(Exception):
    """An error that is returned to the client with an HTTP status."""

    def __init__(
        self, message: str, status: int = 400, code: str = "invalid_request", param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def as_json(self) -> Json:
        return {"message": str(self), "type": "invalid_request_error", "param": self.param, "code": self.code}


def unsupported(name: str, reason: str = "is not supported here") -> Refusal:
    return Refusal(f"{name[:60]} {reason}. Leave it out.", code="unsupported_parameter", param=name[:60])


def check_fields(body: Json, also_honoured: Collection[str] = ()) -> None:
    known = {*_HONOURED, *_SAMPLING, *_WITHOUT_EFFECT, *also_honoured}
    for name, value in body.items():
        if name not in known and value not in (None, {}, [], *_NEUTRAL.get(name, ())):
            raise unsupported(name)
