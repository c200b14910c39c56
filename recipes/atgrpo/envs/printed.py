"""What Python and SymPy print, as the LaTeX that the grader reads. The text is parsed and never run."""

import ast
import re
from decimal import Decimal

from ....common.grading.grader import MAX_ANSWER_CHARS

_PYTHON_ONLY = re.compile(r"\*|\b(?:pi|oo)\b|\b(?:sqrt|exp|log)\(|[+-] ?I\b|\de[+-]\d")
_CONSTANTS = {"pi": r"\pi", "oo": r"\infty", "I": "i", "E": "e"}
_FUNCTIONS = {"sqrt": r"\sqrt{%s}", "exp": "e^{%s}", "log": r"\ln(%s)"} | {
    name: rf"\{name}(%s)" for name in ("sin", "cos", "tan")
}


def as_latex(line: str) -> str:
    """`3*sqrt(2)/2` as LaTeX. A line that is no such expression stays as it is."""
    if len(line) > MAX_ANSWER_CHARS or not _PYTHON_ONLY.search(line):
        return line
    try:
        return _latex(ast.parse(line, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return line


def _factor(node: ast.expr) -> str:
    """Only sums and negatives get brackets."""
    loose = isinstance(getattr(node, "op", None), ast.Add | ast.Sub | ast.USub)
    return f"({_latex(node)})" if loose else _latex(node)


def _latex(node: ast.expr) -> str:
    match node:
        case ast.Constant(int(value) | float(value)):
            return format(Decimal(str(value + 0)), "f")  # Adding 0 makes a number of True.
        case ast.Name(name) if name in _CONSTANTS or len(name) == 1:
            return _CONSTANTS.get(name, name)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name] % _latex(argument)
        case ast.UnaryOp(ast.USub(), operand):
            return f"-{_factor(operand)}"
        case ast.BinOp(left, ast.Add(), right):
            return f"{_latex(left)} + {_factor(right)}"
        case ast.BinOp(left, ast.Sub(), right):
            return f"{_latex(left)} - {_factor(right)}"
        case ast.BinOp(left, ast.Mult(), right):
            return rf"{_factor(left)} \cdot {_factor(right)}"
        case ast.BinOp(left, ast.Div(), right):
            return rf"\frac{{{_latex(left)}}}{{{_latex(right)}}}"
        case ast.BinOp(left, ast.Pow(), right):
            base = _latex(left) if isinstance(left, ast.Constant | ast.Name) else f"({_latex(left)})"
            return f"{base}^{{{_latex(right)}}}"
        case ast.Tuple(items):
            return f"({', '.join(map(_latex, items))})"
        case ast.List(items):
            return f"[{', '.join(map(_latex, items))}]"
    raise ValueError("not arithmetic")
