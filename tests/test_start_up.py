"""What a command does before its first token."""

import gc
import subprocess
import sys

import kit
import pytest
from grpo_recipes.common.sampling import policies, probe_cache
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.imports import importing_libraries
from grpo_recipes.common.weights.loading import load_chat

UNUSED_BY_EVAL = ("trl", "peft", "datasets", "math_verify", "transformers.trainer", "uvicorn", "openai", "mcp")
"""transformers' models themselves import sympy, FSDP and, if it is installed, scikit-learn with SciPy."""


def test_eval_imports_no_library_that_it_does_not_use(models, tmp_path):
    rows = kit.write_jsonl(tmp_path / "rows.jsonl", [{"question": "Add 2 and 3.", "answer": "5"}])
    script = (
        "import gc, sys\nfrom grpo_recipes.cli import main\nmain()\n"
        f"assert not (found := set({UNUSED_BY_EVAL}) & set(sys.modules)), found\n"
        "assert gc.isenabled() and gc.get_freeze_count() > 100_000"
    )
    words = ["eval", "grpo", "--model", models(), "--data", rows, "--set", "max_new_tokens=8"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "accuracy" in done.stdout


def test_a_program_that_calls_the_api_keeps_its_collector_as_it_was():
    frozen = gc.get_freeze_count()
    with pytest.raises(ImportError), importing_libraries():
        raise ImportError
    assert gc.isenabled() and gc.get_freeze_count() == frozen


@pytest.fixture
def probes(models, monkeypatch, tmp_path):
    """`probes(name)` loads a model, and returns how often it was probed and whether it takes the tree."""
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(probe_cache, "FEWEST_WEIGHTS", 0)
    probed, probe = [], policies.enable_sharing
    monkeypatch.setattr(policies, "enable_sharing", lambda *a, **k: probed.append(probe(*a, **k)))

    def load(name="llama", training=False, **changes):
        probed.clear()
        chat = load_chat(models(name), settings := Settings(**changes))
        network = policies.Policies.load(models(name), chat, settings, {"default": True}, training).first
        return len(probed), network.shares

    return load


def test_a_model_that_has_passed_is_not_probed_again(probes, monkeypatch):
    for case in ({}, {"name": "qwen2"}, {"name": "llava"}, {"dtype": "bfloat16"}, {"training": True, "lora_rank": 2}):
        assert [probes(**case), probes(**case)] == [(1, True), (0, True)], case
    monkeypatch.setattr(probe_cache, "_our_code", lambda: ["edited"])
    assert probes() == (1, True)


def test_a_failed_probe_is_not_remembered(probes, monkeypatch):
    monkeypatch.setattr("grpo_recipes.common.sampling.probe._numeric_reason", lambda *_: "it differs")
    assert [probes(), probes()] == [(1, False)] * 2


def test_a_cache_that_cannot_be_written_only_costs_the_probe(probes, tmp_path):
    (tmp_path / "cache").touch()
    assert [probes(), probes()] == [(1, True)] * 2
