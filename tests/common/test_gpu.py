"""What differs on a GPU: kernels, bfloat16, and FSDP2 as Accelerate sets it up. Nothing is downloaded."""

import json
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
from grpo_recipes import recipes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("name", ["llama", "qwen3", "llava"])
def test_the_fast_gradient_equals_the_plain_one(models, name, dtype, tolerance):
    found = []
    for fast in (True, False):
        recipe = kit.make_recipe("expo", variant="grpo", fast=fast, dtype=dtype)
        policies = kit.load_policies(models(name), recipe.settings)
        assert policies.first.device.type == "cuda" and policies.first.shares == fast
        found.append(kit.recipe_gradient(recipe, policies, kit.rollouts(policies.first.chat))[1])
    kit.assert_close(*found, tolerance)


@pytest.mark.parametrize("method", recipes.names())
def test_every_recipe_trains_in_bfloat16(cli, models, method):
    config, model = kit.small_config(method)
    cli("train", method, "--config", config, "--model", models(model), "--out", "run", "--set", "engine=local")
    assert json.loads(Path("run/run.json").read_text())["hardware"]["gpu"]
    assert all(weight.isfinite().all() for weight in kit.weights("run/model").values())


@pytest.mark.parametrize("launcher", ["ddp", "fsdp2"])
def test_the_shipped_launch_configurations(models, tmp_path, launcher):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2"]
    launch += ["--config_file", Path(__file__).parents[2] / "configs" / f"{launcher}.yaml", "-m", "grpo_recipes.cli"]
    train = ["train", "expo", "--config", kit.small_config("expo")[0], "--model", models(), "--out", tmp_path / "run"]
    subprocess.run([*launch, *train, *kit.sets(engine="local", kl_weight=0.1)], check=True, timeout=600)
    assert not kit.same_weights(tmp_path / "run/model", models())
