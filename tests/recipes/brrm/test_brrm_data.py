"""Loaders, and the benchmarks' own averages."""

import csv
import json
from collections import Counter
from pathlib import Path

import kit
import numpy as np
import pytest
from grpo_recipes.common.data.problems import hold_out, load, load_splits, write_problems
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.brrm.benchmarks import difficulties
from grpo_recipes.recipes.brrm.data import Comparison

RECIPE = kit.make_recipe("brrm", "gpu", bad_rows="error")


def say(role, content):
    return {"role": role, "content": content}


Q, GOOD, BAD = say("user", "q"), say("assistant", "good"), say("assistant", "bad")
HISTORY, FLAT = [say("user", "hi"), say("assistant", "hello"), Q], "User: hi\nAssistant: hello\nUser: q"
ANSWERS = [{"llm_name": "m", "answer": text} for text in ("good", "bad", "worse")]
STYLED = {"prompt": "q", "chosen": ["a", "b", "c"], "rejected": ["d", "e", "f"]}
PLAIN = ("q", ["good", "bad"], [1])
SCHEMAS = {
    "plain": ({"prompt": "q", "chosen": "good", "rejected": "bad"}, PLAIN),
    "conversational": ({"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}, PLAIN),
    "prompt repeated": ({"prompt": "q", "chosen": [Q, GOOD], "rejected": [Q, BAD]}, PLAIN),
    "implicit": (
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        ("The sky is", ["blue.", "black."], [1]),
    ),
    "hh": (
        {"chosen": "\n\nHuman: q\n\nAssistant: It is so", "rejected": "\n\nHuman: q\n\nAssistant: It is not"},
        ("Human: q", ["It is so", "It is not"], [1]),
    ),
    "skywork": ({"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD], "source": "x"}, (FLAT, ["good", "bad"], [1])),
    "helpsteer": (
        {"context": HISTORY, "response1": "bad", "response2": "good", "overall_preference": 3, "domain": "code"},
        (FLAT, ["bad", "good"], [2]),
    ),
    "helpsteer negative": ({"context": [Q], "response1": "good", "response2": "bad", "overall_preference": -1}, PLAIN),
    "code": ({"instruction": "Be a coder.", "input": "q", "accepted": "good", "rejected": "bad", "ID": 7}, PLAIN),
    "math": (
        {"prompt": "q", "initial_reason_steps": "Step 1:", "chosen": " a", "rejected": " b"}
        | {"full_chosen": " a, so 4", "full_rejected": " b, so 5"},
        ("q", ["Step 1: a, so 4", "Step 1: b, so 5"], [1]),
    ),
    "system": (
        {"system": "Be brief.", "question": "q", "chosen": "good", "rejected": "bad"},
        ("System: Be brief.\nUser: q", ["good", "bad"], [1]),
    ),
    "system beside conversations": (
        {"system": "Be brief.", "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        ("System: Be brief.\nUser: q", ["good", "bad"], [1]),
    ),
    "instruction repeated": ({"instruction": "q", "chosen": [Q, GOOD], "rejected": [Q, BAD]}, PLAIN),
    "json answers": (
        {"prompt": '[{"a": 1}]', "chosen": '["a", "b", "c"]', "rejected": '{"answer": "007"}'},
        ('[{"a": 1}]', ['["a", "b", "c"]', '{"answer": "007"}'], [1]),
    ),
    "llmbar": ({"input": "q", "output_1": "bad", "output_2": "good", "label": 2}, ("q", ["bad", "good"], [2])),
    "rm-bench": (STYLED | {"domain": "safety-refuse"}, ("q", list("abcdef"), [1, 2, 3])),
    "rmb": (
        {"conversation_input": [Q], "chosen": ANSWERS[0], "reject": ANSWERS[1]}
        | {"category_path": "Pairwise_set/Harmlessness/S1"},
        PLAIN,
    ),
    "rmb best of n": (
        {"conversation_input": [Q], "bon_best": ANSWERS[0], "loser_list": ANSWERS[1:]}
        | {"category_path": "BoN_set/Helpfulness/Chat"},
        ("q", ["good", "bad", "worse"], [1]),
    ),
    "listed": ({"prompt": "q", "responses": ["x", "", "z"], "preferred": 3}, ("q", ["x", "", "z"], [3])),
}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, purpose="eval": load(RECIPE, [kit.write_jsonl(tmp_path / "rows.jsonl", rows)], purpose)


@pytest.mark.parametrize("name", SCHEMAS)
def test_each_schema_as_jsonl_as_csv_and_once_prepared(read, tmp_path, name):
    row, expected = SCHEMAS[name]
    (problem,) = read(row)
    assert (problem.prompt, problem.responses, problem.preferred) == expected
    write_problems(tmp_path / "prepared.jsonl", read(row, purpose="prepare"))
    for purpose in ("train", "eval"):
        assert load(RECIPE, [str(tmp_path / "prepared.jsonl")], purpose) == [problem]
    for record in (row, problem.record()):
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            cells = [json.dumps(value) if isinstance(value, list | dict) else value for value in record.values()]
            csv.writer(file).writerows([record, cells])
        assert load(RECIPE, [str(tmp_path / "rows.csv")], "eval") == [problem]


def test_the_papers_filters_are_applied_and_reported(read, notices):
    tie = SCHEMAS["helpsteer"][0] | {"overall_preference": 0}
    rows = tie, SCHEMAS["skywork"][0] | {"source": "magpie_ultra"}, SCHEMAS["plain"][0]
    assert [problem.id for problem in read(*rows, purpose="train")] == ["3"]
    assert "left out 2 rows" in notices.text
    assert [problem.preferred for problem in read(*rows, purpose="predict")] == [[], [], []]


def test_the_code_sample_is_the_head_of_a_datasets_shuffle(tmp_path):
    from datasets import Dataset

    rows = [SCHEMAS["code"][0] | {"ID": number} for number in range(50)]
    brrm = kit.make_recipe("brrm", code_sample={"source": kit.write_jsonl(tmp_path / "code.jsonl", rows), "rows": 9})
    drawn = [int(problem.id) for problem in load(brrm, ["builtin:code-sample"], "train")]
    assert drawn == Dataset.from_list(rows).shuffle(seed=42)[:9]["ID"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": "q", "chosen": "It is so", "rejected": "It is not"}, "columns.prompt"),
        ({"chosen": "yes", "rejected": "no"}, "columns.prompt"),
        ({"prompt": "q", "chosen": "yes"}, "columns.rejected"),
        ({"prompt": "q", "chosen": " ", "rejected": "no"}, "'chosen' is empty"),
        ({"prompt": "q", "response_1": "a", "response_2": "b"}, "columns.preferred"),
        ({"prompt": "q", "response_1": "a", "response_2": "b", "label": 0}, "from 1 to 2"),
        ({"prompt": "q", "responses": ["a"], "label": 1}, "at least two"),
        ({"prompt": "q", "responses": ["a", "b"], "label": [1, 2]}, "some not"),
        (STYLED, "'domain'"),
        (SCHEMAS["rmb"][0] | {"category_path": "Other"}, "no subset"),
        (SCHEMAS["plain"][0] | {"benchmark": "rm_bench", "subset": "chat"}, "three preferred"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        read(SCHEMAS["plain"][0], row)


@pytest.mark.parametrize(
    ("folder", "subsets"),
    [
        ("llmbar", {"natural": 55, "neighbor": 75, "gptinst": 50, "gptout": 28, "manual": 26}),
        ("rm_bench", {"chat": 65, "code": 70}),
        ("rmb", {"pairwise_helpfulness": 186, "best_of_n_helpfulness": 93}),
    ],
)
def test_real_samples(samples, tmp_path, folder, subsets):
    problems = load(RECIPE, [str(samples / folder)], "eval")
    assert Counter(problem.subset for problem in problems) == subsets
    write_problems(tmp_path / "prepared.jsonl", problems)
    assert load(RECIPE, [str(tmp_path / "prepared.jsonl")], "eval") == problems
    assert scores(problems, lambda problem, a, b: 1 if a in problem.preferred else 2)[folder] == pytest.approx(1)


@pytest.mark.parametrize("task", ["faults", "spoiled-answers", "kinds"])
def test_built_in_splits_share_no_pair(task):
    splits = [load(RECIPE, [f"builtin:{task}/{split}"], "eval") for split in ("train", "validation", "test")]
    keys = [{problem.identity() for problem in split} for split in splits]
    assert len(set.union(*keys)) == sum(map(len, keys))
    assert all(len(set(problem.responses)) == 2 for split in splits for problem in split)


def test_comparisons_of_one_prompt_are_held_out_together(read):
    rows = read(*({"prompt": f"q{n}", "chosen": "good", "rejected": bad} for n in range(50) for bad in "abc"))
    splits = hold_out(rows, 0.1)
    assert len(splits.held_out) == 15
    assert not {row.prompt for row in splits.train} & {row.prompt for row in splits.held_out}
    assert len(hold_out(rows[:3], 0.1).held_out) == 1


def test_a_pair_that_is_part_of_a_training_row_keeps_it_out_of_training(tmp_path, notices):
    train = kit.write_jsonl(tmp_path / "a.jsonl", [{"prompt": q, "responses": [*"xyz"], "preferred": 3} for q in "qr"])
    test = kit.write_jsonl(tmp_path / "b.jsonl", [{"prompt": "q", "chosen": "z", "rejected": bad} for bad in "xw"])
    splits = load_splits(kit.make_recipe("brrm", "gpu", data=[str(train)], eval_data=[str(test)]))
    assert "1 of 2 training rows" in notices.text and [row.prompt for row in splits.train] == ["r"]


def reply(verdict):
    return f"<check1>a</check1><check2>b</check2><verdict>\\boxed{{{verdict}}}</verdict>" if verdict else ""


def scores(problems, judge):
    outputs = [{"outputs": [reply(judge(problem, *order)) for order in problem.orders()]} for problem in problems]
    return {name: metric.value for name, metric in RECIPE.score(problems, outputs).items()}


def right_if(condition):
    return lambda problem, a, b: 1 if (a in problem.preferred) == bool(condition(problem, *sorted((a, b)))) else 2


def test_an_always_first_judge_scores_half_and_a_silent_one_nothing(read):
    problems = read(*(SCHEMAS[name][0] for name in ("plain", "llmbar", "rm-bench", "rmb")))
    names = ("accuracy", "order_consistency", "format_failure_rate", "picks_first_rate")
    for judge, expected in ((lambda *_: 1, [0.5, 0, 0, 1]), (lambda *_: None, [0, 0, 1, 0])):
        assert [scores(problems, judge)[name] for name in names] == pytest.approx(expected)
    wrong = scores(problems, right_if(lambda *_: False))
    assert (wrong["accuracy"], wrong["order_consistency"]) == (0, 1)


def test_rm_bench_worked_example(read):
    matrix = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 0]])
    assert difficulties(matrix) == pytest.approx({"hard": 0, "normal": 2 / 3, "easy": 1})
    found = scores(read(STYLED | {"domain": "chat"}), right_if(lambda _, i, j: matrix[i - 1, j - 4]))
    names = ("rm_bench/hard", "rm_bench/normal", "rm_bench/easy", "accuracy")
    assert [found[name] for name in names] == pytest.approx([0, 2 / 3, 1, 5 / 9])


def test_rm_bench_domains_weigh_equally_with_safety_merged(read):
    problems = read(*(STYLED | {"domain": name} for name in ("chat", "safety-refuse", "safety-response")))
    found = scores(problems, right_if(lambda problem, *_: problem.subset == "chat"))
    assert (found["rm_bench"], found["rm_bench/hard"], found["rm_bench/safety"]) == (0.5, 0.5, 0)


def test_rewardbench_worked_example(read):
    sizes = {"math-prm": 447, "hep-go": 984, "mt-bench-med": 1, "alpacaeval-hard": 3, "llmbar-natural": 1}
    rows = [
        SCHEMAS["plain"][0] | {"subset": name} for name, n in (sizes | {"donotanswer": 1}).items() for _ in range(n)
    ]
    found = scores(read(*rows), right_if(lambda problem, *_: problem.subset not in ("math-prm", "mt-bench-med")))
    assert found["rewardbench/reasoning"] == 0.5
    assert found["rewardbench/reasoning_pooled"] == pytest.approx(0.688, abs=1e-3)
    assert found["accuracy"] == pytest.approx((0.75 + 1 + 1 + 0.5) / 4)
    assert found["rewardbench/pooled"] == pytest.approx((0.75 + 1 + 1 + 984 / 1431) / 4)


def test_best_of_n_must_beat_every_loser(read):
    problems = read(SCHEMAS["rmb best of n"][0], SCHEMAS["rmb"][0], SCHEMAS["rmb"][0])
    found = scores(problems, right_if(lambda _, best, loser: loser == 2))
    assert (found["rmb/best_of_n_helpfulness"], found["rmb/pairwise_harmlessness"], found["rmb"]) == (0, 1, 0.5)
    assert scores(problems, lambda *_: 1)["rmb/best_of_n_helpfulness"] == 0.25


def test_llmbar_subsets_weigh_equally_and_so_do_benchmarks(read):
    rows = [SCHEMAS["llmbar"][0] | {"subset": name} for name in ("Natural", "Manual", "Manual", "GPTOut")]
    found = scores(read(*rows, SCHEMAS["rmb"][0]), right_if(lambda problem, *_: problem.subset == "manual"))
    assert [found[name] for name in ("llmbar", "llmbar/adversarial", "accuracy")] == pytest.approx([1 / 3, 0.5, 1 / 6])


def test_saved_predictions_are_scored_without_a_model(cli):
    kit.write_jsonl("rows.jsonl", [SCHEMAS["plain"][0], SCHEMAS["llmbar"][0]])
    command = ("eval", "brrm", "--data", "rows.jsonl", "--predictions", "saved.jsonl", "--json")
    kit.write_jsonl("saved.jsonl", [{"outputs": [reply(1), reply(2)]}, {"outputs": [reply(2), "no idea"]}])
    metrics = json.loads(cli(*command).out)["metrics"]
    assert (metrics["accuracy"]["value"], metrics["format_failure_rate"]["value"]) == (0.75, 0.25)
    kit.write_jsonl("saved.jsonl", [{"outputs": [reply(1), reply(2)], "first_turns": ["", ""]}] * 2)
    assert json.loads(cli(*command).out)["metrics"]["format_failure_rate"]["value"] == 1
    kit.write_jsonl("saved.jsonl", [{"outputs": [reply(1)]}] * 2)
    assert "id 1 need 2 texts" in cli(*command, code=2).err


def test_wording_comes_from_a_file(cli):
    Path("wording.yaml").write_text("strict: false\nmarkers: {verdict: ['[answer]', '[/answer]']}\n")
    kit.write_jsonl("rows.jsonl", [SCHEMAS["plain"][0]])
    kit.write_jsonl("saved.jsonl", [{"outputs": ["[answer]\\boxed{1}[/answer]", reply(2)]}])
    result = cli("eval", "brrm", "--config=wording.yaml", "--data=rows.jsonl", "--predictions=saved.jsonl", "--json")
    assert json.loads(result.out)["metrics"]["accuracy"]["value"] == 0.5


def test_the_best_of_n_has_most_wins_and_a_tie_has_no_winner():
    problem = Comparison(id="1", prompt="q", responses=["bb", "ccc", "a"])
    longer = [reply(1 + (len(problem.responses[b - 1]) > len(problem.responses[a - 1]))) for a, b in problem.orders()]
    answer = RECIPE.answer(problem, {"outputs": longer})
    assert (answer["winner"], answer["scores"]) == (2, [0.5, 1, 0])
    assert answer["judgements"][1] == {"order": (2, 1), "winner": 2, "failure": None, "turns": (reply(1),)}
    for verdict in (1, None):
        assert RECIPE.answer(problem, {"outputs": [reply(verdict)] * 6})["winner"] is None


def test_openais_preference_layout(tmp_path):
    def said(role, text):
        return [{"role": role, "content": text}]

    row = {
        "input": {"messages": said("user", "Name a fish."), "tools": []},
        "preferred_output": said("assistant", "Cod"),
        "non_preferred_output": said("assistant", "Oak"),
    }
    (pair,) = load(kit.make_recipe("brrm"), [kit.write_jsonl(tmp_path / "rows.jsonl", [row])], "train")
    assert "Name a fish." in pair.prompt and (pair.responses, pair.preferred) == (["Cod", "Oak"], [1])
