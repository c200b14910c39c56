"""Two processes over NCCL, as the shipped configurations launch them. With one GPU, they share it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import contract
import kit
import pytest
import torch
from grpo_recipes import recipes
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.weights.loading import load_model

pytestmark = pytest.mark.gpu
CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture
def launch(models, tmp_path):
    def run(launcher, method, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = Path(contract.__file__).with_name("shared_gpu_cli.py")
        command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / f"{launcher}.yaml"]
        command += ["--num_processes", 2, "--main_process_port", port]
        command += ["-m", "grpo_recipes.cli"] if torch.cuda.device_count() > 1 else [shared]
        config, model = kit.small_config(method)
        command += ["train", method, "--config", config, "--model", models(model), "--out", tmp_path / launcher]
        command += [*kit.sets(engine="local"), *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr[-12000:]
        record = json.loads((tmp_path / launcher / "run.json").read_text())
        assert (record["status"], record["processes"]) == ("finished", 2)
        return tmp_path / launcher

    return run


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_sharded_and_replicated_runs_agree(launch, lora_rank):
    settings = kit.sets(kl_weight=0.1, lora_rank=lora_rank)
    replicated, sharded = (launch(launcher, "expo", *settings) for launcher in ("ddp", "fsdp2"))
    first, second = (contract.history(run)[0] for run in (replicated, sharded))
    assert first["grad_norm"] > 0
    for name in ("loss", "grad_norm"):
        assert second[name] == pytest.approx(first[name], rel=0.05)
    # Tied weights are listed once, and load as tied only if training kept them equal.
    loaded = (load_model(str(run / "model"), Settings(model="unused")) for run in (replicated, sharded))
    expected, actual = ({name: weight.shape for name, weight in model.named_parameters()} for model in loaded)
    assert actual == expected


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_sharded_run_resumes(launch, models, tmp_path, lora_rank):
    settings = kit.sets(lora_rank=lora_rank, learning_rate=1e-2)
    whole = kit.weights(launch("fsdp2", "expo", *settings, "--steps", 3) / "model")
    launch("fsdp2", "expo", *settings, "--steps", 2, "--overwrite")
    resumed = kit.weights(launch("fsdp2", "expo", *settings, "--steps", 3, "--resume") / "model")
    kit.assert_close(*(torch.cat([w[name].flatten() for name in whole]) for w in (resumed, whole)), 2e-3)


@pytest.mark.parametrize("method", [name for name in recipes.names() if name != "expo"])
def test_every_recipe_trains_sharded(launch, method):
    run = launch("fsdp2", method, *kit.sets(trl__gradient_checkpointing=True))
    assert any(record["grad_norm"] > 0 for record in contract.history(run))
    assert all(weight.isfinite().all() for weight in kit.weights(run / "model").values())
