"""Our trainer on one shape."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from grpo_recipes.common.model_interface import Sampler
from grpo_recipes.common.recipe import Recipe
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.samples import DEFAULT_POLICY, Group, Message, Picture, Prompt, Sample, user
from grpo_recipes.common.sampling.decoding.eager import EagerDecoder
from grpo_recipes.common.sampling.engines.choosing import open_engine
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.sampling.memory.budget import Budget, total
from grpo_recipes.common.sampling.memory.machine import detect
from grpo_recipes.common.sampling.memory.shapes import shape_of
from grpo_recipes.common.sampling.placement import placement
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.allocator import keeping_freed_memory
from grpo_recipes.common.task import Problem, Step
from grpo_recipes.common.training.job import Job
from grpo_recipes.common.training.loop import Loop
from grpo_recipes.common.training.trainer import RecipeTrainer
from grpo_recipes.common.weights.loading import load_chat, vision_parameters

from .clock import Clock, now, peak_gb
from .shapes import Shape, image_of, messages_of, result_of, reward_of, words_for


def train(loop: Loop, clock: Clock, folder: str) -> None:
    job = Job("rl", loop.recipe, RunFolder(Path(folder)), loop.policies.first.chat, loop.settings.model)
    clock.time_rollouts(loop, "_roll_out")
    with keeping_freed_memory(not torch.cuda.is_available()):  # As `Job.train` does.
        RecipeTrainer(loop, job.arguments(), [clock]).train()


def _episodes(shape: Shape, first: list[Sample], sampler: Sampler, tokenizer: Any) -> list[Sample]:
    """Each first turn with its further ones, as one sample whose tool results are masked."""
    samples = first
    for turn in range(1, shape.turns):
        results = [result_of(shape, tokenizer, row, turn) for row in range(len(samples))]
        contexts = [sample.context(result) for sample, result in zip(samples, results, strict=True)]
        replies = sampler.sample(contexts, max_new_tokens=shape.completion_tokens)
        samples = [
            Sample(sample.prompt, sample.ids + result + reply.ids, sample.mask + [False] * len(result) + reply.mask)
            for sample, result, (reply,) in zip(samples, results, replies, strict=True)
        ]
    return samples


def time_steps(
    folder: str,
    work: dict[str, Any],
    steps: int,
    enough: float | None,
    whole_warm_up: bool,
    train_vision: bool,
    onednn: bool = True,
    engine: str = "auto",
    profile: bool = False,
) -> Iterator[dict[str, Any]]:
    shape = Shape(**work)
    torch.backends.mkldnn.enabled = onednn  # type: ignore[assignment]
    settings = shape.settings(steps + 1, train_vision).model_copy(update={"engine": engine})
    chat = load_chat(shape.model, settings)

    class Fixed(Recipe[Settings, Problem]):
        read = score = conversation = None  # type: ignore[assignment]

        def generated_tokens(self) -> int:
            return shape.written

        def rollout(self, problems: Sequence[Problem], sampler: Sampler, step: Step[Problem]) -> list[Group]:
            timed = shape if step.number or whole_warm_up else shape.reduced()
            words, prompts = words_for(timed, chat.tokenizer), []
            for number in (int(problem.id) for problem in problems[: timed.problems]):
                *system, asked = messages_of(timed, number, words)
                images = [Picture(str(number), partial(image_of, number))] * timed.image
                said = [Message("system", (message["content"],)) for message in system]
                prompts.append(chat.prompt([*said, user(*images, asked["content"])]))
            drawn = sampler.sample(prompts, timed.group_size, max_new_tokens=timed.completion_tokens)
            samples, size = _episodes(timed, list(itertools.chain(*drawn)), sampler, chat.tokenizer), timed.group_size
            for position, sample in enumerate(samples):
                sample.reward = reward_of(timed, position)
            return [Group(problems[i].id, samples[i * size : (i + 1) * size]) for i in range(timed.problems)]

    recipe, clock = Fixed(settings), Clock(1, enough, fewest=3)  # The first step maps the memory that the rest reuse.
    policies = Policies.load(shape.model, chat, settings, recipe.method.policies(), training=True)
    chat.stop_ids = set()  # Fixes the completions' length.
    problems = [Problem(id=str(i)) for i in range(shape.problems * (steps + 1))]
    loop = Loop(recipe, problems, policies, open_engine(policies, recipe.workload()))
    train(loop, clock, folder)
    samples = [sample for group in loop.groups for sample in group.samples]
    prompt = len(samples[0].prompt.ids)
    weights = sum(p.numel() for p in policies.first.decoder.parameters())
    halved = shape.lora_rank or policies.first.bfloat16
    yield {
        "steps": clock.timed,
        "peak_gb": peak_gb(),
        "completion_tokens": sum(len(sample.ids) for sample in samples) / shape.samples,
        "prompt_tokens": prompt,
        "decoding_bytes": weights * (2 if halved else 4) * shape.turns * shape.completion_tokens,
        "flop": arithmetic(replace(shape, prompt_tokens=prompt), policies.first.base, train_vision),
    }
    if profile:
        yield estimate(loop) | decoding_step(loop, [sample.prompt for sample in samples])


def estimate(loop: Loop) -> dict[str, float]:
    """The dry run's estimate of the peak tensor memory."""
    network, settings = loop.policies.first, loop.settings
    if not (shape := shape_of(network.base.config.to_dict())):
        return {}
    prompt = max(len(sample.prompt.ids) for group in loop.groups for sample in group.samples)
    budget = Budget(loop.recipe.workload(), shape, detect(settings.hardware), prompt, network.bfloat16, evaluated=0)
    parts = budget.reinforcement(placement(settings, budget.machine.gpu))
    return {"estimated_gb": (total(parts) - parts["runtime"] * budget.machine.gpu) / 1e9}


