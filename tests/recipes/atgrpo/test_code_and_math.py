"""The environments that run programs, and their data."""

import base64
import json
import pickle
import zlib

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.grading.grader import math_grader
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.recipes.atgrpo.envs.coding import case_in
from grpo_recipes.recipes.atgrpo.envs.printed import as_latex
from scripted_team import sandboxed

PUBLIC = ["mbpp/train.jsonl", "mbpp/test.jsonl", "mbpp/sanitized-mbpp.json", "humaneval/HumanEval.jsonl.gz"]
FUNCTION, SCRIPT = "def double(x):\n    return 2 * x", "print(2 * int(input()))"
MBPP = {"text": "Double it.", "code": FUNCTION, "test_list": ["assert double(2) == 4", "assert double(31) == 62"]}
CASES = {"inputs": ["2\n", "31\n"], "outputs": ["4\n", "62\n"]}
APPS = {"question": "Double it.", "input_output": json.dumps(CASES), "solutions": json.dumps(["print 2", SCRIPT])}


@pytest.fixture
def open_rows(tmp_path):
    def read(env, *rows, **settings):
        recipe = kit.make_recipe("atgrpo", "gpu", env=env, **settings)
        return recipe, load(recipe, [kit.write_jsonl(tmp_path / "rows.jsonl", rows)], "train")

    return read


def rewards(recipe, problems, replies):
    groups = recipe.roll_out(problems, kit.scripted(iter(replies)), Step())
    return [[(sample.info["team"], sample.info["local"]) for sample in group.samples] for group in groups]


def packed(tests):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(tests)))).decode()


SCHEMAS = {
    "apps": (APPS, SCRIPT, "print(4)"),
    "apps-call": (
        {
            "question": "?",
            "input_output": json.dumps({"fn_name": "double", "inputs": [[2], ["a"]], "outputs": [[4], ["aa"]]}),
        },
        FUNCTION,
        "def double(x): return 4",
    ),
    "code-contests": (
        {
            "description": "Double it.",
            "public_tests": {"input": ["2\n"], "output": ["4\n"]},
            "private_tests": {"input": ["31\n"], "output": ["62\n"]},
            "generated_tests": {"input": [], "output": []},
            "solutions": {"language": [2, 3], "solution": ["int main() {}", SCRIPT]},
        },
        SCRIPT,
        "print(4)",
    ),
    "livecodebench": (
        {
            "question_content": "Repeat it.",
            "starter_code": "class Solution:\n    def repeat(self, s: str, n: List[int]) -> str:\n        ",
            "public_test_cases": json.dumps([{"input": '"1"\n[2]', "output": '"11"', "testtype": "functional"}]),
            "private_test_cases": packed([{"input": '"b"\n[3]', "output": '"bbb"', "testtype": "functional"}]),
            "metadata": json.dumps({"func_name": "repeat"}),
        },
        "class Solution:\n    def repeat(self, s: str, n: List[int]): return s * n[0]",
        "class Solution:\n    def repeat(self, s, n): return '11'",
    ),
    "mbpp": (MBPP, FUNCTION, "def double(x): return 4"),
    "humaneval": (
        {
            "prompt": 'def double(x):\n    """Twice x."""\n',
            "entry_point": "double",
            "canonical_solution": "    return 2 * x\n",
            "test": "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(31) == 62\n",
        },
        "    return x + x",
        "def double(x): return 4",
    ),
}


@sandboxed
@pytest.mark.parametrize("schema", SCHEMAS)
def test_each_schema_is_scored_on_all_its_tests_and_reads_back(schema, open_rows):
    row, right, first_test_only = SCHEMAS[schema]
    recipe, problems = open_rows("code", row)
    outputs = [{"outputs": [f"Here:\n```python\n{program}\n```"]} for program in (right, first_test_only)]
    assert recipe.harness.score(problems * 2, outputs)["success"].items == (1, 0)
    assert open_rows("code", problems[0].record())[1] == problems
    assert "62" not in recipe.conversation(problems[0])[0].text


