"""Whole commands on one row, from the start of their process to its end, beside plain transformers' load."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from .inputs import COMMAND, ONE_STEP, PLAIN, execute, flags, questions, saved, seconds

LOAD = (
    "import sys; from transformers import AutoModelForCausalLM, AutoTokenizer; "
    "AutoTokenizer.from_pretrained(sys.argv[1]); AutoModelForCausalLM.from_pretrained(sys.argv[1])"
)


def time_commands(folder: str, model: str, repeats: int = 3) -> Iterator[dict[str, Any]]:
    """The load and `eval` take turns, and their medians count. The other commands run once.

    The first `eval` starts with our cache empty, so it builds the kernels and probes the model. It is given apart.
    """
    root = Path(folder)
    os.environ["GRPO_RECIPES_CACHE"] = str(root / "cache")
    one, two = saved(root / "one.jsonl", questions([0], 44)), saved(root / "two.jsonl", questions([1, 2], 44))
    load, task = (sys.executable, "-c", LOAD, model), ("grpo", "--model", model, *flags(PLAIN))
    evaluate = (*COMMAND, "eval", *task, "--data", one)
    execute(*load)  # Downloads the model, and reads it into the page cache.
    first = seconds(execute, *evaluate)
    pairs = [(seconds(execute, *load), seconds(execute, *evaluate)) for _ in range(repeats)]
    theirs, ours = map(median, zip(*pairs, strict=True))
    yield {"load_seconds": round(theirs, 2), "eval_seconds": round(ours, 2), "first_eval_seconds": round(first, 2)}
    yield {"eval_over_load": round(ours / theirs, 2)}
    train = ("train", *task, *flags(ONE_STEP), "--data", two, "--eval-data", one, "--out", run := root / "run")
    others: dict[str, Sequence[object]] = {
        "--help": ["--help"],
        "train --dry-run": [*train, "--dry-run"],
        "train, one step with LoRA": train,
        "predict": ["predict", "grpo", "--run", run, "--data", one, "--out", root / "answers.jsonl"],
        "export": ["export", run, "--out", root / "exported"],
        "report": ["report", run],
    }
    for name, words in others.items():
        yield {"other_seconds": {name: round(seconds(execute, *COMMAND, *words), 2)}}
