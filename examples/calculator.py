"""A small model with a calculator: a warm start on worked calls, then RL on answers alone.

python examples/calculator.py SVAMP.json MAWPS.jsonl [MORE.jsonl ...]

The model is warmed up on the equations of SVAMP (Patel, Bhattamishra and Goyal, 2021), and then trained on the answers
of MAWPS (Koncel-Kedziorski and others, 2016), as rows of `input` and `target`. The control gets the same problems and
training with no tool. Running it again continues it.

MAWPS holds many near copies, and this split does not keep them all on one side. So the scores do not measure how the
model does on new problems.
"""

import argparse
import ast
import json
import operator
import random
import re
from pathlib import Path
from statistics import fmean

import grpo_recipes
from grpo_recipes.common.metrics import fraction

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SETTINGS = {
    "prompt": "{question}",
    "checker": "math",
    "answer_format": "any",
    "turns": 2,
    "max_new_tokens": 56,
    "problems": 8,
    "group_size": 12,
    "trl": {"lr_scheduler_type": "linear"},
}


def calc(expression: str) -> str:
    """Does arithmetic."""

    def value(node: ast.expr) -> float:  # The text is parsed, and never run.
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return float(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError("Use numbers, brackets and + - * / only.")

    return f"{value(ast.parse(expression[:200].strip(), mode='eval').body):.10g}"


def _demonstration(row: dict, tool: bool) -> dict:
    expression = re.sub(r"\.0\b|(?<=\() | (?=\))", "", row["Equation"])
    expression = expression[1:-1] if expression.startswith("(") else expression
    result, call = calc(expression), {"function": {"name": "calc", "arguments": {"expression": expression}}}
    used = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}] if tool else []
    reply = {"role": "assistant", "content": result if tool else f"{expression} = {result}"}
    return {"messages": [{"role": "user", "content": f"{row['Body']} {row['Question']}"}, *used, reply]}


def _pattern(text: str) -> str:
    """The words without names and numbers. A copy with one word changed has another pattern."""
    return " ".join(re.findall(r"\b[a-z]+\b", text))


def _splits(files: list[Path], held: list[int]) -> list[list[dict]]:
    """Test, validation and training rows, with one row of each pattern."""
    first: dict[str, dict] = {}
    for row in (json.loads(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()):
        first.setdefault(_pattern(row["input"]), {"question": row["input"], "answer": row["target"]})
    rows = [first[name] for name in random.Random(0).sample(sorted(first), len(first))]
    test, validation = ([rows.pop() for _ in range(count)] for count in held)
    return [test, validation, rows]


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("svamp", type=Path)
    parser.add_argument("mawps", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
    parser.add_argument("--arms", nargs="+", default=["calculator", "no-tool"], choices=["calculator", "no-tool"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rate", type=float, default=2e-4)
    parser.add_argument("--held", type=int, nargs=2, default=[300, 150], metavar=("TEST", "VALIDATION"))
    parser.add_argument("--tune", action="store_true", help="score the validation rows, and never the test rows")
    given = parser.parse_args()

    test, validation, training = _splits(given.mawps, given.held)
    scored = {_pattern(row["question"]) for row in (*test, *validation)}
    svamp = json.loads(given.svamp.read_text(encoding="utf-8"))
    svamp = [row for row in svamp if _pattern(f"{row['Body']} {row['Question']}") not in scored][:160]
    for arm in given.arms:
        scores: dict[str, list[list[float]]] = {"base": [], "before": [], "after": []}
        for seed in given.seeds:
            run = grpo_recipes.train(
                "grpo",
                model=given.model,
                tools=[calc] * (arm == "calculator"),
                demonstrations=[_demonstration(row, arm == "calculator") for row in svamp],
                data=training,
                eval_data=validation if given.tune else test,
                out=given.out / f"{arm}{'-tuning' * given.tune}-{given.rate:g}-seed-{seed}",
                resume=True,
                seed=seed,
                steps=given.steps,
                learning_rate=given.rate,
                warm_start={"epochs": 1, "least_steps": 0},
                eval={"limit": 10_000},
                **_SETTINGS,
            )
            for stage, by_seed in scores.items():
                lines = (run.path / "evals" / f"{stage}.jsonl").read_text(encoding="utf-8").splitlines()
                by_seed.append([json.loads(line)["score"] for line in lines])
        for stage, by_seed in scores.items():
            mean, seeds = (
                fraction(map(fmean, zip(*by_seed, strict=True))),
                " / ".join(f"{100 * fmean(s):.1f}" for s in by_seed),
            )
            print(f"{arm:10} {stage:6} {mean.value:6.1%} [{100 * mean.low:.1f}, {100 * mean.high:.1f}]  seeds {seeds}")


if __name__ == "__main__":
    _main()
