"""Runs math-verify in a process of its own, which the grader can kill. One JSON line in, one out."""

import json
import logging
import re
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Eq, Expr, Float, Symbol, Tuple


@lru_cache(maxsize=4096)
def expression(answer: str) -> list[Any]:
    # Bare LaTeX parses as nothing, or as its first number. In a box it is read whole.
    parsed = parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
    # The parser makes `2i` and `2 i` from symbols that differ in their assumptions.
    one_i = {Symbol("i", real=False): Symbol("i", real=True)}
    return [value if isinstance(value, str) else value.xreplace(one_i) for value in parsed]


def different_bases(gold: str, answer: str) -> bool:
    """math-verify drops the base of `204_5`."""
    bases = [re.findall(r"\d_\{?(\d+)", text) for text in (gold, answer)]
    return all(bases) and bases[0] != bases[1]


def different_small_numbers(first: Any, second: Any) -> bool:
    """math-verify rounds decimals to six places, and takes any two exact numbers below about 1e-15 for equal."""
    if isinstance(first, Tuple) and isinstance(second, Tuple):
        return any(map(different_small_numbers, first, second))
    first, second = (value.rhs if isinstance(value, Eq) else value for value in (first, second))
    if not all(isinstance(value, Expr) and value.is_number for value in (first, second)):
        return False
    one, other = first.doit().evalf(30, maxn=300), second.doit().evalf(30, maxn=300)
    if not all(value.is_Number and value.is_finite and abs(value) < 1e-3 for value in (one, other)):
        return False
    if first.has(Float) or second.has(Float):
        return bool(abs(one - other) > 1e-3 * abs(one))
    return bool(one.is_Float and other.is_Float and abs(one - other) > 1e-9 * abs(one))


def equivalent(gold: str, answer: str) -> bool:
    expected, given = expression(gold), expression(answer)
    if different_bases(gold, answer) or not verify(expected, given, timeout_seconds=None):
        return False
    return not different_small_numbers(expected[0], given[0])


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle.
    logging.disable()
    equivalent("1/2", r"\frac{x}{2}")  # Loads the parser before any time limit runs.
    print("true", flush=True)
    for line in sys.stdin:
        if hasattr(signal, "alarm"):
            signal.alarm(600)  # Ends a stuck worker whose parent was killed.
        print(json.dumps(equivalent(*json.loads(line))), flush=True)
        if hasattr(signal, "alarm"):
            signal.alarm(0)


if __name__ == "__main__":
    main()
