"""What a dry run refuses, and what it expects of memory."""

import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import kit
import pytest
import torch
import transformers as tf
import yaml
from grpo_recipes.common.sampling.memory.budget import USABLE, Budget
from grpo_recipes.common.sampling.memory.machine import GB, Machine, detect
from grpo_recipes.common.sampling.memory.shapes import PUBLISHED, shape_of
from grpo_recipes.common.settings import Hardware
from grpo_recipes.common.training.plan import FEW_ROWS, active_stages, check_processes, memory_summary

DRY = ("train", "expo", "--preset", "tiny", "--dry-run")


def said(result):
    return " ".join(result.err.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "./nowhere"), "no such folder"),
        (("--model", "nowhere"), "no such folder"),
        (("--model", "here/typo"), "no such folder"),
        (("--model", "here"), "no config.json"),
        (kit.sets(report_to="wanbd"), "report_to"),
        (kit.sets(trl__optim="adamw_fast"), "no optimiser 'adamw_fast'"),
        (kit.sets(trl__optim="galore_adamw"), "cannot be built"),
        (kit.sets(trl__optim_args="fast"), "NAME=VALUE"),
        (kit.sets(trl__lr_scheduler_type="cosine_with_min_lr"), "needs min_lr"),
        (kit.sets(trl__lr_scheduler_type="cosine", trl__lr_scheduler_kwargs="{floor: 1}"), "floor"),
        (kit.sets(max_prompt_tokens=5), "prompts over 5 tokens"),
        (kit.sets(lora_experts=True), "engine=local"),
        (kit.sets(hardware="{gpu_gb: 80, gpus: 512}"), "below the 512 processes"),
        (kit.sets(quantize="4bit", lora_rank=0), "also set lora_rank"),
        (kit.sets(quantize="4bit", lora_rank=2, trl__vllm_mode="server"), "engine=local"),
        (kit.sets(quantize="4bit", lora_rank=2, hardware="{gpu_gb: 80, gpus: 2, sharded: true}"), "not sharded"),
        (kit.sets(rollout_lag=1), "needs a vLLM server"),
        (kit.sets(rollout_lag=1, trl="{vllm_mode: server, vllm_importance_sampling_correction: false}"), "stale"),
        (kit.sets(hardware__gpus=2), "hardware.gpu_gb"),
        *([] if find_spec("vllm") else [(kit.sets(engine="vllm"), "'vllm' extra")]),
    ],
)
def test_a_dry_run_refuses_what_would_stop_the_run(cli, flags, message):
    Path("here").mkdir()
    assert message in said(cli(*DRY, *flags, code=2))


def test_other_optimisers_and_schedules_pass(cli):
    cli(
        *DRY,
        *kit.sets(trl__optim="adafactor", trl__lr_scheduler_type="cosine_with_min_lr"),
        "--set",
        "trl.lr_scheduler_kwargs.min_lr=1e-7",
    )


@pytest.mark.parametrize(
    ("setting", "message"), [("list_length=5000", "too few"), ("sft.schedule=cosine_with_min_lr", "no min_lr")]
)
def test_a_dry_run_checks_the_recipe_and_its_earlier_stages(cli, setting, message):
    assert message in said(cli("train", "convrec", "--preset", "tiny", "--dry-run", "--set", setting, code=2))


def test_a_real_run_is_refused_before_it_makes_a_folder(cli):
    cli("train", "convrec", "--preset", "tiny", "--out", "run", *kit.sets(trl__optim="adamw_fast"), code=2)
    assert not Path("run").exists()


def test_one_long_prompt_is_found_with_the_models_own_tokenizer(cli, models):
    rows = [{"question": f"What is {n} + 1? " + "zq " * 400 * (n == 7), "answer": str(n + 1)} for n in range(20)]
    flags = ("--model", models(), "--data", kit.write_jsonl("rows.jsonl", rows), *kit.sets(max_prompt_tokens=800))
    assert "over 800 tokens: id 8" in said(cli(*DRY, *flags, code=2))
    assert "skipped" in said(cli(*DRY, *flags, *kit.sets(bad_rows="skip")))


