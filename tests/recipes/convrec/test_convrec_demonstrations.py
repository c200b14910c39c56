"""Remap, Reflect and Adjust."""

import subprocess
import sys
from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.convrec import demonstrations, grounding
from grpo_recipes.recipes.convrec.builtin import tiny
from grpo_recipes.recipes.convrec.data import Dialogue
from grpo_recipes.recipes.convrec.demonstrations import Writer, parse_ratings
from grpo_recipes.recipes.convrec.items import Item
from scipy import sparse

RANDOM = np.random.default_rng(0)
SUGGESTED, DIALOGUES, ITEMS = (RANDOM.normal(size=(n, 4)).astype(np.float32) for n in (3, 30, 6))
TARGETS = (RANDOM.random((30, 6)) < [0.6, 0.4, 0.3, 0.2, 0.1, 0]).astype(np.float32)


def dense(scores):
    return np.concatenate([block for _, block in scores.blocks()])


def test_remap_and_reflect_are_the_paper_s_sums(monkeypatch):
    monkeypatch.setattr(grounding, "BLOCK", 6)
    p, identity = grounding.positions([[2, 0, 2], []], 3), grounding.matrix([{4: 1}, {}, {1: 1}], 6)
    assert p.toarray() == pytest.approx(np.array([[2**-0.5, 0, 1], [0, 0, 0]]))
    first = grounding.remap(p, identity, SUGGESTED, DIALOGUES[:2], ITEMS, 0.7)
    expected = p.toarray() @ (SUGGESTED @ ITEMS.T + identity.toarray()) + 0.7 * DIALOGUES[:2] @ ITEMS.T
    assert dense(first) == pytest.approx(expected, abs=1e-5)
    expected[1, 3] -= 1
    second = grounding.reflect(first, grounding.matrix([{}, {3: -2}], 6), 0.5)
    assert dense(second) == pytest.approx(expected, abs=1e-5)
    barred = int(expected[0].argmax())
    assert grounding.top(second, 3, [[barred], []]) == [
        [*np.argsort(-expected[0])[1:4]],
        [*np.argsort(-expected[1])[:3]],
    ]


@pytest.mark.parametrize("kept_bytes", [0, 400, 2**20])
def test_adjust_minimises_the_summed_objective_whatever_it_keeps_in_memory(monkeypatch, kept_bytes):
    monkeypatch.setattr(grounding, "BLOCK", 48)
    monkeypatch.setattr(grounding, "KEPT_BYTES", kept_bytes)
    scores = grounding.Scores(DIALOGUES, ITEMS, grounding.matrix([{}] * 30, 6))
    fitted = grounding.adjust(scores, sparse.csr_array(TARGETS), 0.5, 0.2, 200)
    w, b = (torch.tensor(values, requires_grad=True) for values in (fitted.weight, fitted.bias))
    adjusted = w * torch.tensor(dense(scores)) + b
    likelihood = (adjusted.log_softmax(1) * torch.tensor(TARGETS)).sum()
    (-likelihood + 0.5 * ((w - 1) ** 2).sum() + 0.2 * (b**2).sum()).backward()
    assert max(w.grad.abs().max(), b.grad.abs().max()) < 0.02
    assert dense(fitted) == pytest.approx(adjusted.detach().numpy(), abs=1e-5)


def test_ratings_are_read_by_number():
    reply = "Sure:\n1: 2\n**2.** Heat (1995): −1\n\n3. Toy Story 2 (1999) - 0.\n4: 7\n5: +1\n1: -2\n9: 1\n6. Up"
    assert parse_ratings(reply, 6) == {0: 2, 1: -1, 2: 0, 4: 1}


def written(rows=None, teacher=tiny.teacher, **switches):
    recipe, asked = kit.make_recipe("convrec", demonstrations=switches), []
    rows = rows or load(recipe, ["builtin:shelf/validation"], "train")[:60]
    writer = Writer(rows, recipe.catalog, recipe.settings, lambda chats: asked.extend(chats) or teacher(chats))
    return writer.write(), writer.summary, [conversation[0].text for conversation in asked]


def test_each_step_grounds_an_imperfect_teacher_further():
    rows, summary, _ = written()
    assert summary["teacher_in_catalog"] < 0.9 and summary["rated"] == 1
    assert summary["recall/teacher"] < summary["recall/remap"] < summary["recall/adjust"]
    for row in rows:
        assert len(set(row.demonstration) & set(tiny.TITLES) - {row.seen[0].title}) == 10


