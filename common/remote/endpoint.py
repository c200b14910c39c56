"""An OpenAI-compatible server as the model that a recipe evaluates. It needs no tokenizer and no weights."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..grammar import Grammar
from ..harness import Harness
from ..samples import Conversation, Message, Prompt, Sample
from ..sampling.generation import Completion, Engine, Request, Sampler, Sampling
from ..settings import Settings
from ..settings.teacher import AUTO, plain_address, variable_name
from ..system.errors import UserError, log, require
from ..system.files import cache_folder, digest
from ..system.progress import counting, is_first_process
from ..system.seeds import derive
from ..task import Output
from .client import NEUTRAL, ChatRequest, Client
from .formats import WRAPPER_TOKENS, CallGrammar, is_wrapped, request_fields, unwrapped
from .reply_cache import ReplyCache
from .wire import ChatReply, fingerprint

CHUNK = 256
DAY = 24 * 3600
_FILLER = -1
"""Pads a reply to the number of tokens that the server counted."""
_ADVICE = {
    "key": "Name the variable that holds the right one with --api-key-env.",
    "request": "Check --model and --base-url, which usually ends in /v1.",
    "silence": "Replies so far are kept: check that it is up, then run the same command again. "
    "For slow replies, raise eval.timeout. Under a rate limit, lower sample_rows.",
}


class MessageChat:
    """Replaces `Chat` without a tokenizer. Each id is a whole message, so turns concatenate as token ids do."""

    has_ids = False
    positions = None
    sees_images = True

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._ids: dict[Message, int] = {}
        self._adding = threading.Lock()

    def id_of(self, message: Message) -> int:
        with self._adding:
            if message not in self._ids:
                self._ids[message] = len(self._messages)
                self._messages.append(message)
            return self._ids[message]

    def conversation(self, ids: Sequence[int]) -> Conversation:
        return [self._messages[number] for number in ids if number != _FILLER]

    def prompt(self, conversation: Conversation) -> Prompt:
        return Prompt(tuple(map(self.id_of, conversation)))

    def keeps(self, conversation: Conversation, reply: Message) -> bool:
        return True

    def message(self, sample: Sample, tools: Sequence[str] = ()) -> Message:
        """The sample's last reply, with its calls."""
        return self.conversation(sample.ids)[-1]

    def call_grammar(
        self, tools: Sequence[str], required: bool, parallel: bool = True, otherwise: Grammar | None = None
    ) -> Grammar:
        return CallGrammar.of(tools, required, parallel, otherwise)

    def next_turn(self, sample: Sample, *messages: Message) -> list[int]:
        return list(map(self.id_of, messages))

    def decode(self, ids: Sequence[int], control: bool = False) -> str:
        """With each call written out, as a local model's reply has it, for the checkers and rewards that read text."""

        def written(message: Message) -> str:
            calls = (json.dumps(call.as_dict()["function"], ensure_ascii=False) for call in message.calls)
            return message.text + "".join(f"<tool_call>{call}</tool_call>" for call in calls)

        return "".join(map(written, self.conversation(ids)))

    def opens_thinking(self) -> bool:
        return False


class _Draw(NamedTuple):
    conversation: Conversation
    fingerprint: str
    number: int
    """The sample's number among those for the same conversation, from 1."""
    grammar: Grammar | None


