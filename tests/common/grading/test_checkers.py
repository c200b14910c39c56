"""The five checkers, their wording, and which one a file's answers call for."""

import json
from itertools import cycle
from pathlib import Path

import kit
import pytest
import yaml
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.grading.checkers import make_checker
from grpo_recipes.common.grading.fitting import fitting_checker
from grpo_recipes.common.system.errors import RunError, UserError
from grpo_recipes.common.task import Step

LABELS = ["card_arrival", "card", "spam", "not spam", "C++", "C", "1", "-1", "pin-blocked"]
TICKETS = [{"question": f"Ticket {n}", "answer": ["late_parcel", "refund"][n % 2], "desk": n} for n in range(8)]
OWN = """
class Reversed:
    instruction = "Write it backwards."
    template = " <{answer}>"
    def extract(self, text):
        return text.rpartition("<")[2].rstrip(">") or None
    def equal(self, gold, answer):
        return 1 / len(answer.strip("!")) and sorted(gold) == sorted(answer)
"""


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Card arrival.", "card_arrival"),
        ("**card\\_arrival**", "card_arrival"),
        ("Ticket 4471 is about card-arrival, I think", "card_arrival"),
        ("It mentions spam.\nLabel: card", "card"),
        ("<think>spam</think>not spam", "not spam"),
        ("This is not spam at all", "not spam"),
        ("The answer is pin blocked. It is no card problem.", "pin-blocked"),
        ("\\boxed{\\text{C++}}", "C++"),
        ("c", "C"),
        ("-1", "-1"),
        ("I rate it 1.", "1"),
        ("I rate it 1.5", None),
        ("spam or card", None),
        ("- spam\n- card", None),
        ("It is not card_arrival.", None),
        ("discarded", None),
        ("", None),
        ("It isn\u2019t card arrival.", None),
        ("I do not, on the whole, think that this is a card", None),
        ("Anything but card.", None),
        ("Card is wrong here.", None),
        ("non-card", None),
        ("Nothing here is spam", None),
        ("Spam: no", None),
        ("spam: 0.2\ncard: 0.8", None),
        ("1-2", None),
        ("There is no doubt that it is spam", "spam"),
        ("Card? No.", None),
        ("card\nOn reflection it is not card", None),
        ("Card. Or maybe it is spam", None),
        ("It is no card, it is spam", "spam"),
        ("Spam. It mentions a card.", "spam"),
        ("Spam, because it asks for a card", "spam"),
        ("spam\n\nI hope this answer is of use.", "spam"),
        ("\u22121", "-1"),
        ("1.0", "1"),
        ("(C)", "C"),
    ],
)
def test_choice_finds_one_label(reply, label):
    assert make_checker("choice", labels=LABELS).extract(reply) == label


