"""Asking a teacher: a local model or an OpenAI-compatible endpoint. Every reply is cached as it arrives."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..remote.client import ChatRequest, Client
from ..remote.reply_cache import ReplyCache
from ..remote.wire import ChatReply, fingerprint, tidy
from ..samples import DEFAULT_POLICY, Conversation
from ..settings import Settings
from ..settings.teacher import TeacherSettings, key_variable
from ..system.errors import UserError, log, require
from ..system.files import cache_folder
from ..system.progress import counting
from ..system.seeds import derive

__all__ = ["Teacher", "TeacherSettings", "ask", "check_teacher"]
Keep = Callable[[str, ChatReply], None]
"""A callback that receives each request's key and its reply."""
_CACHE_KEY_SETTINGS = {"model", "base_url", "max_new_tokens", "temperature", "image_size"}


def check_teacher(settings: TeacherSettings, name: str = "teacher") -> None:
    """Validate a teacher's settings without loading or contacting it. `name` is their section, for messages."""
    if not settings.model:
        raise UserError(f"No {name}. Set {name}.model to a Hub id or folder, or with {name}.base_url to its name.")
    if settings.base_url is None:
        if not Path(settings.model).is_dir() and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", settings.model):
            raise UserError(
                f"{name}.model: '{settings.model}' is neither a folder nor a Hub id (OWNER/NAME). "
                f"If an endpoint serves it, set {name}.base_url."
            )
        return
    require("openai", "teacher", f"{name}.base_url")
    variable = key_variable(settings.base_url, settings.api_key_env)
    if variable and not os.environ.get(variable, "").strip():
        raise UserError(
            f"The {name}'s key is missing. Export {variable}, or set {name}.api_key_env to another "
            "variable, or to null if the endpoint needs no key."
        )


def ask(conversations: Sequence[Conversation], settings: TeacherSettings) -> list[str]:
    """The teacher's replies, in order. Duplicates are asked once. A failed or truncated reply is an empty string."""
    teacher = Teacher(settings)
    replies = teacher.replies(conversations, shown=True)
    teacher.unload()
    rejections = [reply.reason for reply in replies if reply.failure in ("rejected", "server_error")]
    if rejections and len(rejections) == len(replies) and not teacher.folder.exists():
        raise UserError(
            f"The teacher {settings.model} rejected every question ({rejections[0]}). Choose another teacher."
        )
    if empty := sum(not reply.text.strip() for reply in replies):
        why = f" It rejected {len(rejections):,} ({rejections[0]})." if rejections else ""
        log.warning(f"The teacher gave no text for {empty:,} of {len(replies):,} questions.{why}")
    if cut := sum(reply.truncated for reply in replies):
        log.warning(
            f"{cut:,} of the teacher's {len(replies):,} replies were cut off at {settings.max_new_tokens:,} tokens, "
            "which count any hidden reasoning. They are left out. Raise its max_new_tokens."
        )
    return ["" if reply.truncated else reply.text.strip() for reply in replies]


class Teacher:
    """A local model is loaded at the first question that is not cached, and stays until `unload`."""

    def __init__(self, settings: TeacherSettings, name: str = "teacher") -> None:
        check_teacher(settings, name)
        self.settings, self.name, self._warn = settings, name, cache(log.warning)
        files = sorted(Path(settings.model).glob("*.safetensors"))  # Replaced weights are another teacher.
        weights = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        key = hashlib.sha256(json.dumps([settings.model_dump(include=_CACHE_KEY_SETTINGS), weights]).encode())
        self.folder = cache_folder() / "teacher" / key.hexdigest()[:32]
        self._cache = ReplyCache(self.folder)

    def replies(
        self,
        conversations: Sequence[Conversation],
        shown: bool = False,
        usable: Callable[[int, str], bool] = lambda place, text: bool(text.strip()),
    ) -> list[ChatReply]:
        """An endpoint's reply is cached if it is whole and `usable`. `shown` displays the progress."""
        keys = list(map(fingerprint, conversations))
        places = {key: place for place, key in enumerate(keys)}
        replies = {key: reply for key in places if (reply := self._cache.get(key)) is not None}
        if missing := {key: conversations[place] for key, place in places.items() if key not in replies}:
            if shown:
                log.info(f"Asking {self.settings.model} {len(missing):,} questions; {len(replies):,} more are cached.")
            with counting(f"asking the {self.name}", len(missing), True) if shown else nullcontext(int) as advance:

                def keep(key: str, reply: ChatReply) -> None:
                    replies[key] = reply
                    if reply.ignored:
                        self._warn(
                            f"{self.settings.model} rejects {' and '.join(reply.ignored)}, so its own defaults applied."
                        )
                    # A local model would only write the same again. An endpoint may do better the next time.
                    if not self.settings.base_url or (not reply.truncated and usable(places[key], reply.text)):
                        self._cache.add(key, reply)
                    advance(1)

                (self._ask_endpoint if self.settings.base_url else self._ask_local)(missing, keep)
        return [replies[key] for key in keys]

    @cached_property
    def _client(self) -> Client:
        advice = {
            "key": f"Name the variable that holds the right one as {self.name}.api_key_env.",
            "request": f"Check {self.name}.model and {self.name}.base_url.",
            "silence": "Replies so far are cached: check that it is up, then run again with --resume. "
            f"Under a rate limit, lower {self.name}.concurrency.",
        }
        names = {"model", "base_url", "api_key_env", "concurrency", "retries", "timeout", "image_size"}
        return Client(**self.settings.model_dump(include=names), advice=advice)

    def _ask_endpoint(self, questions: dict[str, Conversation], keep: Keep) -> None:
        options = {"max_tokens": self.settings.max_new_tokens, "temperature": self.settings.temperature}
        self._client.ask({key: ChatRequest(conversation, options) for key, conversation in questions.items()}, keep)

    @cached_property
    def _chat(self) -> Any:
        from ..weights.loading import load_chat

        return load_chat(self.settings.model, Settings(image_size=self.settings.image_size))

    @cached_property
    def _engine(self) -> Any:
        from ..sampling.decoding.engine import LocalEngine
        from ..sampling.policies import Policies

        loading = Settings(image_size=self.settings.image_size)
        policies = Policies.load(self.settings.model, self._chat, loading, {DEFAULT_POLICY: True})
        return LocalEngine(policies, self.settings.concurrency)

    def _ask_local(self, questions: dict[str, Conversation], keep: Keep) -> None:
        from ..sampling.generation import Request, Sampling

        settings, chat, requests = self.settings, self._chat, []
        for key, conversation in questions.items():
            prompt = chat.prompt(conversation)
            if chat.positions and len(prompt.ids) + settings.max_new_tokens > chat.positions:
                sizes = f"{len(prompt.ids):,} tokens and a max_new_tokens of {settings.max_new_tokens:,}"
                reason = f"{sizes} do not fit the {chat.positions:,} that it reads"
                keep(key, ChatReply(failure="rejected", reason=reason))
            else:
                requests.append((key, Request(prompt, derive(key))))
        if not requests:
            return
        sampling = Sampling(settings.max_new_tokens, settings.temperature)
        with self._engine.session():
            for start in range(0, len(requests), settings.concurrency):
                batch = dict(requests[start : start + settings.concurrency])
                completions = self._engine.generate(list(batch.values()), sampling, DEFAULT_POLICY)
                for key, completion in zip(batch, completions, strict=True):
                    keep(key, ChatReply(tidy(chat.decode(completion.ids)), completion.truncated))

    def unload(self) -> None:
        if vars(self).pop("_engine", None):
            import torch

            torch.cuda.empty_cache()
