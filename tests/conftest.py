import gc
import io
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
pytest.register_assert_rewrite("kit", "contract")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("graphs") and os.environ.get("TRITON_INTERPRET") != "1":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, or Triton's interpreter (make test-graphs)")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk through all of torch and transformers.


def pytest_configure(config):
    if config.option.markexpr != "slow":
        os.environ["HF_HUB_OFFLINE"] = "1"
    if config.option.markexpr not in ("slow", "gpu", "gpu or graphs"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tolerances and bit-identity checks are a CPU's.


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["GRPO_RECIPES_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a small random model. `kit.ARCHITECTURES` names the others."""
    import kit

    root = tmp_path_factory.mktemp("models")
    return lambda name="llama": kit.model_folder(root, name)


@pytest.fixture(scope="session")
def samples():
    """Real rows of public datasets, which are not part of the repository."""
    if not (folder := os.environ.get("GRPO_RECIPES_SAMPLES")):
        pytest.skip("no samples of public datasets; docs/contributing.md says how to get them")
    return Path(folder).resolve()


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in this process, from an empty folder, and checks its exit code."""
    from grpo_recipes.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        out, err, status = io.StringIO(), io.StringIO(), 0
        with redirect_stdout(out), redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as stop:
                status = stop.code
        assert status == code, err.getvalue()
        return Result(status, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def notices(caplog, monkeypatch):
    """`notices.text` is what the toolkit told the user, outside the command line."""
    from grpo_recipes.common.system.errors import log

    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level("INFO", log.name)
    return caplog


@pytest.fixture
def whole_replies(monkeypatch):
    """A random model seldom ends its reply, and a teacher's reply that is cut off is left out. Here all count."""
    from grpo_recipes.common.teacher import Teacher

    replies = Teacher.replies
    monkeypatch.setattr(
        Teacher, "replies", lambda *a, **k: [replace(reply, truncated=False) for reply in replies(*a, **k)]
    )
