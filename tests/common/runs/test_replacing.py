"""A run deletes only what it wrote, and only once its replacement stands. What it stands on stays."""

import errno
import json
import os
import shutil
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.training import reinforce
from grpo_recipes.recipes.expo import ExPO

LORA = kit.sets(lora_rank=2, learning_rate=0.02)
RESUME = ("train", "expo", "--out", "run", "--resume")


@pytest.fixture
def train(cli, models):
    return ("train", "expo", *contract.small_flags(models()), "--steps", 1)


def files(folder):
    found = (Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names)
    return {file: file.read_bytes() for file in found if file.name != ".lock"}


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"my {name}")
    return {Path(name): Path(name).read_bytes() for name in names}


@pytest.mark.parametrize("record", ['{"status": "finished", "method": "sgd"}', "[1]", "not json"])
def test_another_programs_run_json_is_not_a_run(cli, train, record):
    plant("own/code/main.py", "own/model/config.json", "own/config.yaml")
    Path("own/run.json").write_text(record)
    before = files("own")
    for mode in ((), ("--overwrite",), ("--resume",)):
        err = cli(*train, "--out", "own", *mode, code=2).err
        assert "not a run" in err and "--overwrite" not in err
    assert files("own") == before


def test_the_users_files_in_a_run_outlast_extending_and_replacing(cli, train):
    cli(*train, *LORA, "--validation-data", "builtin:holdout", "--out", "run")
    cli("export", "run", "--out", "merged")
    shutil.move("merged", "run/model/merged")
    user_files = files("run/model/merged") | plant(
        *("run/model/README.md", "run/best/README.md", "run/evals/mine.jsonl", "run/code/mine.py", "run/notes.md"),
        *("run/rollouts/step-one.jsonl", "run/stages/rl/state/notes.txt", "run/checkpoints/rl/checkpoint-1-keep/a"),
    )
    for words in ((*RESUME, "--steps", 2), (*train, "--out", "run", "--overwrite")):
        cli(*words)
        assert user_files.items() <= files("run").items()
    assert contract.not_saved("run") == user_files.keys()
    assert "inside the run" in cli(*train, "--out", "run/stages/next", code=2).err
    assert not Path("run/model/adapter_config.json").exists()
    assert "no best checkpoint" in cli("eval", "expo", "--run", "run", "--checkpoint", "best", code=2).err
    contract.check_run_folder(cli, "expo", "run")


def test_a_replacement_that_fails_leaves_the_run_as_it_was(cli, train, models, monkeypatch):
    cli(*train, "--out", "run")
    before, again = files("run"), (*train, "--out", "run", "--overwrite")
    shutil.copytree(models(), "misfit")
    config = json.loads(Path("misfit/config.json").read_text())
    Path("misfit/config.json").write_text(json.dumps(config | {"intermediate_size": 7}))
    cli(*again, "--model", "misfit", code=2)
    assert files("run") == before

    monkeypatch.setattr(ExPO, "reward", lambda *_: float("nan"))
    err = cli(*again, code=1).err
    assert files("run") == before and "earlier run again" in err and "--resume" not in err

    monkeypatch.setattr(RunFolder, "close", lambda self, status: self._lock.release())  # `kill -9` closes nothing.
    cli(*again, code=1)
    cli("export", "run", "--out", "exported")
    assert files("run") == before


