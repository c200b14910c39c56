from concurrent.futures import ThreadPoolExecutor

import kit
import pytest
from grpo_recipes.common.grading.answers import before_answer, closing_boxes, final_answer
from grpo_recipes.common.grading.grader import MathGrader, math_grader
from grpo_recipes.common.metrics import fraction, pass_at_k, weighted

SAME = [
    ("0.5", r"\frac{1}{2}"),
    ("1450000", "1,450,000"),
    ("025", "25"),
    ("142.0", "142"),
    ("0.3333333333", "1/3"),
    ("18", "$18.00"),
    ("9", "9 apples"),
    (r"2\sqrt{113}", r"\sqrt{452}"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)"),
    (r"\text{Evelyn}", "evelyn"),
    ("3:30 p.m.", "3:30 pm"),
    ("x=5", "5"),
    ("204_5", "204_{5}"),
    ("204_5", "204"),
    ("3+2i", "3 + 2 i"),
    ("6 - 5i", r"6 - 5 \cdot i"),
    ("2^{-100}", r"\frac{1}{4^{50}}"),
    ("6.02e23", r"6.02 \times 10^{23}"),
    ("6.02e23", r"6.02\cdot10^{23}\,\mathrm{mol}^{-1}"),
    ("6.02E+23", "6.02 × 10²³"),
    ("3e-07", "0.0000003"),
    ("2.5e-7", r"x = \frac{1}{4000000}"),
    ("1e8", "10^8"),
    ("3e-1", "3 e - 1"),
    ("(1e3, 2)", "(1000, 2)"),
    (r"\frac{\sqrt{5}}{2}", "√5/2"),
    (r"\sqrt{x+1}", "√(x + 1)"),
    (r"\frac{7}{10}\pi", "7/10 * pi"),
    (r"2\pi", "2π"),
    ("x^2-1", "x² − 1"),
    ("2.5", "2½"),
    ("90", "90°"),
    ("$2x-1$.", "2x - 1"),
    ("$\\frac{8}{3}$\\\\\n\\noindent", "8/3"),
    (r"\(y = 3\).", "3"),
    ("12\u202f500", "12500"),
    ("12500", r"12\,500"),
    ("£7.50", "7.5"),
    ("7 €", "7 euros"),
    ("-5", r"-\$5"),
    ("25", r"25.0\%"),
    ("0.25", "25%"),
    (r"25\%", r"\frac{1}{4}"),
    ("2000000", "2 million"),
    ("4 hours", r"4 \text{ hrs}"),
    ("1 box", "1 boxes"),
    ("6", "6 Trinkets"),
    (r"12\text{ cm}^2", "12 square centimeters"),
    ("60 mph", "60 miles per hour"),
    ("9 apples", "9 red apples"),
    ("12", "that each child gets 12 sweets"),
    ("12", r"\text{She pays \$12 in all}"),
    (r"\frac{1}{2}", "The probability is $0.5$."),
    ("23", "We add 12 and 11. So the final answer is 23."),
    ("47", r"5 \cdot 9 + 2 = 45 + 2 = 47."),
    ("3", r"3 \text{ million}"),
    ("1, 2", r"2 \text{ or } 1"),
    ("sin(x)", r"\sin x"),
]
DIFFERENT = [
    (r"2\sqrt{113}", "2"),
    (r"\frac{9}{100}", "0.35"),
    ("(1, 2)", "(2, 1)"),
    ("y = 2x + 3", "y = 2x + 4"),
    ("3", "3 or 4"),
    ("3", "3, 4"),
    ("3", "3 million"),
    ("No", "on"),
    ("3:30", "1:10"),
    ("12", "-12"),
    ("204_5", "204_6"),
    (r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
    ("2^{-100}", "2^{-101}"),
    ("3e4", "4e3"),
    ("3e-4", "4e-3"),
    ("1.6e-19", "0"),
    ("1.6e-19", r"3.2 \times 10^{-19}"),
    ("1.6e-19", r"q = 3.2 \times 10^{-19}"),
    ("0.0000001", r"\frac{1}{5000000}"),
    ("0", "0.0000001"),
    ("4 hours", "4 minutes"),
    (r"4 \text{ cm}", r"4 \text{ m}"),
    (r"4 \text{ cm}", r"4 \text{ cm}^2"),
    (r"\frac{1}{2} \text{ days}", "0.5 years"),
    ("€5", "$5"),
    ("7 cats", "7 dogs"),
    ("2 days", "that it takes 2 weeks"),
    ("12", "not 12"),
    ("12", r"\text{not } 12"),
    ("12", r"12 \text{ or more}"),
    ("12", "that it isn't 12 at all"),
    ("12", "either 12 or 13"),
    ("12", "it is more than 12"),
    ("12", "it could be 11, it could be 12"),
    ("12", "it is negative 12"),
    ("12", "it is -12"),
    ("12", "the value is 12x"),
    ("B", "(B) or (C)"),
    ("5", None),
    ("5", "9" * 5000),
]


@pytest.mark.parametrize(("gold", "answer"), SAME)
def test_equivalent_answers_match(gold, answer):
    assert math_grader().equal(gold, answer) is True


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT, ids=lambda value: str(value)[:20])
def test_near_misses_and_hedges_fail(gold, answer):
    assert math_grader().equal(gold, answer) is False


