"""A `ClassLabel` is read as its name, wherever in a cell it stands."""

import kit
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value
from grpo_recipes.common.data.problems import load

MOOD = ClassLabel(names=["sad", "glad"])


@pytest.mark.parametrize("form", ["parquet", "folder"])
@pytest.mark.parametrize(
    ("feature", "cell", "column", "golds"),
    [
        (List(MOOD), lambda n: [n], "label", ["sad", "glad"]),
        ({"mood": MOOD}, lambda n: {"mood": n}, "label.mood", ["sad", "glad"]),
        ({"moods": List(MOOD)}, lambda n: {"moods": [n]}, "label", ['{"moods": ["sad"]}', '{"moods": ["glad"]}']),
    ],
)
def test_inside_lists_and_objects(tmp_path, form, feature, cell, column, golds):
    cells = {"text": list("abcd"), "label": [cell(n % 2) for n in range(4)]}
    rows = Dataset.from_dict(cells, Features({"text": Value("string"), "label": feature}))
    path = str(tmp_path / f"rows.{form}")
    rows.to_parquet(path) if form == "parquet" else rows.save_to_disk(path)
    recipe = kit.make_recipe("grpo", data=path, columns={"answer": column})
    assert [problem.answer for problem in load(recipe, [path], "train")] == golds * 2
