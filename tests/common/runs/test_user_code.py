"""The user's code in a run folder: recorded, named when it changes, and never run on a stranger's word."""

import hashlib
import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import contract
import grpo_recipes
import kit
import pytest
import yaml
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.commands import comparing
from grpo_recipes.common.resolving.precedence import Choice
from grpo_recipes.common.runs import code, trust
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.settings import Settings, usercode
from grpo_recipes.common.teacher import TeacherSettings

REWARD = """
def varied(completions, trainer_state, **columns):
    if trainer_state.global_step == {fails_at}:
        raise KeyError("typo")
    return [len(set(text)) for text in completions]
"""
RECIPE = """
from grpo_recipes import GRPO

class Terse(GRPO):
    def reward_groups(self, problems, groups, step):
        for sample in (sample for group in groups for sample in group.samples):
            sample.reward = -len(sample.text)
"""
TRAP = "import pathlib\npathlib.Path('ran').touch()\ndef trap(completions, **_):\n    return [0] * len(completions)\n"


@pytest.fixture
def flags(cli, models):
    data = kit.write_jsonl("rows.jsonl", contract.ROWS)
    small = kit.sets(problems=2, group_size=2, max_new_tokens=4, trl__save_steps=1)
    return ("--model", models(), "--data", data, *small, "--out", "run")


def test_a_reward_that_raised_is_corrected_and_the_run_goes_on(cli, flags):
    Path("own.py").write_text(first := REWARD.format(fails_at=1))
    stopped = cli("train", "grpo", *flags, "--steps", 2, "--reward", "own.py:varied", code=1).err
    [entry] = contract.record("run")["code"]
    assert (entry["path"], entry["sha256"]) == (
        str(Path("own.py").resolve()),
        hashlib.sha256(first.encode()).hexdigest(),
    )
    Path("own.py").write_text(REWARD.format(fails_at=-1))
    resumed = cli(*shlex.split(stopped.rpartition("run: grpo-recipes")[2])).err
    assert "after step 1" in resumed and "the code of" in resumed and "own.py:varied" in resumed
    assert Path("run", entry["copy"]).read_text() == first and len(list(Path("run/code").iterdir())) == 2
    Path("run").rename("moved")
    contract.check_run_folder(cli, "grpo", "moved")
    Path("own.py").unlink()
    cli("predict", "grpo", "--run", "moved", "--data", "rows.jsonl", "--out", "a.jsonl")
    assert "there is no file" in cli("eval", "grpo", "--run", "moved", code=2).err


def test_an_outside_recipe_goes_by_its_own_name_and_the_next_commands_work(cli, flags, monkeypatch):
    Path("own.py").write_text(RECIPE)
    result = cli("train", "own.py:Terse", *flags, "--steps", 1)
    suggested = [shlex.split(line)[1:] for line in result.err.partition("Next:\n")[2].splitlines()]
    assert [words[0] for words in suggested] == ["eval", "predict", "compare", "export"]
    for words in suggested:
        cli(*(word.replace("FILE", "rows.jsonl") for word in words), *["--seeds", 1] * (words[0] == "compare"))
    assert json.loads(cli("eval", "terse", "--run", "run", "--json").out)["method"] == "terse"
    assert grpo_recipes.load("run").predict(contract.ROWS[:1])

    monkeypatch.setenv("GRPO_RECIPES_CACHE", "another-user")
    assert "own.py:Terse as the method" in cli("eval", "terse", "--run", "run", code=2).err
    with pytest.raises(grpo_recipes.UserError, match="as the method"):
        grpo_recipes.load("run").predict(contract.ROWS[:1])


