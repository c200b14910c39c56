"""Ten Banking77 intents from rewards alone: `train grpo` on its defaults, then stock TRL for as many seconds."""

import argparse
import math
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import grpo_recipes
import trl
from datasets import Dataset
from grpo_recipes.common.grading.checkers import make_checker
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import read_json, write_json
from peft import LoraConfig
from transformers import TrainerCallback

from . import banking, page
from .study import RESULTS, Json, Rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED_EVERY, STOCK_SCORES = 15, 3
"""Our run is scored every so many steps, and stock TRL's so many times."""
STOCK_PROBLEMS, STOCK_GROUP = 4, 4
"""A small batch, so that stock TRL takes as many steps as it can."""
STOCK_RATES, TUNING_STEPS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2), 10


class Stopwatch(TrainerCallback):
    """Counts the seconds of training steps, saves the adapter at even intervals, and stops after `budget` seconds."""

    def __init__(self, budget: float, out: Path) -> None:
        self.budget, self.out, self.seconds = budget, out, 0.0
        self.saved: list[Json] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.began
        control.should_training_stop |= self.seconds >= self.budget
        if control.should_training_stop or self.seconds >= self.budget * (len(self.saved) + 1) / STOCK_SCORES:
            self.saved.append({"step": state.global_step, "seconds": self.seconds})
            for part in ("model", "processing_class"):
                kwargs[part].save_pretrained(self.out / str(state.global_step))


def train_stock(kind: Any, rows: Rows, settings: Json, rate: float, watch: Stopwatch, steps: int = 100_000) -> None:
    """With our run's model, prompt, checker and adapters."""
    checker, labels = make_checker("choice", labels=settings["labels"]), ", ".join(settings["labels"])

    def is_right(completions: list[list[Json]], answer: list[str], **_: Any) -> list[float]:
        replies = (completion[0]["content"] for completion in completions)
        return [float(bool(checker.right(gold, reply))) for gold, reply in zip(answer, replies, strict=True)]

    prompts = [[{"role": "user", "content": settings["prompt"].format(labels=labels, **row)}] for row in rows.train]
    config = trl.GRPOConfig(
        str(watch.out),
        per_device_train_batch_size=STOCK_PROBLEMS * STOCK_GROUP,
        num_generations=STOCK_GROUP,
        max_completion_length=settings["max_new_tokens"],
        max_steps=steps,
        learning_rate=rate,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = settings["lora_rank"]
    kind(
        settings["model"],
        reward_funcs=is_right,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts, "answer": [row["answer"] for row in rows.train]}),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[watch],
    ).train()


def accuracy(model: Path, rows: list[Json], settings: Json) -> float:
    """As our run is scored: with the reply confined to the labels."""
    same = {name: settings[name] for name in ("labels", "prompt", "max_new_tokens", "constrain")}
    return grpo_recipes.evaluate("grpo", data=rows, model=model, limit=len(rows), **same)["metrics"]["accuracy"][
        "value"
    ]


def tune(rows: Rows, model: str, out: Path) -> Json:
    """Stock TRL's validation score at each rate. The faster drop-in trainer, with the same gradient, stands in."""
    untrained = grpo_recipes.train(
        "grpo", data=rows.train, eval_data=rows.validation, model=model, steps=0, out=out / "0"
    )
    scores = {}
    for rate in STOCK_RATES:
        watch = Stopwatch(math.inf, out / f"{rate:g}")
        train_stock(grpo_recipes.GRPOTrainer, rows, untrained.settings, rate, watch, TUNING_STEPS)
        scores[f"{rate:g}"] = accuracy(watch.out / str(TUNING_STEPS), rows.validation, untrained.settings)
    return {"steps": TUNING_STEPS, "rows": len(rows.validation), "validation_by_rate": scores}


def race(rows: Rows, tuning: Json, out: Path, **overrides: Any) -> Json:
    """Both trainers' test scores against their seconds of training. Loading and scoring are not counted."""
    scoring = {"every": SCORED_EVERY}
    run = grpo_recipes.train("grpo", data=rows.train, eval_data=rows.test, eval=scoring, out=out / "ours", **overrides)
    before, after = (run.evaluation(when)["metrics"]["accuracy"]["value"] for when in ("before", "after"))
    history, start = run.history(), {"step": 0, "seconds": 0, "score": before}
    history[-1]["eval/accuracy"] = after
    ours = [
        {"step": line["step"], "seconds": seconds, "score": line["eval/accuracy"]}
        for line, seconds in zip(history, accumulate(line["seconds/step"] for line in history), strict=True)
        if "eval/accuracy" in line
    ]
    rate = float(max(tuning["validation_by_rate"], key=tuning["validation_by_rate"].get))
    train_stock(trl.GRPOTrainer, rows, run.settings, rate, watch := Stopwatch(ours[-1]["seconds"], out / "stock"))
    stock = [
        point | {"score": accuracy(watch.out / str(point["step"]), rows.test, run.settings)} for point in watch.saved
    ]
    return {
        "model": run.settings["model"],
        "labels": len(run.settings["labels"]),
        "rows": {"train": len(rows.train), "test": len(rows.test)},
        "curves": {"grpo-recipes": [start, *ours], "stock TRL": [start, *stock]},
        "stock_rate": rate,
        "stock_tuning": tuning,
        "tf_idf": fmean(banking.tf_idf(rows)),
    } | {name: run.record[name] for name in ("hardware", "versions")}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.labels", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that holds banking77/, which is otherwise downloaded")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tune", action="store_true", help="only choose stock TRL's learning rate, on validation rows")
    given, tuning = parser.parse_args(argv), RESULTS / "labels-tuning.json"
    try:
        with tempfile.TemporaryDirectory() as out:
            if given.tune:
                write_json(tuning, tune(banking.rows(given.data), given.model, Path(out)))
                return
            result = race(banking.rows(given.data), read_json(tuning), Path(out), model=given.model)
    except (UserError, OSError) as error:
        raise SystemExit(f"{error}") from error
    write_json(RESULTS / "labels.json", result)
    page.write()
    print(page.labels(result))


if __name__ == "__main__":
    main()
