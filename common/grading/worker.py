"""Runs math-verify in a process of its own, which the grader can kill. One JSON line in, one out."""

import json
import logging
import re
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify


@lru_cache(maxsize=4096)
def expression(answer: str) -> list[Any]:
    # Bare LaTeX parses as nothing, or as its first number. In a box it is read whole.
    bare = re.sub(r"(?<!\\)\$|\\[()\[\]]", "", answer)
    return parse(f"\\boxed{{{bare}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def equivalent(gold: str, answer: str) -> bool:
    return verify(expression(gold), expression(answer), timeout_seconds=None)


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