def test_an_adapters_base_is_not_replaced_by_a_run_from_that_adapter(cli, train):
    cli(*train, "--out", "run")
    cli(*train, *LORA, "--model", "run", "--out", "child")
    shutil.copytree("child/model", "adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(Path("run/model").resolve())
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    assert "would delete" in cli(*train, "--model", "adapter", "--out", "run", "--overwrite", code=2).err


def test_checkpoints_may_be_a_link_to_another_disk(cli, train, monkeypatch):
    def elsewhere(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(Path, "hardlink_to", elsewhere)
    cli(*train, *LORA, "--out", "parent")
    Path("run").mkdir()
    Path("far/scratch").mkdir(parents=True)
    Path("run/checkpoints").symlink_to(Path("far/scratch").resolve())
    words = (*train, *LORA, "--model", "parent", "--out", "run", "--steps", 2, "--set", "trl.save_steps=1")
    with contract.killed_at("rl", 2):
        cli(*words)
    user_files = plant("far/scratch/other.txt")
    cli("eval", "expo", "--run", "run", "--checkpoint", 1)
    assert "Resuming" not in cli(*words, "--overwrite").err
    assert "after step 2" in cli(*RESUME, "--steps", 3).err
    assert Path("run/checkpoints").is_symlink() and files("far") == user_files


def test_a_child_keeps_its_start(cli, train):
    cli(*train, "--out", "run")
    cli(*train, *LORA, "--model", "run", "--out", "child")
    kept = Path("child/stages/start/model/model.safetensors")
    assert kept.samefile("run/model/model.safetensors")
    cli("export", "child", "--out", "first")
    cli(*RESUME, "--steps", 2)
    cli(*train, "--out", "run", "--overwrite", "--seed", 1)
    cli("export", "child", "--out", "second")
    assert kit.same_weights("first", "second")
    assert "after step 1" in cli("train", "expo", "--out", "child", "--resume", "--steps", 2).err
    kept.write_bytes(Path("run/model/model.safetensors").read_bytes())
    assert "has changed since" in cli("eval", "expo", "--run", "child", code=2).err


def test_best_never_comes_from_a_discarded_step(cli, train, monkeypatch):
    evaluate, scores = reinforce._Evaluations._evaluate, {1: 0.1, 2: 0.5, 3: 0.9, 4: 0.2}

    def scripted(self, problems, model):
        found = evaluate(self, problems, model)
        headline = found.metrics[found.recipe.headline]
        object.__setattr__(headline, "value", scores.get(self.trainer.state.global_step, 0))
        return found

    monkeypatch.setattr(reinforce._Evaluations, "_evaluate", scripted)
    often = kit.sets(eval__every=1, trl__save_steps=2, trl__lr_scheduler_type="constant")
    words = (*train, "--validation-data", "builtin:holdout", *often)
    with contract.killed_at("rl", 4):
        cli(*words, "--steps", 4, "--out", "run")
    scores[3] = 0.3
    cli(*RESUME, "--set", "learning_rate=0.002")
    assert json.loads(Path("run/best/validation.json").read_text())["checkpoint"]["step"] == 2
    cli(*words, "--steps", 2, "--out", "short")
    assert kit.same_weights("run/best", "short/model") and not list(Path("run/stages/rl").glob("best-*"))


@pytest.mark.parametrize("compared", ["start", "helper", "files"])
def test_compare_pools_only_what_belongs_together(cli, models, compared):
    shutil.copytree(models(), "base")
    Path("helper.py").write_text("SCALE = 1\n")
    Path("own.py").write_text(
        "import helper\ndef f(completions):\n    return [helper.SCALE * len(c) for c in completions]\n"
    )
    data = ("--data", kit.write_jsonl("rows.jsonl", contract.ROWS), "--reward", "own.py:f", "--model", "base")
    words = (
        "compare",
        "grpo",
        *data,
        *kit.sets(problems=2, group_size=2, max_new_tokens=4),
        "--steps",
        1,
        "--out",
        "c",
    )
    if compared == "files":
        user_files = plant("c/compare.md")
        assert "--overwrite" in cli(*words, code=2).err and files("c") == user_files
        cli(*words, "--seeds", 1, "--overwrite")
        cli("report", "c")
        cli(*words, "--seeds", 1)
        return
    cli(*words, "--seeds", 1)
    if compared == "start":
        shutil.copytree(models("qwen2"), "base", dirs_exist_ok=True)
    else:
        Path("helper.py").write_text("SCALE = 100\n")
    err = cli(*words, "--seeds", 2, code=2).err
    assert {"start": "starting weights", "helper": "helper.py"}[compared] in err and not list(Path("c").rglob("seed-1"))


def test_a_run_inside_its_data_folder_resumes(cli, models):
    Path("d").mkdir()
    flags = (*contract.small_flags(models(), "d/rows.jsonl"), "--steps", 1)
    words = ("train", "expo", *(str(word).removesuffix("/rows.jsonl") for word in flags), "--out", "d/run")
    cli(*words)
    assert "after step 1" in cli(*words, "--resume", "--steps", 2).err
    assert "read back" in cli("train", "expo", "--data", "d/**/*.jsonl", "--out", "d/other", code=2).err
