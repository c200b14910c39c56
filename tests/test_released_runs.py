"""Run folders that the releases really wrote: they open, resume, extend and are replaced."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import contract
import kit
import pytest
import yaml
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.resolving import upgrades
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.resolving.yamltext import flatten

RELEASES = ("2201284", "33b3d08", "9ae42ae")
WRITER = """
import json, sys
from grpo_recipes.cli import main
from grpo_recipes.common.training import checkpoints

assert "released" in checkpoints.__file__
sync = checkpoints.sync_folder

def dying(folder):
    if folder.parts[-4:] == ("unfinished", "checkpoints", "rl", "checkpoint-2"):
        raise EOFError
    sync(folder)

checkpoints.sync_folder = dying
for words in json.loads(sys.argv[1]):
    try:
        main(words)
    except EOFError:
        pass
"""
CONFIGURATIONS = """
import json
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.runs.folder import config_of

given = [(name, {}) for name in CATALOG.names()] + [("atgrpo", {"tools": ["math:sqrt"]})]
chosen = [(name, Choice(flags=flags)) for name, flags in given]
print(json.dumps([config_of(resolve(CATALOG.select(name, choice), choice)) for name, choice in chosen]))
"""
CHANGE_NOTHING = {
    *("judge.reference", "failure_reward", "method_hooks", "task"),
    *("grammar_weight", "reply_pattern", "reply_schema"),  # Stored runs have constrain=false.
    *(f"distill.{name}" for name in ("model", "context", "weight", "samples", "prompt", "choice_prompt")),
}
"""Settings added since the last release, whose defaults do what it did."""
FRAGILE = """
import grpo_recipes

class Fragile(grpo_recipes.TextEnvironment):
    def reset(self, **row):
        return "Go on."

    def step(self, reply):
        if sum(map(ord, reply)) % 5 == 0:
            raise ValueError("It does not parse.")
        return "Done.", len(reply), True
"""
SAVING = ("--steps", "2", "--set", "trl.save_steps=1")


@pytest.fixture(params=RELEASES)
def released(request, tmp_path):
    """The release's own files, in a folder from which it can be imported."""
    archive = subprocess.run(["git", "archive", request.param], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "released/grpo_recipes", filter="data")
    return tmp_path / "released"


def write(released, commands):
    command = [sys.executable, "-c", WRITER, json.dumps([list(map(str, words)) for words in commands])]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(released)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def check_resumes(cli, method, run):
    before, stored = contract.history(run)[:-1], Path(run, "config.yaml").read_text()
    result = cli("train", method, "--out", run, "--resume")
    assert "Resuming rl after step 1" in result.err and "Changed" not in result.err, stored
    assert contract.history(run)[:-1] == before and contract.record(run)["status"] == "finished"


def check_means_the_same(cli, method):
    """Today's second step and scores are those of the release's own unbroken run, on the same rows."""
    whole, resumed = Path(method, "whole"), Path(method, "unfinished")
    check_resumes(cli, method, resumed)
    assert contract.record(resumed)["train_rows"] == contract.record(whole)["train_rows"]
    then, now = (contract.history(run)[-1] for run in (whole, resumed))
    assert then["grad_norm"] > 0
    for name in ("reward", "grad_norm"):
        assert now[name] == pytest.approx(then[name], rel=1e-3), (method, name)
    then, now = (json.loads((run / "evals/after.json").read_text()) for run in (whole, resumed))
    assert now["n"] == then["n"]
    for name in then["metrics"].keys() & now["metrics"].keys():
        assert now["metrics"][name]["value"] == pytest.approx(then["metrics"][name]["value"]), (method, name)


def tasks_whose_defaults_changed(model, release):
    """By method: rows with near copies, whose replies are cut off; and episodes that raise on some replies."""
    story = "Ann has {} red apples in her basket, and eats none of them on her way home. How many has she {}?"
    rows = [{"question": story.format(n, end), "answer": n} for n in range(10) for end in ("left", "now")]
    small = ("--preset", "tiny", "--model", model, *SAVING, *kit.sets(max_new_tokens=12, eval__holdout=0.4))
    questions = ("--data", kit.write_jsonl("apples.jsonl", rows), *kit.sets(answer_format="any", group_size=12))
    Path("fragile.py").write_text(FRAGILE)
    episodes = ("--data", "apples.jsonl", "--env", "fragile.py:Fragile", *kit.sets(problems=2, eval__temperature=1))
    found = {"expo": ("--variant", "grpo", *small, *questions)}
    return found | ({"grpo": (*small, *episodes)} if release == RELEASES[-1] else {})


