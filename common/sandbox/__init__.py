"""Running model-written Python under bubblewrap. docs/sandbox.md says what is contained and what is not."""

import math
import os
import selectors
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import IO, Literal, TypeVar

from pydantic import Field, PositiveFloat, PositiveInt

from ..settings.fields import Section, Strings
from ..system.errors import UserError, log

T = TypeVar("T")
R = TypeVar("R")
Limit = Literal["time", "output"]
NOBODY = 65534
WALL_FACTOR = 3
"""A program that sleeps or waits is ended after this many times its CPU allowance."""
OPT_OUT = "To run model-written code with your own files and network in its reach, --set sandbox.isolate=false."

_PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
# No site-packages and no bytecode; and a file written to the scratch folder cannot stand in for a module.
_FLAGS = ("-S", "-B", "-P")
# The limits are set inside, where the kernel counts this sandbox's processes apart from the user's others.
_START = """\
def start():
    import resource, site, sys
    for name, _, value in (word.partition("=") for word in sys.argv[1:]):
        kind, soft = getattr(resource, "RLIMIT_" + name), int(value)
        hard, most = soft + (name == "CPU"), resource.getrlimit(kind)[1]
        if most == resource.RLIM_INFINITY or hard <= most:
            resource.setrlimit(kind, (soft, hard))
    del sys.argv[1:], globals()["start"]
    site.setquit()
    with open("program.py", "rb") as file:
        return compile(file.read(), "program.py", "exec")
exec(start())
"""


class SandboxSettings(Section):
    isolate: bool = True
    """Run programs under bubblewrap. Off, they can reach your files and the network."""
    seconds: PositiveFloat = 5
    """CPU time of one program, rounded up. Three times as much may pass on the clock."""
    memory_mb: int = Field(default=1024, ge=64)
    """The address space of each of a program's processes, in megabytes."""
    processes: PositiveInt = 8
    """The most processes and threads that a program may have at once."""
    scratch_mb: PositiveInt = 16
    """The size of a program's scratch folder, in megabytes."""
    output_kb: PositiveInt = 1024
    """A program is ended once it has printed this many kilobytes, on both streams together."""
    packages: Strings = ["numpy", "sympy", "mpmath"]
    """The installed packages that a program may import, besides the standard library."""
    workers: PositiveInt | None = None
    """Programs run at once. Unset: one per core."""


@dataclass(frozen=True)
class Execution:
    code: int
    stdout: str
    stderr: str
    limit: Limit | None = None
    """The limit that ended it. Running out of memory, processes or space is an ordinary Python error."""

    @property
    def ok(self) -> bool:
        return self.code == 0 and self.limit is None

    @property
    def failure(self) -> str:
        """Why it is not `ok`, in one line."""
        if self.limit:
            return f"stopped at the {self.limit} limit"
        return (self.stderr.strip().splitlines() or [f"exit status {self.code}"])[-1][:300]


