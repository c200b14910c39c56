"""When a run's replies are confined, and what it then reports."""

import json
from pathlib import Path

import contract
import kit
import pytest
import yaml
from grpo_recipes.common.grammar import Grammar, in_schema_order
from grpo_recipes.common.grpo.reply_grammars import infer_schema

LABELS = ["refund", "card lost", "top up"]
TICKETS = [{"question": f"Ticket {n} is about {LABELS[n % 3]}.", "answer": LABELS[n % 3]} for n in range(30)]
ORDERS = [{"question": f"Order {n}", "answer": json.dumps({"paid": n % 2 == 0, "gift": n % 3 == 0})} for n in range(30)]


def train(cli, models, rows, code=0, method="grpo", **settings):
    small = kit.sets(**{"problems": 4, "group_size": 4, "max_new_tokens": 40, "eval__samples": 1} | settings)
    data = kit.write_jsonl("rows.jsonl", rows)
    flags = ("--preset", "tiny", "--model", models(), "--data", data, "--steps", 2, "--out", "run")
    return cli("train", method, *flags, *small, code=code)


def stored(name):
    return yaml.safe_load(Path("run/config.yaml").read_text())[name]


def replies(name):
    return [text for line in kit.read_jsonl(f"run/evals/{name}.jsonl") for text in line["outputs"]]


@pytest.mark.parametrize("method", ["grpo", "expo", "spine"])
def test_labels_are_confined_by_default_before_and_after_training(cli, models, method):
    result = train(cli, models, TICKETS, method=method, labels=json.dumps(LABELS))
    assert stored("constrain") is True
    assert {text.rpartition("</think>")[2].strip() for text in replies("before") + replies("after")} <= set(LABELS)
    assert not set(replies("unconfined")) & set(LABELS) and "Without it, the trained model has" in result.out
    steps = [line for line in contract.history("run") if "sampler_gap" in line]
    assert steps and all(line["sampler_gap"] < 1e-4 and line["loss/format"] > 1 for line in steps)
    cli("predict", method, "--run", "run", "--data", "rows.jsonl", "--out", "found.jsonl")
    answers = {line["answer"] for line in kit.read_jsonl("found.jsonl")}
    assert answers <= {*LABELS, *[None] * (method == "expo")}  # ExPO's model may think until it is cut off.


def test_json_is_confined_to_the_schema_of_the_training_answers(cli, models):
    train(cli, models, ORDERS)
    assert all(set(json.loads(text)) == {"paid", "gift"} for text in replies("before") + replies("after"))


def test_a_pattern_confines_any_task(cli, models):
    train(cli, models, contract.ROWS, reply_pattern=r"\\boxed\{[0-9]\}")
    assert all(text[:7] == "\\boxed{" and len(text) == 9 for text in replies("after"))


def test_a_gold_that_the_schema_rules_out_turns_it_off(cli, models):
    Path("schema.json").write_text(json.dumps({"properties": {"paid": {"const": True}, "gift": {"type": "boolean"}}}))
    result = train(cli, models, ORDERS, json_schema="schema.json")
    assert stored("constrain") is False and not Path("run/evals/unconfined.json").exists()
    assert "rule out the answer of id" in result.err


def test_a_paper_s_preset_and_built_in_data_are_not_confined():
    rows = "rows.jsonl"
    assert kit.make_recipe("expo", "paper", data=rows, checker="choice").settings.constrain is False
    assert kit.make_recipe("spine", "demo").settings.constrain is False
    assert kit.make_recipe("expo", "demo", data=rows, checker="choice").settings.constrain is None


def test_confining_a_task_that_has_no_grammar_is_refused(cli, models):
    assert "reply_pattern=REGEX" in train(cli, models, contract.ROWS, code=2, constrain=True).err


def test_the_defaults_for_confined_labels_reach_no_free_reply():
    def advantage(**settings):
        return kit.make_recipe("grpo", "demo", data="rows.csv", checker="choice", **settings).settings.advantage

    assert advantage() == advantage(prompt="{question} What is the reason for this call?") == "by_mean"
    assert advantage(constrain=False) == advantage(reward="mine.py:score") == "standard"
    assert advantage(prompt="{question} Explain, then name the label.") == "standard"


def test_answers_whose_keys_come_in_several_orders_keep_them():
    settings = kit.make_recipe("grpo", "demo", data="rows.csv", checker="json").settings
    infer_schema([{"city": "Oslo", "days": 2}, {"days": 3, "city": "Graz"}], settings)
    grammar = Grammar.of_schema(settings.reply_schema)
    assert grammar.accepts('{"days": 1, "city": "Rome"}') and grammar.accepts('{"city": "Rome", "days": 1}')
    assert not any(map(grammar.accepts, ['{"days": "1"}', '{"town": "Rome"}', "{}"]))
    assert list(in_schema_order({"days": 3, "city": "Graz"}, settings.reply_schema)) == ["days", "city"]
