"""Dialogues and catalogs, as they are published and as people save them."""

import csv
import json
from pathlib import Path

import datasets
import kit
import pytest
from grpo_recipes.common.data.problems import hold_out, load
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.convrec.items import Item

CATALOG = 'title,year,id\nUp,2009,007\nAmélie,2001,2\n"Good Night, and Good Luck",2005,3\n300,2006,4\nKettle,,300\n'
ITEMS = [("Up", 2009), ("Amélie", 2001), ("Good Night, and Good Luck", 2005), ("300", 2006), ("Kettle", None)]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("items.csv").write_text(CATALOG)
    return lambda **settings: kit.make_recipe("convrec", **{"catalog": "items.csv", "list_length": 3} | settings)


def read(recipe, *rows, purpose="train"):
    return load(recipe, [kit.write_jsonl("rows.jsonl", rows)], purpose)


@pytest.mark.parametrize(
    "targets",
    [
        [["Up", "2009"], ["Amélie", 2001]],
        [["Up", 2009.0], {"title": "Amélie", "year": " 2001 "}],
        ["Up (2009)", "Amélie (2001)", "Up (2009)"],
        "Up (2009); Amélie (2001)",
        "Up (2009), Amélie (2001)",
        "[['Up', '2009'], ['Amélie', '2001']]",
        ["007", 2],
    ],
)
def test_string_and_integer_years_names_and_ids_agree(recipe, targets):
    assert read(recipe(), {"dialogue": "Hi", "targets": targets})[0].targets == ITEMS[:2]


def test_a_number_is_an_id_and_text_is_a_title_first(recipe):
    (problem,) = read(recipe(), {"dialogue": "Hi", "targets": [300], "seen": "Good Night, and Good Luck (2005)"})
    assert (problem.targets, problem.seen) == ([ITEMS[4]], [ITEMS[2]])


