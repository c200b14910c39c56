"""A catalog that is not of films."""

from pathlib import Path

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step

SHOP = """title,year,id
Powder Ski,2023,s1
Powder Ski,2024,s2
Carver,2024,s3
Summit Glove,,g1
Summit Glove - XL,,g2
Ridge Tent (2-person),,t1
Ridge Tent (4-person),,t2
Mug,,m
Mug - sky blue,,m
"Long Walk, The",2004,b
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shop.csv").write_text(SHOP)

    def made(row=None, preset="demo", **settings):
        rows = kit.write_jsonl("rows.jsonl", [{"dialogue": "Any?", "targets": ["s2"]} | (row or {})])
        recipe = kit.make_recipe("convrec", preset, data=rows, catalog="shop.csv", list_length=3, **settings)
        return recipe, load(recipe, [rows], "train")

    return made


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("1. Summit Glove - XL - fits big hands", "Summit Glove - XL"),
        ("**Ridge Tent (2-person)**: light", "Ridge Tent (2-person)"),
        ("- **Ridge Tent (4-person):** Roomy", "Ridge Tent (4-person)"),
        ('2) "Summit Glove" is warm', "Summit Glove"),
        ("summit glove — warm.", "Summit Glove"),
        ("Summit Glove.", "Summit Glove"),
        ("**Powder Ski** (2023) - Wide", "Powder Ski (2023)"),
        ("Carver", "Carver (2024)"),
        ("The Long Walk (2004)", "Long Walk, The (2004)"),
        ("Mug: holds a whole pint", "Mug"),
        *((line, None) for line in ("Summit Glove (XXL)", "**Summit Glove** (XXL)", "Summit Glove - XXL - huge")),
        *((line, None) for line in ("Carver (2023)", "Mug (2020)", "Powder Ski", "Ridge Tent", "Mug - sea green")),
        *((line, None) for line in ("**Carver: Junior** is short", "Mug - 2 litres", "**", ": a", "*" * 5000 + "x")),
    ],
)
def test_a_line_names_an_item_by_its_whole_name(shop, line, label):
    catalog = shop()[0].catalog
    position = catalog.read(line).position
    assert (None if position is None else catalog[position].label) == label


@pytest.mark.parametrize("preset", ["tiny", "demo", "gpu"])
def test_another_year_is_another_product_in_reward_and_score(shop, preset):
    texts = ["Powder Ski (2024)", "Powder Ski (2023)"]
    for row in ({}, {"seen": ["s1"]}):
        recipe, problems = shop(row, preset, group_size=2)
        (group,) = recipe.roll_out(problems, kit.scripted(iter(texts)), Step())
        assert [sample.reward for sample in group.samples] == [1, 0]
        assert [recipe.harness.score(problems, [{"outputs": [text]}])["recall@5"].value for text in texts] == [1, 0]
    assert "film" not in recipe.conversation(problems[0])[0].text


@pytest.mark.parametrize("settings", [{"preset": "paper"}, {"matching": "films"}, {"year_tolerance": 1}])
def test_near_years_count_where_that_is_asked_for(shop, settings):
    recipe, problems = shop(**settings)
    assert recipe.harness.score(problems, [{"outputs": ["Powder Ski (2023)"]}])["recall@5"].value == 1


def test_an_id_of_several_items_is_refused_where_a_row_uses_it(shop):
    with pytest.raises(UserError, match=r"line 1.*the id m names 2 catalog items"):
        shop({"targets": ["m"]})
