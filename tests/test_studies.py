"""The studies' splits, that each definition runs, the search for a rate, and the page."""

import json
import random
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import grpo_recipes
import kit
import pytest
from grpo_recipes.common.resolving.yamltext import flatten, merge
from grpo_recipes.studies import atgrpo, banking, brrm, calculator, checks, convrec, demos, labels, page, study, trimpi
from grpo_recipes.studies import word_problems as problems
from grpo_recipes.studies.__main__ import main

INTENTS = ["age_limit", "card_arrival", "pin_blocked"]
SMALL = {"steps": 1, "problems": 2, "group_size": 2, "max_new_tokens": 24, "dtype": "float32", "turns": 2}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Made-up rows in the layouts of the public files. Each word problem comes twice, with another name and number."""
    draw, ids, folder = random.Random(0), json.loads(problems.IDS.read_text()), tmp_path / "data"

    def words():
        return " ".join("".join(draw.sample("abcdefghij", 3)) for _ in range(6))

    def stories(source):
        texts = [words() for _ in range(6)]
        cases = [(f"{name} {text} {n} and 20 and 300.", n) for text in texts for name, n in (("Al", 1), ("Bo", 2))]
        return [(idx, text, n, n + 320) for idx, (text, n) in zip(ids[source], cases, strict=False)]

    for name in ("banking77", *problems.UPSTREAM):
        (folder / name).mkdir(parents=True)
    for split in ("train", "test"):
        lines = (f"{words()},{intent}\n" for intent in (*INTENTS, "other") for _ in range(4))
        (folder / "banking77" / f"{split}.csv").write_text("text,category\n" + "".join(lines))
    messages = [line.split(",") for line in (folder / "banking77/test.csv").read_text().splitlines()]
    wanted = [banking.message_id(text) for text, intent in messages[::-2] if intent in INTENTS]
    (test_ids := tmp_path / "ids.json").write_text(json.dumps(wanted))
    mawps = [{"idx": idx, "input": text, "target": total} for idx, text, _, total in stories("mawps")]
    kit.write_jsonl(folder / "mawps/test.jsonl", [*mawps, {"idx": 10**6, "input": "unlisted 1 2 4", "target": 7}])
    asdiv = [{"idx": i, "body": t, "question": "All?", "answer": f"{x} (figs)"} for i, t, _, x in stories("asdiv")]
    kit.write_jsonl(folder / "asdiv/test.jsonl", asdiv[:4])
    svamp = [
        {"ID": f"chal-{idx}", "Body": text, "Question": "All?", "Equation": f"( {n}.0 + 320.0 )", "Answer": total}
        for idx, text, n, total in stories("svamp")
    ]
    (folder / "svamp/SVAMP.json").write_text(json.dumps(svamp))
    for module, name, value in [
        *((problems, "TEST", 2), (problems, "VALIDATION", 2), (banking, "VALIDATION", 1), (brrm, "PAIRS", (1, 1, 1))),
        *((banking, "INTENTS", INTENTS), (banking, "TEST_IDS", test_ids)),
        (atgrpo, "BOARDS", dict.fromkeys(atgrpo.BOARDS, 4)),
        *((module, "START", module.START | {"steps": 1}) for module in (brrm, convrec, trimpi)),
        *((module, "RESULTS", tmp_path / "results") for module in (page, labels)),
        (page, "PAGE", tmp_path / "results.md"),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.mark.parametrize("name", page.STUDIES)
def test_a_definition_runs_and_every_arm_keeps_what_sets_it_apart(name, data, models):
    chosen = page.STUDIES[name]
    rows = chosen.rows(data)
    for score in set(chosen.baselines.values()) - {problems.tf_idf}:  # That one needs problems of several kinds.
        assert len(score(rows)) == len(rows.test)
    given = study.arguments(chosen, study.Rows(rows.train[:80], rows.validation[:2], rows.test[:2]), Path("runs"))
    small = {key: value for key, value in SMALL.items() if key != "turns" or key in given}
    model = {} if Path(given.get("model", "")).is_absolute() else {"model": models()}
    given = given | small | model | {"match": "steps"}
    arms = given["variants"]
    if name == "trimpi":
        given = merge(given, {stage: {"steps": 1} for stage in ("pretrain", "sft")})
        arms["grpo-longer"]["steps"] = 2
    found = grpo_recipes.compare(chosen.method, seeds=1, **given)
    for arm, (run,) in ((arm, entry["runs"]) for arm, entry in found["variants"].items()):
        settings, wanted = flatten(grpo_recipes.load(given["out"] / run).settings), flatten(arms[arm])
        assert all(settings[key] == wanted[key] for key in wanted.keys() - {"variant", "demonstrations", "tools"})
    assert list(found["variants"]) == list(chosen.arms)


def test_a_new_variant_needs_a_name_that_suits_a_folder():
    with pytest.raises(grpo_recipes.UserError, match="will name a folder"):
        grpo_recipes.compare("grpo", preset="tiny", variants={"grpo": {}, "../up": {"clip_low": 0.1}})


def test_movielens_has_no_user_or_prompt_in_two_splits():
    rows = convrec.rows(None)
    users = [{frozenset(row["seen"] + row["targets"]) for row in split} for split in rows]
    assert len(users[2]) == len(rows.test) == 300 and len(set.union(*users)) == sum(map(len, users))
    prompts = [frozenset(row["seen"]) for split in rows for row in split]
    assert len(set(prompts)) == len(prompts)


def test_neighbours_recommend_what_like_minded_users_liked_and_popularity_what_most_did():
    first, second = convrec.NAMES[:13], convrec.NAMES[13:26]
    train = [{"seen": films[:3], "targets": films[3:]} for films in (first, [*first, "hq"], second)]
    rows = study.Rows(train, [], [{"seen": second[:3], "targets": [*second[3:], "hr"]}])
    assert (convrec.neighbours(rows), convrec.popularity(rows)) == ([10 / 11], [0])


@pytest.mark.parametrize("split", [problems.two_steps, calculator.rows])
def test_a_problem_with_another_name_and_number_is_never_in_another_split(data, split):
    parts = [{row["question"][3:26] for row in part} for part in split(data)]
    assert all(parts) and len(set.union(*parts)) == sum(map(len, parts))
    assert not any("listed" in text for part in parts for text in part)


def test_banking77_s_test_rows_are_the_listed_ones_whatever_else_the_file_holds(data):
    listed = json.loads(banking.TEST_IDS.read_text())
    assert [banking.message_id(row["question"]) for row in banking.rows(data).test] == listed
    banking.TEST_IDS.write_text(json.dumps([*listed, "absent"]))
    with pytest.raises(grpo_recipes.UserError, match="lacks 1 of the test messages"):
        banking.rows(data)


def test_the_problems_that_chose_the_prompt_are_not_test_rows(data, monkeypatch):
    every, before = [row for name in problems.UPSTREAM for row in problems.read(name, data)], problems.two_steps(data)
    tried = before.test[0]["question"]
    monkeypatch.setattr(problems, "PROMPT_ROWS", {row["id"] for row in every if row["question"] == tried})
    after = problems.two_steps(data)
    assert len(after.test) == 2 and before.test[0] not in after.test and after.validation == before.validation


def test_the_calculator_trains_on_no_row_of_its_second_test_set(data):
    rows = calculator.rows(data)
    assert [{row["source"] for row in part} for part in rows] == [{"mawps", "svamp"}, {"mawps"}, {"mawps", "asdiv"}]
    assert calculator.by_source(rows, [1, 0, 1, 1], {}) == {"MAWPS": 0.5, "ASDiv": 1}


def test_tf_idf_picks_a_formula_by_the_words():
    def row(verb, a, b, answer):
        return {"question": f"Al has {a} and {verb} {b}.", "answer": str(answer)}

    test = [row("gets", 30, 4, 34), row("loses", 30, 4, 26), row("gets", 30, 4, 120)]
    train = [row("gets", 7, 2, 9), row("loses", 7, 2, 5), row("shares", 12, 3, 4)]
    assert problems.tf_idf(study.Rows(train, [], test)) == [1, 1, 0]


def test_every_judge_is_shown_the_right_intent_before_its_verdict():
    for procedure in ("two_turns", "one_turn", "direct"):
        last = brrm.demonstration(procedure, "where is it", "right", "wrong", 2)[-1].text
        assert last.endswith("right\n</b> <verdict>\\boxed{2}</verdict>")


@pytest.mark.parametrize(
    ("best", "tried"),
    [(3e-4, [3e-4, 1e-4, 1e-3]), (1e-3, [3e-4, 1e-4, 1e-3, 3e-3]), (3e-5, [3e-4, 1e-4, 1e-3, 3e-5, 1e-5])],
)
def test_rates_are_tried_until_the_best_is_not_at_an_edge(monkeypatch, best, tried):
    def compare(method, seeds, sweep):
        chosen = {key.partition(":")[0]: min(rates, key=lambda r: abs(r - best)) for key, rates in sweep.items()}
        trials = [{"variant": arm, "set": [f"learning_rate={rate}"], "chosen": True} for arm, rate in chosen.items()]
        return {"sweep": {"trials": trials}, "asked": (seeds, list(sweep.values()))}

    monkeypatch.setattr(grpo_recipes, "compare", compare)
    assert study.compare(replace(convrec.STUDY, first_rate=3e-4), {}, 3)["asked"] == (3, [tried, tried])


def test_a_study_goes_from_its_rows_to_the_page_and_leaves_it_when_it_is_changed(data, monkeypatch):
    rows = convrec.rows(None)
    small = replace(
        convrec.STUDY,
        rows=lambda folder: study.Rows(rows.train[:200], rows.validation[:4], rows.test[:5]),
        settings=convrec.STUDY.settings | {"steps": 2, "problems": 2},
        contrasts={"Turned round": ("grpo", "convrec")},
    )
    monkeypatch.setitem(page.STUDIES, "convrec", small)
    monkeypatch.setattr(study, "RATES", (1e-3, 3e-3))
    monkeypatch.setattr(study, "SEEDS", 2)
    main(["convrec"])
    result, text = json.loads(Path("results/convrec.json").read_text()), page.PAGE.read_text()
    control = result["arms"]["grpo"]
    assert result["metric"] == "recall@10" and len(control["seeds"]) == 2 and len(control["breakdown"]) == 10
    assert control["lead"]["mean"] == pytest.approx(result["arms"]["convrec"]["score"] - control["score"])
    assert result["contrasts"]["Turned round"]["mean"] == pytest.approx(-control["lead"]["mean"])
    assert "| Turned round | `grpo` | `convrec` |" in text
    assert f"whole list | {100 * control['start']:.1f} | {100 * control['score']:.1f} |" in text
    assert "The 5 test users" in " ".join(text.split()) and "`python -m studies convrec`" not in text

    monkeypatch.setitem(page.STUDIES, "convrec", replace(small, settings=small.settings | {"steps": 3}))
    main([])
    assert "`python -m studies convrec`" in page.PAGE.read_text() and "whole list |" not in page.PAGE.read_text()
    with pytest.raises(SystemExit, match=r"nowhere/banking77/train\.csv"):
        main(["brrm", "--data", "nowhere"])
    with pytest.raises(SystemExit, match="nowhere/mawps has no JSON file"):
        main(["expo", "--data", "nowhere"])


def test_the_checks_score_validation_rows_and_say_who_passed(data, models, monkeypatch):
    monkeypatch.setitem(problems.SETTINGS, "max_new_tokens", 4)
    result = checks.run(data, Path("checks"), [models()])
    assert result["rows"] == 2 and "No model passes SPINE's check" in " ".join(page.checks(result).split())
    result["models"] = {"a/b": {"explained": 0.1, "greedy": 0.3, "vote": 0.4, "cut_off": 0}}
    assert page.checks(result).endswith("No model passes ExPO's check. b passes SPINE's check.")
    replies = [("3 + 4 = 7", False), ("3 + 4 = 7", True), ("It is 7.", False), ("By the hint, 3 + 4 = 7", False)]
    assert [checks.passes("7", *reply) for reply in replies] == [True, False, False, False]


def test_the_labels_race_gives_stock_trl_as_long_and_draws_both(data, models, monkeypatch):
    monkeypatch.setattr(labels, "STOCK_RATES", (1e-3,))
    monkeypatch.setattr(labels, "TUNING_STEPS", 1)
    monkeypatch.setattr(labels, "SCORED_EVERY", 1)
    rows = banking.rows(data)
    tuning = labels.tune(rows, models(), Path("tuning"))
    result = labels.race(rows, tuning, Path("race"), model=models(), steps=2, group_size=4)
    ours, stock = result["curves"].values()
    assert [point["step"] for point in ours] == [0, 1, 2] and stock[-1]["seconds"] >= ours[-1]["seconds"]
    page.RESULTS.mkdir()
    (page.RESULTS / "labels.json").write_text(json.dumps(result))
    page.write()
    assert f"| TF-IDF, fitted to the labels |  | {100 * result['tf_idf']:.1f} |" in page.PAGE.read_text()
    assert len(ElementTree.parse(page.PICTURE).findall("{*}polyline")) == 2


def test_a_demo_s_line_has_its_run_s_scores_and_a_repeat_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(demos, "SEEDS", {"spine": [3]})
    monkeypatch.setattr(grpo_recipes, "train", partial(grpo_recipes.train, steps=1, eval={"limit": 8}))
    result = demos.run(tmp_path, "tiny")
    before, after = (
        100 * grpo_recipes.load(tmp_path / "spine-3").evaluation(when)["metrics"]["pass@1"]["value"]
        for when in ("before", "after")
    )
    assert f"| `spine` | `pass@1` | 8 | 3 | {before:.1f} | {after:.1f} |" in page.demos(result)
    assert demos.run(tmp_path, "tiny") == result


def test_a_verdict_follows_the_intervals():
    def entry(verdict):
        return {"lead": {"verdict": verdict}}

    arms = {"mine": {"gain": {"verdict": "better"}}, "control": entry("no clear difference"), "grpo": entry("better")}
    assert page.verdict({"arms": arms, "baselines": {"TF-IDF": entry("worse")}}) == (
        "`mine` beats `grpo` and its own start. It is not clearly different from `control`. It loses to TF-IDF."
    )
    unclear = {"mine": {"gain": {"verdict": "no clear difference"}, "seeds": [0.9, 0.4]}, "control": arms["control"]}
    assert page.verdict({"arms": unclear, "baselines": {}}) == (
        "No comparison with `mine` is conclusive. Its seeds range from 40.0 to 90.0."
    )


def test_the_page_is_what_the_committed_results_give_and_no_figure_is_typed():
    results = page.stored()
    assert page.PAGE.read_text(encoding="utf-8") == page.text(results)
    assert all(results[name]["definition"] == page.STUDIES[name].definition() for name in results.keys() & page.STUDIES)
    for chosen in page.STUDIES.values():
        assert not re.search(r"\d", re.sub(r"\{.*?\}|\b(19|20)\d\d\)", "", chosen.about))


@pytest.mark.parametrize("seeds", [[], [0, 2]])
def test_the_page_says_which_arms_collapsed_and_how_often(seeds):
    result = page.stored()["calculator"]
    result["arms"]["no-tool"]["collapsed"] = seeds
    text = " ".join(page.section(calculator.STUDY, result).split())
    assert re.findall(r"`(\S+)` \[collapsed\]\S+ with (\d) of its 3", text) == ([("no-tool", "2")] if seeds else [])
