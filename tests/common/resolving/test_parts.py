"""One method's part on another, and recipes from outside the package."""

import json
from pathlib import Path

import contract
import kit
import pytest
import yaml
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.task import Step

OUTSIDE = """
from dataclasses import dataclass
from grpo_recipes.common.metrics import quantity
from grpo_recipes import Problem, Recipe
from grpo_recipes.common.samples import user
from grpo_recipes.recipes.expo import ExPO

@dataclass(kw_only=True)
class Said(Problem):
    question: str

class Terse(Recipe):
    headline = "mean_length"
    fields = {"question": ()}

    def read(self, row, purpose):
        yield Said(id=row.id, question=row.text("question"))
    def conversation(self, problem):
        return [user(problem.question)]
    def reward(self, problem, sample):
        return -len(sample.text)
    def score(self, problems, outputs):
        return {"mean_length": quantity(len(output["outputs"][0]) for output in outputs)}

class Mine(ExPO):
    pass

class Half(Recipe):
    pass
"""


def combined(method, *parts, **settings):
    choice = Choice("tiny", flags={"parts": list(parts), **settings})
    return resolve(CATALOG.select(method, choice), choice)


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        *((name, ["spine"]) for name in ("expo", "brrm", "convrec", "atgrpo")),
        ("trimpi", ["spine", "expo"]),
        ("grpo", ["expo", "spine"]),
    ],
)
def test_a_part_trains_on_another_method(cli, models, method, parts):
    config, model = kit.small_config(method)
    flags = [word for part in parts for word in ("--with", part)] + kit.sets(unexplained="answer") * ("expo" in parts)
    flags += kit.sets(max_new_tokens=6, group_size=4)
    cli("train", method, "--config", config, "--model", models(model), "--steps", 1, "--out", "run", *flags)
    record = contract.history("run")[-1]
    assert 0 < record["selected_share"] < 1 and "loss/band" in record
    assert "expo" not in parts or record["loss/explanation"] > 0
    assert json.loads(cli("eval", method, "--run", "run", "--json").out)["settings"]["parts"] == parts


def test_grpo_with_expo_is_expo(models):
    policies, results = kit.load_policies(models()), []
    problems = [Question(id=str(n), question=f"q{n}", answer="7") for n in range(2)]
    shared = {"explanation_weight": 0.3, "group_size": 2, "hint_prompt": "{question}={answer}"}
    shared |= {"answer_template": " \\boxed{{answer}}", "prompt": "{question}"}
    for recipe in (combined("grpo", "expo", **shared), kit.make_recipe("expo", **shared)):
        replies = iter(["\\boxed{7}", "no", "no", "no", "Because.", "So."])
        groups = recipe.roll_out(problems, kit.scripted(replies, policies.first.chat), Step(1, 2))
        results.append(kit.recipe_gradient(recipe, policies, groups)[1])
    kit.assert_close(*results)


def test_spine_leaves_a_supervised_target_whole():
    recipe = combined("expo", "spine", targets="answer", selection="top_fraction")
    (group,) = recipe.roll_out([Question(id="q", question="q", answer="7")], kit.scripted(lambda *_: "no"), Step(1, 2))
    target = group.samples[-1]
    weights = {term.name: term.share(target)[0] for term in recipe.method.loss(Step())}
    assert weights.pop("explanation").all() and not any(weight.any() for weight in weights.values())


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("spine --with expo", "without reading any label"),
        ("spine --with spine", "has that part already"),
        ("expo --with expo", "has that part already"),
        ("brrm --with expo", "--with expo needs known answers"),
        ("grpo --with brrm", "no part that stands without its own task"),
        ("grpo --with spin", "Did you mean 'spine'?"),
        ("expo --variant dpo-online --with spine", "has none"),
        ("grpo --with expo --set dynamic_sampling=2", "all-wrong groups"),
        ("own.py", "own.py:CLASS"),
        ("own.py:Problem", "is not a recipe"),
        ("own.py:Half", "does not define conversation, read, score, fields, headline"),
    ],
)
def test_a_pairing_that_makes_no_sense_is_refused(cli, words, reason):
    Path("own.py").write_text(OUTSIDE)
    assert reason in cli("train", *words.split(), "--dry-run", code=2).err


def test_a_recipe_from_outside_needs_no_preset_and_keeps_its_name(cli, models):
    Path("own.py").write_text(OUTSIDE)
    data = kit.write_jsonl("a.jsonl", [{"question": f"Say {n}"} for n in range(6)])
    small = ("--model", models(), "--data", data, "--steps", 1, *kit.sets(max_new_tokens=4))
    cli("train", "own.py:Terse", *small, "--with", "spine", "--out", "run")
    assert json.loads(Path("run/evals/after.json").read_text())["method"] == "terse"
    assert contract.history("run")[0]["grad_norm"] > 0
    contract.check_run_folder(cli, "own.py:Terse", "run")
    settings = yaml.safe_load(cli("train", "own.py:Mine", "--preset", "tiny", "--dry-run").out)["settings"]
    assert (settings["method"], settings["variant"], settings["explanation_weight"]) == ("mine", "mine", 1)