@sandboxed
@pytest.mark.parametrize(
    "program",
    [
        "raise SystemExit(0)",
        "open('this.py', 'w').write('import os; os.write(1, b\"null\\\\n\" * 3)')\nthis = 0\ndef double(x): return 0",
        "import os\ndef double(x): os._exit(0)",
        "import os\nos.write(1, b'null\\nnull\\n')\nprint('All tests passed')\nos._exit(0)",
        "class Any:\n    def __eq__(self, other): return True\ndef double(x): return Any()",
        "class Any(int):\n    def __eq__(self, other): return True\ndef double(x): return Any()",
        "def abs(x): return 0\ndef double(x): return 0",
        "import math\nmath.isclose = lambda *a: True\ndef double(x): return 0",
    ],
)
def test_a_function_cannot_fake_success(program, open_rows):
    tests = ["assert double(2) == 4", "assert abs(double(2) - 4) < 1", "assert math.isclose(double(2), 4)"]
    recipe, (problem,) = open_rows("code", MBPP | {"test_list": tests, "test_imports": ["import math"]})
    state = recipe.team.begin(problem).state
    recipe.env.act(state, "coder", program)
    assert recipe.env.reward(state, "coder", problem.task) == (0, 0)


@sandboxed
def test_a_script_cannot_fake_success(open_rows):
    recipe, (problem,) = open_rows("code", APPS)
    for program in ("exit(0)", "print('All tests passed')", "print(4, 62)", f"{SCRIPT}\n1 / 0"):
        assert not recipe.env.success(program, problem.task)


@sandboxed
def test_the_tester_is_scored_by_the_reference_and_a_passed_case_ends_the_episode(open_rows):
    recipe, problems = open_rows("code", APPS, group_size=3)
    cases = [f"```input\n5\n```\n```output\n{answer}\n```" for answer in (11, 10)]
    coder, tester = rewards(recipe, problems, ["print(4)", SCRIPT, "no program", *cases, "no case"])
    assert (coder, tester) == ([(0.5, 0.5), (1, 1), (0, 0)], [(1, 0), (1, 1), (1, 0)])


@sandboxed
def test_without_a_reference_only_gold_cases_count_and_the_user_is_told(open_rows, notices):
    recipe, problems = open_rows("code", MBPP | {"code": ""}, group_size=2, format_credit=True)
    recipe.method.stages(problems)
    assert "1 of 1 training rows have no Python reference" in notices.text
    replies = ["def double(x): return y", FUNCTION, "assert double(3) == 6", "assert double(2) == 4"]
    assert rewards(recipe, problems, replies) == [[(0, 0.1), (1, 1)], [(1, 0.2), (1, 1)]]


def test_an_empty_assertion_is_no_case():
    for reply in ("assert True", "assert f(1) == f(1)", "assert f(1) == 2 or True", "assert g(1) == 2", "f(1) == 2"):
        assert case_in(reply, "f") is None
    assert case_in("Try:\n```python\nassert f([1],'a')==(2,)\n```", "f") == "assert f([1], 'a') == (2,)"


@sandboxed
def test_code_evaluation_follows_the_tester_and_not_the_gold_tests(open_rows):
    recipe, problems = open_rows("code", MBPP)
    sampler = kit.scripted(
        iter([FUNCTION, "assert double(1) == 3", "def double(x): return 3", "assert double(1) == 3"])
    )
    outputs = recipe.harness.solve(problems, sampler)
    assert "it returned 2" in sampler.chat.decode(sampler.engine.requests[2].prompt.ids)
    metrics = recipe.harness.score(problems, outputs)
    assert (metrics["success"].value, metrics["mean_turns"].value) == (0, 2)


@sandboxed
def test_math_stops_on_agreement_only_and_two_failures_do_not_agree(open_rows):
    recipe, problems = open_rows("math", {"problem": "Six sevens?", "answer": "42"})
    replies = ["1 / 0", "Hmm.", "print(41)", "\\boxed{42}", "print(41.0)", "\\boxed{41}"]
    sampler = kit.scripted(iter(replies))
    (output,) = recipe.harness.solve(problems, sampler)
    assert (output["episodes"][0]["turns"], output["episodes"][0]["result"]) == (3, "41")
    prompts = [sampler.chat.decode(request.prompt.ids) for request in sampler.engine.requests]
    assert ["It printed: 41" in prompt for prompt in prompts] == [False] * 4 + [True] * 2
    assert "answer" not in problems[0].public


