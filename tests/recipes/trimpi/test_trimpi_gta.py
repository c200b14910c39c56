"""GTAPolicy: versions, dialogues and the tool-call score."""

import json
from itertools import product

import kit
import pytest
from grpo_recipes.common.data.problems import hold_out, load, load_splits
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.trimpi.builtin import gta
from grpo_recipes.recipes.trimpi.calls import (
    Call,
    argument_score,
    bert_score,
    box_overlap,
    evaluate_expression,
    parse_call,
    word_overlap,
)
from grpo_recipes.recipes.trimpi.config import TrimpiSettings
from grpo_recipes.recipes.trimpi.data import Query
from grpo_recipes.recipes.trimpi.reward import reply
from grpo_recipes.recipes.trimpi.scoring import Scorer

SETTINGS = TrimpiSettings()


def accuracy(gold, text, settings):
    return Scorer(settings).accuracy(Query(id="1", query="?", answer=gold, profile={"account": "A"}), text)


def test_versions_follow_the_papers_table_on_every_boundary():
    for a, c, age in product("ABCD", (0, 249, 250, 251, 499, 500, 501, 749, 750, 751), (20, 21, 59, 60)):
        expected = {
            "ImageDescription": 5 if a == "A" else (4 if c > 500 else 3) if a in "BC" else 2 if c > 500 else 1,
            "OCR": 5 if c <= 250 else (4 if a in "AB" else 3) if c <= 750 else 2 if age < 21 else 1,
            "GoogleSearch": 1 if age < 21 else 2 if c < 500 else 3,
            "TextToImage": 1 if a != "D" else 2 if c > 500 else 3,
            "RegionAttributeDescription": 2 if a in "AB" else 1,
            "CountGivenObject": min(4, 1 + c // 250),
            "ImageStylization": 1 if age < 21 else 2 if age < 60 else 3,
        }
        profile = {"account": a, "credits": c, "age": age}
        for tool, version in expected.items():
            assert gta.versioned(tool, profile) == f"{tool}_v{version}" != gta.versioned(tool, profile, changed=True)
        assert gta.versioned("Calculator", profile) == "Calculator"


def test_traces_and_overrides_cite_the_written_policy():
    profile = {"account": "C", "credits": 600, "age": 30}
    assert "rule 2.3 gives version 3 if credits <= 750" in gta.trace("OCR_v3", profile)
    assert "2.3 Use OCR_v3 if credits <= 750." in gta.render()
    assert f"2.3 Use {gta.versioned('OCR', profile, changed=True)} if" in gta.render(changed=True)


def test_the_worked_example_scores_five_sixths():
    gold = Call("DrawBox", {"image": "a.png", "bbox": "(0, 0, 2, 2)"})
    given = Call("DrawBox", {"image": "a.png", "bbox": [1, 0, 3, 2]})
    assert accuracy(gold.text(), reply(given.text(), "so"), SETTINGS) == pytest.approx(5 / 6)
    assert accuracy(gold.text(), reply(given._replace(name="DrawBox_v1").text()), SETTINGS) == 0
    assert accuracy(gold.text(), reply(Call("DrawBox", {}).text()), SETTINGS) == 0.5


def test_a_call_is_read_with_or_without_its_own_braces():
    gold = Call("Plot", {"command": "print('}')"}).text()
    assert accuracy(gold, reply(gold, "so"), SETTINGS) == 1
    assert accuracy(Call("OCR", {"image": "a"}).text(), '\\boxed{"name": "OCR", "arguments": {"image": "a"}}', SETTINGS)
    for text in ("", "[1]", '{"name": 3, "arguments": {}}', '{"name": "OCR"}', "{" * 5000, '{"a":' * 5000):
        assert parse_call(text) is None


@pytest.mark.parametrize(
    ("name", "gold", "given", "score"),
    [
        ("expression", "3 * 4", "24/2", 1),
        ("expression", "math.sqrt(16)", 4, 1),
        ("expression", "3 * 4", "3 + 4", 0),
        ("expression", "x", "y", 0),
        ("k", 4, "4", 1),
        ("top1", True, "True", 1),
        ("image", "image/1.jpg", "1.jpg", 0),
        ("query", "population of Fez", "Fez population", 0.8),
    ],
)
def test_argument_scores(name, gold, given, score):
    assert argument_score(name, gold, given, word_overlap) == pytest.approx(score)


@pytest.mark.parametrize("box", ["(2, 2, 0, 0)", "(5, 5, 6, 6)", "(1, 2)", "none", f"(0, 0, {'9' * 400}, 1)"])
def test_broken_and_distant_boxes_score_zero(box):
    assert box_overlap("(0, 0, 2, 2)", box) == 0


@pytest.mark.parametrize(
    "text", ["print(1)", "(1).real", "9**9**9**9", "'a' * 9", "1/0", "[1][0]", "-" * 900 + "x", "1\0", "1e999", ""]
)
def test_the_evaluator_does_arithmetic_only(text):
    assert evaluate_expression(text) is None


def test_bert_score_ranks_by_shared_tokens(models):
    similarity = bert_score(models("llama"), 0)
    assert similarity("the sum", "the sum") == pytest.approx(1)
    assert 1 > similarity("the sum of the numbers", "the sum") > similarity("the sum of the numbers", "1999")
    assert similarity("the sum", "") == 0
    with pytest.raises(UserError, match="has 2 layers"):
        bert_score(models("llama"), 17)


def dialogue(question, name="OCR"):
    def call(name, **arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}

    return {
        "tools": [],
        "files": [{"type": "image", "path": "image/image_1.jpg"}],
        "dialogs": [
            {"role": "user", "content": question},
            call(name, image="image/image_1.jpg") | {"thought": "a private thought"},
            {"role": "tool", "name": name, "content": {"type": "text", "content": "7 euros"}},
            call("Calculator", expression="7*2"),
            {"role": "tool", "name": "Calculator", "content": {"type": "text", "content": "14"}},
            {"role": "assistant", "content": "14"},
        ],
        "gt_answer": None,
    }


def test_gtas_file_gives_one_row_per_call_and_is_split_by_dialogue(tmp_path):
    (tmp_path / "image").mkdir()
    kit.noise(0).load().save(tmp_path / "image/image_1.jpg")
    file = tmp_path / "dataset.json"
    file.write_text(json.dumps({str(n): dialogue(f"Cost of {n}?") for n in range(5)}, indent=4))
    recipe = kit.make_recipe("trimpi", "demo")
    first, second, *_ = queries = load(recipe, [str(file)], "train")
    assert len(queries) == 10 and first.images == [str(tmp_path / "image/image_1.jpg")]
    assert parse_call(first.answer).name == gta.versioned("OCR", first.profile)
    assert gta.describe(first.profile) in recipe.conversation(first)[0].text
    assert "7 euros" in second.query and "7 euros" not in first.query
    assert not any(leak in second.query for leak in ("_v", "7*2", "private"))
    assert len({query.dialogue for query in hold_out(queries, 0.2).held_out}) == 1

    file.write_text(json.dumps([dialogue("Cost?", name="Ocr2")]))
    with pytest.raises(UserError, match="item 1: GTAPolicy has no tool 'Ocr2'"):
        load(recipe, [str(file)], "train")


def test_the_embedded_set_uses_every_tool_and_its_gold_scores_full_marks(notices):
    recipe = kit.make_recipe("trimpi", "demo", data="builtin:gta/validation", eval_data="builtin:gta/test")
    queries = load_splits(recipe).train
    assert "also test rows" not in notices.text
    assert {gta.unversioned(parse_call(query.answer).name) for query in queries} == set(gta.TOOLS)
    outputs = [{"outputs": [reply(q.answer)], "override_outputs": [reply(q.answer)]} for q in queries]
    metrics = recipe.harness.score(queries, outputs)
    assert [metrics[name].value for name in ("accuracy", "name_accuracy", "argument_score")] == [1, 1, 1]
    unversioned = sum("_v" not in parse_call(query.answer).name for query in queries)
    assert metrics["override_accuracy"].value == pytest.approx(unversioned / len(queries))
