"""Any recipe against plain GRPO, several methods against each other, and finished runs."""

import json
from pathlib import Path
from statistics import fmean, stdev

import contract
import grpo_recipes
import kit
import pytest
import yaml
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.commands import comparing
from grpo_recipes.common.resolving.precedence import Choice

RECIPES = """
from dataclasses import dataclass
from pathlib import Path
from grpo_recipes import GRPO, Method, Problem, QuestionSettings, Recipe, fraction, user
from grpo_recipes.recipes.expo import ExPO

def note(recipe):
    Path(f"credit-{recipe.variant}").touch()

class Bold(ExPO):
    def credit(self, group):
        note(self)
        super().credit(group)

class BriefSettings(QuestionSettings):
    length_weight: float = 0.2
    clip_high: float = 0.3

class Brief(GRPO):
    settings_type = BriefSettings

    def credit(self, group):
        note(self)
        super().credit(group)

class Noting(Method):
    def credit(self, group):
        note(self.task)
        super().credit(group)

class Listed(GRPO):
    methods = (Noting,)

class Lenient(GRPO):
    def verdicts(self, problems, outputs):
        return [[True] for _ in problems]

class Polite(GRPO):
    def conversation(self, problem):
        return [user("Please: " + problem.question)]

@dataclass(kw_only=True)
class Text(Problem):
    question: str

class Varied(Recipe):
    fields, headline = {"question": ()}, "varied"

    def read(self, row, purpose):
        yield Text(id=row.id, question=row.text("question"))

    def conversation(self, problem):
        return [user(problem.question)]

    def reward(self, problem, sample):
        return len(set(sample.text))

    def score(self, problems, outputs):
        return {"varied": fraction(len(set(output["outputs"][0])) > 3 for output in outputs)}

    def credit(self, group):
        note(self)
        super().credit(group)
"""
SMALL = {"problems": 2, "group_size": 2, "max_new_tokens": 4, "steps": 1}


@pytest.fixture
def flags(cli, models):
    Path("mine.py").write_text(RECIPES)
    tests = [{"question": f"Double {n}, please.", "answer": 2 * n} for n in range(20, 24)]
    rows = ("--data", kit.write_jsonl("rows.jsonl", contract.ROWS), "--eval-data", kit.write_jsonl("test.jsonl", tests))
    return ("--model", models(), *rows, *kit.sets(**SMALL))


def hooks_ran():
    return {file.name.removeprefix("credit-") for file in Path().glob("credit-*")}


def config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def planned(methods, sweeps=None, **flags):
    contest = comparing.contest(CATALOG, methods, Choice("tiny", flags=flags), None, 1, None, sweeps)
    return contest, {trial.variant: trial.recipe.settings for trial in contest.final_trials([])}


@pytest.mark.parametrize(
    ("name", "baselines"),
    [
        ("Bold", ["grpo", "answer-only"]),
        ("Brief", ["grpo", "untrained"]),
        ("Varied", ["grpo"]),
        ("Listed", ["grpo", "untrained"]),
    ],
)
def test_no_baseline_runs_the_methods_hooks_even_when_it_is_extended(cli, flags, name, baselines):
    method = f"mine.py:{name}"
    cli("compare", method, *flags, "--seeds", 1, "--out", "c")
    assert list(json.loads(Path("c/compare.json").read_text())["differences"]) == baselines
    cli("train", method, "--out", "c/grpo/seed-0", "--resume", "--steps", 2)
    cli("eval", method, "--run", "c/grpo/seed-0")
    assert hooks_ran() == {name.lower()} and len(contract.history("c/grpo/seed-0")) == 2
    assert config("c/grpo/seed-0")["clip_high"] == 0.2 and not config("c/grpo/seed-0").get("explanation_weight")


def test_a_recipes_variants_file_need_not_list_the_method_or_plain_grpo(flags):
    Path("variants.yaml").write_text("strong: {about: More, set: {explanation_weight: 2}}")
    _, settings = planned("mine.py:Bold")
    assert {name: (s.method_hooks, s.explanation_weight) for name, s in settings.items()} == {
        "bold": (True, 1),
        "grpo": (False, 0),
    }
    assert comparing.contest(CATALOG, "mine.py:Bold", Choice(), ["bold", "strong"], 1, None).names == ["bold", "strong"]


def test_a_sweep_of_the_methods_setting_leaves_the_others_alone(flags):
    for methods in ("mine.py:Brief", ["mine.py:Brief", "grpo"], ["grpo", "mine.py:Brief"]):
        contest, settings = planned(methods, {"length_weight": ["0.1", "0.5"]})
        assert [trial.variant for trial in contest.sweep_trials()] == ["brief", "brief"]
        assert (settings["brief"].clip_high, settings["grpo"].clip_high) == (0.3, 0.2)


def test_grpo_beside_a_recipe_with_a_task_of_its_own_is_plain_grpo_on_that_task():
    _, settings = planned(["grpo", "expo"], explanation_weight=0.5)
    assert [(s.explanation_weight, s.data) for s in settings.values()] == [
        (0, ["builtin:totals/train"]),
        (0.5, ["builtin:totals/train"]),
    ]


