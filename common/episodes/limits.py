"""Time limits on the user's code: on a thread of its own, on the calling thread, or on the event loop.

Each function here raises what the code raises, or `TimeoutError`. Only a call's own time counts against it.
"""

import asyncio
import ctypes
import dis
import gc
import inspect
import signal
import sqlite3
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from ..settings import usercode
from ..system.errors import log
from .batcher import in_thread, main_thread
from .episode import Unscorable
from .watchdog import BEAT_SECONDS, GRACE_SECONDS, WAKE, watchdog

T = TypeVar("T")
TICK_SECONDS = 0.05
_LOOP_LOCK = threading.Lock()


class _Interrupt(SystemExit):
    """Raised inside code that exceeds its time limit. `except Exception` does not catch it."""


def _timed_out(seconds: float) -> TimeoutError:
    return TimeoutError(f"No result within {seconds:g} seconds.")


def _as_failure(error: BaseException) -> BaseException:
    """Wrap errors such as `CancelledError`, so that they fail one call and do not end the whole run."""
    if isinstance(error, Exception | SystemExit) and not isinstance(error, CancelledError):
        return error
    return RuntimeError(f"{type(error).__name__}: {error}".removesuffix(": ")).with_traceback(error.__traceback__)


def _tick(outcome: Future[Any]) -> float:
    """Wait briefly, and return the elapsed time, capped so that an interpreter freeze barely counts."""
    began = time.monotonic()
    wait([outcome], TICK_SECONDS)
    return min(time.monotonic() - began, BEAT_SECONDS)


def _ends_within(outcome: Future[Any], seconds: float) -> bool:
    while seconds > 0 and not outcome.done():
        seconds -= _tick(outcome)
    return outcome.done()


def _connections(thread: int) -> list[sqlite3.Connection]:
    """The SQLite connections that the thread opened, and those that its innermost frame names."""
    frame = sys._current_frames().get(thread)
    near = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)] if frame else []
    for _ in range(2):  # Attributes, and a cursor's connection.
        near += gc.get_referents(*(value for value in near if not inspect.ismodule(value)))
    named, found = set(map(id, near)), []
    for connection in (value for value in gc.get_objects() if issubclass(type(value), sqlite3.Connection)):
        try:
            sqlite3.Connection.cursor(connection)
        except sqlite3.ProgrammingError as refusal:  # Only this message names the owning thread.
            found += [connection] * (f"created in thread id {thread} " in str(refusal))
        else:
            found += [connection] * (id(connection) in named)
    return found


def _stop_queries(thread: int) -> None:
    """Interrupt the thread's SQLite queries, and give it a moment to clean up."""
    connections = _connections(thread)
    for connection in connections:
        with suppress(sqlite3.Error):
            connection.interrupt()
    time.sleep(BEAT_SECONDS * bool(connections))


def _raise_in(thread: int) -> None:
    """Stop another thread's Python code. Only the main thread can be woken from a wait."""
    if thread == threading.main_thread().ident:
        signal.pthread_kill(thread, WAKE)
    else:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupt))


class Work:
    """Code that runs once, on whichever thread calls it, and that another thread can interrupt while it runs."""

    def __init__(self, code: Callable[[], Any]) -> None:
        self.code, self.thread, self.interrupted = code, 0, False
        self._lock = threading.Lock()

    def __call__(self) -> Any:
        try:
            self.thread = threading.get_ident()
            return self.code()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            raise _as_failure(error) from error.__cause__
        finally:
            with self._lock:
                self.thread = 0

    def interrupt(self) -> None:
        if thread := self.thread:
            self.interrupted = True
            _stop_queries(thread)
        with self._lock:
            if self.thread:
                _raise_in(self.thread)


def on_new_thread(code: Callable[[], T], name: str, seconds: float) -> T:
    """Run on a new thread. If it times out and cannot be interrupted, the thread is abandoned."""
    with watchdog.watching(name, seconds):
        outcome = in_thread(work := Work(code))
        if _ends_within(outcome, seconds):
            return outcome.result()
        work.interrupt()
    raise _timed_out(seconds)