class Sandbox:
    """Safe to use from any thread. Each program gets a sandbox of its own."""

    def __init__(self, settings: SandboxSettings | None = None) -> None:
        self.settings = settings or SandboxSettings()
        self._checked = False

    def check(self) -> None:
        """Refuse to start where programs cannot run, so that a broken sandbox never reads as wrong answers."""
        if self._checked:
            return
        trial = self._execute("print(6 * 7)", "", max(self.settings.seconds, 10))
        if trial.stdout != "42\n":
            raise UserError(
                f"The sandbox could not run Python ({trial.failure}). It needs bubblewrap 0.8 or later and user "
                f"namespaces, which containers and AppArmor may forbid: see docs/sandbox.md. {OPT_OUT}"
            )
        if not self.settings.isolate:
            log.warning("sandbox.isolate is off: model-written code can reach your files and the network.")
        self._checked = True

    def run(self, program: str, stdin: str = "", seconds: float | None = None) -> Execution:
        self.check()
        return self._execute(program, stdin, seconds or self.settings.seconds)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work`, which runs programs, on several items at once. Results are in order."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with ThreadPoolExecutor(self.settings.workers or cores) as pool:
            return list(pool.map(work, items))

    def _execute(self, program: str, stdin: str, seconds: float) -> Execution:
        settings = self.settings
        with tempfile.TemporaryDirectory(prefix="grpo-sandbox-") as scratch:
            source, given = Path(scratch, "program.py"), Path(scratch, "input")
            source.write_bytes(program.encode(errors="replace"))
            given.write_bytes(stdin.encode(errors="replace"))
            with source.open("rb") as code, given.open("rb") as feed:
                walls = _bubblewrap(settings, code.fileno()) if settings.isolate else []
                process = subprocess.Popen(
                    [*walls, str(_PYTHON), *_FLAGS, "-c", _START, *_limits(settings, seconds)],
                    stdin=feed,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[code.fileno()] if settings.isolate else [],
                    cwd=scratch,
                    env=_environment(settings, "/scratch" if settings.isolate else scratch),
                    start_new_session=True,
                )
                return _watch(process, seconds * WALL_FACTOR, settings.output_kb * 1024)


def _limits(settings: SandboxSettings, seconds: float) -> list[str]:
    limits = {"CPU": math.ceil(seconds), "FSIZE": settings.scratch_mb << 20, "NOFILE": 64, "CORE": 0}
    if sys.platform == "linux":
        limits["AS"] = settings.memory_mb << 20
    if settings.isolate:
        limits["NPROC"] = settings.processes + 1  # bubblewrap's own first process counts.
    return [f"{name}={value}" for name, value in limits.items()]


def _environment(settings: SandboxSettings, scratch: str) -> dict[str, str]:
    homes = sorted({str(path.parent) for name in settings.packages for path in _package_paths(name)})
    return {
        "PATH": "/usr/bin:/bin",
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONPATH": "/packages" if settings.isolate else os.pathsep.join(homes),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": "1",
        "LD_ORIGIN_PATH": str(_PYTHON.parent),  # Without /proc, the loader cannot find this out.
    }


@cache
def _package_paths(name: str) -> list[Path]:
    try:
        distribution = metadata.distribution(name)
    except (metadata.PackageNotFoundError, ValueError) as error:
        raise UserError(f"sandbox.packages: '{name}' is not installed. Install it, or take it off the list.") from error
    tops = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    return [path for top in sorted(tops) if (path := Path(str(distribution.locate_file(top)))).exists()]


def _tool(name: str, package: str) -> str:
    if (path := shutil.which(name)) is None:
        raise UserError(
            f"Model-written code runs in a sandbox, which needs {package} on Linux. "
            f"Install it: sudo apt-get install {package}. {OPT_OUT}"
        )
    return path


def _read_only(paths: dict[str, str]) -> list[str]:
    """Mounts each source at its place. Parent folders are made first, or only their owner could enter them."""
    parents = sorted({str(parent) for place in paths for parent in Path(place).parents[:-1]})
    made = [word for parent in parents for word in ("--dir", parent)]
    return made + [word for place, source in paths.items() for word in ("--ro-bind-try", source, place)]


def _bubblewrap(settings: SandboxSettings, program: int) -> list[str]:
    bwrap = _tool("bwrap", "bubblewrap")
    python = (str(Path(sys.base_prefix, "lib")), sysconfig.get_path("stdlib"), str(_PYTHON))
    visible = {path: path for path in (*_SYSTEM, *python)}
    visible |= {f"/packages/{path.name}": str(path) for name in settings.packages for path in _package_paths(name)}
    outer = []
    if _is_real_root():
        # The kernel exempts root from the process limit. So root only gathers the files, which may lie in its
        # home, and an unprivileged user builds the sandbox from them.
        setpriv = _tool("setpriv", "util-linux")
        outer = [
            *(bwrap, "--die-with-parent", "--unshare-pid", *_read_only(visible | {bwrap: bwrap, setpriv: setpriv})),
            *("--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"),
            *("--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
            *(setpriv, f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"),
        ]
        visible = {place: place for place in visible}
    return [
        *(*outer, bwrap, "--die-with-parent", "--unshare-all", "--unshare-user", "--disable-userns"),
        *("--cap-drop", "ALL", "--hostname", "sandbox", *_read_only(visible), "--dev", "/dev"),
        *("--size", str(settings.scratch_mb << 20), "--tmpfs", "/scratch", "--chdir", "/scratch"),
        *("--file", str(program), "/scratch/program.py", "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


@cache
def _is_real_root() -> bool:
    """False for an ordinary user who is only mapped to root, as by `unshare -r`."""
    if os.geteuid() != 0:
        return False
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(first <= NOBODY < first + count for first, _, count in ranges)


def _watch(process: subprocess.Popen[bytes], seconds: float, most: int) -> Execution:
    """Collect output until the program ends or passes a limit, then end its process group, and nothing else."""
    assert process.stdout and process.stderr
    streams: dict[IO[bytes], bytearray] = {process.stdout: bytearray(), process.stderr: bytearray()}
    deadline = time.monotonic() + seconds
    limit: Limit | None = None
    with process, selectors.DefaultSelector() as selector:
        try:
            for stream in streams:
                selector.register(stream, selectors.EVENT_READ, streams[stream])
            while selector.get_map() and limit is None:
                for key, _ in selector.select(deadline - time.monotonic()):
                    key.data.extend(chunk := os.read(key.fd, 65536))
                    if not chunk:
                        selector.unregister(key.fileobj)
                if sum(map(len, streams.values())) > most:
                    limit = "output"
                elif selector.get_map() and time.monotonic() >= deadline:
                    limit = "time"
            if limit is None:
                process.wait(max(1.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            limit = "time"
        finally:
            if process.returncode is None:  # Not yet reaped, so its number cannot be anyone else's.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if limit is None and process.returncode in (-signal.SIGXCPU, 128 + signal.SIGXCPU):
        limit = "time"
    stdout, stderr = (data[:most].decode(errors="replace") for data in streams.values())
    return Execution(process.returncode, stdout, stderr, limit)
