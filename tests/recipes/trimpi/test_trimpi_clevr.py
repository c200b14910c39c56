"""ClevrPolicy: trees, the oracle, scenes and their files."""

import csv
import json
import re
import shutil
from collections import Counter

import kit
import pytest
from grpo_recipes.common.data.problems import hold_out, load, load_splits
from grpo_recipes.common.samples import Picture
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.seeds import rng
from grpo_recipes.recipes.trimpi.builtin import scenes, tiny, trees
from grpo_recipes.recipes.trimpi.builtin.trees import Node
from grpo_recipes.recipes.trimpi.config import ATTRIBUTE_OF, ClevrSettings


def thing(size, color, material, shape):
    return {"size": size, "color": color, "material": material, "shape": shape, "x": 0.5, "y": 0.5, "r": 0.1}


@pytest.mark.parametrize(("depth", "count"), [(2, 4), (4, 16), (6, 55)])
def test_outcomes_at_the_papers_depths(depth, count):
    for seed in range(30):
        tree = trees.named_tree("Alder", ClevrSettings(depth=depth, seed=seed))
        assert sorted(trees.outcomes(tree)) == list(range(count))


def test_no_path_repeats_a_test_or_returns_to_a_settled_attribute():
    def walk(node, values, settled):
        if isinstance(node, Node):
            assert node.value not in values and ATTRIBUTE_OF[node.value] not in settled
            walk(node.yes, values | {node.value}, settled | {ATTRIBUTE_OF[node.value]})
            walk(node.no, values | {node.value}, settled)

    for name in trees.NAMES:
        walk(trees.named_tree(name, ClevrSettings(depth=6)), set(), set())


def test_a_true_edge_narrows_the_objects_and_a_false_one_keeps_them():
    tree = Node("cyan", Node("small", 0, 1), Node("cube", 2, 3))
    small_red = thing("small", "red", "metal", "cube")
    checks, answer = trees.follow(tree, [thing("large", "cyan", "rubber", "sphere"), small_red])
    assert answer == "Case 1"
    assert trees.trace(checks, "prose") == (
        "Condition 1: there is a cyan object. Condition 1.1: there is no small cyan object."
    )
    assert trees.follow(tree, [small_red])[1] == "Case 2"


def test_a_reader_of_the_written_policy_agrees_with_the_oracle():
    settings, draw = ClevrSettings(depth=6), rng("reader")
    for name in trees.NAMES:
        tree = trees.named_tree(name, settings)
        (text,) = trees.render(name, tree, "prose", None)
        pattern = r"Condition ([\d.]+): is there an object whose (\w+) is (\w+)\? If so, (.+)\. If not, (.+)\."
        sections = {section: rest for section, *rest in re.findall(pattern, text)}
        for _ in range(20):
            left = things = scenes.random_scene(draw, settings, "test")
            action = "go to 1"
            while action.startswith("go to"):
                attribute, value, yes, no = sections[action.removeprefix("go to ")]
                matching = [each for each in left if each[attribute] == value]
                action, left = (yes, matching) if matching else (no, left)
            assert action == f"answer {trees.follow(tree, things)[1]}"


def test_a_pictured_test_shows_its_value_and_does_not_name_it():
    recipe = kit.make_recipe("trimpi", "gpu", clevr={"pictured": 1.0, "depth": 2, "drawn_test": 1})
    (query, *_) = load(recipe, ["builtin:clevr/test"], "eval")
    parts = recipe.prompts.policy(query)
    assert sum(isinstance(part, Picture) for part in parts) == 3
    assert not set(ATTRIBUTE_OF) & set(re.findall(r"\w+", "".join(p for p in parts if isinstance(p, str))))
    colors = {color for _, color in scenes.crop("cyan", recipe.settings.clevr).load().getcolors()}
    assert scenes.COLORS["cyan"] in colors


def test_every_value_is_visible_in_a_drawing():
    base = thing("large", "gray", "rubber", "cube")
    variations = [base | {ATTRIBUTE_OF[v]: v} for v in ATTRIBUTE_OF if v not in base.values() and v != "small"]
    drawings = {scenes.draw_scene([each], 64).tobytes() for each in [base, base | {"r": 0.05}, *variations]}
    assert len(drawings) == len(variations) + 2