@pytest.mark.parametrize(
    ("text", "boxed", "marked", "anything"),
    [
        (r"\boxed{3} or rather \boxed{\frac{1}{2}} and 7", *[r"\frac{1}{2}"] * 3),
        (r"\boxed{\{1, 2\}}", *[r"\{1, 2\}"] * 3),
        (r"so $\boxed 2$.", "2", "2", "2"),
        (r"\boxed{3} then \boxed{4", None, None, None),
        (r"\boxed{}", None, None, None),
        ("2 + 2\n#### 1,000", None, "1,000", "1,000"),
        ("The answer is 4.5. Then we have 7.", None, "4.5", "4.5"),
        ("She has 44 - 26 = 18 books.", None, None, "18"),
        ("**Final Answer**\n\n7\n\nI checked it 2 times.", None, "7", "7"),
        ("So the answer is:\n\\[\nx + 1\n\\]", None, "\\[\nx + 1\n\\]", "\\[\nx + 1\n\\]"),
        ("To find the answer:\nAdd 2 and 3.\nThat makes 5", None, None, "5"),
        ("<think>It is 3.</think>\n<answer>\n4\n</answer>", None, "4", "4"),
        (r"<answer>\boxed{4}</answer>", "4", "4", "4"),
        (r"\boxed{1} and \boxed{2}", "2", "2", "2"),
        (r"<think>\boxed{1}</think> I give up", None, None, None),
    ],
)
def test_the_final_answer(text, boxed, marked, anything):
    assert [final_answer(text, accept) for accept in ("boxed", "marked", "any")] == [boxed, marked, anything]


@pytest.mark.parametrize(
    ("reasoning", "rest"),
    [
        ("Add 2.5 and 1.", r" So we get $\boxed{3.5}$. Done."),
        ("\\[\n5^2\n\\]\nThe area is:", "\n\\[\n\\boxed{25}.\n\\]"),
        ("$$5^2$$\nThe area is:", "\n$$\n\\boxed{25}\n$$"),
        ("So:", "\n\\begin{align*}\nx &= 5^2 \\\\[2pt]\n&= \\boxed{25}\n\\end{align*}"),
        ("It costs $5.", r" So $\left. x \right|_0^5 = \boxed{5}$."),
        ("Plans.\nA: 3*4=12\nB: 15", "\nSo \\boxed{12}."),
        ("3*4=12", "\nA: 12\n"),
    ],
)
def test_reasoning_ends_before_the_sentence_with_the_answer(reasoning, rest):
    assert before_answer(reasoning + rest) == reasoning


def test_threads_score_identically():
    grader = MathGrader()
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda pair: grader.equal(*pair), SAME + DIFFERENT))
    assert verdicts == [True] * len(SAME) + [False] * len(DIFFERENT)


