"""Near copies stay on one side of a split, and rows that merely look alike do not count."""

import random
import string

import kit
import pytest
from grpo_recipes.common.data import near_copies
from grpo_recipes.common.data.problems import hold_out, load_splits
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.training.validation import load_rows

STORY = "{} found {} shells on the beach, and gave {} of them to a friend. How many shells are left{}?"


def story(n, name="Joan", end=""):
    return {"question": STORY.format(name, 100 + n, n, end), "answer": 100}


def messages(count, vocabulary=3000, length=12):
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=6)) for _ in range(vocabulary)]
    return [" ".join(draw.sample(words, length)) for _ in range(count)]


def questions(texts, answer="spam"):
    return [Question(id=str(n), question=text, answer=answer) for n, text in enumerate(texts)]


@pytest.fixture
def saved(tmp_path):
    return lambda name, rows: kit.write_jsonl(tmp_path / f"{name}.jsonl", rows)


@pytest.mark.parametrize(("method", "more"), [("grpo", {}), ("atgrpo", {"env": "question"})])
def test_our_splits_keep_near_copies_together(saved, method, more):
    rows = [story(n, *wording) | {"id": n} for n in range(60) for wording in [(), ("Mike",), ("Sara", " now")]]
    found = load_rows(kit.make_recipe(method, data=saved("rows", rows), validation_data="builtin:holdout", **more))
    assert [len(side) for side in (found.train, found.validation, found.held_out)] == [147, 15, 18]
    numbers = [{p.record()["question"].split()[2] for p in side} for side in (found.train, found.validation)]
    assert list(map(len, numbers)) == [49, 5]


def test_across_a_users_split_they_are_treated_as_exact_copies(saved):
    train = [story(1, "Mike"), story(2, "Mike") | {"answer": 7}, story(9), story(3, "Ann", " now")]
    train += [{"question": "A bus had 101 seats and 1 broke. Count the good ones.", "answer": 100}]
    sources = {"data": saved("train", train), "eval_data": saved("test", [story(1), story(2)])}
    rows = load_rows(kit.make_recipe("grpo", **sources, validation_data=saved("valid", [story(2, "Al"), story(3)])))
    assert [[p.id for p in side] for side in (rows.train, rows.validation)] == [["2", "3", "5"], ["2"]]
    assert len(load_splits(kit.make_recipe("grpo", **sources, overlap="keep")).train) == 5


@pytest.mark.parametrize("vocabulary", [100, 3000])
def test_they_are_found_among_thousands_of_one_label(vocabulary):
    texts = messages(2000, vocabulary)
    splits = hold_out(questions([*texts, *(f"{text} please" for text in texts[:500])]), 0.5)
    held = {int(problem.id) for problem in splits.held_out}
    assert all((n in held) == (n + 2000 in held) for n in range(500))
    assert 1150 < len(held) < 1350


@pytest.mark.parametrize("count", [6, 300])
def test_a_shared_instruction_makes_no_copies(saved, count):
    instruction = messages(1, length=60)[0] + " from 1 to 5:"
    rows = [
        {"question": f"{instruction} {text}", "answer": "ab"[n % 2]} for n, text in enumerate(messages(count, 9000, 3))
    ]
    sources = {"data": saved("train", rows[2:]), "eval_data": saved("test", rows[:2])}
    assert len(load_splits(kit.make_recipe("grpo", **sources)).train) == count - 2


def test_the_split_does_not_depend_on_the_order_of_rows():
    texts = messages(200)
    rows = questions([*texts, *(f"so {text}" for text in texts)])
    assert hold_out(rows, 0.2).held_out == hold_out(rows[::-1], 0.2).held_out[::-1]


@pytest.mark.parametrize("count", [500, 4000])
def test_a_row_is_compared_with_a_bounded_number_of_others(monkeypatch, count):
    compared, neighbours = [], near_copies._neighbours
    monkeypatch.setattr(near_copies, "_neighbours", lambda *given: compared.extend(neighbours(*given)) or compared)
    hold_out(questions(f"please tell me why {text}" for text in messages(count, 300, 8)), 0.1)
    assert 0 < len(compared) <= 64 * count
