"""Sampling on TRL's colocated vLLM engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator
from trl.generation.vllm_generation import VLLMGeneration
from vllm import SamplingParams

from ..errors import RunError
from ..recipe import Recipe
from .policies import Policies
from .sampler import Completion, Engine, Request, Sampling

_running: dict[tuple, VLLMGeneration] = {}
"""An engine cannot give its memory back, so a process starts one and every stage loads its weights into it."""


def _start(policies: Policies, recipe: Recipe) -> VLLMGeneration:
    settings, network = recipe.settings, policies.first
    length = settings.trl.vllm_max_model_length or settings.max_prompt_tokens + recipe.generated_tokens()
    length = min(length, network.chat.positions or length)
    key = (
        length,
        *(parameter.shape for name, parameter in network.base.named_parameters() if "lora_" not in name),
    )
    if key not in _running:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("MASTER_PORT", "auto")  # A free one, so that two runs can share a machine.
        _running[key] = VLLMGeneration(
            network.module,
            Accelerator(),
            network.chat.processor,
            gpu_memory_utilization=settings.trl.vllm_gpu_memory_utilization,
            max_model_length=length,
            max_num_seqs=settings.sample_rows,
            enable_sleep_mode=settings.trl.vllm_enable_sleep_mode,
            model_impl=settings.trl.vllm_model_impl,
            trust_remote_code=settings.trl.trust_remote_code,
        )
    return _running[key]


class VllmEngine(Engine):
    exact = False

    def __init__(self, policies: Policies, recipe: Recipe) -> None:
        self.policies, self.chat = policies, policies.first.chat
        self.generation = _start(policies, recipe)
        self.loaded: str | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Wakes and sleeps once per rollout, however many turns it has."""
        llm, sleeps = self.generation.llm, self.generation.enable_sleep_mode
        self._load(next(iter(self.policies.networks)))
        if sleeps:
            llm.wake_up(tags=["kv_cache"])
        yield
        if sleeps:
            llm.sleep(level=2)

    def _load(self, policy: str) -> None:
        network = self.policies.use(policy)
        self.generation.model = network.module
        self.generation.sync_weights()
        if network.trains_vision:
            self.generation.llm.llm_engine.reset_encoder_cache()
        self.loaded = policy

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        if policy != self.loaded:
            self._load(policy)
        distinct = dict.fromkeys(request.prompt for request in requests)
        prompts = {prompt: self._prompt(prompt) for prompt in distinct}
        outputs = self.generation.llm.generate(
            [prompts[request.prompt] for request in requests],
            [self._parameters(request, sampling) for request in requests],
            use_tqdm=False,
        )
        completions = []
        for request, output in zip(requests, outputs, strict=True):
            if tuple(output.prompt_token_ids) != request.prompt.ids:
                raise RunError(
                    f"vLLM read a prompt as {len(output.prompt_token_ids)} tokens that differ from the trainer's "
                    f"{len(request.prompt.ids)}, so it would sample under another context. Use --set engine=local."
                )
            (drawn,) = output.outputs
            logprobs = [step[token].logprob for token, step in zip(drawn.token_ids, drawn.logprobs, strict=True)]
            completions.append(Completion(list(drawn.token_ids), logprobs, drawn.finish_reason == "length"))
        return completions

    def _prompt(self, prompt: Any) -> dict[str, Any]:
        if not prompt.pictures:
            return {"prompt_token_ids": list(prompt.ids)}
        images = self.chat.processor.image_processor
        unsplit = getattr(images, "do_image_splitting", None) is False
        return {
            "prompt_token_ids": list(prompt.unexpanded),  # vLLM expands the placeholders itself.
            "multi_modal_data": {"image": [self.chat.image(picture) for picture in prompt.pictures]},
            "mm_processor_kwargs": {"do_image_splitting": False, "size": dict(images.size)} if unsplit else {},
        }

    def _parameters(self, request: Request, sampling: Sampling) -> SamplingParams:
        return SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            stop=list(sampling.stop),
            stop_token_ids=sorted(self.chat.stop_ids),
            detokenize=bool(sampling.stop),
            logit_bias=dict.fromkeys(self.chat.visual_ids, -100.0) or None,
            seed=request.seed,
            logprobs=0,
        )