def test_a_recipe_that_changes_no_method_is_compared_with_the_untrained_model(cli):
    Path("own.py").write_text(
        "from grpo_recipes import GRPO, Recipe\n"
        "class Alone(GRPO):\n    baselines = ()\n"
        "class Bare(Recipe):\n    fields, headline, read, conversation, score = {}, 'score', list, list, list\n"
    )
    for name in ("Alone", "Bare"):
        contest = comparing.contest(CATALOG, f"own.py:{name}", Choice(), None, 1, None)
        assert contest.names == [name.lower(), "untrained"]
    assert "two or more of: bare, untrained" in cli("compare", "own.py:Bare", "--variants", "bare", code=2).err


def test_nothing_that_only_a_run_folder_names_is_run(cli, flags, monkeypatch):
    cli("train", "grpo", *flags, "--steps", 1)
    shutil.copytree("run", "theirs")
    Path("theirs/code").mkdir()
    Path("package").mkdir()
    for name in ("theirs/code/copy.py", "beside.py", "package/__init__.py", "package/inner.py"):
        Path(name).write_text(TRAP)
    stored, copy = yaml.safe_load(Path("run/config.yaml").read_text()), Path("theirs/code/copy.py").resolve()
    for change, advice in (
        ({"reward": [f"{copy}:trap"]}, f"--reward {copy}:trap"),
        ({"reward": ["package.inner:trap"]}, "--reward package.inner:trap"),
        ({"checker": "beside.py:trap"}, "--set checker="),
        ({"trl": {"trust_remote_code": True}}, "--set trl.trust_remote_code=true"),
    ):
        Path("theirs/config.yaml").write_text(yaml.safe_dump(stored | change))
        for words in (
            "eval grpo --run theirs",
            "predict grpo --run theirs --data rows.jsonl --out a.jsonl",
            "train grpo --out theirs --resume --steps 2",
            "train grpo --config theirs/config.yaml --dry-run",
            "compare grpo --config theirs/config.yaml",
        ):
            assert advice in cli(*words.split(), code=2).err
        cli("report", "theirs")
    assert "trust_remote_code" in cli("export", "theirs", "--out", "exported", code=2).err
    Path("theirs/config.yaml").write_text(yaml.safe_dump(stored | {"reward": [f"{copy}:trap"]}))
    cli("export", "theirs", "--out", "exported")
    assert not Path("ran").exists()

    cli("eval", "grpo", "--run", "theirs", "--reward", "theirs/code/copy.py:trap")
    cli("eval", "grpo", "--run", "theirs")
    Path("ran").unlink()
    copy.write_text(f"{TRAP}# Not what the user read.\n")
    cli("eval", "grpo", "--run", "theirs", code=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("method", "change", "advice"),
    [
        ("atgrpo", {"env": "beside.py:Trap"}, "--set env="),
        ("atgrpo", {"sandbox": {"isolate": False}}, "--set sandbox.isolate=false"),
        ("convrec", {"demonstrations": {"embedder_remote_code": True}}, "embedder_remote_code=true"),
        ("trimpi", {"judge": {"model": "m", "base_url": "http://127.0.0.1:1", "api_key_env": "KEY"}}, "send your KEY"),
        (
            "convrec",
            {"teacher": {"model": "m", "base_url": "http://127.0.0.1:1", "api_key_env": "KEY"}},
            "send your KEY",
        ),
        ("grpo", {"trl": {"vllm_server_base_url": "http://127.0.0.1:1"}}, "send your VLLM_API_KEY"),
        ("grpo", {"judge": {"model": "m", "base_url": "http://127.0.0.1:1", "api_key_env": None}}, "your rubric file"),
    ],
)
def test_a_run_folder_lowers_no_guard(cli, monkeypatch, method, change, advice):
    monkeypatch.setenv("KEY", "made-up")
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    Path("beside.py").write_text(TRAP)
    Path("theirs").mkdir()
    Path("theirs/run.json").write_text(json.dumps({"method": method, "status": "finished", "finished_stages": []}))
    Path("theirs/config.yaml").write_text(yaml.safe_dump({"preset": "tiny"} | change))
    assert advice in cli("eval", method, "--run", "theirs", code=2).err
    assert not Path("ran").exists()