def test_the_tiny_task_is_balanced_disjoint_and_independent_of_the_runs_seed(notices):
    small = {"drawn_train": 120, "drawn_test": 480}
    recipe = kit.make_recipe("trimpi", clevr=small)
    splits = load_splits(recipe)
    assert "Overlap" not in notices.text
    assert max(Counter((q.policy, q.answer) for q in splits.held_out).values()) < 0.45 * 80
    assert load(kit.make_recipe("trimpi", seed=5, clevr=small), ["builtin:clevr/train"], "train") == splits.train
    for name in tiny.WORLD.model_fields_set:
        assert getattr(recipe.settings.clevr, name) == getattr(tiny.WORLD, name)


def test_real_scenes_are_labelled_under_every_policy(samples, notices):
    scenes._warn_of_drawing.cache_clear()
    recipe = kit.make_recipe("trimpi", "paper")
    queries = load(recipe, [str(samples / "clevr/CLEVR_train_scenes.json")], "train")
    assert len(queries) == 1500 and len({query.id for query in queries}) == 1500
    assert sum(bool(query.images) for query in queries) == 40
    assert notices.text.count("drawn from their objects") == 1
    assert len({query.answer for query in queries}) > 40
    splits = hold_out(queries, 0.1)
    assert len(splits.held_out) == 150
    assert not {q.identity() for q in splits.train} & {q.identity() for q in splits.held_out}


def test_a_named_image_folder_must_hold_every_image(samples):
    recipe = kit.make_recipe("trimpi", "paper", clevr={"images": str(samples / "clevr/images")})
    with pytest.raises(UserError, match=r"item 1: the image 'CLEVR_train_000005\.png' is not in"):
        load(recipe, [str(samples / "clevr/CLEVR_train_scenes.json")], "train")


def test_clevrs_own_layout_and_real_crops(samples, tmp_path):
    shutil.copytree(samples / "clevr/images", tmp_path / "images/train")
    (tmp_path / "scenes").mkdir()
    file = str(shutil.copy(samples / "clevr/CLEVR_train_scenes.json", tmp_path / "scenes"))
    recipe = kit.make_recipe("trimpi", "paper", clevr={"crops_from": file, "policies": 1})
    assert sum(bool(query.images) for query in load(recipe, [file], "train")) == 4
    for color, channel in (("green", 1), ("blue", 2)):
        middle = scenes.crop(color, recipe.settings.clevr).load().crop((48, 48, 58, 58)).resize((1, 1)).getpixel((0, 0))
        assert middle.index(max(middle)) == channel
    with pytest.raises(UserError, match="no scene with an image has a red object"):
        scenes.crop("red", recipe.settings.clevr)


@pytest.mark.parametrize("source", ["builtin:clevr/test", "builtin:gta/test", "clevr/CLEVR_train_scenes.json"])
def test_prepared_rows_read_back_from_jsonl_and_csv(cli, source, request):
    if not source.startswith("builtin"):
        source = str(request.getfixturevalue("samples") / source)
    recipe = kit.make_recipe("trimpi", "demo", data=source)
    cli("prepare", "trimpi", "--data", source, "--out", "rows.jsonl")
    records = kit.read_jsonl("rows.jsonl")
    with open("rows.csv", "w", newline="", encoding="utf-8-sig") as file:  # noqa: PTH123
        writer = csv.DictWriter(file, sorted({name for record in records for name in record}), delimiter=";")
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records)
    for purpose in ("train", "eval"):
        expected = load(recipe, [source], purpose)
        assert load(recipe, ["rows.jsonl"], purpose) == load(recipe, ["rows.csv"], purpose) == expected


def test_rows_prepared_under_other_trees_are_refused(cli):
    cli("prepare", "trimpi", "--data", "builtin:clevr/test", "--out", "rows.jsonl", "--set", "clevr.depth=4")
    assert "settings that the file was prepared with" in cli("train", "trimpi", "--data", "rows.jsonl", code=2).err


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ([thing("small", "pink", "metal", "cube")], "object 1 needs a 'color'"),
        ([thing("small", "red", "metal", "cube") | {"x": "left"}], "needs 'pixel_coords'"),
        (["cube"], "object 1 needs a 'shape'"),
        ([], "'objects' is empty"),
    ],
)
def test_a_broken_scene_is_named(tmp_path, objects, message):
    file = kit.write_jsonl(tmp_path / "scenes.jsonl", [{"objects": objects}])
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load(kit.make_recipe("trimpi"), [file], "train")


@pytest.mark.parametrize("clevr", [{"values": ["redd"]}, {"objects": [3, 5]}, {"objects": [3, 2]}])
def test_impossible_worlds_are_refused(clevr):
    with pytest.raises(UserError, match="Setting clevr"):
        kit.make_recipe("trimpi", clevr=clevr)
