"""Stock `GRPOTrainer`, or the drop-in in its place: whole steps, and trials of its other settings on one phase."""

import itertools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import grpo_recipes
import torch
from datasets import Dataset
from grpo_recipes.common.sampling.placement import ON_VLLM, placement
from grpo_recipes.common.system.allocator import keeping_freed_memory
from grpo_recipes.common.weights.loading import load_chat, uses_bfloat16, vision_parameters
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import split_pixel_values_by_grid, split_tensor_dict, unsplit_pixel_values_by_grid

from .clock import Clock, now, peak_gb
from .shapes import Shape, image_of, messages_of, result_of, reward_of, words_for

NO_TOKEN = 2**30
"""As the end token, it fixes the completions' length."""


class Stock:
    def __init__(
        self,
        folder: str,
        shape: Shape,
        steps: int,
        rows: int,
        train_vision: bool,
        kind: Any = GRPOTrainer,
        **given: Any,
    ) -> None:
        settings = shape.settings(steps, train_vision)
        self.chat, self.numbers, self.shape = load_chat(shape.model, settings), itertools.count(), shape
        vllm = given.pop("use_vllm", placement(settings, torch.cuda.is_available()) in ON_VLLM)
        adapter = None
        if rank := shape.lora_rank:  # The same adapters as ours, on a base in the same type.
            adapter = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
            given["model_init_kwargs"] = {"dtype": "bfloat16" if uses_bfloat16(settings) else "float32"}
        config = GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=shape.group_size,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=shape.samples // rows,
            max_completion_length=shape.completion_tokens,
            generation_kwargs={"ignore_eos": True, "stop_token_ids": []} if vllm else {"eos_token_id": NO_TOKEN},
            use_vllm=vllm,
            use_cpu=not torch.cuda.is_available(),
            optim=settings.trl.optim,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{
                "bf16": uses_bfloat16(settings),
                "vllm_max_model_length": settings.max_prompt_tokens + shape.completion_tokens,
            }
            | given,
        )
        self.trainer = kind(
            shape.model,
            reward_funcs=lambda completions, **_: [reward_of(self.shape, i) for i in range(len(completions))],
            args=config,
            train_dataset=Dataset.from_list(self.rows(shape, shape.problems * steps)),
            processing_class=self.chat.processor,
            peft_config=adapter,
        )
        self.trainer.eos_token_ids = [NO_TOKEN]
        self.trainer._generate_single_turn = partial(self.episodes, self.trainer._generate_single_turn)
        self.trainer.current_gradient_accumulation_steps = config.gradient_accumulation_steps
        for parameter in () if train_vision else vision_parameters(self.trainer.model):
            parameter.requires_grad_(False)

    def episodes(self, draw: Any, prompts: list[list[int]], images: Any, fields: Any, group_size: int) -> tuple:
        """The calls that TRL's loop for tools makes. That loop itself needs a model that writes tool calls."""
        written, logprobs, support = draw(prompts, images, fields, group_size)
        for turn in range(1, self.shape.turns):
            results = [result_of(self.shape, self.chat.tokenizer, row, turn) for row in range(len(prompts))]
            contexts = [a + b + c for a, b, c in zip(prompts, written, results, strict=True)]
            replies, more, _ = draw(contexts, images, fields, 1)
            written = [a + b + c for a, b, c in zip(written, results, replies, strict=True)]
            if logprobs is not None:
                logprobs = [a + [0.0] * len(b) + c for a, b, c in zip(logprobs, results, more, strict=True)]
        return written, logprobs, support

    def rows(self, shape: Shape, count: int) -> list[dict[str, Any]]:
        """Problems that no earlier call gave, so that no cache holds them."""
        words = words_for(shape, self.chat.tokenizer)
        return [
            {"prompt": messages_of(shape, number, words)} | ({"image": image_of(number)} if shape.image else {})
            for number in itertools.islice(self.numbers, count)
        ]

    def use_shape(self, shape: Shape) -> None:
        self.shape, trainer = shape, self.trainer
        trainer.num_generations = shape.group_size
        if trainer.use_vllm:
            trainer.vllm_generation.max_completion_length = shape.completion_tokens
            trainer._last_loaded_step = -1  # Every step sends its weights.
        else:
            trainer.generation_config.max_new_tokens = shape.completion_tokens

    def rollout(self, shape: Shape) -> tuple[float, dict[str, Any]]:
        """The seconds of one rollout phase with no padding, and its batch."""
        trainer, padding = self.trainer, self.trainer.pad_to_multiple_of
        rows = [dict(row) for row in self.rows(shape, shape.problems) for _ in range(shape.group_size)]
        self.use_shape(shape)
        trainer.model.train()
        trainer.pad_to_multiple_of, start = None, now()
        batch = type(trainer)._generate_and_score_completions(trainer, rows)
        seconds, trainer.pad_to_multiple_of = now() - start, padding
        if (written := int(batch["completion_mask"].sum())) != shape.samples * shape.written:
            raise RuntimeError(f"it wrote {written} tokens, not {shape.samples} × {shape.written}")
        return seconds, batch

    def update(self, batch: dict[str, Any], rows: int) -> float:
        """The seconds of an update phase, from one of its equal passes."""
        model, passes = self.trainer.model, len(batch["advantages"]) // rows
        inputs = unsplit_pixel_values_by_grid(split_tensor_dict(split_pixel_values_by_grid(batch), passes)[0])
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.grad = torch.zeros_like(parameter)  # Allocated before the timing starts.
        start = now()
        self.trainer.compute_loss(model, inputs).backward()
        return (now() - start) * passes

    def train(self, enough: float | None, whole_warm_up: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The timed steps, and the last one's batch."""
        trainer, shape, clock = self.trainer, self.shape, Clock(whole_warm_up, enough)
        if not whole_warm_up:
            self.update(self.rollout(shape.reduced())[1], 2)
            self.use_shape(shape)
            trainer.create_optimizer().step()  # Allocates its state.
            trainer.model.zero_grad()
            trainer._metrics["train"].clear()
        clock.time_rollouts(trainer, "_generate_and_score_completions")
        trainer.add_callback(clock)
        trainer.train()
        written = int(clock.rollout["completion_mask"].sum()) / shape.samples
        return {"steps": clock.timed, "peak_gb": peak_gb(), "completion_tokens": written}, clock.rollout


def time_steps(
    folder: str,
    work: dict[str, Any],
    steps: int,
    enough: float | None,
    whole_warm_up: bool,
    train_vision: bool,
    trials: bool,
    sampler: str | None = None,
    drop_in: bool = False,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Whole steps at the fewest rows per pass. The trials come after, so that they add nothing to its peak memory."""
    shape = Shape(**work)
    fewest, *others = sorted(shape.stock_rows)
    options |= _sampler(sampler, [shape]) if sampler else {}
    kind = grpo_recipes.GRPOTrainer if drop_in else GRPOTrainer
    stock = Stock(folder, shape, steps + whole_warm_up, fewest, train_vision, kind, **options)
    with _our_allocator():
        result, batch = stock.train(enough, whole_warm_up)
        yield result
        for rows in others if trials else ():  # Last, because more rows may not fit.
            yield {"update_by_rows": {rows: stock.update(batch, rows)}}


def time_rollouts(folder: str, works: dict[str, dict[str, Any]], mode: str) -> Iterator[dict[str, float]]:
    """The rollout phase of shapes with one model, on another of stock's samplers."""
    shapes = {name: Shape(**work) for name, work in works.items()}
    first = next(iter(shapes.values()))
    options = {"gradient_checkpointing": False} | _sampler(mode, list(shapes.values()))
    stock = Stock(folder, first, 1, first.samples, False, **options)
    with _our_allocator():
        stock.rollout(first.reduced())
        for name, shape in shapes.items():
            yield {name: stock.rollout(shape)[0]}


def _our_allocator() -> AbstractContextManager:
    """Stock gets it too. Some virtual machines map memory so slowly that the benchmark would mostly measure that."""
    return keeping_freed_memory(not torch.cuda.is_available())


def _sampler(mode: str, shapes: list[Shape]) -> dict[str, Any]:
    """The options that make stock sample with `generate`, `continuous_batching` or `vllm`."""
    first, longest = shapes[0], max(shape.system_tokens + shape.prompt_tokens + shape.written for shape in shapes) + 128
    options: dict[str, Any] = {"use_vllm": mode == "vllm"}
    if mode == "vllm":
        # Without room for the image's tokens, vLLM cuts the completions short.
        options |= {"vllm_max_model_length": longest + 256 * first.image} | _vllm_on_a_cpu(first)
    elif mode == "continuous_batching":
        options["use_transformers_continuous_batching"] = True
        if not torch.cuda.is_available():  # It would otherwise fill half of the memory with a cache for each rollout.
            blocks = {"page_size": 32, "num_blocks": first.samples * (longest // 32 + 2), "max_batch_tokens": 512}
            options["transformers_continuous_batching_config"] = blocks
    return options


def _vllm_on_a_cpu(shape: Shape) -> dict[str, Any]:
    """TRL has no option for the engine's precision. The engine keeps to loopback, and sends no statistics."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1", MASTER_PORT="auto")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_OMP_THREADS_BIND="nobind")
    os.environ.update(TORCH_COMPILE_DISABLE="1")
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    def plain_linear(layer: Any, *args: Any, **kwargs: Any) -> None:
        """The CPU build repacks its weights as it loads them, and could then take no update."""
        layer.cpu_linear = torch.nn.functional.linear

    utils.dispatch_cpu_unquantized_gemm = plain_linear
    unsplit = {}
    if shape.image:
        size = load_chat(shape.model, shape.settings(1, False)).processor.image_processor.size
        unsplit = {"mm_processor_kwargs": {"do_image_splitting": False, "size": dict(size)}}
    vllm_generation.LLM = partial(vllm_generation.LLM, dtype="float32", enforce_eager=True, **unsplit)
    return {"vllm_gpu_memory_utilization": 0.1}
