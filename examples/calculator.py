"""A small model with a calculator: a warm start on worked calls, then RL on answers alone.

python examples/calculator.py SVAMP.json MAWPS.jsonl [MORE.jsonl ...]

The model is warmed up on the equations of SVAMP (Patel, Bhattamishra and Goyal, 2021), and then trained on the answers
of MAWPS (Koncel-Kedziorski and others, 2016), as rows of `input` and `target`. The control gets the same problems and
training with no tool. Running it again continues it. `python -m studies calculator` is the same with a stricter
split, tuned rates, a second test set and a baseline.
"""

import argparse
import ast
import json
import operator
import re
from pathlib import Path

import grpo_recipes

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
DEMONSTRATIONS = 160
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompt": "{question}",
    "checker": "math",
    "answer_format": "any",
    "turns": 2,
    "max_new_tokens": 56,
    "steps": 40,
    "problems": 8,
    "group_size": 12,
    # At the default rate the update is so small that bfloat16 would round too much of it away.
    "warm_start": {"epochs": 1, "least_steps": 0, "learning_rate": 1e-3},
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


def _demonstration(question: str, equation: str, tool: bool) -> dict:
    expression = re.sub(r"\.0\b|(?<=\() | (?=\))", "", equation)
    expression = expression[1:-1] if expression.startswith("(") else expression
    result, call = calc(expression), {"function": {"name": "calc", "arguments": {"expression": expression}}}
    used = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}] if tool else []
    reply = {"role": "assistant", "content": result if tool else f"{expression} = {result}"}
    return {"messages": [{"role": "user", "content": question}, *used, reply]}


def variants(equations: dict[str, str]) -> dict[str, dict]:
    """Both arms see the same equations: one passes them to the tool, and the other works them out itself."""
    shown = list(equations.items())[:DEMONSTRATIONS]
    return {
        "calculator": {"demonstrations": [_demonstration(*pair, True) for pair in shown], "tools": f"{__file__}:calc"},
        "no-tool": {"demonstrations": [_demonstration(*pair, False) for pair in shown]},
    }


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("svamp", type=Path)
    parser.add_argument("mawps", type=Path, nargs="+")
    parser.add_argument("--model", default=SETTINGS["model"])
    parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=SETTINGS["steps"])
    parser.add_argument("--rate", type=float, default=1e-4)
    given = parser.parse_args()

    svamp = json.loads(given.svamp.read_text(encoding="utf-8"))
    grpo_recipes.compare(
        "grpo",
        data=given.mawps,
        columns={"question": "input", "answer": "target"},
        variants=variants({f"{row['Body']} {row['Question']}": row["Equation"] for row in svamp}),
        seeds=given.seeds,
        out=given.out,
        **SETTINGS | {"model": given.model, "steps": given.steps, "learning_rate": given.rate},
    )
    print((given.out / "compare.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    _main()
