"""On a user's rows, a reply that plainly gives one answer counts, and a hedge does not."""

import kit
import pytest
from grpo_recipes.common.data.problems import load

MARBLES = {"question": "Carolyn starts with 47 marbles. She shares 42 with Diana. How many does she end with?"}
CAPITAL = {"question": "What is the capital of Italy?"}


@pytest.fixture
def accuracy(tmp_path):
    def score(row, reply, method="grpo", preset="demo", truncated=False):
        recipe = kit.make_recipe(method, preset, data=kit.write_jsonl(tmp_path / "rows.jsonl", [row]))
        problems = load(recipe, recipe.settings.data, "eval")
        return recipe.harness.score(problems, [{"outputs": [reply], "truncated": [truncated]}])[recipe.headline].value

    return score


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("5", "Carolyn ends with **5 marbles**."),
        ("5", "5"),
        ("5", "So 5."),
        ("5", "Carolyn ends with 5 marbles.\n\nLet me know if you have questions or need help!"),
        ("5", "She had 47 and gave 42 away.\n47 - 42 = 5"),
        ("5", "After sharing 42 of her 47 marbles, she has 5 left."),
        ("5", "She gave away 2 bags of 21, so she has **5** left."),
        ("5", "She has 5 more marbles than Diana."),
        ("5", "The number that she did not share is 5."),
        ("5", "She ends with \\(47 - 42 = 5\\) marbles."),
        ("5", "1. Start with 47.\n2. Take 42 away.\n3. That leaves 5 marbles."),
        ("5", "<think>It is 4 or 5.</think>She has 5."),
        ("1250.5", "It costs $1,250.50 in all."),
        ("-3", "It is -3 degrees now."),
        ("0.75", "That is 3/4 of them."),
        ("\\frac{1}{2}", "The chance is $\\frac{1}{2}$."),
        ("2000000", "About 2 million people live there."),
    ],
)
def test_a_plain_number_counts(accuracy, gold, reply):
    assert accuracy(MARBLES | {"answer": gold}, reply) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "She has 4 or 5 marbles.",
        "It is either **4** or **5**.",
        "\\boxed{4} or \\boxed{5}",
        "Maybe 5.",
        "It could be 4. It could be 5.",
        "She has 4. Or 5.",
        "She has 5, I guess.",
        "She has 5. But I am not sure.",
        "She has 5. Wait, that is off.",
        "Is it 5?",
        "She does not have 5 marbles.",
        "I don't think that it is 5.",
        "5 is not the answer.",
        "She has more than 5 marbles.",
        "She has at least **5**.",
        "She has between 4 and 5.",
        "She has 5 to 42 marbles.",
        "3, 4, 5",
        "3\n4\n5",
        "She has 5 million.",
        "It is 5 squared.",
        "It is 5x.",
        "She has 15 marbles.",
        "She has 5 red ones. So she ends with 9.",
        "<think>She has 5.",
    ],
)
def test_a_hedge_a_denial_or_another_number_does_not(accuracy, reply):
    assert accuracy(MARBLES | {"answer": "5"}, reply) == 0


def test_a_number_at_which_a_reply_was_cut_off_is_no_answer(accuracy):
    assert accuracy(MARBLES | {"answer": "5"}, "She first counts 5", truncated=True) == 0


@pytest.mark.parametrize("method", ["grpo", "expo", "spine"])
def test_only_the_papers_presets_stay_strict(accuracy, method):
    row, reply = MARBLES | {"answer": "5"}, "Carolyn ends with **5 marbles**."
    assert [accuracy(row, reply, method, preset) for preset in ("tiny", "demo", "gpu", "paper")] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("The capital of Italy is Rome.", 1),
        ("Rome is the capital of Italy. It lies on the Tiber.", 1),
        ("Italy has **Rome** as its capital.", 1),
        ("It is Rome or Milan.", 0),
        ("It is Milan, Rome and Turin.", 0),
        ("It is not Rome.", 0),
        ("It is Rome. Actually, it is Milan.", 0),
        ("It is Milan, which is north of Rome.", 0),
        ("Rome is a city, and the capital is Milan.", 0),
    ],
)
def test_words_in_a_sentence(accuracy, reply, right):
    assert accuracy(CAPITAL | {"answer": "Rome"}, reply) == right


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("The correct option is B.", 1),
        ("I would choose **B**, since the government sits there.", 1),
        ("The capital of Italy is Rome.", 1),
        ("It is B or C.", 0),
        ("It is not B.", 0),
        ("Option B is wrong.", 0),
        ("It is Rome or Turin.", 0),
        ("A. Milan\nB. Rome\nC. Turin", 0),
    ],
)
def test_an_option_in_a_sentence(accuracy, reply, right):
    assert accuracy(CAPITAL | {"choices": ["Milan", "Rome", "Turin"], "answer": "B"}, reply) == right


@pytest.mark.parametrize("piece", ["1", "1 ", "$", "**", "\\[", "not ", "is ", "\n", "1,", "\\boxed"])
def test_a_degenerate_reply_is_read_as_wrong(accuracy, piece):
    """`benchmarks/features.py` times these."""
    for row in (MARBLES | {"answer": "5"}, CAPITAL | {"answer": "Rome"}):
        assert accuracy(row, f"It is {piece * 20_000} 7 in all") == 0
