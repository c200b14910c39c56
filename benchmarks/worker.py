"""Times one trainer on one shape, and prints the result as JSON. `bench.py` starts one process for each."""

import itertools
import json
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from grpo_recipes.common.data.images import Picture
from grpo_recipes.common.model.engines import open_engine, wants_vllm
from grpo_recipes.common.model.loading import load_chat, uses_bfloat16
from grpo_recipes.common.model.network import vision_parameters
from grpo_recipes.common.model.policies import Policies
from grpo_recipes.common.recipe import Problem, Recipe
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.samples import Conversation, Sample, user
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.training.loop import Loop
from grpo_recipes.common.training.stage import Job
from grpo_recipes.common.training.trainer import RecipeTrainer
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from .shapes import Shape, image_of, reward_of, text_of, words_for


class Clock(TrainerCallback):
    """Seconds per whole step and per phase. Stops once the steps after the first have taken `enough` seconds."""

    def __init__(self, enough: float | None = None) -> None:
        self.steps: list[dict[str, float]] = []
        self.enough = enough

    @staticmethod
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_rollouts(self, owner: Any, method: str) -> None:
        inner: Callable[..., Any] = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self.now()
            result = inner(*args, **kwargs)
            self.steps[-1]["rollout"] += self.now() - start
            return result

        setattr(owner, method, timed)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(defaultdict(float))
        self.began = self.now()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["update"] = self.now() - self.began - self.steps[-1]["rollout"]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = self.steps[-1]
        step["step"] = self.now() - self.began
        step["optimizer"] = step["step"] - step["update"] - step["rollout"]
        if self.enough and sum(timed["step"] for timed in self.steps[1:]) >= self.enough:
            control.should_training_stop = True


def settings_of(shape: Shape, steps: int, train_vision: bool) -> Settings:
    return Settings(
        model=shape.model,
        steps=steps,
        problems=shape.problems,
        group_size=shape.group_size,
        max_new_tokens=shape.completion_tokens,
        max_prompt_tokens=shape.prompt_tokens + 128,
        image_size=512,
        train_vision=train_vision,
        pack_tokens=shape.pack_tokens,
    )


def run_stock(shape: Shape, settings: Settings, clock: Clock, folder: str, options: dict[str, Any]) -> Any:
    chat = load_chat(shape.model, settings)
    words, count = words_for(shape, chat.tokenizer), shape.problems * settings.step_count(0)
    rows: dict[str, list[Any]] = {"prompt": [[{"role": "user", "content": text_of(i, words)}] for i in range(count)]}
    if shape.image:
        rows["image"] = [image_of(i) for i in range(count)]
    samples, vllm = shape.problems * shape.group_size, wants_vllm(settings)
    config = GRPOConfig(
        folder,
        max_steps=settings.steps,
        num_generations=shape.group_size,
        per_device_train_batch_size=options["micro_batch"],
        gradient_accumulation_steps=samples // options["micro_batch"],
        gradient_checkpointing=options["gradient_checkpointing"],
        max_completion_length=shape.completion_tokens,
        generation_kwargs={"min_tokens" if vllm else "min_new_tokens": shape.completion_tokens},
        use_vllm=vllm,
        vllm_max_model_length=settings.max_prompt_tokens + shape.completion_tokens,
        use_cpu=not torch.cuda.is_available(),
        bf16=uses_bfloat16(settings),
        loss_type="dapo",
        optim=settings.trl.optim,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        shape.model,
        reward_funcs=lambda completions, **_: [reward_of(shape, i) for i in range(len(completions))],
        args=config,
        train_dataset=Dataset.from_dict(rows),
        processing_class=chat.processor,
        callbacks=[clock],
    )
    for parameter in () if settings.train_vision else vision_parameters(trainer.model):
        parameter.requires_grad_(False)
    clock.time_rollouts(trainer, "_generate_and_score_completions")
    trainer.train()
    return {"completion_tokens": trainer.state.log_history[-1]["completions/mean_length"]}


def run_ours(shape: Shape, settings: Settings, clock: Clock, folder: str, options: dict[str, Any]) -> Any:
    chat = load_chat(shape.model, settings)
    words, positions = words_for(shape, chat.tokenizer), itertools.count()

    class Fixed(Recipe[Settings, Problem]):
        read = score = None  # type: ignore[assignment]

        def conversation(self, problem: Problem) -> Conversation:
            number = int(problem.id)
            images = [Picture(problem.id, lambda: image_of(number))] * shape.image
            return [user(*images, text_of(number, words))]

        def reward(self, problem: Problem, sample: Sample) -> float:
            return reward_of(shape, next(positions))

    recipe = Fixed(settings)
    policies = Policies.load(shape.model, chat, settings, recipe.policies(), training=True)
    chat.stop_ids = set()  # Fixes the completions' length.
    problems = [Problem(id=str(i)) for i in range(shape.problems * settings.step_count(0))]
    loop = Loop(recipe, problems, policies, open_engine(policies, recipe))
    clock.time_rollouts(loop, "_roll_out")
    trainer = RecipeTrainer(loop, Job("rl", recipe, RunFolder(Path(folder)), chat, shape.model).arguments(), [clock])
    trainer.train()
    prompt = len(loop.groups[0].samples[0].prompt.ids)
    return {
        "completion_tokens": trainer.state.log_history[-2]["length"],
        "prompt_tokens": prompt,
        "flop": arithmetic(replace(shape, prompt_tokens=prompt), policies.first.base, settings.train_vision),
    }


def arithmetic(shape: Shape, model: Any, train_vision: bool) -> float:
    """The weight products that a step needs with each prompt computed once: 2 per weight and token, 6 to train."""
    head = model.get_output_embeddings().weight.numel()
    body = sum(p.numel() for p in model.get_decoder().parameters()) - head
    trained = 0.5 if shape.tied else 1.0
    group = shape.prompt_tokens * body + shape.group_size * shape.completion_tokens * (body + head)
    total = group * (2 + 6 * trained)
    if shape.image:
        vision = model.config.vision_config
        tower = sum(p.numel() for p in vision_parameters(model)) * (vision.image_size // vision.patch_size) ** 2
        total += tower * (2 + 6 * trained * train_vision)
    return shape.problems * total


def main() -> None:
    job = json.loads(sys.argv[1])
    shape, clock = Shape(**job["shape"]), Clock(job["enough"])
    with tempfile.TemporaryDirectory() as folder:
        run = run_stock if job["trainer"] == "stock" else run_ours
        result = run(shape, settings_of(shape, job["steps"], job["train_vision"]), clock, folder, job["options"])
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host
    print(json.dumps(result | {"steps": clock.steps, "peak_gb": peak / 1e9}))


if __name__ == "__main__":
    main()
