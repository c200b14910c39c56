"""What presets and stored runs may impose on a user's rows."""

import kit
import pytest
from grpo_recipes import recipes
from grpo_recipes.common.resolving import upgrades
from grpo_recipes.common.resolving.presets import presets
from grpo_recipes.common.resolving.yamltext import flatten


@pytest.mark.parametrize("method", recipes.names())
def test_no_presets_row_limit_reaches_them(method):
    whole = {"eval.limit": None, "traces.rows": None, "demonstrations.limit": None, "demonstrations.share": 1}
    for preset in presets(recipes.find(method)):
        settings = flatten(kit.make_recipe(method, preset, data="mine.csv").settings.model_dump())
        assert {name: settings.get(name, value) for name, value in whole.items()} == whole, preset
        assert kit.make_recipe(method, preset, eval_data="mine.csv").settings.eval.limit is None, preset


@pytest.mark.parametrize(
    ("method", "name", "then", "now"),
    [
        ("convrec", "matching", "films", "exact"),
        ("trimpi", "matching", "paper", "exact"),
        ("brrm", "grade_gap", 2, 3),
        ("atgrpo", "lookahead", False, None),
    ],
)
def test_a_stored_run_keeps_its_rules(method, name, then, now):
    assert upgrades.config({"format_version": 1, "method": method}, "config.yaml")[name] == then
    assert getattr(kit.make_recipe(method, data="mine.csv").settings, name) == now
