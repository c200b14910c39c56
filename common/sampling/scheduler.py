"""Sharing one engine among threads. Their requests join the running batch, and each returns as soon as it ends."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field

from .generation import Completion, Engine, Request, Sampling, Stream

TURN_SECONDS = 0.5
"""Requests that cannot share a batch take turns of this length."""


@dataclass(eq=False)
class _Entry:
    client: "EngineClient"
    request: Request
    sampling: Sampling
    policy: str
    outcome: Future[Completion] = field(default_factory=Future)

    def __post_init__(self) -> None:
        sampling = self.sampling
        self.kind = (
            self.policy,
            sampling.temperature,
            sampling.top_p,
            sampling.top_k,
            bool(self.request.prompt.pictures),
        )
        """Equal for the requests that can share a batch."""
        self.restart()

    def restart(self) -> None:
        self.stream = Stream(self.request, self.sampling, self._advanced)

    def _advanced(self, stream: Stream) -> None:
        if stream.finished:
            self.outcome.set_result(stream.completion)
        elif self.client.on_token:
            self.client.on_token(stream.completion)


class Scheduler:
    def __init__(self, engine: Engine, rows: int) -> None:
        self.engine, self.rows = engine, rows
        self._entries: list[_Entry] = []
        self._changed = threading.Condition()
        self._stopped = False

    def submit(self, entries: list[_Entry]) -> None:
        with self._changed:
            if self._stopped:
                raise CancelledError
            self._entries = [*self._entries, *entries]
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        """Decode until `stop` is called."""
        while batch := self._next_batch():
            self._advance(batch)

    def _next_batch(self) -> list[_Entry]:
        with self._changed:
            while True:
                for entry in self._entries:
                    if self._stopped or not entry.client.is_wanted():
                        entry.outcome.cancel()
                self._entries = [entry for entry in self._entries if not entry.outcome.done()]
                if self._entries or self._stopped:
                    break
                self._changed.wait()
            alike = [entry for entry in self._entries if entry.kind == self._entries[0].kind]
            self._entries = [entry for entry in self._entries if entry.kind != alike[0].kind] + alike
            return alike[: self.rows]

    def _advance(self, batch: list[_Entry]) -> None:
        """If a batch fails, its requests start again one by one, so that a bad one cannot fail the others."""
        members, turn_ends = set(batch), time.monotonic() + TURN_SECONDS

        def should_pause() -> bool:
            running = [entry for entry in batch if not entry.outcome.done()]
            waiting = {entry.kind for entry in self._entries if entry not in members and not entry.outcome.done()}
            can_join = batch[0].kind in waiting and len(running) < self.rows
            is_due = bool(waiting - {batch[0].kind}) and time.monotonic() > turn_ends
            return self._stopped or can_join or is_due or not all(entry.client.is_wanted() for entry in running)

        try:
            self.engine.advance([entry.stream for entry in batch], batch[0].policy, should_pause)
        except Exception as error:
            for entry in [entry for entry in batch if not entry.outcome.done()]:
                if len(batch) == 1:
                    entry.outcome.set_exception(error)
                else:
                    entry.restart()
                    self._advance([entry])


class EngineClient(Engine):
    """One thread's way to the shared engine. It raises `CancelledError` once its work is no longer wanted."""

    def __init__(
        self, scheduler: Scheduler, is_wanted: Callable[[], bool], on_token: Callable[[Completion], None] | None
    ) -> None:
        self.scheduler, self.is_wanted, self.on_token = scheduler, is_wanted, on_token
        self.exact = scheduler.engine.exact
        self.calls: list[tuple[Request, Completion]] = []

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        self.scheduler.submit(entries := [_Entry(self, request, sampling, policy) for request in requests])
        completions = [entry.outcome.result() for entry in entries]
        if not self.is_wanted():  # Before any tool that they call is run.
            raise CancelledError
        self.calls += zip(requests, completions, strict=True)
        return completions