def test_an_unreachable_hub_or_server_is_a_notice(cli):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server = kit.sets(
            trl__vllm_mode="server", trl__vllm_server_base_url=f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
        result = cli(*DRY, "--model", "owner/model", *server)
        assert "Hub did not serve" in said(result) and "No vLLM server answers" in said(result)
        assert yaml.safe_load(result.out)["plan"]["memory_gb"] == "unknown"
        assert "sync_folder" in said(cli(*DRY, *server, *kit.sets(sync_folder="nowhere"), code=2))
        refusal = cli(*DRY[:-1], *server, *kit.sets(trl__vllm_server_timeout=0.01), code=2)
    assert "--logprobs-mode processed_logprobs" in said(refusal)


def test_the_estimate_has_parts_and_says_what_to_change(cli):
    result = cli(*DRY, "--model", "Qwen/Qwen3-8B", *kit.sets(hardware__gpu_gb=24, lora_rank=0))
    plan = yaml.safe_load(result.out)["plan"]
    assert plan["memory_gb"] == pytest.approx(sum(plan["memory_parts"].values()), abs=0.1)
    assert plan["memory_parts"]["optimiser"] == pytest.approx(8 * 8.19e9 / GB, rel=0.01)
    assert all(words in said(result) for words in ("does not fit", "lora_rank=16", "fsdp2.yaml", "sleep_mode"))


def test_a_7b_model_fits_16_gb_in_4_bits_and_is_told_so(cli):
    dry = ("train", "grpo", "--preset", "gpu", "--model", "Qwen/Qwen2.5-7B-Instruct", "--dry-run")
    dry += (*kit.sets(hardware__gpu_gb=16),)
    assert "set quantize=4bit" in said(cli(*dry))
    result = cli(*dry, *kit.sets(quantize="4bit"))
    plan = yaml.safe_load(result.out)["plan"]
    assert plan["memory_gb"] < 16 * USABLE and "does not fit" not in said(result)


def test_a_gpu_that_torch_cannot_use_is_not_planned_for(cli, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 24576\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli(*DRY)
    assert "CPU" in yaml.safe_load(result.out)["plan"]["memory_for"] and "cannot use it" in said(result)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert detect(Hardware()) == Machine(24 * GB, True)


def test_a_share_that_cannot_hold_the_weights_is_refused(cli):
    flags = kit.sets(hardware__gpu_gb=80, trl__vllm_gpu_memory_utilization=0.3)
    assert "24.0 GB" in said(cli(*DRY, "--model", "Qwen/Qwen3-14B", *flags, code=2))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "llava"])
def test_a_shape_counts_the_models_parameters(kind):
    config = tf.AutoConfig.for_model(kind)
    with torch.device("meta"):
        model = (tf.AutoModelForImageTextToText if kind == "llava" else tf.AutoModelForCausalLM).from_config(config)
    assert shape_of(config.to_dict()).parameters == pytest.approx(model.num_parameters(), rel=0.03)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        *{"Qwen2.5-0.5B-Instruct": 0.494, "Qwen2.5-1.5B-Instruct": 1.54, "Qwen2.5-3B-Instruct": 3.09}.items(),
        *{"Qwen2.5-7B-Instruct": 7.62, "Qwen2.5-VL-3B-Instruct": 3.75, "Qwen2.5-VL-7B-Instruct": 8.29}.items(),
        *{"Qwen3-1.7B": 1.72, "Qwen3-4B-Instruct-2507": 4.02, "Qwen3-8B": 8.19, "Qwen3-14B": 14.77}.items(),
    ],
)
def test_the_presets_shapes_give_their_published_sizes(model, billions):
    assert PUBLISHED[f"Qwen/{model}"].parameters == pytest.approx(billions * 1e9, rel=0.005)


def documented_hardware():
    """The rows of the table in docs/gpus.md."""
    text = (Path(__file__).parents[3] / "docs" / "gpus.md").read_text()
    row = r"^\| `(\w+)` \| `([\w-]+)` \| (\S+) \| (\d+) × (\d+) GB(, FSDP2)?[^|]* \| (\d+) \|$"
    return [
        (method, preset, model, Machine(int(gb) * GB, True, int(gpus), bool(sharded)), int(estimate))
        for method, preset, model, gpus, gb, sharded, estimate in re.findall(row, text, re.MULTILINE)
    ]


def test_the_table_of_hardware_has_every_preset():
    files = [
        *Path(__file__).parents[3].glob("recipes/*/presets/*"),
        *Path(__file__).parents[3].glob("common/*/presets/*"),
    ]
    presets = {(file.parents[1].name, file.stem) for file in files if file.stem.startswith(("gpu", "paper"))}
    expected = {(*preset, kit.make_recipe(*preset).settings.model) for preset in presets}
    assert expected <= {row[:3] for row in documented_hardware()}


@pytest.mark.parametrize(("method", "preset", "model", "machine", "documented"), documented_hardware())
def test_every_preset_fits_the_hardware_that_the_docs_name(method, preset, model, machine, documented):
    recipe = kit.make_recipe(method, preset)
    stages = active_stages(recipe, [])
    check_processes(recipe, stages, machine.processes, machine.sharded)
    budget = Budget(recipe.workload(), PUBLISHED[model], machine, recipe.settings.max_prompt_tokens, bfloat16=True)
    assert memory_summary(budget, stages, "colocate")["memory_gb"] <= 0.95 * machine.memory / GB
    assert budget.vllm() >= budget.vllm_for(3)
    assert preset != "gpu" or budget.vllm_rows()[0] >= FEW_ROWS
    assert memory_summary(budget, stages, "server")["memory_gb"] == pytest.approx(documented, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [16, 0])
def test_the_estimate_is_within_a_quarter_of_a_cpus_peak(tmp_path, lora_rank):
    command = [sys.executable, "-m", "grpo_recipes.cli", "train", "expo", "--preset", "demo", "--steps", "2"]
    command += [*kit.sets(lora_rank=lora_rank, eval__limit=4), "--out", str(tmp_path / "run")]
    cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    estimate = yaml.safe_load(subprocess.check_output([*command, "--dry-run"], env=cpu))["plan"]["memory_gb"]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, cpu), 0)
    assert status == 0
    print(f"estimated {estimate}, measured {usage.ru_maxrss * 1024 / GB:.2f}")
    assert estimate == pytest.approx(usage.ru_maxrss * 1024 / GB, rel=0.25)