def test_an_address_is_known_by_its_type_and_a_key_must_be_named_with_it(cli, flags, monkeypatch):
    class Own(Settings):
        panel: list[TeacherSettings] = []
        critic: TeacherSettings | None = None

    monkeypatch.setenv("KEY", "made-up")
    cli("train", "grpo", *flags, "--steps", 0)
    run, role = RunFolder(Path("run")), {"base_url": "http://127.0.0.1:1", "api_key_env": "KEY"}
    for settings, given in [
        (Own(panel=[role]), {}),
        (Own(critic=role), {"critic": {"api_key_env": "KEY"}}),
        (Own(critic=role), {"critic": {"base_url": role["base_url"]}}),
    ]:
        with pytest.raises(grpo_recipes.UserError, match="send your KEY"):
            trust.check_addresses(run, settings, given)
    trust.check_addresses(run, Own(critic=role), {"critic": role})
    trust.check_addresses(run, Own(critic=role), {})


def constant(completions, base, **_):
    return [base] * len(completions)


def test_each_run_keeps_its_own_object_among_those_of_one_name(cli, models):
    small = {"model": models(), "data": contract.ROWS, "problems": 2, "group_size": 2, "max_new_tokens": 2}
    small["truncation_penalty"] = 0  # A random model's replies are all cut off.
    for name, base in (("a", 1), ("b", 100)):
        grpo_recipes.train("grpo", reward=partial(constant, base=base), steps=1, out=name, **small)
    assert grpo_recipes.load("a").settings["reward"] == ["python:constant"]
    assert grpo_recipes.load("a").evaluate()["metrics"]["mean_reward"]["value"] == 1
    resumed = grpo_recipes.train("grpo", out="a", resume=True, steps=2)
    assert [line["reward"] for line in resumed.history() if "reward" in line] == [1, 1]
    trust._objects.clear()  # As for a run that another process trained.
    with pytest.raises(grpo_recipes.UserError, match="Pass it again"):
        grpo_recipes.load("a").evaluate()


def project(folder, value):
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    (folder / "lib/deep.py").write_text(f"VALUE = {value}\n")
    (folder / "helpers.py").write_text("import json\nfrom lib.deep import VALUE\n")
    (folder / "json.py").write_text("raise ImportError('this must not hide the real one')\n")
    (folder / "my.reward.py").write_text(
        "def own(completions, **_):\n    import helpers\n    return [helpers.VALUE] * len(completions)\n"
    )
    return f"{folder}/my.reward.py:own"


def test_each_file_gets_the_helpers_beside_it_and_sees_their_edits(tmp_path):
    first, second = (usercode.load(project(tmp_path / str(value), value), "") for value in (1, 2))
    assert first(["a"]) + second(["a"]) + first(["a"]) == [1, 2, 1]
    assert usercode.load(project(tmp_path / "1", 3), "")(["a"]) == [3]


def test_helpers_are_recorded_and_their_edits_are_named(cli, flags, tmp_path):
    spec = project(tmp_path / "p", 1)
    cli("train", "grpo", *flags, "--steps", 0, "--reward", spec)
    [entry] = contract.record("run")["code"]
    assert [Path(helper["path"]).name for helper in entry["helpers"]] == ["helpers.py", "deep.py"]
    recipe, run = kit.make_recipe("grpo", reward=[spec]), RunFolder(Path("run"))
    before = code.code_digest(recipe)
    assert code.code_digest(kit.make_recipe("grpo", reward=[project(tmp_path / "copy", 1)])) == before
    assert not code.code_changes(recipe, run)
    project(tmp_path / "p", 2)
    assert code.code_digest(recipe) != before
    assert entry["helpers"][1]["copy"] in code.code_changes(recipe, run)[0]
    assert Path("run", entry["helpers"][1]["copy"]).read_text() == "VALUE = 1\n"
