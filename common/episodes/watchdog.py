"""The last resort against user code that no thread can stop: a second process, which ends this one and says why.

Code that holds the interpreter, as `9 ** 387420489` does, stops every thread and every signal handler. So this process
sends a heartbeat with the names of the running calls, and this file, run as a script, listens for it.
"""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BEAT_SECONDS = 0.25
GRACE_SECONDS = 10.0
"""How long a call may block the process beyond its time limit."""
WAKE = signal.SIGURG
"""The signal that tells the main thread that its call has timed out. It is ignored by default."""


class Watchdog:
    def __init__(self) -> None:
        self._calls: dict[object, tuple[str, float]] = {}
        self._lock = threading.Lock()
        self._listener: subprocess.Popen[bytes] | None = None

    @contextmanager
    def watching(self, name: str, seconds: float) -> Iterator[None]:
        with self._lock:
            self._calls[key := object()] = name, seconds
            if self._listener is None:
                command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
                self._listener = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
                threading.Thread(target=self._beat, args=(self._listener,), daemon=True).start()
            self._report()
        try:
            yield
        finally:
            with self._lock:
                del self._calls[key]
                self._report()

    def give_up(self, name: str) -> None:
        """End the process now, because of a call that is being watched."""
        with self._lock:
            self._send([name], -GRACE_SECONDS)
            time.sleep(GRACE_SECONDS)  # Hold the lock, so that no heartbeat cancels the kill.

    def _report(self) -> None:
        names = sorted({name for name, _ in self._calls.values()})
        self._send(names, max((seconds for _, seconds in self._calls.values()), default=0))

    def _send(self, names: list[str], seconds: float) -> None:
        assert self._listener and self._listener.stdin
        with suppress(OSError):  # Somebody has ended the listener.
            self._listener.stdin.write(f"{json.dumps([names, seconds, seconds + GRACE_SECONDS])}\n".encode())

    def _beat(self, listener: subprocess.Popen[bytes]) -> None:
        """Send heartbeats, and stop the listener process once there has been nothing to watch for a while."""
        idle = 0.0
        while self._listener is listener:
            time.sleep(BEAT_SECONDS)
            with self._lock:
                self._report()
                idle = 0.0 if self._calls else idle + BEAT_SECONDS
                self._listener = None if idle > GRACE_SECONDS else listener
        listener.kill()
        listener.communicate()


watchdog = Watchdog()


def _listen(parent: int) -> None:
    """Wait for heartbeats. Silence is counted in polls, not by the clock, so a suspended job is not killed."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to the whole job, they may not end a frozen parent.
        signal.signal(number, signal.SIG_IGN)
    names, late, fatal, silence, unread = [], 0.0, 0.0, 0.0, b""
    while os.getppid() == parent:
        if select.select([0], [], [], BEAT_SECONDS)[0]:
            if not (piece := os.read(0, 2**16)):
                return
            *lines, unread = (unread + piece).split(b"\n")
            if lines:
                (names, late, fatal), silence = json.loads(lines[-1]), 0.0
            continue
        silence += BEAT_SECONDS
        if names and silence > fatal:
            with suppress(OSError):
                print(
                    f"\n{' or '.join(names)} ran past its time limit and cannot be interrupted, so the process is "
                    "ended. Let it refuse such input, do the work in a subprocess, or raise tool_seconds (for an "
                    "agent, agent_seconds). Then --resume goes on from the last checkpoint.",
                    file=sys.stderr,
                    flush=True,
                )
            os.kill(parent, signal.SIGKILL)
            return
        if names and silence > late:
            os.kill(parent, WAKE)


if __name__ == "__main__":
    _listen(int(sys.argv[1]))