@sandboxed
def test_math_rewards_and_a_failed_run_costs_one(open_rows):
    recipe, problems = open_rows("math", {"question": "Six sevens?", "final_answer": ["42"]}, group_size=3)
    tool, reasoner = rewards(
        recipe, problems, ["print(41)", "print(6 * 7)", "print(42); 1 / 0", "\\boxed{42}", "?", "#### 4"]
    )
    assert (tool, reasoner) == ([(0, 0), (0, 1), (0, -1)], [(1, 1), (0, 0), (0, 0)])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, "no 'tests'"),
        ({"question": "?", "tests": ["assert f("]}, "valid Python"),
        ({"question": "?", "tests": [{"input": "1"}]}, "'input' and 'output'"),
        ({"question": "?", "tests": {"inputs": ["1"], "outputs": []}}, "as many outputs"),
        ({"question": "?", "private_test_cases": "abcd"}, "neither JSON nor"),
    ],
)
def test_unusable_code_rows_are_named(row, message, open_rows):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        open_rows("code", row)


@pytest.mark.parametrize("env", ["code", "math", "sokoban"])
def test_without_bubblewrap_training_is_refused_before_a_model_loads(env, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    flags = kit.sets(env=env, instances="{train: 2, test: 2}")
    assert "apt-get install bubblewrap" in cli("train", "atgrpo", "--preset", "gpu", *flags, code=2).err


def test_real_rows_load_and_read_back(samples, open_rows):
    recipe = kit.make_recipe("atgrpo", "gpu", env="code")
    problems = load(recipe, [str(samples / name) for name in (*PUBLIC, "apps")], "train")
    assert len(problems) == 750
    assert open_rows("code", *(problem.record() for problem in problems))[1] == problems
    assert len(load(kit.make_recipe("atgrpo", "gpu", env="math"), [str(samples / "ttrl/AIME-TTT")], "eval")) == 20


@sandboxed
@pytest.mark.parametrize("every", [50, pytest.param(1, marks=pytest.mark.slow)])
def test_reference_solutions_pass_their_tests(every, samples):
    recipe = kit.make_recipe("atgrpo", "gpu", env="code")
    problems = load(recipe, [str(samples / name) for name in PUBLIC], "eval")
    problems = problems[::every] + [problem for problem in problems if "setup" in problem.task]
    passed = recipe.team.map(lambda problem: recipe.env.success(problem.task["solution"], problem.task), problems)
    assert [problem.id for problem, ok in zip(problems, passed, strict=True) if not ok] == []


@pytest.mark.parametrize(
    ("printed", "gold", "right"),
    [
        ("12*pi", r"12\pi", True),
        ("-pi/2", r"-\frac{\pi}{2}", True),
        ("x**2 + 1", "x^2+1", True),
        ("x**12 - (x - 1)", "x^{12}-x+1", True),
        ("3 + 2*I", "3+2i", True),
        ("(2*x)**2", "4x^2", True),
        ("-2*pi*x/3", r"-\frac{2\pi x}{3}", True),
        ("1e-05", "0.00001", True),
        ("3*sqrt(2)/2", r"\frac{3}{\sqrt{2}}", True),
        ("(3, pi/2)", r"\left(3, \frac{\pi}{2}\right)", True),
        ("2*(x + 1)", "2x+1", False),
        ("12*pi", "12", False),
    ],
)
def test_what_python_prints_is_read_as_mathematics(printed, gold, right):
    assert math_grader().equal(gold, as_latex(printed)) is right


@pytest.mark.parametrize("line", ["1,450", "1/2", r"2\pi", "open('x') * 2", "2 * ", "-" * 900 + "pi"], ids=len)
def test_other_lines_stay_as_printed(line):
    assert as_latex(line) == line


@sandboxed
def test_a_symbolic_answer_is_rewarded_on_a_row_with_several_solutions(open_rows):
    row = {"question": "Area?", "solution": ["One way.", "Another."], "final_answer": ["$12\\pi$"]}
    recipe, problems = open_rows("math", row, group_size=2)
    tool, _ = rewards(recipe, problems, ["print('12*pi')", "print(12)", "\\boxed{12\\pi}", "?"])
    assert tool == [(0, 1), (0, 0)]


def test_generated_test_rows_never_repeat():
    problems = load(kit.make_recipe("atgrpo", "gpu", env="code"), ["builtin:generated/test"], "eval")
    assert len({problem.identity() for problem in problems}) == len(problems) > 150


@pytest.mark.parametrize(
    "asked",
    [
        {"instruction": "Double it.", "input": "Use no loop."},
        {"conversations": [{"from": "system", "value": "Use no loop."}, {"from": "human", "value": "Double it."}]},
    ],
)
def test_no_part_of_a_programming_question_is_dropped(asked, open_rows):
    recipe, (problem,) = open_rows("code", asked | {"tests": MBPP["test_list"]})
    assert all(part in recipe.conversation(problem)[0].text for part in ("Double it.", "Use no loop."))
