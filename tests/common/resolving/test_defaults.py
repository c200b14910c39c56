"""Defaults that depend on the user's rows, and the stored configurations that they leave alone."""

import kit
import pytest
import yaml
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.runs.folder import config_of
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.training.validation import load_rows


@pytest.fixture
def saved(tmp_path):
    def save(golds, column="answer", name="rows.jsonl", start=0):
        rows = [{"question": f"Row {n}?", column: gold} for n, gold in enumerate(golds, start)]
        return kit.write_jsonl(tmp_path / name, rows)

    return save


@pytest.mark.parametrize(
    ("golds", "column", "checker"),
    [
        (["van", "till"] * 3, "answer", "choice"),
        ([["van"], ["till"]] * 3, "label", "choice"),
        ([0, 1, 2] * 2, "label", "choice"),
        (["A", "B"] * 3, "answer", "choice"),
        (["Lima", "the Nile"], "answer", "text"),
        (["2024-05-01", "1999-12-31"], "answer", "text"),
        (["SELECT name FROM shops WHERE id = 3"], "answer", "text"),
        ([{"town": "Lima"}], "answer", "json"),
        (['```json\n{"town": "Lima"}\n```'], "output", "json"),
        ([["salt", "rye"]], "ingredients", "json"),
        ([0, 1, 2] * 2, "answer", "math"),
        (["Add the apples to the pears.\n#### 9"], "answer", "math"),
    ],
)
def test_the_default_checker_takes_the_rows_own_answers(saved, golds, column, checker):
    columns = {"answer": column} if column == "ingredients" else {}
    recipe = kit.make_recipe("grpo", data=saved(golds, column), columns=columns)
    problems = load(recipe, recipe.settings.data, "train")
    assert recipe.settings.checker == checker
    assert checker == "math" or all(recipe.is_right(problem, problem.answer) for problem in problems)


def test_the_checker_that_is_found_brings_its_preset_and_a_named_one_stays(saved):
    data = saved(["van", "till"] * 3)
    found, named = (kit.make_recipe("expo", "demo", data=data, **checker) for checker in ({}, {"checker": "choice"}))
    assert found.settings == named.settings != kit.make_recipe("expo", "demo").settings
    assert kit.make_recipe("expo", data=data, checker="math").settings.checker == "math"
    assert not kit.make_recipe("grpo", data=data, reward="own:score").settings.uses_checker


def test_scored_rows_are_left_out_of_training_and_stay_whole(saved):
    sources = {"data": saved(range(6)), "eval_data": saved(range(3), name="test.jsonl", start=4)}
    rows = load_rows(kit.make_recipe("grpo", **sources, validation_data=saved([0], name="valid.jsonl")))
    assert ([p.question for p in rows.train], len(rows.held_out)) == (["Row 1?", "Row 2?", "Row 3?"], 3)
    assert len(load_rows(kit.make_recipe("grpo", **sources, eval={"limit": 1})).train) == 4
    with pytest.raises(UserError, match="none is left to train on"):
        load_rows(kit.make_recipe("grpo", data=sources["data"], eval_data=sources["data"]))


@pytest.mark.parametrize("checker", ["math", "json"])
def test_a_released_configuration_keeps_its_checker_rows_wording_and_reward(saved, tmp_path, checker):
    data = saved([{"town": "Lima", "size": 1}] * 2 if checker == "json" else ["van", "till"] * 3)
    stored = config_of(kit.make_recipe("grpo", data=data, eval_data=data, checker=checker))
    added = ("overlap", "json_fields", "json_schema", "partial_credit", "format_version")
    stored = {name: value for name, value in stored.items() if name not in added}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(stored | {"prompt": "{question} {tone} {{x}}"}))
    recipe = resolve(CATALOG.select("grpo", choice := Choice(config=file)), choice)
    rows = load_rows(recipe)
    assert (recipe.settings.checker, rows.train) == (checker, rows.held_out)
    assert recipe.conversation(rows.train[0])[-1].text == "Row 0? {tone} {{x}}"
    assert recipe.checker_reward(rows.train[0], '{"town": "Lima"}') == 0


def test_an_unknown_setting_gets_the_nearest_few_names():
    with pytest.raises(UserError, match=r"nearest are: ([\w.]+, ){3}[\w.]+\.$"):
        kit.make_recipe("grpo", zzz=1)
