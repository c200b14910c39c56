"""`make gpu-check` where it cannot do its work."""

import json
import re
from types import SimpleNamespace

import pytest
from grpo_recipes.benchmarks import gpu_check
from grpo_recipes.common.sampling.placement import GRAPHS_PASSED


def test_without_a_gpu_it_says_so_and_still_describes_the_machine(tmp_path):
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu_check.main(["--out", str(tmp_path / "check.json")])
    assert json.loads((tmp_path / "check.json").read_text())["hardware"]["gpu"] is None


def test_a_part_that_fails_or_overruns_is_reported():
    assert gpu_check.run(["-c", "raise SystemExit('out of memory')"], 60).strip() == "out of memory"
    assert "not finished" in gpu_check.run(["-c", "import time; time.sleep(60)"], 0.1)
    assert gpu_check.run(["-c", "pass"], 60) is None


def test_auto_goes_by_the_last_check_on_a_real_gpu():
    file = gpu_check.ROOT / "benchmarks/results/gpu-check.json"
    report = json.loads(file.read_text()) if file.exists() else None
    assert bool(report and report["hardware"]["gpu"] and not report["checks"]["graphs"]["failure"]) == GRAPHS_PASSED


def test_what_was_measured_is_kept_when_time_runs_out_and_resuming_adds_the_rest(tmp_path, monkeypatch):
    seconds, clock, calls = {"graphs": 2.0, "local": 10.0, "generate": 16.0, "continuous_batching": 12.0}, [0], []

    def timed(shape, sampler, steps, limit):
        clock[0] += 100
        calls.append((shape.lora_rank, sampler))
        return {"step": seconds[sampler], "failure": None}

    def slowly_built(name):
        clock[0] += 1000
        return name

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(gpu_check, "timed", timed)
    monkeypatch.setattr(gpu_check, "random_model", slowly_built)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    out = tmp_path / "check.json"
    for more, measured in ((["--seconds", "450"], 5), (["--resume"], 8)):
        with pytest.raises(SystemExit, match="0"):
            gpu_check.main(["--out", str(out), "--model", "m", "--only", "reasoning-lora", "sliding", *more])
        shapes = json.loads(out.read_text())["shapes"]
        assert len(set(calls)) == len(calls) == measured
        assert shapes["reasoning-lora"]["speedup"] == {"graphs": 6.0, "local": 1.2}
        assert bool(shapes["sliding"]["speedup"]) == (measured == 8)


def test_the_benchmarks_and_studies_import_whichever_way_the_package_is_installed():
    """They are not part of a wheel."""
    files = [file for folder in ("benchmarks", "studies") for file in (gpu_check.ROOT / folder).glob("*.py")]
    assert not [file for file in files if re.search(r"grpo_recipes\.(benchmarks|studies)", file.read_text())]