def test_released_runs_open_resume_extend_and_are_replaced(cli, models, released, request):
    train = ("train", "expo", *contract.small_flags(models()), *SAVING)
    kit.write_jsonl("rows.jsonl", [row | {"source": "a further column"} for row in contract.ROWS])
    boxes = [row | {"answer": None, "solution": r"So \boxed{1}, \boxed{2}."} for row in contract.ROWS]
    misread = (
        *train,
        "--data",
        kit.write_jsonl("boxes.jsonl", [row | {"question": f"{n}?"} for n, row in enumerate(boxes)]),
    )
    lora = (*train, "--set", "lora_rank=2")
    commands = [(*lora, "--out", "finished"), (*train, "--out", "unfinished"), (*misread, "--out", "misread")]
    tasks = tasks_whose_defaults_changed(models(), release := request.node.callspec.params["released"])
    for method, flags in tasks.items():
        commands += [("train", method, *flags, "--out", f"{method}/{run}") for run in ("whole", "unfinished")]
    write(released, [*commands, (*lora, "--model", "misread", "--out", "child")])
    for method in tasks:
        check_means_the_same(cli, method)
    cli("export", "child", "--out", "first")

    contract.check_run_folder(cli, "expo", "finished")
    cli("eval", "expo", "--run", "finished", "--out", "said.jsonl")
    assert [line["outputs"] for line in kit.read_jsonl("said.jsonl")] == [
        line["outputs"] for line in kit.read_jsonl("finished/evals/after.jsonl")
    ]
    cli("report", "finished", "unfinished")
    check_resumes(cli, "expo", "unfinished")
    assert "after step 2" in cli("train", "expo", "--out", "finished", "--resume", "--steps", 3).err

    extend, written = ("train", "expo", "--out", "misread", "--resume", "--steps"), Path("boxes.jsonl").stat()
    if release == RELEASES[0]:
        Path("boxes.jsonl").touch()
        assert "the data in" in cli(*extend, 3, code=2).err
        os.utime("boxes.jsonl", ns=(written.st_atime_ns, written.st_mtime_ns))
        assert "reads some rows differently" in cli(*extend, 3).err
    assert "reads some rows differently" not in cli(*extend, 3).err
    cli("export", "child", "--out", "second")
    assert kit.same_weights("first", "second") and len(contract.history("misread")) == 3

    Path("child/model/card.md").write_text("mine")
    cli(*train, "--out", "child", "--overwrite", "--steps", 1)
    left = {str(file.relative_to("child")) for file in contract.not_saved("child")}
    assert "model/card.md" in left and left <= {
        "model/card.md",
        "model/README.md",
    }  # PEFT's card may be the user's now.
    assert len(contract.history("child")) == 1 and not Path("child/model/adapter_config.json").exists()


@pytest.mark.parametrize("released", RELEASES[-1:], indirect=True)
def test_every_setting_since_the_last_release_has_its_earlier_value(released, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(released)}
    written = subprocess.run([sys.executable, "-c", CONFIGURATIONS], env=environment, capture_output=True, check=True)
    for stored in json.loads(written.stdout):
        (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(stored := stored | {"format_version": 2}))
        recipe = resolve(CATALOG.select(stored["method"], choice := Choice(config=file)), choice)
        today, known = flatten(recipe.settings.model_dump(mode="json")), flatten(upgrades.config(stored, file))
        assert today.keys() - known.keys() <= CHANGE_NOTHING, "give it a row in upgrades.EARLIER_VALUES"
        assert {name: value for name, value in today.items() if known.get(name, value) != value} == {}


@pytest.mark.slow
def test_every_other_method_resumes_a_released_run(cli, models, released):
    methods, commands = ("atgrpo", "brrm", "convrec", "spine", "trimpi"), []
    for method in methods:
        config = released / "grpo_recipes/tests/recipes" / method / "small.yaml"
        flags = ("--config", config, "--model", models(kit.small_config(method)[1]), *SAVING)
        commands.append(("train", method, *flags, *kit.sets(minibatches=1, updates_per_rollout=1)))
        commands[-1] += ("--out", f"{method}/unfinished")
    write(released, commands)
    for method in methods:
        check_resumes(cli, method, f"{method}/unfinished")
        cli("eval", method, "--run", f"{method}/unfinished")
        assert {file.name for file in contract.not_saved(f"{method}/unfinished")} <= {"README.md"}