def test_methods_share_the_first_ones_task_budget_and_scoring(cli, flags):
    methods = ("expo", "mine.py:Brief", "mine.py:Lenient", "spine")
    command = ("compare", *methods, *flags, "--seeds", 1, "--out", "c", *kit.sets(length_weight=0.7, eval_votes=0))
    cli(*command)
    summary = json.loads(Path("c/compare.json").read_text())
    assert summary["headline"] == "pass@1" and list(summary["differences"]) == ["brief", "lenient", "spine"]
    assert json.loads(Path("c/lenient/seed-0/evals/after.json").read_text())["metrics"]["accuracy"]["value"] == 1
    assert summary["variants"]["lenient"]["after"]["pass@1"]["mean"] == 0
    configs = [config(f"c/{name}/seed-0") for name in summary["variants"]]
    for name in ("prompt", "learning_rate", "temperature", "eval", "steps"):
        assert all(other[name] == configs[0][name] for other in configs)
    assert [other.get("length_weight") for other in configs] == [None, 0.7, None, None]
    assert cli(*command).err.count("already finished") == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("expo mine.py:Polite", "their prompts differ"),
        ("expo brrm", "expo and brrm do not share a task"),
        ("expo expo", "the same name"),
        ("expo spine --variants a,b", "one method"),
        ("expo spine --set lenght=1", "Unknown setting 'lenght'"),
        ("expo runs/a", "not some of each"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_training(cli, flags, words, message):
    assert message in cli("compare", *words.split(), *flags, "--out", "c", code=2).err
    assert not Path("c").exists()


def test_classes_are_compared_from_python(flags, models):
    class Noting(grpo_recipes.GRPO):
        def credit(self, group):
            Path(f"credit-{self.variant}").touch()
            super().credit(group)

    shared = {"data": contract.ROWS, "model": models(), "seeds": 1, **SMALL}
    assert list(grpo_recipes.compare(Noting, out="a", **shared)["differences"]) == ["grpo", "untrained"]
    assert hooks_ran() == {"noting"}
    both = grpo_recipes.compare(Noting, "expo", out="b", match="tokens", **shared)
    assert list(both["differences"]) == ["expo"] and both["headline"] == "accuracy"


def test_finished_runs_get_paired_differences_over_their_test_rows(cli, flags):
    cli("train", "mine.py:Lenient", *flags, "--out", "a")
    cli("train", "expo", *flags, "--out", "b")
    lines = kit.read_jsonl("b/evals/after.jsonl")
    kit.write_jsonl("b/evals/after.jsonl", [line | {"score": s} for line, s in zip(lines, (0, 0, 0, 1), strict=True)])
    stored = json.loads(Path("b/evals/after.json").read_text())
    stored["metrics"]["pass@1"]["value"] = 0.25
    Path("b/evals/after.json").write_text(json.dumps(stored))

    found = grpo_recipes.compare(grpo_recipes.load("a"), Path("b"))["differences"]["b"]
    by_row = [1, 1, 1, 0]
    assert found["mean"] == fmean(by_row)
    assert found["high"] - found["mean"] == pytest.approx(3.1824 * stdev(by_row) / 2, rel=1e-4)
    assert "+75.0" in cli("compare", "a", "b").out and not Path("compare.json").exists()
    cli("compare", "a", "b", "--out", "both")
    assert "a − b" in Path("both/report.html").read_text()

    assert "as they are" in cli("compare", "a", "b", "--steps", 3, code=2).err
    assert "two run folders" in cli("compare", "a", code=2).err
    assert "is not a run folder" in cli("compare", "a", "runs/none", code=2).err
    Path("b/config.yaml").write_text(yaml.safe_dump(config("b") | {"answer_format": "any"}))
    assert "scored differently: answer_format" in cli("compare", "a", "b", code=2).err
    kit.write_jsonl("b/evals/rows.jsonl", [row | {"question": "Other"} for row in kit.read_jsonl("b/evals/rows.jsonl")])
    assert "different rows" in cli("compare", "a", "b", code=2).err


def test_a_settings_file_and_a_sweep_serve_several_methods_and_their_runs_pool_by_seed(cli, flags):
    Path("both.yaml").write_text("length_weight: 0.7\nexplanation_weight: 2\ntruncated_explanations: trim")
    Path("reward.py").write_text("def varied(completions, **_):\n    return [len(set(text)) for text in completions]")
    options = ("--config", "both.yaml", "--reward", "reward.py:varied", "--sweep", "learning_rate=0.01,0.1")
    cli("compare", "mine.py:Brief", "expo", *flags, *options, "--seeds", 2, "--out", "c")
    summary = json.loads(Path("c/compare.json").read_text())
    runs = [f"c/{run}" for arm in summary["variants"].values() for run in arm["runs"]]
    assert (config(runs[0])["length_weight"], config(runs[-1])["explanation_weight"]) == (0.7, 2)
    assert summary["headline"] == "mean_reward" and len(summary["sweep"]["trials"]) == 4
    assert "different main scores" in cli("compare", runs[0], runs[-1], code=2).err

    cli("compare", "mine.py:Brief", *flags, "--variants", "brief,untrained", "--seeds", 2, "--out", "d")
    pooled = grpo_recipes.compare("d/brief/seed-1", "d/brief/seed-0", "d/untrained/seed-0", "d/untrained/seed-1")
    expected = json.loads(Path("d/compare.json").read_text())["differences"]
    assert pooled["seeds"] == [0, 1] and list(pooled["differences"].values()) == list(expected.values())