def decoding_step(loop: Loop, prompts: list[Prompt]) -> dict[str, Any]:
    """The time of one decoding step, and the least time in which this device can read the weights once."""
    network, tokens, seconds = loop.policies.first, min(65, loop.settings.max_new_tokens), []
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    with loop.engine.session():
        for length in (1, 1, tokens):  # The first call reads the prompts.
            start = now()
            loop.engine.generate(requests, Sampling(length), DEFAULT_POLICY)
            seconds.append(now() - start)
    values, copies = torch.ones(2**27, device=network.device), []
    target = torch.empty_like(values)
    for _ in range(5):
        start = now()
        target.copy_(values)
        copies.append(now() - start)
    size = sum(weight.numel() for weight in network.base.parameters()) * (2 if network.bfloat16 else 4)
    return {
        "decoding_step_ms": 1000 * (seconds[2] - seconds[1]) / (tokens - 1),
        "reading_weights_ms": 1000 * min(copies) * size / (2 * values.nbytes),
        "graphs": not any(isinstance(decoder, EagerDecoder) for decoder in vars(loop.engine)["decoders"].values()),
    }


def arithmetic(shape: Shape, model: Any, train_vision: bool) -> float:
    """A step's matmul FLOPs with each prefix computed once.

    Each weight and token takes 2 to sample and 6 to train, or 4 if it is frozen. Adapters are not counted.
    """
    head, decoder = model.get_output_embeddings().weight.numel(), model.get_decoder()
    body = sum(p.numel() for name, p in decoder.named_parameters() if "lora_" not in name)
    body -= decoder.get_input_embeddings().weight.numel()
    training = 4 if shape.lora_rank else 6
    trained = training / 2 if shape.tied else training
    unshared = shape.prompt_tokens - shape.system_tokens
    group = unshared * body + shape.group_size * (shape.written * body + shape.turns * shape.completion_tokens * head)
    flop = group * (2 + trained)
    if shape.image:
        vision = model.config.vision_config
        tower = sum(p.numel() for p in vision_parameters(model)) * (vision.image_size // vision.patch_size) ** 2
        flop += tower * (2 + trained * train_vision)
    return shape.problems * flop + (2 + training) * shape.system_tokens * body