@pytest.mark.parametrize("step", ["remap", "reflect", "adjust", "describe"])
def test_each_step_can_be_switched_off(step):
    (rows, summary, asked), whole = written(**{step: False}), written()
    assert rows != whole[0] and f"recall/{step}" not in summary
    assert any("Rate every one" in text for text in asked) == (step != "reflect")
    assert any("keywords" in text for text in asked) == (step not in ("remap", "describe"))


def test_with_every_step_off_the_teacher_s_own_catalog_items_remain():
    row = Dialogue(id="1", dialogue="?", targets=[Item(tiny.TITLES[0])], seen=[Item(tiny.TITLES[5])])
    reply = f"My picks:\n1. {tiny.TITLES[9]}\n2. Junk\n3. {tiny.TITLES[5]}\n4. {tiny.TITLES[2].lower()}"
    (done,), _, _ = written([row], lambda _: [reply], remap=False, reflect=False, adjust=False)
    assert done.demonstration == [tiny.TITLES[9], tiny.TITLES[2]]


def test_only_adjust_reads_targets_and_the_teacher_never_does():
    rows, _, asked = written(adjust=False)
    scrambled = [replace(row, targets=[Item(tiny.TITLES[0])], suggestions=[]) for row in rows]
    again, _, asked_again = written(scrambled, adjust=False)
    assert [row.demonstration for row in again] == [row.demonstration for row in rows] and asked == asked_again


def test_rows_that_bring_a_list_are_not_asked_for_one():
    rows, _, _ = written(reflect=False, describe=False)
    assert written(rows, reflect=False, describe=False)[::2] == (rows, [])


def test_a_silent_teacher_is_refused():
    with pytest.raises(UserError, match="no list"):
        written(teacher=lambda chats: [""] * len(chats))
    with pytest.raises(UserError, match="rated 0%"):
        written(teacher=lambda chats: [tiny.TITLES[0]] * len(chats))


@pytest.mark.parametrize(("question", "reply"), [("Name the", ""), ("Rate every one", "1: 2\n2: 0")])
def test_a_row_without_a_list_or_most_ratings_gets_no_demonstration(question, reply):
    def teacher(asked):
        replies = tiny.teacher(asked)
        return [reply, *replies[1:]] if question in asked[0][0].text else replies

    rows, _, _ = written(teacher=teacher)
    assert [bool(row.demonstration) for row in rows] == [False] + [True] * 59


def test_the_count_is_of_the_demonstrations_that_were_written(tmp_path, notices):
    recipe = kit.make_recipe(
        "convrec",
        demonstrations={"embedder": "builtin:ngrams", "describe": False, "reflect": False},
        catalog="builtin:films",
        list_length=5,
    )
    rows = load(recipe, ["builtin:films/test"], "prepare")[:3]
    demonstrations.prepare(tmp_path, rows, recipe.catalog, recipe.settings, lambda asked: ["Up (2009)", "", ""])
    assert "1 demonstrations from 3 rows" in notices.text
    assert len(kit.read_jsonl(tmp_path / demonstrations.FILE)) == 1


def test_share_and_limit_do_not_depend_on_the_seed():
    rows = [Dialogue(id=str(i), dialogue="?") for i in range(40)]

    def chosen(seed, **options):
        return demonstrations.chosen(rows, kit.make_recipe("convrec", seed=seed, demonstrations=options).settings)

    assert chosen(0, share=0.25) == chosen(1, limit=10) and len(chosen(0, share=0.25)) == 10


@pytest.mark.slow
def test_remap_with_real_embeddings_over_the_real_catalog(samples):
    options = {
        "embedder": "sentence-transformers/all-MiniLM-L6-v2",
        "describe": False,
        "reflect": False,
        "adjust": False,
    }
    recipe = kit.make_recipe("convrec", catalog=str(samples / "movie_catalog/gt_catalog.csv"), demonstrations=options)
    lines = ["The Lord of the Rings 1: Fellowship of the Ring", "Harry Potter and the Philosopher's Stone (2001)"]
    rows = [Dialogue(id=line, dialogue="A film?", targets=[Item("Up")], suggestions=[line]) for line in lines]
    first, second = Writer(rows, recipe.catalog, recipe.settings, ask=None).write()
    assert "The Lord of the Rings: The Fellowship of the Ring (2001)" in first.demonstration[:3]
    assert "Harry Potter and the Sorcerer's Stone (2001)" in second.demonstration[:3]


@pytest.mark.slow
def test_preparation_at_the_paper_s_size_stays_under_8_gb(request):
    script = request.path.with_name("paper_size.py")
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert float(output.split()[-2]) < 8, output
