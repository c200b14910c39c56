"""What the benchmark compares with, and how it counts tokens. No time is asserted here."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest
from grpo_recipes.common.samples import Prompt
from scripted_team import sandboxed


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # The benchmarks are not installed.


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the benchmark with each worker's answer given. Stock's step takes 40 s at 2 rows per pass, and ours 10."""
    from benchmarks import bench

    def start(only=("short",), trials=None, failure="", samplers=None, crashes=False):
        def run(job, python=None, limit=None, **given):
            start.jobs.append(given)
            if job == "stock.time_rollouts":
                seconds = (samplers or {}).get(given["mode"])
                return (dict.fromkeys(given["works"], seconds), "") if seconds else ({}, "Traceback\nno kernel")
            step = {"step": 40.0, "rollout": 9.0, "update": 30.0, "optimizer": 1.0}
            result = {"peak_gb": 1.0, "completion_tokens": bench.Shape(**given["work"]).written}
            if job == "ours.time_steps":
                sizes = {"flop": 1.0, "decoding_bytes": 1.0}
                seconds = 10.0 if given.get("onednn", True) else 16.0
                return result | {"steps": [dict.fromkeys(step, seconds)], "prompt_tokens": 107} | sizes, ""
            if crashes:
                return {}, failure
            return result | {"steps": [step]} | (trials or {} if given.get("trials") else {}), failure

        monkeypatch.setattr(bench, "run", run)
        monkeypatch.setattr(bench, "peak_flops", lambda bfloat16: 1e9)
        monkeypatch.setattr(bench, "peak_bandwidth", lambda: 1e9)
        bench.main(["--out", str(tmp_path / "out.json"), "--only", *only, "--vllm-python", __file__])
        return json.loads((tmp_path / "out.json").read_text())

    start.jobs = []
    return start


@pytest.mark.parametrize(("update", "rows", "speedup"), [(35.0, 2, 4.0), (20.0, 8, 3.0)])
def test_stock_counts_at_its_fastest_number_of_rows(bench, update, rows, speedup):
    entry = bench(trials={"update_by_rows": {"8": update}})["shapes"]["short"]
    assert (entry["speedup"], entry["stock_settings"]["micro_batch"]) == (speedup, rows)
    assert entry["stock_seconds_by_rows"] == {"2": 40.0, "8": 10.0 + update}


def test_more_rows_than_fit_are_left_out_with_a_notice(bench, capsys):
    entry = bench(failure="out of memory")["shapes"]["short"]
    assert entry["stock_seconds_by_rows"] == {"2": 40.0}
    assert entry["stock_failures"] == {"remaining trials": "out of memory"}
    assert "out of memory" in capsys.readouterr().err


def test_the_benchmark_stops_if_the_fewest_rows_fail(bench):
    with pytest.raises(SystemExit, match="out of memory"):
        bench(failure="out of memory", crashes=True)


def test_stock_at_its_best_takes_its_fastest_sampler_and_leaves_the_plain_column_alone(bench):
    report = bench(("short", "tied", "short-lora", "samplers"), samplers={"vllm": 3.0})
    for entry in (report["shapes"][name] for name in ("short", "tied")):
        assert (entry["stock_seconds"], entry["speedup"]) == (40.0, 4.0)
        assert (entry["stock_best_seconds"], entry["speedup_over_best"]) == (34.0, 3.4)
        assert entry["stock_best_sampler"] == "vllm"
        assert entry["stock_failures"] == {"continuous_batching": "no kernel"}
    assert report["shapes"]["short-lora"]["stock_rollouts"] == {"plain": 9.0}
    assert [job["pad_to_multiple_of"] for job in bench.jobs if "trials" in job] == [None] * 3


def test_the_floor_leaves_out_the_gradient_of_frozen_weights():
    from benchmarks.ours import Shape, arithmetic

    model = kit.network_of("llama", lora=True).base
    body = sum(p.numel() for name, p in model.named_parameters() if "lora" not in name and "embed" not in name)
    products = (10 + 2 * 3) * body + 2 * 3 * model.lm_head.weight.numel()
    floors = [arithmetic(Shape("", 10, 3, problems=1, group_size=2, lora_rank=rank), model, False) for rank in (0, 4)]
    assert floors == [8 * products, 6 * products]


def test_the_token_ratio_and_the_column_without_onednn_stand_beside_a_speed_up(bench):
    entry = bench(("short", "no-onednn"))["shapes"]["short"]
    assert (entry["speedup"], entry["speedup_without_onednn"]) == (4.0, 2.5)
    assert entry["token_ratio"] == round(8 * (107 + 64) / (107 + 8 * 64), 2)


