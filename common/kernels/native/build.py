"""Building the C kernels with GCC or clang, once for each compiler and CPU.

They share torch's OpenMP runtime: GNU's on Linux, and LLVM's on macOS. Only clang on Linux brings a second one, so
GCC is the first choice.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ...system.errors import first_line, log
from ...system.files import cache_folder

SOURCES = Path(__file__).parent
COMPILERS = ("gcc", "cc", "clang")
FLAGS = ("-O2", "-ftree-vectorize", "-fno-trapping-math", "-ffp-contract=fast", "-fPIC")


class BuildError(Exception):
    """Holds the compiler's own message."""


def _run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        # A linker's complaint comes before the compiler's line that says only that it failed.
        raise BuildError(next((line for line in lines if "error" in line or "ld: " in line), lines[0]))
    return done.stdout


def macros_of(compiler: Sequence[str]) -> str:
    """Its predefined macros, which name its version, the system, and the CPU's features that it will use."""
    return _run([*compiler, "-dM", "-E", "-x", "c", "-"])


def _for_this_cpu(compiler: Sequence[str], flags: Sequence[str]) -> tuple[list[str], str]:
    """The compiler's command and its macros. Some compilers for ARM cannot be asked for the CPU that they run on."""
    tuning = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    with suppress(BuildError):
        return (command := [*compiler, tuning, *flags]), macros_of(command)
    return (command := [*compiler, *flags]), macros_of(command)


def compile_flags(macros: str) -> list[str]:
    # `-Xclang` gets past Apple's driver, which refuses -fopenmp, and links no runtime.
    openmp = ["-Xclang", "-fopenmp"] if "__APPLE__" in macros and "__clang__" in macros else ["-fopenmp"]
    if "__AVX512F__" in macros:
        return [*FLAGS, *openmp, "-mprefer-vector-width=512"]
    # A product's inner loop fills all 16 of AVX2's registers. Without this flag, either compiler spills some.
    tight = "-fno-unroll-loops" if "__clang__" in macros else "-fira-algorithm=priority"
    return [*FLAGS, *openmp, *[tight] * ("__AVX2__" in macros)]


def link_flags(macros: str) -> list[str]:
    """Calls between the kernels must not go to another library's function of the same name. On macOS they never do."""
    return ["-shared", "-lm", "-Wl,-undefined,dynamic_lookup" if "__APPLE__" in macros else "-Wl,-Bsymbolic"]


def _built(compiler: Sequence[str], flags: Sequence[str]) -> ctypes.CDLL:
    command, macros = _for_this_cpu(compiler, flags)
    command += [*compile_flags(macros), *map(str, sorted(SOURCES.glob("*.c"))), *link_flags(macros)]
    sources = [file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))]
    name = hashlib.sha256(repr((command, macros, platform.libc_ver(), sources)).encode()).hexdigest()[:32] + ".so"
    for runtime in (Path(torch.__file__).parent / "lib").glob("lib*omp*.dylib"):
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)  # torch has loaded it, but perhaps for itself alone.

    def build(folder: Path) -> Path:
        _run([*command, "-o", folder / name])
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())
        return folder / name

    with suppress(OSError, RuntimeError):  # The cache may be read-only or forbid running code, or the user has no home.
        cached = cache_folder().absolute() / "kernels" / name
        with suppress(OSError):
            return ctypes.CDLL(str(cached))
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            return ctypes.CDLL(str(build(Path(folder)).replace(cached)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return ctypes.CDLL(str(build(Path(folder))))


def load(*flags: str) -> ctypes.CDLL | None:
    """The kernels as `CC` or the system's compiler builds them, with any further `flags`. Else None, with a notice."""
    found = next(filter(shutil.which, COMPILERS), "")
    if not (compiler := os.environ.get("CC", "").strip() or found):
        log.info("With GCC or clang installed, sampling on this CPU would be about twice as fast.")
        return None
    try:
        library = _built(shlex.split(compiler), flags)
    except (BuildError, OSError, ValueError) as error:
        log.warning(
            f"{compiler} could not build the CPU kernels ({first_line(error)}), so sampling runs at about half the "
            "speed. The variable CC names another compiler."
        )
        return None
    if hasattr(library, "kmp_set_defaults"):  # A second runtime's idle threads would spin on torch's cores for 200 ms.
        library.kmp_set_defaults(b"KMP_BLOCKTIME=1")
    return library