def test_a_stuck_comparison_is_killed_and_counted():
    grader = MathGrader(seconds=0.5)
    assert grader.equal("x + 1", r"9^{9^{9^{9}}} + (x+1)^{99999}") is None
    grader.seconds = 30
    assert grader.equal("x + 1", "1 + x") is True
    assert grader.timeouts == 1


def test_a_time_out_is_not_kept_as_a_verdict():
    grader = MathGrader(seconds=0)
    assert grader.equal("(x + 1)^2", "x^2 + 2x + 1") is None
    grader.seconds = 30
    assert grader.equal("(x + 1)^2", "x^2 + 2x + 1") is True


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        (r"The roots are $\boxed{-2}$ and $\boxed{5}$.", "-2, 5"),
        (r"So $x = \boxed{1}$, $x = \boxed{2}$, or $x=\boxed{3}$.", "1, 2, 3"),
        (r"\[\boxed{a} \quad \text{and} \quad \boxed{b}\]", "a, b"),
        (r"First $\boxed{4}$ is a bound. Halving it gives $\boxed{2}$.", "2"),
        (r"$\boxed{2}$, $\boxed{2}$", "2"),
    ],
)
def test_boxes_side_by_side_are_one_gold(solution, gold):
    assert closing_boxes(solution) == gold


def test_unreadable_gold_answers():
    assert [math_grader().readable(gold) for gold in (r"\frac{1}{2}", "Purple", r"\frac{1", "???")] == [1, 1, 0, 0]


def test_agreement_with_qwens_published_verdicts(samples):
    rows = kit.read_jsonl(samples / "math_qwen_samples/math_cot_100.jsonl")
    agreed = [
        math_grader().equal(row["answer"], final_answer(text)) == verdict
        for row in rows
        for text, verdict in zip(row["response"], row["score"], strict=True)
    ]
    assert len(agreed) == 440 and sum(agreed) >= 439


def test_agreement_with_gsm8ks_published_verdicts(samples):
    agreed = [
        math_grader().equal(final_answer(row["ground_truth"]), final_answer(attempt["solution"]))
        == attempt["is_correct"]
        for row in kit.read_jsonl(samples / "gsm8k_model_solutions/example_model_solutions.jsonl")
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    assert len(agreed) == sum(agreed) == 1200


def test_agreement_with_verdicts_on_free_form_answers(samples):
    def agreed(triples):
        return sum(bool(math_grader().equal(gold, answer)) == verdict for gold, answer, verdict in triples)

    judged = kit.read_jsonl(samples / "math500_gpt4_outputs/results-math-complex-cot-gpt-4.jsonl")
    assert agreed((r["ground_truth_answer"], r["final_answer"], r["correctness"] == "Correct") for r in judged) >= 293
    golds = {row["id"]: row["answer"] for row in kit.read_jsonl(samples / "math_vision/test.jsonl")}
    seen = kit.read_jsonl(samples / "math_vision/Qwen-VL-Max-CoT.jsonl")
    assert agreed((golds[r["id"]], final_answer(r["response"]), r["correct"]) for r in seen) >= 99


def test_every_math500_solution_matches_its_answer(samples):
    for row in kit.read_jsonl(samples / "math500/test.jsonl"):
        assert math_grader().equal(row["answer"], final_answer(row["solution"])), row["unique_id"]


def test_metrics_by_hand():
    assert (pass_at_k(8, 2, 1), pass_at_k(4, 1, 4), pass_at_k(4, 0, 4)) == (0.25, 1, 0)
    half = fraction([0, 1] * 50)
    assert (half.value, half.low, half.high) == pytest.approx((0.5, 0.4038, 0.5962), abs=1e-4)
    assert fraction([0] * 100).high == pytest.approx(0.037, abs=1e-3)
    assert fraction([0.25, 0.75] * 50).high == pytest.approx(0.5 + 1.96 * 0.25126 / 10, abs=1e-4)
    assert weighted([half, half]).high == pytest.approx(0.5 + 0.0962 / 2**0.5, abs=1e-4)
