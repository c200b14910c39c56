"""Reading lines against a catalog, and the metrics."""

import json

import kit
import pytest
from grpo_recipes.recipes.convrec import evaluate
from grpo_recipes.recipes.convrec.builtin import films
from grpo_recipes.recipes.convrec.catalog import Entry, FilmCatalog
from grpo_recipes.recipes.convrec.config import ConvRecSettings
from grpo_recipes.recipes.convrec.data import Dialogue
from grpo_recipes.recipes.convrec.items import named
from hypothesis import given
from hypothesis import strategies as st

LABELS = [
    *("Up (2009)", "Heat (1995)", "Elf (2003)", "Dune (1984)", "Dune (2021)", "11.22.63 (2016)", "B*A*P*S (1997)"),
    *("'71 (2014)", "(500) Days of Summer (2009)", "3:10 to Yuma (2007)", "1917 (2019)", "Kettle", "Batteries (4)"),
]
CATALOG = FilmCatalog([Entry(named(label)) for label in LABELS], 2)


def scored(lines, targets=("Up (2009)", "Heat (1995)"), seen=(), **settings):
    problem = Dialogue(id="1", dialogue="?", targets=list(map(named, targets)), seen=list(map(named, seen)))
    metrics = evaluate.score([problem], [{"outputs": ["\n".join(lines)]}], CATALOG, ConvRecSettings(**settings))
    return {name: metric.value for name, metric in metrics.items()}


@pytest.mark.parametrize(
    "form", ["{}", "12. {}", "3) **{}**", "- {}", '  "{}" ', "**4.** {}", "* *{}*", "5.  {} - good"]
)
def test_every_item_is_found_under_numbering_and_marks(form):
    for index, label in enumerate(LABELS):
        assert CATALOG.read(form.format(label)).position == index, label


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ('"Heat" (1995)', "Heat (1995)"),
        ("heat   (1997)", "Heat (1995)"),
        ("Heat (director's cut) (1995), or Up (2009)", "Heat (1995)"),
        ("Heat", "Heat (1995)"),
        ("Dune (2020)", "Dune (2021)"),
        ("Kettle (2020)", "Kettle"),
        ("Heat (1998)", None),
        ("Dune", None),
        ("Heat 2", None),
        ("**", None),
    ],
)
def test_years_are_optional_and_near(line, label):
    assert CATALOG.read(line).position == (label and LABELS.index(label))


def test_worked_example_under_both_conventions():
    metrics = scored(["Up (2009)", "Not a Film (2000)", "Heat (1995)"], list_length=3)
    assert metrics["recall@5"] == metrics["filtered_recall@5"] == metrics["filtered_ndcg@5"] == 1
    assert metrics["ndcg@5"] == pytest.approx(0.9197, abs=1e-4)
    assert metrics["in_catalog_rate"] == pytest.approx(2 / 3)
    assert [metrics[f"hit_rate/rank_0{k}"] for k in (1, 2, 3, 4)] == [1, 0, 1, 0]


def test_a_bad_item_keeps_its_place_unless_filtered():
    metrics = scored(["Elf (2003)", "a", "b", "Kettle", "Kettle", "Up (2009)"], seen=["Elf"])
    assert (metrics["recall@5"], metrics["recall@10"], metrics["filtered_recall@5"]) == (0, 0.5, 0.5)
    assert metrics["duplicate_rate"] == metrics["seen_rate"] == pytest.approx(1 / 6)


def test_a_short_list_flatters_only_the_filtered_figure():
    metrics = scored(["Up (2009)"])
    assert (metrics["ndcg@5"], metrics["filtered_ndcg@5"]) == (pytest.approx(0.6131, abs=1e-4), 1)
    assert not any(scored([]).values())


@pytest.mark.parametrize(
    ("lines", "options", "exact", "lenient"),
    [
        (["up (2009)"], {}, 0, 1),
        (["Up"], {}, 0, 1),
        (["Up (2010)"], {}, 0, 1),
        (["2. **Up** (2009)"], {}, 1, 1),
        (["elf (2003)", "Elf (2004)", "Up (2009)"], {}, 1, 0.5),
        (["Elf (2003)", "Elf (2003)", "Up (2009)"], {}, 0.5, 0.5),
        (["Up (2009)"], {"targets": ["UP (2009)"]}, 0, 1),
        (["Up (2009)"], {"targets": ["Up (2011)"]}, 1, 1),
        (["Up (2009)"], {"seen": ["UP"]}, 1, 0),
        (["Dune (2021)", "Up (2009)"], {"seen": ["Dune (1984)"]}, 1, 0.6309),
    ],
)
def test_the_authors_filter_needs_exact_names(lines, options, exact, lenient):
    def ndcg(exactly):
        return scored(lines, **{"targets": ["Up (2009)"]} | options, exact_filter=exactly)["filtered_ndcg@5"]

    assert (ndcg(True), ndcg(False)) == pytest.approx((exact, lenient), abs=1e-4)


