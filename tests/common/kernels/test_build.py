"""Building the kernels: with clang, for ARM, from the cache, and what a failure says."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from grpo_recipes.common.kernels.native import build

pytestmark = pytest.mark.skipif(not any(map(shutil.which, build.COMPILERS)), reason="needs a C compiler")
ANSWER = "int answer(void) { return %s; }\n"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """One small file in place of the kernels, and an empty cache."""
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "one.c").write_text(ANSWER % "1")
    return tmp_path / "one.c"


def test_a_build_is_kept_until_the_sources_or_flags_change(source, monkeypatch):
    commands, run = [], build._run
    monkeypatch.setattr(build, "_run", lambda command: commands.append(command) or run(command))
    assert [build.load().answer() for _ in range(2)] == [1, 1]
    assert sum("-o" in command for command in commands) == 1
    source.write_text(ANSWER % "1 + MORE")
    assert [build.load(f"-DMORE={more}").answer() for more in (1, 2, 1)] == [2, 3, 2]
    assert sum("-o" in command for command in commands) == 3
    assert [file.suffix for file in (source.parent / "cache" / "kernels").iterdir()] == [".so"] * 3


def test_another_cpu_gets_another_build(source, monkeypatch):
    """As where machines share a home folder: the command is the same, and what `native` means is not."""
    first, macros_of = build.load(), build.macros_of
    monkeypatch.setattr(build, "macros_of", lambda compiler: macros_of(compiler) + "#define __AMX_BF16__ 1\n")
    assert build.load()._name != first._name


def test_a_damaged_build_is_replaced(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda path, *mode: mode or Path(path).write_bytes(Path(path).read_bytes()[:9]))
        build.load()
    assert build.load().answer() == 1


def test_it_builds_without_a_cache_to_write_to(source):
    (source.parent / "cache").write_text("Not a folder.")
    assert build.load().answer() == 1


def test_a_failure_gives_the_compiler_s_error(source, notices):
    source.write_text(ANSWER % "misspelt")
    assert build.load() is None
    assert "one.c:1" in notices.text and "misspelt" in notices.text and "installed" not in notices.text


def test_cc_names_the_compiler(source, monkeypatch, notices):
    source.write_text(ANSWER % "GIVEN")
    monkeypatch.setenv("CC", f"{next(filter(shutil.which, build.COMPILERS))} -DGIVEN=7")
    assert build.load().answer() == 7
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build.load() is None and "no-such-compiler could not build" in notices.text


@pytest.mark.skipif(not shutil.which("clang") or sys.platform != "linux", reason="needs clang on Linux")
def test_clang_s_threads_have_their_own_numbers_and_soon_sleep(source, monkeypatch):
    """torch's runtime has functions of the same names, to which all of these threads are thread 0."""
    source.write_text(
        "int omp_get_thread_num(void);\nint answer(void) {\nint sum = 0;\n"
        "#pragma omp parallel num_threads(4) reduction(+ : sum)\nsum += omp_get_thread_num();\nreturn sum; }\n"
    )
    monkeypatch.setenv("CC", "clang")
    library = build.load()
    assert library.answer() == 0 + 1 + 2 + 3 and library.kmp_get_blocktime() == 1


@pytest.mark.parametrize("compiler", [["clang", "--target=aarch64-linux-gnu"], ["aarch64-linux-gnu-gcc"]], ids=" ".join)
def test_the_kernels_compile_for_aarch64(compiler, tmp_path):
    if not (shutil.which(compiler[0]) and (headers := Path("/usr/aarch64-linux-gnu/include")).is_dir()):
        pytest.skip(f"needs {compiler[0]} and libc6-dev-arm64-cross")
    sources, flags = sorted(build.SOURCES.glob("*.c")), build.compile_flags(build.macros_of(compiler))
    strict = ["-isystem", headers, "-Werror=implicit-function-declaration"]
    subprocess.run([*compiler, *flags, *strict, "-c", *sources], cwd=tmp_path, check=True)
    machines = [(tmp_path / f"{source.stem}.o").read_bytes()[18] for source in sources]
    assert sources and set(machines) == {183}  # ELF's number for AArch64.
