"""Two CPU processes."""

import itertools
import json
import math
from pathlib import Path

import contract
import kit
import pytest
import torch
import two_processes
from accelerate import DistributedType, PartialState
from grpo_recipes import recipes
from grpo_recipes.common.system import world
from grpo_recipes.common.system.errors import UserError

SHARDED = Path(contract.__file__).with_name("sharded_cli.py")
WATCHED = Path(contract.__file__).with_name("watched_cli.py")


def test_replicated_and_sharded_gradients_equal_one_process(models, tmp_path):
    folders = {name: models(name) for name, _, _ in two_processes.CASES.values()}
    done = contract.launch(two_processes.__file__, tmp_path, *(f"{k}={v}" for k, v in folders.items()))
    assert done.returncode == 0, done.stderr[-4000:]
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    for case in two_processes.CASES:
        expected = two_processes.run(case, folders)
        for found in (result[case, sharded] for result in results for sharded in (False, True)):
            kit.assert_close(found[0], expected[0], 1e-3)
            kit.assert_close(found[1], expected[1], 1e-3)
    for result in results:
        assert result["timeout"] == world.TIMEOUT.total_seconds()
        assert result["shares"] == [(0, 0), (1, 1), (2, 0), (3, 1), (4, 0)]
        assert result["reference first"] > 0
        assert result["uneven"] == [0, 3, 2, 4]


@pytest.fixture
def train(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = kit.sets(problems=3, group_size=2, max_new_tokens=6, truncated_explanations="trim", eval__limit=5)
    return ("train", "expo", "--preset", "tiny", "--model", models(), "--steps", 3, *small)


def test_a_run_has_one_writer_and_scores_each_row_once(train):
    done = contract.launch(WATCHED, *train, "--out", "watched", *kit.sets(trl__save_steps=2, kl_weight=0.1))
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("parse_rate") == 1
    assert json.loads(Path("watched/run.json").read_text())["processes"] == 2
    assert [record["step"] for record in kit.read_jsonl("watched/metrics.jsonl")] == [1, 2, 3]
    lines = kit.read_jsonl("watched/evals/after.jsonl")
    assert [line["id"] for line in lines] == [row["id"] for row in kit.read_jsonl("watched/evals/rows.jsonl")]
    assert len({tuple(line["outputs"]) for line in lines}) == 5


def test_one_failure_stops_both(train):
    done = contract.launch(WATCHED, *train, "--out", "failing")
    assert done.returncode != 0
    assert "got the reward nan" in done.stderr
    assert json.loads(Path("failing/run.json").read_text())["status"] != "finished"


def test_adapters_and_whole_models_train_sharded_in_bfloat16_against_a_reference(train):
    both = (*train, *kit.sets(dtype="bfloat16", kl_weight=0.1, learning_rate=0.01))
    runs = (*both, *kit.sets(lora_rank=2), "--out", "adapter", "--and", *both, "--out", "whole")
    done = contract.launch(SHARDED, *runs)
    assert done.returncode == 0, done.stderr[-4000:]
    for run in ("adapter", "whole"):
        first, *_, last = contract.history(run)
        assert first["grad_norm"] > 0
        assert first["loss/kl"] < 1e-6 < last["loss/kl"]
    assert done.stderr.count("Sharded in torch.bfloat16") == 4


def test_one_process_under_a_launcher_is_not_taken_for_several(monkeypatch):
    monkeypatch.setattr(PartialState, "_shared_state", {})
    for name, value in {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    world.start()
    assert PartialState().distributed_type == DistributedType.NO
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("name", ["ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_PARALLELISM_CONFIG"])
def test_unsupported_launchers_are_refused(monkeypatch, name):
    monkeypatch.setenv(name, "true")
    with pytest.raises(UserError, match="not supported"):
        world.start()


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_accelerate_reads_the_shipped_configurations(name):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(Path(__file__).parents[3] / "configs" / f"{name}.yaml"))
    assert config.distributed_type.value == {"ddp": "MULTI_GPU", "fsdp2": "FSDP"}[name]


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_every_recipe_runs_on_two_processes(models, tmp_path, sharded):
    """Sharded, each has adapters and a KL term in bfloat16, where FSDP is the most particular."""
    adapters = kit.sets(dtype="bfloat16", lora_rank=2, kl_weight=0.1, trl__gradient_checkpointing=True)
    commands = []
    for method in recipes.names():
        config, model = kit.small_config(method)
        train = ("train", method, "--config", config, "--model", models(model), "--out", tmp_path / method)
        commands.append((*train, *adapters, "--and") if sharded else ("-m", "grpo_recipes.cli", *train))
    for command in [(SHARDED, *itertools.chain(*commands))] if sharded else commands:
        done = contract.launch(*command, timeout=1200)
        assert done.returncode == 0, done.stderr[-4000:]
        assert ("Sharded in" in done.stderr) == sharded
    for name in recipes.names():
        record = json.loads((tmp_path / name / "run.json").read_text())
        assert (record["status"], record["processes"]) == ("finished", 2)


@pytest.mark.slow
def test_sharded_runs_resume_and_train_on_preferences(train):
    train += (*kit.sets(dtype="bfloat16", kl_weight=0.1, problems=4, trl__lr_scheduler_type="constant"),)
    commands = []
    for rank in (0, 2):
        command = (*train, *kit.sets(lora_rank=rank, learning_rate=0.01))
        commands += [
            *command,
            "--out",
            f"whole-{rank}",
            "--and",
            *command,
            "--out",
            f"parts-{rank}",
            "--steps",
            2,
            "--and",
        ]
        commands += [*command, "--out", f"parts-{rank}", "--resume", "--and"]
        commands += [*command, "--out", f"dpo-{rank}", "--variant", "dpo-offline", "--and"]
    done = contract.launch(SHARDED, *commands, timeout=900)
    assert done.returncode == 0, done.stderr[-8000:]
    assert done.stderr.count("after step 2") == 2
    for rank in (0, 2):
        assert kit.same_weights(f"whole-{rank}/model", f"parts-{rank}/model")
        first = contract.history(f"dpo-{rank}")[0]
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-3) and first["grad_norm"] > 0