def test_the_drop_in_is_timed_in_float32_where_bfloat16_is_emulated(bench, monkeypatch):
    for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(f"torch.cpu.{name}", lambda: False)
    assert bench(("drop-in",))["drop_in"]["dtype"] == "float32"
    assert [job["bf16"] for job in bench.jobs] == [False, False]


def test_growth_compares_ten_times_the_rows(bench):
    tokens = round((107 + 80 * 16) / (107 + 8 * 16), 2)
    assert bench(("scaling",))["growth"] == {"rows": 10, "seconds": 1, "peak_gb": 1, "distinct_tokens": tokens}


def test_the_page_and_the_readmes_range_come_from_the_result_file():
    from benchmarks import page

    assert page.PAGE.read_text(encoding="utf-8") == page.render(), "run python -m benchmarks.page"
    gains = [entry["speedup"] for entry in json.loads(page.RESULT.read_text(encoding="utf-8"))["shapes"].values()]
    readme = " ".join((page.HERE.parent / "README.md").read_text(encoding="utf-8").split())
    assert f"{min(gains):.1f} to {max(gains):.1f} times as fast" in readme


def test_the_trie_tells_policies_and_images_apart():
    from benchmarks.tokens import distinct_tokens

    text = Prompt((1, 2, 3))
    routes = [("a", text, [4, 5, 6]), ("a", text, [4, 7, 8]), ("a", Prompt((1, 2, 3, 4, 5)), [9, 9])]
    assert distinct_tokens(routes) == 3 + 3 + 1
    assert distinct_tokens([*routes, ("b", text, [4])]) == 7 + 3
    seen = [("a", Prompt((1, 0, 0, 2, 0, 0), (kit.noise(0), kit.noise(second))), [5]) for second in (1, 2)]
    assert distinct_tokens(seen, image_token=0) == 4 + 2 * 2


@pytest.mark.parametrize(
    "method", [pytest.param("atgrpo", marks=sandboxed), "brrm", "convrec", "expo", "spine", "trimpi"]
)
def test_a_recipe_s_step_forwards_each_distinct_token_about_once(method, tmp_path):
    from benchmarks.tokens import LIMIT, count_step

    counted = count_step(method, str(tmp_path), hidden=32, layers=1)
    assert counted["distinct_sampled"] > 500 and counted["distinct_trained"] > 500
    assert 1 <= counted["ratio"] <= LIMIT, counted  # Below 1, tokens went around the hook.


@pytest.mark.slow
def test_every_section_runs_on_small_models(models, tmp_path):
    from benchmarks import bench

    out = tmp_path / "out.json"
    bench.main(["--out", str(out), "--model", models(), "--only", "short", "agent", "samplers", "drop-in"])
    report = json.loads(out.read_text())
    for entry in report["shapes"].values():
        assert {"plain", "continuous_batching"} <= set(entry["stock_rollouts"])
    assert report["drop_in"]["ours_timed_steps"]


@pytest.mark.skipif(not shutil.which("llama-batched-bench"), reason="needs llama.cpp")
def test_llama_cpp_runs_a_model_of_the_shapes_size(models, monkeypatch):
    from benchmarks import llama_cpp

    reports, run = [], subprocess.run

    def recorded(*command, **options):
        done = run(*command, **options)
        reports.append(json.loads(done.stdout[done.stdout.index("{") :]))
        return done

    shape = llama_cpp.Shape(models(), 8, 4, group_size=2)
    monkeypatch.setattr(llama_cpp, "subprocess", SimpleNamespace(run=recorded))
    seconds = llama_cpp.time_rollout("llama-batched-bench", shape)
    assert [(report["pp"], report["tg"], report["pl"]) for report in reports] == [(8, 4, 2)] * len(llama_cpp.FLAGS)
    assert all(report["t"] > 0 for report in reports)
    assert seconds == {flags: round(report["t"], 2) for flags, report in zip(llama_cpp.FLAGS, reports, strict=True)}


def test_llama_cpp_is_given_the_shapes_work_and_its_total_time_is_read(models, monkeypatch, tmp_path):
    llama_cpp = pytest.importorskip("benchmarks.llama_cpp")
    program = tmp_path / "llama-batched-bench"
    program.write_text("""#!/bin/sh\necho "$@" >>"$0.log"\necho 'loading {"t_pp": 0.5, "t": 1.234}'\n""")
    program.chmod(0o755)
    monkeypatch.setattr(llama_cpp, "write_model", lambda config, file: None)
    seconds = llama_cpp.time_rollout(str(program), llama_cpp.Shape(models(), 8, 4, group_size=2))
    assert seconds == dict.fromkeys(llama_cpp.FLAGS, 1.23)
    for flags, call in zip(llama_cpp.FLAGS, Path(f"{program}.log").read_text().splitlines(), strict=True):
        assert f"-npp 8 -ntg 4 -npl 2 -pps -c 24 {flags} " in call
