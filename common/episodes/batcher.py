"""Batching model calls: each episode runs on a thread, and the thread that holds the model serves them all."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..endpoint.reply_format import ReplyFormat
from ..grammar import Grammar
from ..model_interface import Sampler
from ..samples import DEFAULT_POLICY, Conversation
from .episode import Call, Episode, OutOfRoom

T = TypeVar("T")
BATCH_WAIT_SECONDS = 0.25
"""Seconds to wait for further requests from running episodes before a partial batch is sampled."""


def in_thread(work: Callable[[], T], done: Future[T] | None = None) -> Future[T]:
    """Run `work` on a daemon thread, so that stuck code never keeps the process alive."""
    outcome: Future[T] = done or Future()
    threading.Thread(target=_settle, args=(outcome, work), daemon=True).start()
    return outcome


def _settle(outcome: Future[T], work: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except KeyboardInterrupt:
            outcome.set_exception(CancelledError())
            raise
        except BaseException as error:
            outcome.set_exception(error)


class MainThread:
    """Lets a server's request threads run code that is bound to the main thread, such as a SQLite connection."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._thread = 0

    def call(self, work: Callable[[], T]) -> T:
        """Run `work` on the thread that is serving, or on this one if none is."""
        if (inbox := self._inbox) is None or threading.get_ident() == self._thread:
            return work()
        outcome: Future[T] = Future()
        inbox.put(lambda: _settle(outcome, work))
        return outcome.result()

    def serve(self, until: Future[Any], started: Callable[[], None]) -> None:
        inbox = queue.SimpleQueue[Callable[[], None] | None]()
        self._inbox, self._thread = inbox, threading.get_ident()
        until.add_done_callback(lambda _: inbox.put(None))
        try:
            started()
            while work := inbox.get():
                work()
        finally:
            self._inbox = None


main_thread = MainThread()


@dataclass(eq=False)
class _Request:
    episode: Episode
    conversation: Conversation
    policy: str
    role: str
    stop: tuple[str, ...]
    grammar: Grammar | None
    reply_format: ReplyFormat | None
    answer: Future[Call] = field(default_factory=Future)


class RequestBatcher:
    """Episode threads call `ask` and `on_main`. The main thread serves those calls inside `run`."""

    def __init__(self, sampler: Sampler, longest_prompt: int) -> None:
        self.sampler, positions = sampler, sampler.chat.positions
        self.room = min(longest_prompt, positions - sampler.sampling.max_new_tokens if positions else longest_prompt)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._open: set[Future] = set()
        self._closed = False
        self._lock = threading.Lock()

    def ask(
        self,
        episode: Episode,
        conversation: Conversation,
        policy: str = DEFAULT_POLICY,
        role: str = "",
        stop: Sequence[str] = (),
        grammar: Grammar | None = None,
        reply_format: ReplyFormat | None = None,
    ) -> Future[Call]:
        """Queue one model call. It fails with `OutOfRoom` once the turn or context limit is reached.

        The caller relies on a `reply_format`, so that holds also where the sampler ignores a `grammar`.
        """
        grammar = grammar if self.sampler.sampling.confine else None
        request = _Request(episode, conversation, policy, role, tuple(stop), grammar, reply_format)
        return self._post(request, request.answer)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main thread, for code that is bound to it, such as a SQLite connection."""
        outcome: Future[T] = Future()
        return self._post(lambda: _settle(outcome, work), outcome).result()

    def _post(self, item: Any, outcome: Future[T]) -> Future[T]:
        with self._lock:
            if self._closed:
                raise CancelledError
            self._open.add(outcome)
        outcome.add_done_callback(self._open.discard)
        self._inbox.put(item)
        return outcome

    def run(self, episodes: Sequence[Episode], play: Callable[[Episode], None], width: int) -> None:
        """Run all episodes, at most `width` at once. An exception from `play` cancels them all."""
        coming, running, awaited, asked = list(reversed(episodes)), set[Episode](), set[Episode](), list[_Request]()
        deadline = 0.0
        try:
            while coming or running:
                while coming and len(running) < width and (not running or len(running) <= width // 2 or awaited):
                    running.add(episode := coming.pop())
                    awaited.add(episode)
                    ended: Future[None] = Future()
                    ended.add_done_callback(lambda done, started=episode: self._inbox.put((started, done)))  # type: ignore[misc]
                    in_thread(lambda started=episode: play(started), ended)  # type: ignore[misc]
                try:
                    item = self._inbox.get(
                        timeout=max(0, deadline - time.monotonic()) * bool(awaited) if asked else None
                    )
                except queue.Empty:
                    awaited, asked = self._answer([r for r in asked if r.episode in running], episodes), []
                    continue
                if isinstance(item, _Request):
                    asked.append(item)
                    awaited.discard(item.episode)
                elif isinstance(item, tuple):
                    running.discard(item[0])
                    awaited.discard(item[0])
                    item[1].result()
                else:
                    item()
                deadline = time.monotonic() + BATCH_WAIT_SECONDS
        finally:
            with self._lock:
                self._closed = True
            for outcome in list(self._open):
                outcome.cancel()

    def _answer(self, requests: list[_Request], order: Sequence[Episode]) -> set[Episode]:
        chat, places = self.sampler.chat, {episode: place for place, episode in enumerate(order)}
        batches: dict[tuple[str, tuple[str, ...]], list[tuple[_Request, Call]]] = {}
        counts = Counter(request.episode for request in requests)

        def rank(request: _Request) -> tuple[int, str, str]:
            """Independent of the order of arrival. Only calls side by side need their text to tell them apart."""
            text = repr(request.conversation) if counts[request.episode] > 1 else ""
            return places[request.episode], request.role, text

        for request in sorted(requests, key=rank):
            if not request.answer.set_running_or_notify_cancel():
                continue
            try:
                if request.reply_format:
                    request.grammar = request.reply_format.grammar(chat)
                    request.conversation = request.reply_format.shown_in(request.conversation)
                call = request.episode.begin_call(request.conversation, chat, self.room, request.policy, request.role)
            except Exception as error:  # An agent may send what the chat template refuses.
                if isinstance(error, OutOfRoom):
                    request.episode.ran_out_of = error.limit
                request.answer.set_exception(error)
                continue
            if request.episode.ran_out_of == "context":  # The agent has shortened its context since.
                request.episode.ran_out_of = ""
            if script := request.episode.script[len(request.episode.calls) :]:
                request.episode.end_call(call, script[0], chat)
                request.answer.set_result(call)
            else:
                batches.setdefault((request.policy, request.stop), []).append((request, call))
        try:
            for (policy, stop), batch in batches.items():
                prompts, seeds = [call.prompt for _, call in batch], [call.seed for _, call in batch]
                grammars = [request.grammar for request, _ in batch]
                changes: dict[str, Any] = {"confine": True} | ({"stop": stop} if stop else {})
                drawn = self.sampler.sample(prompts, 1, policy, seeds, grammars, **changes)
                for (request, call), (sample,) in zip(batch, drawn, strict=True):
                    closed = request.reply_format.closed(sample, self.sampler) if request.reply_format else None
                    request.episode.end_call(call, sample, chat, closed)
                    request.answer.set_result(call)
        finally:
            for request in requests:
                with suppress(Exception):  # It was answered already.
                    request.answer.set_exception(CancelledError())
        return {request.episode for request in requests}