@pytest.mark.parametrize(("target", "seen"), [("Up (2009)", "300"), ("007", "Kettle")])
def test_a_seen_number_is_a_title_unless_the_row_uses_ids(recipe, target, seen):
    (problem,) = read(recipe(), {"dialogue": "Hi", "targets": [target], "seen": ["300"]})
    assert [item.title for item in problem.seen] == [seen]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CATALOG.replace("\n", "\r\n").encode("utf-16")),
        ("a.csv", ("My shop\n\n" + CATALOG.replace("title,year", " Name ,Release Year") + ",,\n").encode("cp1252")),
        ("a.csv", "title;year\nUp;2009.0\nAmélie;2001\nGood Night, and Good Luck;2005\n300;2006\nKettle;".encode()),
        ("a.csv", "\n".join(["\ufefftitle", *(Item(*item).label for item in ITEMS)]).encode()),
        ("a.jsonl", json.dumps([{"title": t, "year": y and str(y)} for t, y in ITEMS]).encode()),
        ("a.jsonl", "\n".join(json.dumps({"title": 300 if t == "300" else t, "year": y}) for t, y in ITEMS).encode()),
    ],
)
def test_catalogs_as_people_save_them(recipe, name, content):
    Path(name).write_bytes(content)
    assert [entry.item for entry in recipe(catalog=name).catalog.entries] == ITEMS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gt_catalog.pkl", "never opened", "pickle.*convert"),
        ("a.csv", "title,year\nUp,2009\nHeat,soon\n", "line 3.*whole number"),
        ("a.csv", "title,year\n,2009\n", "line 2.*empty"),
        ("a.csv", "label,year\nUp,2009\n", r"catalog_columns\.title"),
        ("a.csv", "title,year\n", "no items"),
        ("item_ids.json", "[1, 2]", "entity2id.json"),
    ],
)
def test_a_bad_catalog_is_named(recipe, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        recipe(catalog=name).check_all("train")


def test_skipped_and_repeated_catalog_rows_are_reported(recipe, notices):
    Path("a.csv").write_text("label,year\nUp,2009\nHeat,soon\nUp,2009\n")
    assert len(recipe(catalog="a.csv", bad_rows="skip", catalog_columns={"title": "label"}).catalog) == 1
    assert "line 3" in notices.text and "more than once" in notices.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"dialogue": "Hi"}, "columns.targets"),
        ({"dialogue": "Hi", "targets": []}, "'targets' is empty"),
        ({"dialogue": [], "targets": "Up"}, "'dialogue' is empty"),
        ({"dialogue": "Hi", "targets": [["Up", "soon"]]}, "whole number"),
        ({"dialogue": "Hi", "targets": [["Up", 1, 2]]}, "must be text"),
    ],
)
def test_a_bad_row_is_named(recipe, row, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        read(recipe(), row)


def test_targets_that_cannot_be_hit_are_reported(recipe, notices):
    convrec = recipe()
    read(convrec, {"dialogue": "Hi", "targets": ["Up", "Heat"], "seen": ["Up"]})
    convrec.check_all("train")
    assert "1 of 2 targets are not in the catalog" in notices.text and "already named" in notices.text


def test_what_training_lacks_is_named(recipe):
    for settings, message in (({"catalog": ""}, "No catalog"), ({"list_length": 6}, "Lower list_length")):
        with pytest.raises(UserError, match=message):
            recipe(**settings).check_all("train")
    untaught = recipe(teacher={"model": ""})
    with pytest.raises(UserError, match=r"teacher\.model"):
        untaught.check_all("train")
    read(untaught, {"dialogue": "Hi", "targets": ["Up"], "completion": "Up (2009)"})
    untaught.check_all("train")


def test_messages_become_a_transcript_and_predict_needs_no_targets(recipe):
    turns = [{"role": "user", "content": "Hi {count}"}, {"role": "assistant", "content": "Hello"}]
    (problem,) = read(convrec := recipe(prompt="{dialogue} / {count}"), {"messages": turns}, purpose="predict")
    assert convrec.conversation(problem)[0].text == "User: Hi {count}\nAssistant: Hello / 3"


@pytest.mark.parametrize("hub", [False, True])
def test_redial_as_collected(recipe, hub):
    films = {"1": "Up  (2009)", "2": "Heat (1995)", "3": "Kettle", "4": None}
    forms = {"2": {"suggested": 1}, "3": {"suggested": 0}}
    texts = ["I liked @1", "Then @2, as good as @1", "More?", "Not @3", "Hm", "@2 again"]
    row = {
        "movieMentions": [{"movieId": k, "movieName": v} for k, v in films.items()] if hub else films,
        "respondentQuestions": [{"movieId": k, **v} for k, v in forms.items()] if hub else forms,
        "messages": [{"text": text, "senderWorkerId": i % 2} for i, text in enumerate(texts)],
        "respondentWorkerId": 1,
        "conversationId": 5,
    }
    convrec = recipe(catalog="rows.jsonl")
    (problem,) = read(convrec, row)
    assert (problem.dialogue, problem.targets, problem.seen) == (
        "User: I liked Up (2009)",
        [("Heat", 1995)],
        [ITEMS[0]],
    )
    assert len(convrec.catalog) == 3


def assert_round_trips(cli, source, catalog):
    """`prepare`'s output, and a CSV of it, read back to the same problems."""
    convrec = kit.make_recipe("convrec", catalog=str(catalog))
    problems = load(convrec, [str(source)], "train")
    cli("prepare", "convrec", "--data", source, "--out", "canonical.jsonl")
    records = kit.read_jsonl("canonical.jsonl")
    with Path("canonical.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({name for record in records for name in record}))
        writer.writeheader()
        writer.writerows(records)
    for name, purpose in (("canonical.jsonl", "train"), ("canonical.jsonl", "eval"), ("canonical.csv", "train")):
        assert load(convrec, [name], purpose) == problems
    return convrec, problems


def test_built_in_rows_round_trip_and_splits_are_apart(cli):
    assert_round_trips(cli, "builtin:films/test", "builtin:films")
    for task in ("films", "shelf"):
        convrec = kit.make_recipe("convrec", catalog=f"builtin:{task}")
        rows = load(convrec, [f"builtin:{task}/{split}" for split in ("train", "validation", "test")], "eval")
        assert len({row.identity() for row in rows}) == len(rows)
        assert all(convrec.catalog.find(item) is not None for row in rows for item in row.targets)


def test_no_set_of_liked_titles_is_asked_twice_in_the_tiny_task():
    convrec = kit.make_recipe("convrec")
    rows = load(
        convrec, [*convrec.settings.data, *convrec.settings.validation_data, *convrec.settings.eval_data], "eval"
    )
    assert len({frozenset(row.dialogue.splitlines()) for row in rows}) == len(rows) == 6000
    assert all(convrec.catalog.find(item) is not None for row in rows for item in row.targets)


def test_reddit_v2(cli, samples):
    source, catalog = samples / "reddit_v2/sft_train.jsonl", samples / "movie_catalog/gt_catalog.csv"
    convrec, problems = assert_round_trips(cli, source, catalog)
    assert (len(problems), len(convrec.catalog)) == (48, 7404)
    assert all(convrec.catalog[convrec.catalog.find(item)] == item for problem in problems for item in problem.targets)
    assert all(len(problem.demonstration) == 20 and problem.dialogue.startswith("USER") for problem in problems)
    rows = kit.read_jsonl(source)
    convrec.settings.keep_instruction = True
    assert [convrec.conversation(p)[0].text for p in problems] == [row["prompt"][0]["content"].strip() for row in rows]
    datasets.Dataset.from_list(rows).save_to_disk("released")
    assert load(convrec, ["released"], "train") == problems


def test_every_real_title_reads_back_as_itself(samples):
    catalog = kit.make_recipe("convrec", catalog=str(samples / "movie_catalog/gt_catalog.csv")).catalog
    dated = [(i, entry.item) for i, entry in enumerate(catalog.entries) if entry.item.year > 999]
    assert [item for i, item in dated if catalog.read(f'7. "{item.title}" ({item.year})') != (item, i)] == []
    assert len(kit.make_recipe("convrec", catalog=str(samples / "movie_catalog/reddit_entity2id.json")).catalog) > 7400


@pytest.mark.parametrize(
    ("name", "count", "first"), [("redial", 300, ("Click", 2006)), ("inspired", 117, ("Hustlers", None))]
)
def test_processed_redial_and_inspired(cli, samples, name, count, first):
    convrec, problems = assert_round_trips(cli, samples / name / "test.jsonl", samples / name / "item_ids.json")
    assert len(problems) == count and first in problems[0].targets
    assert all(convrec.catalog.matching(item) for problem in problems for item in problem.targets)
    splits = hold_out(problems, 0.3)
    assert not {problem.thread for problem in splits.train} & {problem.thread for problem in splits.held_out}
