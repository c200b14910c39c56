"""Asking a teacher: a local model or an OpenAI-compatible endpoint. Every reply is cached as it arrives."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from .data.images import Picture, data_uri
from .errors import RunError, UserError, first_line, log, require
from .files import cache_folder, write_text
from .progress import counting
from .samples import DEFAULT_POLICY, Conversation, Message
from .seeds import derive
from .settings import Section, Settings, Source

Keep = Callable[[str, str], None]
"""Takes a question's key and its reply."""
_DECLINED = {"content_filter", "content_policy_violation", "context_length_exceeded"}
"""Error codes that concern one conversation, and so must not stop the others."""


class TeacherSettings(Section):
    model: Source = ""
    """A Hub id or a folder; with `base_url`, the endpoint's name for the model."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint, such as https://api.openai.com/v1. Unset: the model runs here."""
    api_key_env: str | None = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's key; null for an endpoint that needs none."""
    max_new_tokens: PositiveInt = 512
    """Longest reply."""
    temperature: NonNegativeFloat = 0.0
    """0 decodes greedily."""
    concurrency: PositiveInt = 8
    """Most requests in flight, or sequences that a local model decodes at once."""
    retries: NonNegativeInt = 5
    """Further attempts after a rate limit, a time-out, a server error or an empty reply."""
    timeout: PositiveFloat = 120.0
    """Seconds to wait for one reply from an endpoint."""
    image_size: PositiveInt | None = None
    """Shrink images to this longest side."""

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, url: str | None) -> str | None:
        if url:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("write it as http(s)://HOST[:PORT]/v1")
            if "@" in parts.netloc or parts.query:
                raise ValueError("settings are saved with the run, so keep keys out of the address. Use api_key_env")
        return url.rstrip("/") if url else None

    @field_validator("api_key_env")
    @classmethod
    def _name_not_key(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the upper-case name of an environment variable, not the key itself")
        return name or None


def check_teacher(settings: TeacherSettings, name: str = "teacher") -> None:
    """Refuse a teacher that cannot be asked, without loading or contacting it. `name` is its section."""
    if not settings.model:
        raise UserError(f"No teacher. Set {name}.model to a Hub id or folder, or with {name}.base_url to its name.")
    if settings.base_url is None:
        if not Path(settings.model).is_dir() and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", settings.model):
            raise UserError(
                f"{name}.model: '{settings.model}' is neither a folder nor a Hub id (OWNER/NAME). "
                f"If an endpoint serves it, set {name}.base_url."
            )
        return
    require("openai", "teacher", f"{name}.base_url")
    if settings.api_key_env and not os.environ.get(settings.api_key_env, "").strip():
        raise UserError(
            f"The teacher's key is missing. Export {settings.api_key_env}, or set {name}.api_key_env to another "
            "variable, or to null if the endpoint needs no key."
        )


def ask(conversations: Sequence[Conversation], settings: TeacherSettings) -> list[str]:
    """The teacher's replies, in order. Equal conversations are asked once. No reply is an empty string."""
    check_teacher(settings)
    folder = cache_folder() / "teacher" / _teacher_key(settings)
    keys = [_question_key(conversation) for conversation in conversations]

    def file(key: str) -> Path:
        return folder / key[:2] / f"{key}.json"

    replies = {key: reply for key in set(keys) if (reply := _cached(file(key))) is not None}
    missing = {key: conversation for key, conversation in zip(keys, conversations, strict=True) if key not in replies}
    if missing:
        log.info(f"Asking {settings.model} {len(missing):,} questions; {len(replies):,} more are cached.")
        with counting("asking the teacher", len(missing), True) as advance:

            def keep(key: str, reply: str) -> None:
                write_text(file(key), json.dumps(reply))
                replies[key] = reply
                advance(1)

            (_ask_endpoint if settings.base_url else _ask_local)(missing, settings, keep)
    ordered = [replies.get(key, "") for key in keys]
    if empty := ordered.count(""):
        log.warning(f"The teacher gave no text for {empty:,} of {len(ordered):,} questions.")
    return ordered


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _teacher_key(settings: TeacherSettings) -> str:
    """All that shapes a reply. A folder whose weights are replaced is another teacher."""
    files = sorted(Path(settings.model).glob("*.safetensors"))
    weights = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return _digest([settings.model_dump(exclude={"api_key_env", "concurrency", "retries", "timeout"}), weights])


def _question_key(conversation: Conversation) -> str:
    def content(part: str | Picture) -> Any:
        if isinstance(part, str):
            return part
        image = part.load()
        return [image.size, hashlib.sha256(image.tobytes()).hexdigest()]

    return _digest([[message.role, *map(content, message.parts)] for message in conversation])


def _cached(file: Path) -> str | None:
    try:
        return json.loads(file.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):  # A power cut can leave a file empty.
        return None


def _tidy(reply: str) -> str:
    """A lone surrogate is valid JSON but cannot be tokenised."""
    return reply.strip().encode(errors="replace").decode()


def _ask_local(questions: dict[str, Conversation], settings: TeacherSettings, keep: Keep) -> None:
    import torch

    from .model.decoding import LocalEngine
    from .model.loading import load_chat
    from .model.policies import Policies
    from .model.sampler import Request, Sampling

    loading = Settings(image_size=settings.image_size)
    chat = load_chat(settings.model, loading)
    requests = [(key, Request(chat.prompt(conversation), derive(key))) for key, conversation in questions.items()]
    longest = max(len(request.prompt.ids) for _, request in requests)
    if chat.positions and longest + settings.max_new_tokens > chat.positions:
        raise UserError(
            f"A question of {longest:,} tokens and its reply do not fit the {chat.positions:,} that the teacher "
            f"{settings.model} reads. Lower the teacher's max_new_tokens, or choose another teacher."
        )
    engine = LocalEngine(Policies.load(settings.model, chat, loading, {DEFAULT_POLICY: True}), settings.concurrency)
    sampling = Sampling(settings.max_new_tokens, settings.temperature)
    with engine.session():
        for start in range(0, len(requests), settings.concurrency):
            batch = dict(requests[start : start + settings.concurrency])
            completions = engine.generate(list(batch.values()), sampling, DEFAULT_POLICY)
            for key, completion in zip(batch, completions, strict=True):
                keep(key, _tidy(chat.decode(completion.ids)))
    del engine
    torch.cuda.empty_cache()


def _wire(message: Message, image_size: int | None) -> dict[str, Any]:
    def content(part: str | Picture) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        image = part.load().copy()
        if image_size:
            image.thumbnail((image_size, image_size))
        return {"type": "image_url", "image_url": {"url": data_uri(image)}}

    plain = all(isinstance(part, str) for part in message.parts)
    return {"role": message.role, "content": message.text if plain else list(map(content, message.parts))}


def _ask_endpoint(questions: dict[str, Conversation], settings: TeacherSettings, keep: Keep) -> None:
    """The client retries failures, with back-off and `Retry-After`. Empty replies are retried here."""
    openai = require("openai", "teacher", "A teacher behind an endpoint")
    secret = os.environ[settings.api_key_env].strip() if settings.api_key_env else None
    client = openai.OpenAI(
        base_url=settings.base_url, api_key=secret or "none", max_retries=settings.retries, timeout=settings.timeout
    )
    stopped = threading.Event()

    def complete(messages: list[dict[str, Any]], limit: str = "max_tokens") -> str | None:
        try:
            reply = client.chat.completions.create(
                model=settings.model,
                messages=messages,
                temperature=settings.temperature,
                **{limit: settings.max_new_tokens},
            )
        except openai.BadRequestError as error:
            if error.param == limit == "max_tokens":  # OpenAI's newer models know it by another name only.
                return complete(messages, "max_completion_tokens")
            if error.code in _DECLINED:
                return None
            raise
        if not hasattr(reply, "choices"):
            raise UserError(f"{settings.base_url} did not answer as a chat endpoint. Check the teacher's base_url.")
        message = reply.choices[0].message if reply.choices else None
        return _tidy((message and message.content) or "")

    def work(key: str) -> None:
        try:
            for _ in range(settings.retries + 1):
                if stopped.is_set():
                    return
                reply = complete([_wire(message, settings.image_size) for message in questions[key]])
                if reply:
                    keep(key, reply)
                if reply != "":
                    return
        except BaseException:
            stopped.set()
            raise

    with client, ThreadPoolExecutor(settings.concurrency) as pool:
        try:
            for future in as_completed([pool.submit(work, key) for key in questions]):
                future.result()
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            raise _explained(error, settings, secret) from None  # The cause may quote the key.
        finally:
            stopped.set()  # Requests in flight are paid for, so they finish and are cached.


def _explained(error: Exception, settings: TeacherSettings, secret: str | None) -> Exception:
    reason = first_line(Exception(str(error).replace(secret, "…")) if secret else error)
    status, where = getattr(error, "status_code", None), f"The teacher {settings.model} at {settings.base_url}"
    if status in (401, 403):
        return UserError(f"{where} refused the key ({reason}). Check the variable that its api_key_env names.")
    if status and status < 500 and status not in (408, 409, 429):
        return UserError(f"{where} refused the request ({reason}). Check the teacher's model and base_url.")
    return RunError(
        f"{where} did not answer in {settings.retries + 1} attempts ({reason}). Replies so far are cached: check "
        "that it is up, then run again with --resume. Under a rate limit, lower the teacher's concurrency."
    )
