"""Ten Banking77 intents from rewards alone: `train grpo` on its defaults, then stock TRL for as many seconds."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import grpo_recipes
from datasets import Dataset
from grpo_recipes.common.grading.checkers import make_checker
from grpo_recipes.common.system.files import write_json, write_jsonl
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from . import banking
from .study import Json
from .triage import INTENTS

RESULT = Path(__file__).with_suffix(".json")


class Deadline(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.end = time.monotonic() + seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop = time.monotonic() > self.end


def train_stock(rows: list[Json], settings: Json, seconds: float, out: Path) -> int:
    """With our run's prompt, checker, adapters and rate, in groups of four. Returns the steps that it took."""
    checker, labels = make_checker("choice", labels=settings["labels"]), ", ".join(settings["labels"])

    def is_right(completions: list[list[Json]], answer: list[str], **_: Any) -> list[float]:
        given = [checker.extract(completion[0]["content"]) for completion in completions]
        return [float(bool(label and checker.equal(gold, label))) for gold, label in zip(answer, given, strict=True)]

    prompts = [[{"role": "user", "content": settings["prompt"].format(labels=labels, **row)}] for row in rows]
    config = GRPOConfig(
        str(out),
        per_device_train_batch_size=4 * settings["problems"],
        num_generations=4,
        max_completion_length=settings["max_new_tokens"],
        learning_rate=settings["learning_rate"],
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        settings["model"],
        reward_funcs=is_right,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts, "answer": [row["answer"] for row in rows]}),
        peft_config=LoraConfig(
            r=settings["lora_rank"], lora_alpha=2 * settings["lora_rank"], target_modules="all-linear"
        ),
    )
    trainer.add_callback(Deadline(seconds))
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(out)
    trainer.processing_class.save_pretrained(out)
    return trainer.state.global_step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m studies.labels", description=__doc__)
    parser.add_argument("--data", help="a folder with the public files, which are otherwise fetched")
    parser.add_argument("--out", type=Path, default=Path("runs/studies/labels"))
    given = parser.parse_args()
    rows = banking.labelled(given.data, lambda intent: intent.replace(" ", "_") if intent in INTENTS else None)
    write_jsonl(train := given.out / "train.jsonl", rows.train)
    write_jsonl(test := given.out / "test.jsonl", rows.test)
    program = Path(sys.executable).with_name("grpo-recipes")
    began = time.monotonic()
    subprocess.run(
        [program, "train", "grpo", "--data", train, "--eval-data", test, "--out", given.out / "ours", "--overwrite"],
        check=True,
    )
    seconds, run = time.monotonic() - began, grpo_recipes.load(given.out / "ours")
    steps = train_stock(rows.train, run.settings, seconds, given.out / "stock")
    stock = grpo_recipes.evaluate(
        "grpo", data=rows.test, model=str(given.out / "stock"), constrain=False, limit=len(rows.test)
    )
    scores = {name: run.evaluation(name) for name in ("before", "after", "unconfined")} | {"stock": stock}
    result = {name: evaluation["metrics"]["accuracy"] for name, evaluation in scores.items()}
    result |= {"seconds": round(seconds), "steps": run.settings["steps"], "stock_steps": steps}
    write_json(RESULT, result | {name: run.record[name] for name in ("hardware", "versions")})
    print(result)


if __name__ == "__main__":
    main()
