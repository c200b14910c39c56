"""Two CPU processes."""

import json
from pathlib import Path

import contract
import kit
import pytest
import torch
import two_processes
from grpo_recipes import recipes
from grpo_recipes.common import world
from grpo_recipes.common.errors import UserError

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


@pytest.fixture
def train(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = kit.sets(problems=3, group_size=2, max_new_tokens=4, truncated_explanations="trim", eval__limit=5)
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


@pytest.mark.parametrize("name", ["ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_PARALLELISM_CONFIG"])
def test_unsupported_launchers_are_refused(monkeypatch, name):
    monkeypatch.setenv(name, "true")
    with pytest.raises(UserError, match="not supported"):
        world.start()


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_accelerate_reads_the_shipped_configurations(name):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(Path(__file__).parents[2] / "configs" / f"{name}.yaml"))
    assert config.distributed_type.value == {"ddp": "MULTI_GPU", "fsdp2": "FSDP"}[name]


@pytest.mark.slow
@pytest.mark.parametrize("method", recipes.names())
def test_every_recipe_runs_on_two_processes(models, tmp_path, method):
    config, model = kit.small_config(method)
    train = ("train", method, "--config", config, "--model", models(model), "--out", tmp_path / "run")
    done = contract.launch("-m", "grpo_recipes.cli", *train)
    assert done.returncode == 0, done.stderr[-4000:]
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["status"], record["processes"]) == ("finished", 2)
