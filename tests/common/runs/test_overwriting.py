"""`--overwrite` keeps the old run until the new one has finished, and an export appears whole or not at all."""

import json
import os
import shutil
import signal
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.runs import export, replacing
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.training.job import _Log
from grpo_recipes.recipes.expo import ExPO

RESUME = ("train", "expo", "--out", "run", "--resume")


@pytest.fixture
def train(cli, models):
    """An adapter on a base that the run holds, which a replacement must neither change nor lose sight of."""
    flags = ("train", "expo", *contract.small_flags(models()), "--steps", 1)
    cli(*flags, "--steps", 0, "--out", "parent")
    return (*flags, "--model", "parent", *kit.sets(lora_rank=2, learning_rate=0.02, trl__save_steps=1))


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def after_a_step(patch, action):
    log = _Log.on_log
    patch.setattr(_Log, "on_log", lambda *a, **k: (log(*a, **k), action())[0])


@pytest.mark.parametrize("stop", ["ctrl-c", "reward", "kill"])
def test_the_old_run_stays_until_the_new_one_has_finished(cli, train, stop):
    cli(*train, "--out", "run")
    cli("export", "run", "--out", "old")
    before, new = files("run"), (*train, "--seed", 1, "--steps", 3)
    with pytest.MonkeyPatch.context() as patch:
        if stop == "kill":
            patch.setattr(RunFolder, "close", lambda self, status: self._lock.release())
            with contract.killed_at("rl", 2):
                cli(*new, "--out", "run", "--overwrite")
        else:
            stops = {
                "ctrl-c": lambda: signal.raise_signal(signal.SIGINT),
                "reward": lambda: patch.setattr(ExPO, "reward", lambda *_: float("nan")),
            }
            after_a_step(patch, stops[stop])
            assert "--resume" in cli(*new, "--out", "run", "--overwrite", code=1 if stop == "reward" else 130).err
    cli("export", "run", "--out", "still")
    assert kit.same_weights("old", "still") and before.items() <= files("run").items()
    with contract.killed_at("rl", 3):
        cli(*RESUME)
    assert before.items() <= files("run").items()

    assert "after step 2" in cli(*RESUME).err
    cli(*new, "--out", "fresh")
    contract.assert_same_run("run", "fresh")
    assert files("run").keys() == files("fresh").keys()
    assert not any(b".replacement" in text for name, text in files("run").items() if "/state/" not in name)
    contract.check_run_folder(cli, "expo", "run")
    assert "after step 3" in cli(*RESUME, "--steps", 4).err


def test_a_kill_while_the_new_run_moves_in_loses_nothing(cli, train):
    cli(*train, "--out", "run")
    cli(*train, "--seed", 1, "--out", "fresh")
    link, moved = replacing.link, []

    def dying(source, target):
        moved.append(source)
        link(source, target)
        if len(moved) == 8:
            raise contract.Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(contract.Killed):
        patch.setattr(replacing, "link", dying)
        cli(*train, "--seed", 1, "--out", "run", "--overwrite")
    cli("eval", "expo", "--run", "run")  # The next command finishes the move.
    contract.check_run_folder(cli, "expo", "run")
    contract.assert_same_run("run", "fresh")
    assert files("run").keys() == files("fresh").keys()


def test_an_overwrite_that_was_killed_in_format_2_keeps_both_runs(cli, train):
    cli(*train, "--out", "run")
    before, saved = files("run"), RunFolder(Path("run")).saved()
    ledger = {"record": contract.record("run"), "files": [os.path.relpath(file, "run") for file in saved]}
    for file in saved:
        file.rename(file.with_name(f".{file.name}.replaced"))
    with contract.killed_at("rl", 2):
        cli(*train, "--steps", 2, "--out", "new")
    shutil.copytree("new", "run", dirs_exist_ok=True)
    Path("run/.replaced.json").write_text(json.dumps(ledger))
    cli("eval", "expo", "--run", "run")
    assert before.items() <= files("run").items()
    assert "after step 1" in cli(*RESUME).err and len(contract.history("run")) == 2
    contract.check_run_folder(cli, "expo", "run")


@pytest.mark.parametrize("rival", ["export", "files"])
def test_an_export_never_joins_what_reached_its_folder_meanwhile(cli, train, monkeypatch, rival):
    cli(*train, "--out", "run")
    cli("export", "run", "--out", "alone")
    card = export.model_card

    def meanwhile(*given):
        monkeypatch.setattr(export, "model_card", card)
        if rival == "export":
            assert "Another command" in cli("export", "parent", "--out", "out", code=2).err
        else:
            shutil.copytree("parent/model", "out")
        return card(*given)

    monkeypatch.setattr(export, "model_card", meanwhile)
    cli("export", "run", "--out", "out", code=0 if rival == "export" else 2)
    assert files("out") == files("alone" if rival == "export" else "parent/model") and not list(Path().glob(".*"))


@pytest.mark.parametrize("out", ["empty", "."])
def test_an_export_that_is_stopped_leaves_nothing(cli, train, monkeypatch, tmp_path, out):
    Path("empty").mkdir(0o750)
    monkeypatch.chdir("empty" if out == "." else ".")
    rename = os.rename

    def dying(source, target, **options):
        if Path(target).name in ("config.json", "empty"):
            raise contract.Killed
        rename(source, target, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(contract.Killed):
        patch.setattr(os, "rename", dying)
        cli("export", tmp_path / "parent", "--out", out)
    assert not list(Path(out).iterdir())
    cli("export", tmp_path / "parent", "--out", out)
    assert kit.same_weights(out, tmp_path / "parent/model") and Path(out).stat().st_mode & 0o777 == 0o750
    assert not list(Path(out).glob(".*"))


def test_an_export_is_refused_where_any_run_writes(cli, train):
    Path("far").mkdir()
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to(Path("far").resolve())
    cli(*train, "--out", "run")
    for out in ("run/best", "run/model/merged", "run/stages/rl/good-5", "far/rl/checkpoint-2", "parent/best"):
        assert "would be lost" in " ".join(cli("export", "run", "--out", out, code=2).err.split())
    cli("export", "parent", "--out", "run/checkpoints/rl", code=2)
    cli("export", "run", "--out", "run/exported")
