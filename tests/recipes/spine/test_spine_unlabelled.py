"""What a run on questions without answers tells its user."""

import json
import shlex
from pathlib import Path

import kit
from grpo_recipes.common.data.questions import Question


def test_it_counts_the_answers_that_moved_and_not_their_spellings():
    problems = [Question(id=str(n), question="?") for n in range(4)]
    before, after = (
        [{"outputs": [answer and f"\\boxed{{{answer}}}"]} for answer in answers]
        for answers in (["1/2", "3", "3", ""], ["0.5", "3", "7", "7"])
    )
    moved, old, new, caution = kit.make_recipe("spine").describe_change(problems, before, after)
    assert "on 2 of 4 questions (id 2: '3' → '7'; id 3: no answer → '7')" in moved
    assert "before: '3' ×2" in old and "after: '7' ×2" in new and "Agreement is not accuracy" in caution


def test_it_says_what_changed_and_how_to_score_the_run_later(cli, models):
    rows = [{"question": f"Ticket {n}"} for n in range(4)]
    flags = ("--config", kit.small_config("spine")[0], "--model", models(), "--set", "labels=[a,b,c]", "--out", "run")
    told = cli("train", "spine", "--data", kit.write_jsonl("rows.jsonl", rows), *flags)
    before, after = ([row["answer"] for row in kit.read_jsonl(f"run/evals/{n}.jsonl")] for n in ("before", "after"))
    moved = f"changed on {sum(old != new for old, new in zip(before, after, strict=True))} of 4 questions"
    assert moved in told.out and moved in Path("run/report.html").read_text()
    labelled = kit.write_jsonl("labelled.jsonl", [row | {"answer": "a"} for row in rows])
    advised = [shlex.split(line.replace("LABELLED", labelled)) for line in told.out.splitlines() if "LABELLED" in line]
    scored = [json.loads(cli(*words[1:], "--json").out) for words in advised]
    assert [found["model"] for found in scored] == [str(Path("run/model").resolve()), models()]
    assert all("pass@1" in found["metrics"] for found in scored)
    assert "grpo-recipes compare" not in told.out + told.err
