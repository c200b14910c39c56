"""How the user's own rows are scored, and that all of them are used."""

import json

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.task import Step
from grpo_recipes.recipes.trimpi.reward import reply


def refund(**arguments):
    return json.dumps({"name": "issue_refund", "arguments": arguments})


GOLD = refund(order="A-17", amount=45)


@pytest.fixture
def custom_task(tmp_path):
    (tmp_path / "policy.md").write_text("Refund new orders.")

    def made(answers, preset="demo", **settings):
        rows = [{"query": f"Order {n}?", "answer": answer, "trace": "So."} for n, answer in enumerate(answers)]
        data = kit.write_jsonl(tmp_path / "rows.jsonl", rows)
        recipe = kit.make_recipe("trimpi", preset, data=data, policy=str(tmp_path / "policy.md"), **settings)
        return recipe, load(recipe, [data], "train")

    return made


def marks(recipe, queries, text):
    """The accuracy in training, and in evaluation."""
    (group,) = recipe.roll_out(queries, kit.scripted(lambda *_: text), Step())
    return group.samples[0].info["accuracy"], recipe.harness.score(queries, [{"outputs": [text]}])["accuracy"].value


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (GOLD, refund(amount=45.0, order="A-17"), refund(order="A-17", amount=-45)),
        (GOLD, GOLD[1:-1], refund(order="A-18", amount=45)),
        (GOLD, GOLD.replace("_", "\\_"), refund(order="A-17", amount=45, to="me")),
        (refund(all=True), refund(all=True), refund(all=1)),
        ('{"a": 1, "b": [2]}', '{"b":[2],"a":1}', '{"a": 1}'),
        ("store_credit", "\\texttt{store\\_credit}", "store"),
        ("15%", "15\\%", "15"),
        ("45", "45.00", "-45"),
        ("$1200", "\\$1{,}200.00", "\\$120"),
        ("00120", "00120", "120"),
    ],
)
def test_an_answer_is_right_or_wrong(custom_task, gold, right, wrong):
    recipe, queries = custom_task([gold])
    assert [marks(recipe, queries, reply(answer, "So.")) for answer in (right, wrong)] == [(1, 1), (0, 0)]


def test_an_invented_argument_lowers_the_argument_score_and_partial_credit_can_be_asked_for(custom_task):
    recipe, queries = custom_task([GOLD])
    metrics = recipe.harness.score(queries, [{"outputs": [reply(refund(order="A-17", amount=45, to="me"))]}])
    assert (metrics["name_accuracy"].value, metrics["argument_score"].value) == (1, pytest.approx(2 / 3))
    assert marks(*custom_task([GOLD], matching="paper"), reply(refund(order="A-17"))) == (0.75, 0.75)


def test_a_checker_judges_in_training_evaluation_and_prediction(custom_task, tmp_path):
    assert marks(*custom_task(["1.10"], checker="text"), reply("1.1")) == (0, 0)
    assert marks(*custom_task(['{"a": 1}'], checker="json"), '\\boxed{"a": 1.0}') == (1, 1)
    (tmp_path / "near.py").write_text(
        "class Near:\n"
        "    def extract(self, text): return text.split()[-1]\n"
        "    def equal(self, gold, answer): return abs(float(gold) - float(answer)) < 1\n"
    )
    recipe, queries = custom_task(["45"], checker=f"{tmp_path}/near.py:Near")
    assert [marks(recipe, queries, text) for text in ("About 45.5", "About 47")] == [(1, 1), (0, 0)]
    assert recipe.answer(queries[0], {"outputs": ["About 45.5"]})["answer"] == "45.5"
    assert recipe.all_user_code() == [recipe.settings.checker]


def test_the_default_preset_warms_up_on_every_trace(custom_task):
    recipe, queries = custom_task(["deny"] * 54)
    _, pretrain, sft, _ = recipe.method.stages(queries)
    assert [stage.settings.step_count(stage.size) * stage.settings.batch_size for stage in (pretrain, sft)] == [54, 54]
