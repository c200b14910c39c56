"""The studies' splits, their search for a rate, and one from its files to its table."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from grpo_recipes.studies import banking, convrec, expo, page, study, tiny
from grpo_recipes.studies.__main__ import main


@pytest.mark.parametrize(
    ("best", "tried"),
    [(3e-4, [3e-4, 1e-3, 1e-4]), (1e-3, [3e-4, 1e-3, 3e-3]), (3e-5, [3e-4, 1e-3, 1e-4, 3e-5, 1e-5])],
)
def test_rates_are_tried_until_the_best_is_not_at_an_edge(best, tried):
    assert list(study.climb(lambda rate: -abs(rate - best), 3e-4)) == tried


def test_movielens_has_no_user_or_prompt_in_two_splits(tmp_path):
    draw = random.Random(0)
    lines = [
        f'{user},{film},"Film {film}, The (a.k.a. Other)",{4 + (film < 99) / 2 if place else 3.5}\n'
        for user in range(400)
        for place, film in enumerate(draw.sample(range(100), 11))
    ]
    (tmp_path / "movielens.csv").write_text("userId,movieId,title,rating\n" + "".join(lines))
    rows = convrec.rows(tmp_path)
    assert len(rows.test) == 300 and "The Film 7" in rows.files["catalog"][1].splitlines()
    users = [{frozenset(row["seen"] + row["targets"]) for row in split} for split in rows[:3]]
    assert [len(split) for split in users] == [32, 58, 300] and len(set.union(*users)) == 390
    assert {len(user) for split in users for user in split} == {10}
    prompts = [frozenset(row["seen"]) for split in rows[:3] for row in split]
    assert len(set(prompts)) == len(prompts)


def test_neighbours_recommend_what_like_minded_users_liked():
    train = [{"seen": list("abc"), "targets": list("defgh")}, {"seen": list("ijk"), "targets": list("lmnop")}]
    rows = study.Rows(train, [], [], {})
    scored = [{"seen": list("ijl"), "targets": list("kmnopa")}, {"seen": list("abc"), "targets": list("dp")}]
    assert convrec.neighbours(rows, scored) == [5 / 6, 1 / 2]


def test_a_study_scores_test_rows_last_resumes_and_writes_its_table(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, count in (("train", 4), ("test", 1)):
        rows = (
            f"{intent} message{n},{intent}\n" for intent in ("age_limit", "card_arrival", "other") for n in range(count)
        )
        Path(f"{split}.csv").write_text("text,category\n" + "".join(rows))
    settings = expo.STUDY.settings | {"model": models(), "max_new_tokens": 16, "problems": 2, "group_size": 2}
    small = replace(
        expo.STUDY, settings=settings, arms={arm: {"steps": 1} for arm in ("expo", "grpo")}, first_rate=1e-3
    )
    monkeypatch.setitem(page.STUDIES, "expo", small)
    monkeypatch.setattr(banking, "VALIDATION", 2)
    monkeypatch.setattr(study, "RATES", (1e-3,))
    monkeypatch.setattr(page, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(page, "PAGE", tmp_path / "results.md")
    page.PAGE.write_text(f"old\n{page.TINY}\nold\n\n### Kept\n\ntext\n")

    main(["expo", "--data", ".", "--tune", "expo"])
    assert not list(tmp_path.rglob("*-test.jsonl"))
    (tuned,) = tmp_path.glob("runs/studies/expo/expo-*/metrics.jsonl")
    written = tuned.stat().st_mtime_ns
    main(["expo", "--data", ".", "--seeds", "2"])
    assert tuned.stat().st_mtime_ns == written
    result, text = json.loads(Path("results/expo.json").read_text()), page.PAGE.read_text()
    assert result["rows"] == {"train": 4, "validation": 2, "test": 2} and len(result["arms"]["grpo"]["seeds"]) == 2
    assert "| ExPO | Banking77 |" in text and "100.0 [34.2, 100.0], TF-IDF |" in text
    assert "\nold\n" not in text and text.endswith("### Kept\n\ntext\n")
    with pytest.raises(SystemExit, match=r"nowhere/train\.csv"):
        main(["expo", "--data", "nowhere"])


def test_a_tiny_table_names_a_collapse_and_a_rate_at_the_edge():
    def variant(values, collapsed):
        after = {"pass@1": {"mean": sum(values) / 2, "std": 0.1, "values": values}}
        return {"before": {}, "after": after, "collapsed": collapsed, "tokens_sampled": 900, "tokens_trained": 300}

    trials = [
        {"variant": name, "set": [f"learning_rate={rate}"], "chosen": rate == best}
        for name, best in (("spine", "3e-4"), ("grpo", "1e-3"))
        for rate in ("1e-4", "3e-4", "1e-3")
    ]
    summary = {"format_version": 2, "method": "spine", "title": "SPINE", "headline": "pass@1", "n": 10, "seeds": [3, 4]}
    summary["variants"] = {"spine": variant([0.5, 0.7], []), "grpo": variant([0.4, 0.0], [4])}
    summary["differences"] = {"grpo": {"mean": 0.4, "low": -0.1, "high": 0.9}}
    assert tiny.section(summary | {"sweep": {"n": 5, "trials": trials}}).splitlines()[-2:] == [
        "| `spine` | – | 60.0 ± 10.0 | 50.0 / 70.0 | 3e-4 | 1,200 |  |",
        "| `grpo` | – | 20.0 ± 10.0 | 40.0 / 0.0 (collapsed) | 1e-3 (at the edge) | 1,200 | +40.0 [-10.0, +90.0] |",
    ]


def test_the_page_shows_the_committed_results():
    assert page.PAGE.read_text(encoding="utf-8").startswith(page.studies())