class EndpointEngine(Engine):
    """Sends all policies to one remote model. A failed request gives an empty sample, and is added to `failures`."""

    exact = False

    def __init__(self, client: Client, chat: MessageChat, settings: Settings, cache: ReplyCache) -> None:
        self.client, self.chat, self.seed, self.cache = client, chat, settings.seed, cache
        self.template = {"chat_template_kwargs": kwargs} if (kwargs := settings.chat_template_kwargs) else {}
        self.failures: list[ChatReply] = []
        self.asked: Counter[str] = Counter()
        """Samples so far per conversation. The count sets the seed, so a repeated run hits the cache."""
        self.ignored: set[str] = set()
        """Sampling parameters that the server rejected, so that its own values applied."""
        self._replies: dict[str, ChatReply] = {}

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        options: dict[str, Any] = {"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature}
        options |= {"top_p": sampling.top_p} | NEUTRAL | self.template
        options |= {"top_k": sampling.top_k} if sampling.top_k else {}
        draws = []
        for request in requests:
            conversation = self.chat.conversation(request.prompt.ids)
            self.asked[name := fingerprint(conversation)] += 1
            draws.append(_Draw(conversation, name, self.asked[name], request.grammar))
        replies = self._fetch(draws, options)
        if not sampling.temperature and "temperature" in self.ignored:  # They may have been taken for greedy.
            replies = self._fetch(draws, options)
        self.failures += [reply for reply in replies if reply.failure]
        pairs = zip(replies, requests, strict=True)
        return [self._completion(unwrapped(reply, request.grammar), sampling.stop) for reply, request in pairs]

    def _fetch(self, draws: list[_Draw], options: dict[str, Any]) -> list[ChatReply]:
        """Get replies from the cache or the server. Greedy samples of a prompt share one, unless the server samples."""
        keys, missing = [], {}
        for conversation, name, number, grammar in draws:
            is_random = options["temperature"] or ("temperature" in self.ignored and number > 1)
            sent = options | ({"seed": derive(self.seed, name, number) % 2**31} if is_random else {})
            sent |= request_fields(grammar, conversation)
            sent["max_tokens"] += WRAPPER_TOKENS * is_wrapped(grammar)
            keys.append(key := digest(name, sent, self.client.image_size)[:32])
            if reply := self._replies.get(key) or self.cache.get(key):
                self._replies[key] = reply
            else:
                missing[key] = ChatRequest(conversation, sent)
        if missing:
            self.client.ask(missing, self._keep)
        replies = [self._replies[key] for key in keys]
        self.ignored.update(*(reply.ignored for reply in replies))
        return replies

    def _keep(self, key: str, reply: ChatReply) -> None:
        self._replies[key] = reply
        self.cache.add(key, reply)

    def _completion(self, reply: ChatReply, stop: Sequence[str]) -> Completion:
        """Stop strings are applied here, because a server leaves them out and does not say which one it met."""
        ends = [reply.text.index(text) + len(text) for text in stop if text in reply.text]
        message = Message("assistant", (reply.text[: min(ends, default=None)],), () if ends else reply.calls)
        ids = [self.chat.id_of(message), *[_FILLER] * (reply.tokens - 1)]
        return Completion(ids, [], reply.truncated and not ends)


def _job_cache(model: str, base_url: str, out: Path | None) -> ReplyCache:
    """The replies of one command, cached until it finishes so that an interrupted one is not paid for twice."""
    folder = cache_folder() / "replies" / digest(model, base_url, out and str(out.resolve()))[:32]
    cache = ReplyCache(folder)
    if not out and folder.exists() and time.time() - folder.stat().st_mtime > DAY:
        cache.discard()  # Without `out`, old replies may be from another job, or another model of the same name.
    if count := len(list(folder.glob("*.json"))):
        log.info(f"Continuing with {count:,} paid replies. If the server's model has changed, delete {folder}")
    return cache


class RemoteModel:
    """`api_key_env` names the API key's variable (None: `auto`; empty: no key). `out` is the results file."""

    def __init__(
        self, settings: Settings, model: str, base_url: str, api_key_env: str | None = None, out: Path | None = None
    ) -> None:
        require("openai", "teacher", "--base-url")
        try:
            base_url = plain_address(base_url)
        except ValueError as error:
            raise UserError(f"--base-url: {str(error).replace('api_key_env', '--api-key-env')}.") from None
        try:
            if (variable := variable_name(api_key_env)) and variable != AUTO and not os.getenv(variable, "").strip():
                raise ValueError(f"{api_key_env} is not set. Export it, or name another variable")
        except ValueError as error:
            raise UserError(f"--api-key-env: {error}.") from None
        client = Client(
            model,
            base_url,
            AUTO if api_key_env is None else api_key_env,
            min(16, settings.sample_rows),
            timeout=settings.eval.timeout,
            image_size=settings.image_size,
            advice=_ADVICE,
        )
        chat: Any = MessageChat()
        self.engine = EndpointEngine(client, chat, settings, _job_cache(model, base_url, out))
        self.sampler = Sampler(self.engine, chat, Sampling.for_evaluation(settings))

    def solve(self, harness: Harness, problems: Sequence[Any]) -> list[Output]:
        """One output for each problem. Where the server failed it, `unanswered` says how. It is not scored."""
        outputs: list[Output] = []
        with counting("evaluating", len(problems), is_first_process()) as advance:
            for start in range(0, len(problems), CHUNK):
                outputs += self._solve(harness, chunk := problems[start : start + CHUNK])
                if all("unanswered" in output for output in outputs):
                    raise UserError(
                        f"{self.engine.client.model} gave no reply to any of {len(outputs):,} rows "
                        f"({self.engine.failures[0].reason}). Check the server, or give another --model."
                    )
                advance(len(chunk))
        if kinds := Counter(output["unanswered"] for output in outputs if "unanswered" in output):
            counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
            log.warning(
                f"{kinds.total():,} of {len(outputs):,} rows got no reply ({counts}; the first: "
                f"{self.engine.failures[0].reason}). They are marked as unanswered, and are not scored."
            )
        if ignored := sorted(self.engine.ignored):
            log.warning(
                f"{self.engine.client.model} rejects {' and '.join(ignored)}, so its own defaults applied. "
                "The results say so under `ignored_by_server`."
            )
            return [output | {"ignored_by_server": ignored} for output in outputs]
        return outputs

    def _solve(self, harness: Harness, problems: Sequence[Any]) -> list[Output]:
        engine = self.engine
        asked, failed = engine.asked.copy(), len(engine.failures)
        outputs = harness.solve(problems, self.sampler)
        if len(engine.failures) == failed:
            return outputs
        if len(problems) == 1:
            return [outputs[0] | {"unanswered": engine.failures[failed].failure}]
        engine.asked = asked  # To find the rows that failed, replay each one alone, from the cache.
        return [output for problem in problems for output in self._solve(harness, [problem])]

    def discard(self) -> None:
        """Delete the cached replies, once the results are written."""
        self.engine.cache.discard()
