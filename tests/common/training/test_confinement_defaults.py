"""Whether replies are confined, for data of many shapes. No model is loaded."""

import json

import kit
import pytest
from grpo_recipes.common.grammar import GrammarError
from grpo_recipes.common.training.validation import load_rows

COLOURS = ["red", "blue"]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def written(name, golds, **cells):
    texts = [gold if isinstance(gold, str) else json.dumps(gold) for gold in golds]
    return kit.write_jsonl(name, [{"question": f"{name} {n}", "answer": text, **cells} for n, text in enumerate(texts)])


def loaded(golds, cells=None, **settings):
    """The task, and a training row."""
    data = written("rows.jsonl", golds * 4, **cells or {})
    recipe = kit.make_recipe("grpo", "demo", data=data, near_copies=False, **settings)
    return recipe.task, load_rows(recipe).train[0]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_test_label_that_no_reply_can_match_leaves_it_on():
    task, row = loaded(COLOURS, eval_data=written("test.jsonl", ["red", "green"]))
    assert json.loads(task.confining(row).choices) == ["blue", "red"]


def test_a_test_answer_with_another_key_turns_it_off():
    task, _ = loaded([{"a": 1}, {"a": 2}], eval_data=written("test.jsonl", [{"a": 1, "b": 2}]))
    assert task.settings.constrain is False


def test_the_defaults_for_confined_labels_are_not_given_to_unconfined_built_in_data():
    def settings(**more):
        return kit.make_recipe("grpo", "demo", data="builtin:kinds/test", checker="choice", **more).settings

    assert settings().constrain is False
    assert settings().label_smoothing == 0 < settings(constrain=True).label_smoothing


def test_each_object_s_keys_are_put_in_its_own_order():
    task, row = loaded([{"a": 1, "b": 2, "c": [{"b": 3, "a": 4}]}, {"a": 1, "b": 2, "c": [{"a": 4, "b": 3}]}])
    assert task.settings.constrain and task.gold_reply(row) == '{"a": 1, "b": 2, "c": [{"b": 3, "a": 4}]}'


def test_a_gold_is_spelled_by_the_definitions_that_its_schema_refers_to():
    schema = {
        "$defs": {"Part": {"type": "object", "properties": {"n": INTEGER, "id": STRING}}},
        "type": "object",
        "properties": {"id": STRING, "part": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Part"}]}, "n": INTEGER},
    }
    task, row = loaded([{"n": 1.0, "part": {"id": "y", "n": 2}, "id": "x"}], json_schema=schema)
    assert task.settings.constrain and task.gold_reply(row) == '{"id": "x", "part": {"n": 2, "id": "y"}, "n": 1}'


def test_answers_whose_schema_is_too_large_turn_the_default_off():
    golds = [{f"key{i}": {f"inner{j}": "x" for j in range(60)}} for i in range(60)]
    assert loaded(golds)[0].settings.constrain is False
    with pytest.raises(GrammarError, match="constrain=false"):
        loaded(golds, constrain=True)


def test_a_schema_that_lists_properties_without_a_type_is_an_object_s():
    task, row = loaded([{"n": 1}, {"n": 2}], json_schema={"properties": {"n": INTEGER}})
    assert [task.confining(row).accepts(text) for text in ('{"n": 3}', "3", '{"z": 3}')] == [True, False, False]


def test_a_system_message_can_ask_for_thinking():
    task, row = loaded(COLOURS, {"system": "Reason inside <think></think>."})
    assert task.confining(row).thinks


def test_a_label_that_is_a_question_is_right_as_the_grammar_writes_it():
    task, row = loaded(["Where is my card?", "How do I top up?"])
    assert task.is_right(row, task.gold_reply(row))
    task, row = loaded(COLOURS)
    assert not task.is_right(row, f"{row.answer}?")
