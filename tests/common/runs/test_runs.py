"""Whole runs through the command line: folders, resuming, faults and export."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import contract
import kit
import pytest
import torch
from filelock import FileLock
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.training import checkpoints
from grpo_recipes.common.weights.loading import load_chat
from grpo_recipes.recipes.expo import ExPO
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM


@pytest.fixture
def train(models, tmp_path):
    return ("train", "expo", *contract.small_flags(models(), tmp_path / "rows.jsonl"), "--steps", 4)


def test_a_run_folder_explains_itself(cli, train):
    result = cli(*train, "--out", "run", *kit.sets(eval__every=2))
    assert "before" in result.out and "grpo-recipes eval expo --run run" in result.err
    assert all(word in result.err for word in ("step 4/4", "left", "reward", "tied", "truncated", "length", "entropy"))
    record = json.loads(Path("run/run.json").read_text())
    assert (record["format_version"], record["status"], record["seed"]) == (3, "finished", 0)
    assert record["versions"]["trl"] and record["data_hash"] and record["hardware"]["cores"]
    assert ["eval/pass@1" in line for line in kit.read_jsonl("run/metrics.jsonl")] == [False, True, False, True]
    assert set(json.loads(Path("run/evals/before.json").read_text())) == {
        *("method", "model", "n", "settings", "headline", "metrics", "amounts")
    }
    contract.check_run_folder(cli, "expo", "run")
    cli("train", "expo", "--config", "run/config.yaml", "--out", "replay")
    contract.assert_same_run("run", "replay")
    cli(*train, "--out", "other", "--seed", 1)
    assert not kit.same_weights("run/model", "other/model")


@pytest.mark.parametrize(
    "extra",
    [
        kit.sets(kl_weight=0.1, updates_per_rollout=2, refresh_every=0),
        kit.sets(kl_weight=0.1, lora_rank=2, refresh_every=3),
        ("--variant", "dpo-online", *kit.sets(dpo__rounds=2, lora_rank=2)),
    ],
    ids=["full", "lora", "dpo"],
)
def test_resuming_equals_an_unbroken_run(cli, train, extra):
    contract.check_resume(cli, *train, *extra)


def test_sigterm_saves_and_kill_9_loses_nothing(cli, train):
    command = [*map(str, train), "--steps", "60", "--set", "trl.save_steps=7"]
    cli(*command, "--out", "whole")
    for number, steps in ((signal.SIGTERM, 2), (signal.SIGKILL, 20)):
        arguments = [sys.executable, "-m", "grpo_recipes.cli", *command, "--out", "broken", "--resume"]
        process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        log = Path("broken/metrics.jsonl")
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= steps):
            time.sleep(0.005)
        process.send_signal(number)
        err = process.communicate()[1]
        if number == signal.SIGTERM:
            assert process.returncode == 143 and "grpo-recipes train expo --out broken --resume" in err
            assert "warn" not in err.replace("Warning: Saving", "").lower()
            saved = checkpoints.whole_checkpoints(Path("broken/checkpoints/rl"))[-1]
            assert checkpoints.step_of(saved) == len(kit.read_jsonl(log))
    cli("train", "expo", "--out", "broken", "--resume")
    contract.assert_same_run("whole", "broken")


def test_a_full_disk_leaves_the_last_good_checkpoint(cli, train, monkeypatch):
    def full(folder):
        if folder.name == "checkpoint-3":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "sync_folder", full)
        result = cli(*train, "--out", "run", *kit.sets(trl__save_steps=1, trl__save_total_limit=1), code=1)
    assert "disk is full" in result.err and "--resume" in result.err
    assert [path.name for path in Path("run/checkpoints/rl").iterdir()] == ["checkpoint-2"]
    assert "after step 2" in cli("train", "expo", "--out", "run", "--resume").err


def test_earlier_work_is_protected(cli, train):
    cli(*train, "--out", "run")
    before = Path("run/metrics.jsonl").read_text()
    assert "--overwrite" in cli(*train, "--out", "run", code=2).err
    assert (
        "learning_rate (0.0003 → 0.1)"
        in cli(*train, "--out", "run", "--resume", "--set", "learning_rate=0.1", code=2).err
    )
    with FileLock("run/.lock"):
        assert "Another process" in cli(*train, "--out", "run", "--overwrite", code=2).err
    assert "which this run reads" in cli(*train, "--model", "run", "--out", "run", "--overwrite", code=2).err
    assert "not a run" in cli(*train, "--out", ".", "--overwrite", code=2).err
    cli(*train, "--out", "run", "--resume", "--set", "pack_tokens=99")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Add", "Sum"))
    assert "the data in" in cli(*train, "--out", "run", "--resume", code=2).err
    assert Path("run/metrics.jsonl").read_text() == before
    cli(*train, "--out", "run", "--overwrite", "--steps", 1)
    assert len(kit.read_jsonl("run/metrics.jsonl")) == 1


def test_faults_get_a_message_with_the_fix(cli, train, monkeypatch):
    assert "Cannot load the model 'nobody/nothing'" in cli(*train, "--model", "nobody/nothing", code=2).err
    assert "id 1 (" in cli(*train, "--set", "max_prompt_tokens=5", code=2).err
    assert "report_to" in cli(*train, "--set", "report_to=nowhere", code=2).err
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert f"{Path(__file__).parents[3]}[vllm]" in cli(*train, "--set", "engine=vllm", code=2).err
    assert not Path("runs").exists()

    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(ExPO, "reward", exhausted)
    assert "Lower pack_tokens" in cli(*train, code=1).err
    monkeypatch.setattr(ExPO, "reward", lambda *_: float("nan"))
    assert "got the reward nan" in cli(*train, code=1).err


def test_trackers_get_the_real_settings_the_metrics_and_both_scores(cli, train, monkeypatch):
    from transformers import TrainerCallback
    from transformers.integrations import integration_utils

    events = []

    class Tracker(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            events.append(json.loads(args.to_json_string()) | {"generations": args.num_generations})

        def on_log(self, args, state, control, logs, **kwargs):
            events.append(integration_utils.rewrite_logs(logs))

        def on_train_end(self, args, state, control, **kwargs):
            events.append({})

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    cli(*train, *kit.sets(report_to="tensorboard", group_size=3))
    settings, before, *_, after, end = events
    assert (settings["group_size"], settings["generations"], settings["trl.max_grad_norm"]) == (3, 3, 1)
    assert sum("train/reward" in logs for logs in events) == 4
    assert "eval/before/pass@1" in before and "eval/after/pass@1" in after and end == {}


def test_warnings_reach_the_summary_and_the_report(cli, train, monkeypatch):
    monkeypatch.setattr(ExPO, "review", lambda self, metrics: "<b>Every group is tied.")
    result = cli(*train, "--out", "run", "--steps", 1)
    assert any("Every group is tied" in warning for warning in contract.record("run")["warnings"])
    assert "Every group is tied" in result.err.rpartition("evaluating")[2]
    assert "&lt;b&gt;Every group is tied" in Path("run/report.html").read_text()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_export_reproduces_the_trained_logits(cli, train, models, monkeypatch, lora_rank):
    loaded, load = [], Policies.load
    monkeypatch.setattr(Policies, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    cli(*train, "--out", "run", *kit.sets(lora_rank=lora_rank, learning_rate=0.02))
    cli("export", "run", "--out", "exported")
    ids = torch.arange(20, 40)[None]
    trained = loaded[0].first.module.eval()(ids).logits
    kit.assert_close(AutoModelForCausalLM.from_pretrained("exported")(ids).logits, trained)
    assert (AutoModelForCausalLM.from_pretrained(models())(ids).logits - trained).abs().max() > 0.01
    assert load_chat("exported", Settings()).end_id == loaded[0].first.chat.end_id
    Path("plain").touch()
    assert {file.stat().st_mode for file in Path("exported").iterdir()} == {Path("plain").stat().st_mode}

    cli("export", "run", "--out", "half", "--dtype", "bfloat16")
    assert {weight.dtype for weight in kit.weights("half").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained("half", dtype="auto").dtype == torch.bfloat16
    assert "choose from" in cli("export", "run", "--out", "other", "--dtype", "int4", code=2).err
    result = cli("export", "run", "--out", "adapter", "--adapter", code=0 if lora_rank else 2)
    if lora_rank:
        kit.assert_close(AutoPeftModelForCausalLM.from_pretrained("adapter")(ids).logits, trained)
    else:
        assert "no adapter" in result.err


def test_kl_starts_at_zero_after_a_warm_start_and_the_run_can_move(cli, train):
    cli(*train, "--out", "warm", *kit.sets(lora_rank=2, learning_rate=0.02))
    cli(*train, "--model", "warm", "--out", "run", *kit.sets(lora_rank=2, kl_weight=0.1, learning_rate=0.02))
    kl = [record["loss/kl"] for record in kit.read_jsonl("run/metrics.jsonl")]
    assert kl[0] == pytest.approx(0, abs=1e-7) and kl[-1] > 1e-5
    shutil.rmtree("warm")
    shutil.move("run", "moved")
    contract.check_run_folder(cli, "expo", "moved")
    cli("export", "moved", "--out", "adapter", "--adapter")
    shutil.rmtree("moved")
    ids = torch.arange(20, 40)[None]
    merged = AutoModelForCausalLM.from_pretrained("exported")(ids).logits
    kit.assert_close(AutoPeftModelForCausalLM.from_pretrained("adapter")(ids).logits, merged)
