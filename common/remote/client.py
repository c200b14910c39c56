"""Asking an OpenAI-compatible server many questions at once, through the official client."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..samples import Conversation, user
from ..settings.teacher import DEFAULT_KEY, is_openai, key_variable
from ..system.errors import RunError, UserError, first_line, require
from .wire import DECLINED, ChatReply, Unreadable, read, written

K = TypeVar("K")
_AMBIGUOUS_STATUSES = {400, 413, 422, 500}
"""HTTP statuses that can mean either a wrong setting or a problem with one conversation."""
NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
"""Neutral values of non-OpenAI parameters. If they are omitted, vLLM and others use the model's defaults."""
_OPTIONAL = (*NEUTRAL, "chat_template_kwargs", "response_format", "parallel_tool_calls", "top_p", "seed", "temperature")
_NO_EFFECT = NEUTRAL | {"top_p": 1.0}
"""Values that have no effect, so that dropping the parameter needs no warning."""


def _account_headers() -> list[str]:
    """The headers that the `openai` library fills from the environment to identify the user's OpenAI account."""
    custom = (line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    return ["OpenAI-Organization", "OpenAI-Project", *(name for name in custom if name.lower() != "authorization")]


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    options: dict[str, Any]
    """`max_tokens`, and any sampling parameters."""


@dataclass
class Client:
    model: str
    base_url: str
    api_key_env: str | None
    concurrency: int = 8
    retries: int = 5
    timeout: float = 120.0
    image_size: int | None = None
    advice: dict[str, str] = field(default_factory=dict)
    """What to tell the user after a wrong `key`, a wrong `request`, or `silence`."""
    _unknown: set[str] = field(default_factory=set)
    """Parameters that this model rejects."""
    _answered: bool = False

    def ask(self, questions: Mapping[K, ChatRequest], keep: Callable[[K, ChatReply], None]) -> None:
        """Pass each reply to `keep` as it arrives. An error that would affect every request is raised."""
        openai = require("openai", "teacher", "A model behind an endpoint")
        variable = key_variable(self.base_url, self.api_key_env)
        secret = os.environ.get(variable or "", "").strip()
        headers = {}
        if variable != DEFAULT_KEY and not is_openai(self.base_url):
            headers = dict.fromkeys(_account_headers(), openai.omit) | {"Authorization": f"Bearer {secret or 'none'}"}
        client = openai.OpenAI(
            base_url=self.base_url,
            api_key=secret or "none",
            default_headers=headers,
            max_retries=self.retries,
            timeout=self.timeout,
        )
        stopped = threading.Event()

        def quoted(error: object) -> str:
            return first_line(Exception(str(error).replace(secret, "…") if secret else str(error)))

        def answer(question: ChatRequest) -> ChatReply:
            try:
                return self._complete(client, question)
            except (openai.APIStatusError, Unreadable) as error:
                if failure := DECLINED.get(getattr(error, "code", "")):
                    return ChatReply(failure=failure, reason=str(error))
                if (status := getattr(error, "status_code", 500)) not in _AMBIGUOUS_STATUSES:
                    raise
                self._complete(client, ChatRequest([user("Say yes.")], question.options))  # Raises if a setting is bad.
                return ChatReply(failure="server_error" if status == 500 else "rejected", reason=str(error))

        def work(key: K) -> None:
            try:
                if not stopped.is_set():
                    reply = answer(questions[key])
                    keep(key, replace(reply, reason=quoted(reply.reason)) if reply.failure else reply)
            except BaseException:
                stopped.set()
                raise

        with client, ThreadPoolExecutor(self.concurrency) as pool:
            try:
                for future in as_completed([pool.submit(work, key) for key in questions]):
                    future.result()
            except (openai.OpenAIError, Unreadable) as error:
                raise self._explained(error, quoted(error)) from None  # The cause may quote the key.
            finally:
                stopped.set()  # Requests in flight are paid for, so they finish and are kept.

    def _complete(self, client: Any, question: ChatRequest) -> ChatReply:
        """Retry unreadable responses. The library retries HTTP errors itself, but accepts any body with status 200."""
        body, attempt = written(question.conversation, self.image_size), 0
        while True:
            try:
                reply = self._create(client, body, question.options, set(self._unknown))
            except Unreadable:
                if attempt == self.retries:
                    raise
                time.sleep(min(0.05 * 2**attempt, 8))
                attempt += 1
            else:
                self._answered = True
                return reply

    def _create(self, client: Any, body: dict[str, Any], options: dict[str, Any], unknown: set[str]) -> ChatReply:
        """Send a request, dropping rejected parameters. Reasoning models also need `max_completion_tokens`."""
        sent = {name: value for name, value in options.items() if name not in unknown}
        if "max_tokens" in unknown:
            sent["max_completion_tokens"] = options["max_tokens"]
        try:
            response = client.chat.completions.with_raw_response.create(model=self.model, **body, extra_body=sent)
        except require("openai", "teacher", "").APIStatusError as error:
            if not (rejected := self._rejected_parameters(error, sent)):
                raise
            return self._create(client, body, options, unknown | rejected)
        self._unknown |= unknown
        lost = (options.keys() & unknown) - {"max_tokens", "seed"}
        ignored = sorted(name for name in lost if options[name] != _NO_EFFECT.get(name))
        return replace(read(response.text), ignored=tuple(ignored))

    def _rejected_parameters(self, error: Any, sent: dict[str, Any]) -> set[str]:
        """The parameters to drop before retrying. The temperature is dropped last."""
        if error.status_code not in (400, 422) or error.code in DECLINED:
            return set()
        if error.param in sent.keys() & {"max_tokens", *_OPTIONAL}:
            return {error.param}
        named = [name for name in _OPTIONAL if name in sent and name in error.message]
        return set(named[:1]) or (set() if self._answered else sent.keys() & NEUTRAL.keys())

    def _explained(self, error: Exception, reason: str) -> Exception:
        where, status = f"{self.model} at {self.base_url}", getattr(error, "status_code", None)
        if status in (401, 403):
            if key_variable(self.base_url, self.api_key_env):
                return UserError(f"{where} refused the key ({reason}). {self.advice['key']}")
            return UserError(
                f"{where} wants a key, and was sent none ({reason}). Unless you name it, {DEFAULT_KEY} goes only to "
                f"OpenAI or to OPENAI_BASE_URL. {self.advice['key']}"
            )
        if status and status < 500 and status not in (408, 409, 429):
            return UserError(f"{where} refused the request ({reason}). {self.advice['request']}")
        if isinstance(error, Unreadable) and not self._answered:
            return UserError(f"{where} did not answer as a chat endpoint ({reason}). {self.advice['request']}")
        return RunError(f"{where} did not answer in {self.retries + 1} attempts ({reason}). {self.advice['silence']}")