def on_this_thread(code: Callable[[], T], name: str, seconds: float) -> T:
    """Run on the calling thread, or under `serve` on the main one."""
    return main_thread.call(lambda: _limited(code, name, seconds))


def _limited(code: Callable[[], T], name: str, seconds: float) -> T:
    """Run on the calling thread. If it times out and cannot be interrupted, the process is ended."""
    work, ended, began = Work(code), Future[None](), time.monotonic()

    def guard() -> None:
        if not _ends_within(ended, seconds):
            work.interrupt()
            if not _ends_within(ended, GRACE_SECONDS):
                watchdog.give_up(name)

    def wake(*_: object) -> None:
        if work.thread and time.monotonic() - began >= seconds:
            work.interrupted = True
            raise _Interrupt

    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(WAKE, wake) if is_main else None
    try:
        with watchdog.watching(name, seconds):
            in_thread(guard)
            result = work()
    except (Exception, SystemExit):
        if not work.interrupted:
            raise
    finally:
        ended.set_result(None)
        if is_main:
            signal.signal(WAKE, previous or signal.SIG_DFL)
    if work.interrupted:
        raise _timed_out(seconds)
    return result


def never_awaits(result: Any) -> bool:
    """Whether it is a coroutine that never awaits, and so need not run on the shared event loop."""
    if not inspect.iscoroutine(result) or {"asyncio", "create_task", "put_nowait"} & {*result.cr_code.co_names}:
        return False
    return not any(step.opname == "SEND" for step in dis.get_instructions(result.cr_code))


class _Awaited:
    """One call on the process's event loop."""

    def __init__(self, awaitable: Awaitable[Any], name: str) -> None:
        self.awaitable, self.name, self.outcome = awaitable, name, Future[Any]()
        self.task: asyncio.Task[Any] | None = None
        self.thread = 0
        self.submit()

    def submit(self) -> None:
        with _LOOP_LOCK:
            self.loop = usercode.event_loop()
        self.scheduled = asyncio.run_coroutine_threadsafe(self._run(self.loop), self.loop)

    async def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is self.loop and (task := asyncio.current_task()):
            self.task, self.thread = task, threading.get_ident()
            task.set_name(self.name)
            try:
                self.outcome.set_result(await self.awaitable)
            except BaseException as error:
                self.outcome.set_exception(_as_failure(error))

    def leave_loop(self, blocker: str) -> None:
        """Replace a blocked event loop. This call is resubmitted, unless it has already started on the old loop."""
        with _LOOP_LOCK:
            if usercode.event_loop() is self.loop:
                usercode.event_loop.cache_clear()
                log.warning(f"{blocker} blocks the event loop, so a new one is started. Write it as a plain def.")
        if self.task:
            raise Unscorable(f"{self.name} could not finish, because {blocker} blocks the event loop.")
        self.submit()


def awaited(result: Any, name: str, seconds: float) -> Any:
    """Await `result` if it is awaitable. Time in which another call blocks the event loop is not counted."""
    if not inspect.isawaitable(result):
        return result
    with watchdog.watching(name, seconds):
        call, used, stalled = _Awaited(result, name), 0.0, 0.0
        alive, holder = threading.Event(), None
        call.loop.call_soon_threadsafe(alive.set)
        while used < seconds:
            elapsed, earlier = _tick(call.outcome), holder
            if call.outcome.done():
                return call.outcome.result()
            holder = asyncio.current_task(call.loop)
            used += elapsed * (alive.is_set() or (holder is not None and holder is call.task))
            stalled = 0.0 if alive.is_set() or holder is not earlier else stalled + elapsed
            if lost := stalled > seconds + GRACE_SECONDS:
                call.leave_loop(holder.get_name() if holder else "A callback")
            if lost or alive.is_set():
                alive, stalled = threading.Event(), 0.0
                call.loop.call_soon_threadsafe(alive.set)
        call.scheduled.cancel()
        for stop in (_stop_queries, _raise_in):
            if call.task and asyncio.current_task(call.loop) is call.task:
                stop(call.thread)
    raise _timed_out(seconds)
