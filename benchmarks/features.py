"""Each other feature on an input and on one ten times as large, through the API or a command.

The model is a random one of two narrow layers with a real tokenizer, so that a feature's own cost shows.
"""

import os
import random
import shutil
import string
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpo_recipes

from .inputs import COMMAND, ONE_STEP, PLAIN, execute, saved, seconds, small_model

Work = Callable[[], Any]
DEGENERATE = ("1", "1 ", "$", "**", "\\[", "not ", "is ", "\n", "1,", "\\boxed")


def _words(seed: int, count: int) -> str:
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(string.ascii_lowercase[:8], k=4)) for _ in range(count))


def _rows(count: int, answer: Callable[[int], Any] = str, start: int = 0) -> list[dict[str, Any]]:
    return [{"question": _words(n, 6), "answer": answer(n)} for n in range(start, start + count)]


class Features:
    """Each public method makes an input of a size in `folder`, and returns the work that is timed."""

    def __init__(self, folder: Path, model: str) -> None:
        self.folder, self.model = folder, model
        self._evaluate = partial(grpo_recipes.evaluate, "grpo", model=model)
        self._train = partial(grpo_recipes.train, "grpo", model=model, out=folder / "run")

    def _file(self, rows: list[dict[str, Any]], name: str = "rows") -> str:
        return saved(self.folder / f"{name}.jsonl", rows)

    def _run(self, tests: int = 1, **settings: Any) -> grpo_recipes.Run:
        return self._train(data=_rows(8), eval_data=_rows(tests, start=8), **PLAIN | ONE_STEP | settings)

    def prepare_rows(self, size: int) -> Work:
        rows = self._file([{"question": f"{_words(0, 90)} {n}?", "answer": n} for n in range(size)])
        return partial(execute, *COMMAND, "prepare", "expo", "--data", rows, "--out", self.folder / "out.jsonl")

    def hold_out_rows(self, size: int) -> Work:
        """A dry run on messages with a label for every twenty, every second of which is a near copy."""
        rows = [
            {"question": f"{_words(n // 2, 12)} {_words(-n, 1)}", "answer": _words(n // 2 % (size // 20), 2)}
            for n in range(size)
        ]
        return partial(
            execute, *COMMAND, "train", "grpo", "--model", self.model, "--data", self._file(rows), "--dry-run"
        )

    def labels(self, size: int) -> Work:
        labels = [_words(n, 2) for n in range(size)]
        rows = self._file(_rows(64, lambda n: labels[n % size]))
        return partial(self._evaluate, data=rows, labels=labels, prompt="{question}", constrain=True)

    def catalog_items(self, size: int) -> Work:
        catalog = self._file([{"title": _words(n, 3)} for n in range(size)], "catalog")
        rows = self._file([{"dialogue": _words(-n, 6), "targets": [_words(n, 3)]} for n in range(1, 9)])
        settings: dict[str, Any] = {"catalog": catalog, "list_length": 10, "constrain": True}
        return partial(grpo_recipes.evaluate, "convrec", model=self.model, data=rows, **settings)

    def schema_fields(self, size: int) -> Work:
        rows = _rows(8, lambda n: {f"field_{field}": bool(n >> field % 3 & 1) for field in range(size)})
        return partial(self._evaluate, data=self._file(rows), constrain=True, max_new_tokens=16 * size)

    def distilled_problems(self, size: int) -> Work:
        rows = [{"prompt": row["question"]} for row in _rows(size + 1)]
        settings = ONE_STEP | {"problems": size, "max_new_tokens": 16, "distill": self.model}
        return partial(self._train, data=rows[1:], eval_data=rows[:1], **settings)

    def mixed_tasks(self, size: int) -> Work:
        tasks = {f"task{t}x": _rows(200, lambda n, t=t: _words(10 * t + n % 4, 1), 200 * t) for t in range(size)}  # type: ignore[misc]
        files = [self._file(rows, name) for name, rows in tasks.items()]
        return partial(self._train, data=files, eval={"limit": 4}, **ONE_STEP | {"problems": size})

    def predicted_rows(self, size: int) -> Work:
        return partial(self._run(max_new_tokens=4).predict, _rows(size), out=self.folder / "answers.jsonl")

    def exported_rank(self, size: int) -> Work:
        return partial(self._run(lora_rank=size).export, self.folder / "exported")

    def reported_steps(self, size: int) -> Work:
        run = self._run(steps=size, max_new_tokens=2, save_rollouts_every=1)
        return partial(execute, *COMMAND, "report", run.path)

    def compared_runs(self, size: int) -> Work:
        run = self._run(tests=100, max_new_tokens=4).path
        runs = [shutil.copytree(run, self.folder / f"run{n}", copy_function=os.link) for n in range(size)]
        return partial(execute, *COMMAND, "compare", *runs, "--out", self.folder / "compared")

    def degenerate_repeats(self, size: int) -> Work:
        """Replies that repeat one piece, read as a number and as a name."""
        replies = self._file([{"outputs": [f"It is {piece * size} 7 in all"]} for piece in DEGENERATE], "replies")
        files = [self._file(_rows(len(DEGENERATE), lambda _, gold=gold: gold), gold) for gold in ("5", "Rome")]  # type: ignore[misc]
        return lambda: [grpo_recipes.evaluate("grpo", data=rows, predictions=replies) for rows in files]


SIZES = {
    "prepare_rows": 5000,
    "hold_out_rows": 2000,
    "labels": 100,
    "catalog_items": 2000,
    "schema_fields": 5,
    "distilled_problems": 8,
    "mixed_tasks": 2,
    "predicted_rows": 100,
    "exported_rank": 8,
    "reported_steps": 5,
    "compared_runs": 2,
    "degenerate_repeats": 2000,
}


def time_features(folder: str, model: str, sizes: dict[str, int] = SIZES) -> Iterator[dict[str, Any]]:
    """Each figure is one timing, after a first run has imported the libraries. A command's includes its start."""
    small = small_model(Path(folder, "model"), 192, 2, tokenizer=model)
    Features(Path(folder, "warm-up"), small)._run()
    for name, size in sizes.items():
        works = (getattr(Features(Path(folder, f"{name}{n}"), small), name)(n) for n in (size, 10 * size))
        yield {name: {"sizes": [size, 10 * size], "seconds": [round(seconds(work), 2) for work in works]}}
