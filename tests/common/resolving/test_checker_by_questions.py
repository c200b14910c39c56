"""The checker of rows whose answers are absent, or are not to be read."""

import kit
import pytest
from grpo_recipes.common.data.problems import load_splits, load_to_predict
from grpo_recipes.common.system.errors import UserError

CAPITALS = {f"What is the capital of {land}?": town for land, town in [("Italy", "Rome"), ("Peru", "Lima")]}
SUMS = {"Ann has 3 pens and buys 4. How many has she?": "7", "What is 6 * 7?": "42"}
PARITY = {f"Is the sum of {n} and 4 odd?": ["no", "yes"][n % 2] for n in range(4)}
FIELDS = {f"Who wrote {book}?": f'{{"author": "{name}"}}' for book, name in [("Emma", "Austen"), ("Kim", "Kipling")]}
MESSAGES = {"My card is lost.": "card", "Where is my card?": "card", "I sent cash.": "pay", "It never came.": "pay"}


@pytest.fixture
def saved(tmp_path):
    def save(pairs, labelled=False, **more):
        rows = [{"question": text, **more} | ({"answer": gold} if labelled else {}) for text, gold in pairs.items()]
        return kit.write_jsonl(tmp_path / f"{labelled}.jsonl", rows)

    return save


@pytest.mark.parametrize(("pairs", "checker"), [(CAPITALS, "text"), (SUMS, "math")])
def test_the_questions_choose_and_a_notice_says_so(saved, notices, pairs, checker):
    assert kit.make_recipe("spine", "demo", data=saved(pairs)).settings.checker == checker
    assert f"checker={checker} fits questions such as" in notices.text


@pytest.mark.parametrize("labelled", [False, True])
def test_where_they_do_not_show_it_the_user_is_asked(saved, labelled):
    data = saved(MESSAGES, labelled)
    with pytest.raises(UserError, match="--set labels="):
        load_splits(kit.make_recipe("spine", "demo", data=data))
    with pytest.raises(UserError, match="--set labels="):
        load_splits(kit.make_recipe("spine", "demo", data=data, checker="choice"))
    for answer in ({"labels": ["card", "pay"]}, {"checker": "math"}, {"answer_format": "any"}):
        load_splits(kit.make_recipe("spine", "demo", data=data, **answer))


def test_so_is_one_who_predicts_without_a_run(saved):
    with pytest.raises(UserError, match="checker=text"):
        load_to_predict(kit.make_recipe("grpo", "demo", data=(data := saved(MESSAGES))), [data])


@pytest.mark.parametrize("method", ["grpo", "expo", "spine"])
def test_rows_with_options_get_the_choice_defaults(saved, method):
    data = saved(CAPITALS, True, choices=["Rome", "Lima"])
    found, named = (kit.make_recipe(method, "demo", data=data, **more) for more in ({}, {"checker": "choice"}))
    assert found.settings == named.settings and found.settings.max_new_tokens == 16
    assert "step by step" in kit.make_recipe(method, "paper", data=data).settings.choice_prompt


def test_a_team_gets_the_defaults_of_the_checker_that_it_finds(saved):
    data = saved(MESSAGES, True)
    found, named = (
        kit.make_recipe("atgrpo", "demo", data=data, env="question", **s) for s in ({}, {"checker": "choice"})
    )
    assert found.settings == named.settings and found.settings.learning_rate == 1e-4


@pytest.mark.parametrize(("pairs", "more"), [(CAPITALS, {}), (PARITY, {}), (FIELDS, {}), (FIELDS, {"checker": "json"})])
def test_spines_labels_choose_no_setting_and_no_row(saved, pairs, more):
    def seen(labelled):
        recipe = kit.make_recipe("spine", "demo", data=saved(pairs, labelled), **more)
        return load_splits(recipe).train, recipe.settings.model_dump(exclude={"data"})

    assert seen(True) == seen(False)


def test_compare_refuses_unlabelled_rows_before_it_trains(cli, saved, tmp_path):
    result = cli("compare", "spine", "--preset", "tiny", "--data", saved(SUMS), "--out", "out", code=2)
    assert "none of them has an answer" in result.err and not list(tmp_path.glob("out/*/"))