def test_seen_items_are_no_hits_unless_allowed():
    assert scored(["Up (2009)"], seen=["Up"])["recall@5"] == 0
    assert scored(["Up (2009)"], seen=["Up"], exclude_seen=False)["recall@5"] == 0.5
    assert scored(["Dune (2021)"], targets=["Dune (2021)"], seen=["Dune (1984)"])["recall@5"] == 1


@given(
    st.lists(st.sampled_from([*LABELS, "up (2010)", "Up", "junk", ""]), max_size=30),
    st.lists(st.sampled_from([*LABELS, "Up (2010)", "Dune"]), min_size=1, unique=True),
)
def test_no_metric_exceeds_one(lines, targets):
    assert all(0 <= value <= 1 for name, value in scored(lines, targets).items() if name != "mean_items")


def test_a_repeated_hit_counts_once():
    metrics = scored(["Up (2009)", "up (2010)", "Up"] * 3)
    assert (metrics["recall@20"], metrics["ndcg@20"]) == (0.5, pytest.approx(0.6131, abs=1e-4))


def test_recommendations_are_catalog_items_in_order():
    problem = Dialogue(id="1", dialogue="?", seen=[named("Elf")])
    ranked = evaluate.recommendations("Elf\n1. heat (1996)\nJunk\nHeat\nKettle", problem, CATALOG, ConvRecSettings())
    assert ranked == [{"rank": 1, "title": "Heat", "year": 1995}, {"rank": 2, "title": "Kettle", "year": None}]


def test_saved_text_is_scored_and_popularity_reads_training_rows_only(cli):
    kit.write_jsonl("items.jsonl", [{"title": title} for title in [*"ABCDEFGH", "Scream"]])
    test = [{"dialogue": "x", "targets": ["H"]}, {"dialogue": "y", "targets": ["F"], "seen": ["A"]}]
    train = [{"dialogue": "a", "targets": list("ABCDEF")}, {"dialogue": "b", "targets": list("ABCDE")}]
    kit.write_jsonl("train.jsonl", train + test[:1] * 5)
    kit.write_jsonl("out.jsonl", [{"outputs": ["H", "A"]}, {"outputs": ["B\nF"]}])
    command = ("eval", "convrec", "--predictions", "out.jsonl", "--data", kit.write_jsonl("test.jsonl", test), "--json")
    metrics = json.loads(cli(*command, *kit.sets(catalog="items.jsonl", data="train.jsonl")).out)["metrics"]
    assert metrics["recall@5"]["value"] == 0.75
    assert metrics["popularity_recall@5"]["value"] == metrics["popularity_recall@20"]["value"] == 0.5
    assert "popularity_recall@5" not in json.loads(cli(*command, "--set", "catalog=items.jsonl").out)["metrics"]
    assert "--set catalog=FILE" in cli(*command, code=2).err


def test_the_demo_s_titles_hit_targets_with_years_and_have_a_baseline(cli):
    rows = films.rows("films/test")
    kit.write_jsonl("out.jsonl", [{"outputs": ["\n".join(named(x).title for x in row["targets"])]} for row in rows])
    command = ("eval", "convrec", "--predictions", "out.jsonl", "--data", "builtin:films/test", "--json")
    titles, dated = (
        json.loads(cli(*command, *kit.sets(catalog=x)).out)["metrics"] for x in (films.TITLES, films.CATALOG)
    )
    assert titles["recall@5"]["value"] == 1
    assert titles["popularity_recall@5"] == dated["popularity_recall@5"]


def test_gpt4_lists_for_inspired(cli, samples):
    folder = samples / "inspired"
    replies = kit.read_jsonl(folder / "gpt4_extracted.jsonl")
    kit.write_jsonl("out.jsonl", [{"outputs": [row["resp"]["choices"][0]["message"]["content"]]} for row in replies])
    flags = kit.sets(catalog=folder / "item_ids.json", exclude_seen=False, matching="films")
    result = cli("eval", "convrec", "--predictions", "out.jsonl", "--data", folder / "test.jsonl", "--json", *flags)
    value = {name: metric["value"] for name, metric in json.loads(result.out)["metrics"].items()}
    # The same figure from the names that the file's makers extracted, with no parser of ours.
    theirs = [
        len({m["movie_name"].lower() for m in row["rec_list"][:5]} & set(map(str.lower, row["gt_list"])))
        / len(set(row["gt_list"]))
        for row in replies
    ]
    assert value["recall@5"] == pytest.approx(sum(theirs) / len(theirs), abs=0.02)
    assert 0 < value["recall@5"] < value["recall@20"] <= value["filtered_recall@20"]