@pytest.mark.parametrize(
    ("checker", "gold", "reply", "right"),
    [
        ("text", "St. Louis", "Hm. The answer is  st. louis!", True),
        ("text", "New York", "<answer>\nnew  york</answer>", True),
        ("text", "Paris", "paris.", True),
        ("text", "Paris", "Paris or Rome", False),
        ("text", "Paris", "Answer: Paris\nAnswer: Rome", False),
        ("text", "C++", "C", False),
        ("text", "?", "!", False),
        ("json", '{"a": 1, "b": [true, null]}', 'Sure:\n```json\n{"b": [true, null], "a": 1.0}\n```', True),
        ("json", "{'a': 'x'}", '{"a": "y"} or rather {"a": "x"}', True),
        ("json", '{"a": true}', '{"a": 1}', False),
        ("json", "[1, 2]", "[2, 1]", False),
        ("json", "[1, 2]", '{"cut": [1, 2], "off', False),
        ("json", "3", "3", True),
        ("json", '["caf\u00e9"]', '["cafe\u0301"]', True),
        ("json", "[1, 2]", '{"a": 1, // one\n "b": [1, 2]}', False),
        ("json", "[4]", "```json\n[4]\n```\nSee [2].", True),
        ("json", '{"a": 1}', '{"a": ' + "7" * 5000 + "}", False),
        ("json", '[{"name": "f", "arguments": {}}]', '<tool_call>{"name": "f", "arguments": {}}</tool_call>', True),
        ("json", '[{"a": 1}, {"a": 2}]', '<tool_call>{"a": 1}</tool_call><tool_call>{"a": 2}</tool_call>', True),
        ("text", "D'Arcy", "Answer: D\u2019Arcy\n\nGlad to help", True),
        ("text", "Lima", "Answer: Lima\nIt lies on the coast.", True),
        ("text", "Lima", "Answer: Lima. Or it could be Quito.", False),
        ("text", "Lima", "Answer: Lima\nQuito", False),
        ("text", "Lima", "Answer: Lima\n\nWait, it is Quito.", False),
        ("text", "Lima", "```\nLima\n```", True),
        ("text", "One.\n\nTwo.", "Answer: One.\n\nTwo.", True),
        ("math", "12\\%", "\\boxed{12 per cent}", True),
        ("math", "12", "#### 12\nI hope this answer is clear", True),
        ("json", "[]", "[" * 100_000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_and_json_verdicts(checker, gold, reply, right):
    assert make_checker(checker).right(gold, reply) is right


@pytest.mark.parametrize(
    ("answers", "fitting"),
    [
        (["12", "\\frac{1}{2}", "x + 1", "3 apples", "(1, 2)", "[0, 1]", "Evelyn"], "math"),
        (["card_arrival", "refund"] * 5, "choice"),
        (["yes", "no"] * 5, "choice"),
        (["HR", "IT", "P1"] * 5, "choice"),
        (["退款", "物流"] * 5, "choice"),
        (["Paris", "the Nile", "Marie Curie"], "text"),
        (['{"a": 1}', '["x"]', '{"a": 2}'], "json"),
    ],
)
def test_the_checker_that_fits(answers, fitting):
    assert fitting_checker(answers) == fitting


def test_labels_under_the_math_checker_are_pointed_out_before_training(tmp_path, notices):
    loaded(tmp_path, "expo", checker="math")
    assert "--set checker=choice" in notices.text


def loaded(tmp_path, method, rows=TICKETS, **settings):
    data = kit.write_jsonl(tmp_path / "rows.jsonl", rows)
    recipe = kit.make_recipe(method, data=data, **settings)
    problems = load(recipe, [data], "train")
    load(recipe, [data], "eval")
    return recipe, problems


@pytest.mark.parametrize("checker", ["choice", "text", "json", "own"])
def test_a_checker_words_the_prompt_the_hint_and_the_target(tmp_path, checker):
    (tmp_path / "own.py").write_text(OWN)
    rows = [row | {"answer": {"team": row["answer"]}} for row in TICKETS] if checker == "json" else TICKETS
    name = f"{tmp_path}/own.py:Reversed" if checker == "own" else checker
    recipe, (problem, *_) = loaded(tmp_path, "expo", rows, checker=name, constrain=False)
    sampler = kit.scripted(cycle(["It never came."]))
    (group,) = recipe.roll_out([problem], sampler, Step(1, 2))
    *members, target = group.samples
    texts = [sampler.chat.decode(request.prompt.ids) for request in sampler.engine.requests]
    assert not any("boxed" in text for text in [*texts, target.text])
    assert ("late_parcel, refund" in texts[0]) == (checker == "choice") and "late_parcel" in texts[-1]
    assert target.text.startswith("It never came.") and recipe.is_right(problem, target.text)
    assert [sample.reward for sample in members] == [0] * 4


def test_an_explanation_ends_where_it_gives_the_label_and_a_missing_one_leaves_the_label_alone(tmp_path):
    def target(reply, constrain=False, **settings):
        recipe, (problem, *_) = loaded(tmp_path, "expo", checker="choice", constrain=constrain, **settings)
        return recipe.roll_out([problem], kit.scripted(cycle([reply])), Step(1, 2))[0].samples[-1].text

    assert target("It never came. So late parcel. Bye.") == "It never came.\nlate_parcel"
    assert target("It never came. So late parcel.", constrain=None) == "<think>It never came.</think>\nlate_parcel"
    assert target("It never came.", filter_explanations=True, unexplained="answer") == "late_parcel"
    assert target("It never came. So late parcel.", variant="answer-only") == "late_parcel"


def test_spine_votes_on_labels_and_not_on_ticket_numbers(tmp_path):
    recipe, (problem, *_) = loaded(tmp_path, "spine", labels=["late_parcel", "refund"], votes=4, group_size=4)
    replies = ["Ticket 7: refund", "Refund.", "Ticket 7 is a late parcel", "7"]
    (group,) = recipe.roll_out([problem], kit.scripted(iter(replies)), Step())
    assert problem.answer is None and group.info["votes"] == {"refund": 2, "late_parcel": 1}
    with pytest.raises(UserError, match=r"--set labels="):
        loaded(tmp_path, "spine", [{"question": "Hello?"}], checker="choice")


@pytest.mark.parametrize("method", ["grpo", "expo", "spine"])
def test_a_conversation_keeps_its_turns_options_and_columns(tmp_path, method):
    turns = [("system", "Be kind."), ("user", "Hello"), ("assistant", "Yes?"), ("user", "Which is red?")]
    row = {"prompt": [{"role": r, "content": c} for r, c in turns], "options": ["sky", "rose"], "answer": "B", "n": 7}
    recipe, (problem,) = loaded(tmp_path, method, [row], checker="choice")
    *earlier, last = recipe.conversation(problem)
    assert [(message.role, message.text) for message in earlier] == turns[:3]
    assert "A. sky\nB. rose" in last.text and "boxed" not in last.text and problem.cells()["n"] == 7
    assert recipe.answer(problem, {"outputs": ["rose"]})["choice"] == "rose"
    assert recipe.answer(problem, {"outputs": ["B. rose is wrong"]})["choice"] is None


def test_a_run_keeps_its_labels_for_new_rows(cli, models):
    data, small = kit.write_jsonl("a.jsonl", TICKETS), kit.sets(checker="choice", max_new_tokens=12, problems=2)
    cli("train", "expo", "--model", models(), "--data", data, "--steps", 1, "--out", "run", *small)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["labels"] == ["late_parcel", "refund"]
    new = kit.write_jsonl("new.jsonl", [{"question": "Where is it?"}])
    cli("predict", "expo", "--run", "run", "--data", new, "--out", "answers.jsonl")
    assert "answer" in kit.read_jsonl("answers.jsonl")[0]
    one = kit.write_jsonl("one.jsonl", TICKETS[:1])
    assert json.loads(cli("eval", "expo", "--run", "run", "--data", one, "--json").out)["n"] == 1


def test_mistakes_in_a_checker_are_named(tmp_path):
    (file := tmp_path / "own.py").write_text(OWN + "half = object()\n")
    with pytest.raises(RunError, match=r"(?s)failed in equal\('a', '!'\).*own\.py\", line 8.*ZeroDivision"):
        make_checker(f"{file}:Reversed").right("a", "<!>")
    for name, fix in (("half", "needs the functions"), ("Reverse", "Did you mean 'Reversed'")):
        with pytest.raises(UserError, match=fix):
            make_checker(f"{file}:{name}")
    with pytest.raises(UserError, match="Did you mean 'choice'"):
        kit.make_recipe("grpo", checker="choices")
    with pytest.raises(UserError, match=r"line 1: the answer 'late_parcel' is not JSON"):
        loaded(tmp_path, "grpo", checker="json")


@pytest.mark.parametrize(
    ("checker", "reply"),
    [("choice", "Hm.\nrefund"), ("choice", "Hm. A refund, or late parcel"), ("text", "Hm. Answer: X")],
)
def test_a_wrong_answer_in_an_explanation_is_cut_too(checker, reply):
    assert make_checker(checker, labels=["late_parcel", "refund"]).working("late_parcel", reply) == "Hm."


def test_a_class_label_goes_by_its_name(tmp_path):
    import datasets
    from grpo_recipes.common.commands import keywords

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["ham", "spam"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    dataset.save_to_disk(tmp_path / "saved")
    for source in (keywords.sources(dataset, "data", tmp_path), [str(tmp_path / "saved")]):
        problems = load(kit.make_recipe("grpo", checker="choice"), source, "train")
        assert [(problem.answer, problem.cells()["label"]) for problem in problems] == [("spam", 1), ("ham", 0)]


def test_another_checker_rewords_a_stored_configuration(cli):
    data = kit.write_jsonl("a.jsonl", TICKETS)
    stored = yaml.safe_load(cli("train", "expo", "--data", data, "--set", "checker=math", "--dry-run").out)["settings"]
    Path("c.yaml").write_text(yaml.safe_dump(stored))
    assert "boxed" not in cli("train", "expo", "--config", "c.yaml", "--set", "checker=choice", "--dry-run").out
    Path("d.yaml").write_text("labels: [yes, no]")
    assert "in quotes" in cli("train", "spine", "--config", "d.yaml", code=2).err
    objects = kit.write_jsonl("b.jsonl", [{"question": "Who?", "answer": {"name": "Bo"}}])
    assert "checker=json" in cli("train", "expo", "--data", objects, "--set", "checker=math", code=2).err


@pytest.mark.parametrize(
    ("labels", "reply", "label"),
    [
        (["yes", "no"], "I have no way to tell.", None),
        (["yes", "no"], "No, it does not float.", "no"),
        (["退款", "物流"], "这是物流问题。", "物流"),
        (["退款", "物流"], "这不是物流问题。", None),
        (["配送", "返金"], "配送ではありません。", None),
    ],
)
def test_labels_that_are_also_words_or_have_no_spaces_around_them(labels, reply, label):
    assert make_checker("choice", labels=labels).extract(reply) == label


@pytest.mark.parametrize(
    "piece", ["not card ", "<answer>", '{"', "[1] ", "{x} ", "```", "<tool_call>", "\n", "Answer: "]
)
def test_a_reply_that_repeats_itself_at_great_length_is_wrong(piece):
    for name in ("math", "choice", "text", "json"):
        assert not make_checker(name, labels=LABELS).right("7", piece * 10_000)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("def equal(gold, answer): return 0.25", (False, 0.25)),
        ("def equal(gold, answer): return __import__('numpy').bool_(True)", (True, 1.0)),
        ("def equal(gold, answer): return None", (None, None)),
        ("def equal(gold, answer): return False, 'why'", "Return True, False"),
        ("def equal(gold, answer): return float('nan')", "returned nan"),
        ("def equal(gold, answer): return 2", "returned 2"),
        ("async def equal(gold, answer): return False", "plain function"),
        ("def equal(gold, answer): raise SystemExit(0)", r"exit in equal.*own\.py, line 3"),
    ],
)
def test_what_an_own_checker_may_return(tmp_path, body, expected):
    (file := tmp_path / "own.py").write_text(f"class Own:\n    extract = str\n    {body.replace('(g', '(self, g')}\n")
    checker = make_checker(f"{file}:Own")
    if isinstance(expected, str):
        with pytest.raises(RunError, match=expected):
            checker.right("a", "b")
    else:
        assert (checker.right("a", "b"), checker.credit("a", "b")) == expected


ORDERS = [
    {"question": "Two teas for Bo.", "answer": {"who": "Bo", "order": {"drink": "tea", "count": 2}}},
    {"question": "A cocoa.", "answer": {"order": {"drink": "cocoa", "count": 1}}},
]


def test_json_tells_the_fields_pays_for_each_and_reports_each(tmp_path):
    recipe, problems = loaded(tmp_path, "grpo", ORDERS)
    fields = "Fields: who (optional), order (object with drink, count (integer))\n\n"
    assert recipe.conversation(problems[1])[-1].text.startswith(fields + "A cocoa.")
    replies = ['{"who": "Bo", "order": {"drink": "tea", "count": 3}, "tip": 1}', json.dumps(ORDERS[1]["answer"])]
    assert [recipe.checker_reward(*pair) for pair in zip(problems, replies, strict=True)] == [2 / 4, 1]
    metrics = recipe.harness.score(problems, [{"outputs": [reply]} for reply in replies])
    assert {name: metric.value for name, metric in metrics.items()} == {
        "accuracy": 0.5,
        "parse_rate": 1,
        "partial_credit": 0.75,
        "field/who": 1,
        "field/order.drink": 1,
        "field/order.count": 0.5,
    }
    recipe.settings.partial_credit = False
    assert recipe.checker_reward(problems[0], replies[0]) == 0


def test_a_json_schema_words_the_fields_and_is_not_needed_again(tmp_path):
    size = {"enum": ["S", "L"], "description": "of the cup"}
    schema = {"properties": {"size": {"$ref": "#/$defs/Size"}, "next": {"$ref": "#"}}, "$defs": {"Size": size}}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    recipe, problems = loaded(tmp_path, "grpo", ORDERS, json_schema=str(file))
    assert 'Fields: size ("S" or "L"; of the cup), next (object' in recipe.conversation(problems[0])[-1].text
    assert recipe.settings.json_schema is None
    with pytest.raises(UserError, match="no 'properties'"):
        kit.make_recipe("grpo", json_schema={"type": "string"})


def test_golds_that_no_reply_could_match_are_found_at_load(tmp_path, notices):
    recipe = kit.make_recipe("grpo", labels=["up", "down"])
    with pytest.raises(UserError, match="8 of 8 answers that were tried are not right"):
        load(recipe, [kit.write_jsonl(tmp_path / "a.jsonl", TICKETS)], "eval")
    (file := tmp_path / "own.py").write_text(OWN.replace("sorted(gold) ==", "sorted(gold) !="))
    loaded(tmp_path, "grpo", checker=f"{file}:Reversed")
    assert "8 of 8 answers that were tried" in notices.text
