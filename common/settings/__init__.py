"""The schema of the settings, and the user's code that they name. A recipe's `config.py` adds its own."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from .distill import DistillSettings
from .fields import Fraction, Resume, Section, Source, Sources, Strings

Schedule = Literal["constant_with_warmup", "constant", "linear", "cosine", "cosine_with_min_lr"]


class EvalSettings(Section):
    samples: PositiveInt = 1
    """Outputs drawn per problem."""
    temperature: NonNegativeFloat = 0.0
    """0 decodes greedily."""
    top_p: Fraction = 1.0
    """Nucleus sampling mass."""
    max_new_tokens: PositiveInt | None = None
    """Unset: as in training."""
    limit: PositiveInt | None = None
    """Evaluate a fixed random subset of this many rows."""
    every: Annotated[NonNegativeInt, Resume.ALWAYS] = 0
    """Also evaluate every this many RL steps."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Share of `data` held out when there is no `eval_data`."""
    timeout: Annotated[PositiveFloat, Resume.ALWAYS] = 120.0
    """Seconds to wait for one reply from `--base-url`."""


class StageSettings(Section):
    """A supervised or preference stage."""

    steps: Annotated[NonNegativeInt | None, Resume.STAGE] = None
    """Optimiser steps; 0 skips the stage. Unset: `epochs` decides."""
    epochs: Annotated[NonNegativeFloat, Resume.STAGE] = 1.0
    """Passes over the examples."""
    batch_size: PositiveInt = 8
    """Examples per optimiser step, over all processes."""
    micro_batch_size: PositiveInt = 8
    """Most examples in one forward pass."""
    learning_rate: Annotated[PositiveFloat, Resume.STAGE] = 1e-5
    """Peak rate."""
    schedule: Annotated[Schedule, Resume.STAGE] = "cosine"
    """Learning-rate schedule."""
    warmup: Annotated[float, Field(ge=0, lt=1), Resume.STAGE] = 0.05
    """Share of the steps spent warming up."""
    lora_rank: NonNegativeInt = 0
    """0 trains all weights."""

    @property
    def enabled(self) -> bool:
        return (self.epochs if self.steps is None else self.steps) > 0

    def step_count(self, examples: int) -> int:
        return math.ceil(self.epochs * examples / self.batch_size) if self.steps is None else self.steps


class WarmStart(StageSettings):
    data: Sources = []
    """Demonstrations: conversations, or rows with answers. With them, `lora_rank` is the run's unless it is set."""
    least_steps: Annotated[NonNegativeInt, Resume.STAGE] = 0
    """Where `epochs` give fewer steps than this, further passes are made, up to eight."""
    first: bool = True
    """Before a method's own supervised stages, which it would otherwise undo. Off: just before RL."""
    like_agent: bool = True
    """With an `agent`, demonstrations get the tools and the system message that it sends."""

    def step_count(self, examples: int) -> int:
        floor = min(self.least_steps, math.ceil(8 * examples / self.batch_size))
        return super().step_count(examples) if self.steps is not None else max(super().step_count(examples), floor)


_REPLACED_BY = {
    "beta": "kl_weight",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "num_generations": "group_size",
    "num_iterations": "updates_per_rollout",
    "steps_per_generation": "minibatches",
    "per_device_train_batch_size": "problems",
    "generation_batch_size": "problems",
    "gradient_accumulation_steps": "pack_tokens",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "importance_sampling_level": "ratio",
    "loss_type": "average",
    "scale_rewards": "advantage",
    "use_vllm": "engine",
    "vllm_server_host": "trl.vllm_server_base_url",
    "vllm_server_port": "trl.vllm_server_base_url",
    "bf16": "dtype",
    "eval_steps": "eval.every",
    "log_completions": "save_rollouts_every",
}
_UNSUPPORTED = {
    "deepspeed": "DeepSpeed steps inside backward, which breaks accumulation over packs. Use FSDP2",
    "fsdp": "sharding is configured at launch. Use accelerate launch --config_file configs/fsdp2.yaml",
    "vllm_tensor_parallel_size": "between colocated engines it makes every generate call collective, and rollouts "
    "differ in their number of calls. Set trl.vllm_mode=server, and give the server --tensor-parallel-size",
}


class TrlSettings(Section):
    """The options of TRL's `GRPOConfig` that take effect here. Any other is refused."""

    save_steps: Annotated[PositiveInt, Resume.ALWAYS] = 50
    """Steps between checkpoints, in every stage; rounded up to whole rollouts."""
    save_total_limit: Annotated[PositiveInt, Resume.ALWAYS] = 2
    """Checkpoints kept per stage."""
    logging_steps: Annotated[PositiveInt, Resume.ALWAYS] = 1
    """Steps averaged into one line of metrics."""
    optim: Annotated[str, Resume.BEFORE_TRAINING] = "adamw_torch_fused"
    """Optimiser, by its name in transformers."""
    optim_args: Annotated[str | None, Resume.BEFORE_TRAINING] = None
    """Extra optimiser arguments."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1), Resume.BEFORE_TRAINING] = 0.9
    """Adam's first decay."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1), Resume.BEFORE_TRAINING] = 0.999
    """Adam's second decay."""
    adam_epsilon: Annotated[PositiveFloat, Resume.BEFORE_TRAINING] = 1e-8
    """Adam's stabiliser."""
    weight_decay: Annotated[NonNegativeFloat, Resume.BEFORE_TRAINING] = 0.0
    """Decoupled weight decay."""
    max_grad_norm: Annotated[NonNegativeFloat, Resume.BEFORE_TRAINING] = 1.0
    """Gradient clipping, per policy; 0 turns it off."""
    lr_scheduler_type: Annotated[Schedule, Resume.RL] = "constant_with_warmup"
    """Schedule of the RL stage."""
    lr_scheduler_kwargs: Annotated[dict[str, float], Resume.RL] = {}
    """Arguments of that schedule."""
    warmup_steps: Annotated[NonNegativeFloat, Resume.RL] = 0
    """Warm-up of the RL stage: steps, or a share when below 1."""
    gradient_checkpointing: Annotated[bool, Resume.ALWAYS] = False
    """Recompute activations to save memory."""
    tf32: bool | None = None
    """Allow TF32 matrix products on a GPU."""
    trust_remote_code: bool = False
    """Run the model repository's own code."""
    run_name: Annotated[str | None, Resume.ALWAYS] = None
    """Name shown by trackers."""
    vllm_mode: Annotated[Literal["colocate", "server"], Resume.ALWAYS] = "colocate"
    """Whether vLLM runs inside each process, or as a server on other GPUs."""
    vllm_server_base_url: Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$"), Resume.ALWAYS] = (
        "http://127.0.0.1:8000"
    )
    """Where that server listens."""
    vllm_server_timeout: Annotated[PositiveFloat, Resume.ALWAYS] = 240.0
    """Seconds to wait for the server to start, or to show a sign of life."""
    vllm_gpu_memory_utilization: Annotated[Fraction | None, Resume.ALWAYS] = None
    """Share of the GPU given to vLLM. Unset: derived from the model and the GPU."""
    vllm_enable_sleep_mode: Annotated[bool, Resume.ALWAYS] = False
    """Free vLLM's memory during updates."""
    vllm_max_model_length: Annotated[PositiveInt | None, Resume.BEFORE_RL] = None
    """vLLM's context length. Unset: the longest episode the settings allow."""
    vllm_model_impl: Annotated[Literal["vllm", "transformers"], Resume.BEFORE_RL] = "vllm"
    """Whose model code vLLM runs."""
    vllm_importance_sampling_correction: bool = True
    """Weigh each token by trainer over sampler probability."""
    vllm_importance_sampling_clip_max: PositiveFloat = 3.0
    """Cap of that weight."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_ignored(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name in _UNSUPPORTED:
                raise ValueError(f"trl.{name} is not supported: {_UNSUPPORTED[name]}")
            if name in _REPLACED_BY or name in Settings.model_fields:
                raise ValueError(f"trl.{name} would be ignored. Set {_REPLACED_BY.get(name, name)} instead")
            if name not in cls.model_fields:
                raise ValueError(
                    f"trl.{name} is not an option that this trainer acts on. Those are: {', '.join(cls.model_fields)}"
                )
        return values


class CollapseSettings(Section):
    """The collapse warning compares the latest rollouts with the first ones."""

    window: NonNegativeInt = 5
    """Rollouts averaged on each side. 0 turns the warning off."""
    change: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """How far a signal must move: this share of the way from its first value to its worst."""


class Hardware(Section):
    """The machine that a dry run estimates memory for. What is unset is taken from this one."""

    gpu_gb: PositiveFloat | None = None
    """Memory of one GPU."""
    gpus: PositiveInt | None = None
    """GPUs that train."""
    sharded: bool | None = None
    """Whether the launch is with FSDP2."""


class Settings(Section):
    model: Source = "tiny"
    """A Hub id, a folder, or `tiny` for the recipe's own small model."""
    data: Sources = []
    """Training sources."""
    eval_data: Sources = []
    """Evaluation sources. Empty: part of `data` is held out."""
    validation_data: Sources = []
    """Scored every `eval.every` steps, to keep the best checkpoint. Never trained on."""
    data_weights: Annotated[list[NonNegativeFloat], Resume.BEFORE_RL] = []
    """Each `data` source's share of a rollout. Empty: by task, and within a task by rows."""
    columns: dict[str, str] = {}
    """Field → the name of its column in your files."""
    bad_rows: Literal["error", "skip"] = "error"
    """What to do with an unusable or over-long row. Skipped rows are named."""
    overlap: Annotated[Literal["drop", "keep"], Resume.ALWAYS] = "drop"
    """Whether training rows that are also test or validation rows are left out of training."""
    near_copies: bool = True
    """Rows with nearly the same words, and the same numbers and answer, count as copies when rows are split."""
    full_chats: bool = True
    """Chat rows' call ids, weights and `instructions` are read, and so are saved outputs. Off in earlier runs."""
    label_base: Annotated[int, Field(ge=0, le=1)] | None = None
    """Whether numbered labels count from 0 or 1. Unset: each file must show it."""
    answer_kind: Literal["letter", "text", "index"] | None = None
    """How answers name an option. Unset: each file must show it."""
    decimal_mark: Literal["point", "comma"] | None = None
    """The decimal mark of math answers. Unset: each file must show it."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds problem order, sampling and adapters."""

    parts: Annotated[Strings, Resume.BEFORE_RL] = []
    """Methods whose part is added to this one (`--with`)."""
    method_hooks: bool = True
    """Off, as in the baselines of a recipe of your own: its task is trained on without its changes to the method."""
    steps: Annotated[NonNegativeInt | None, Resume.RL] = None
    """Optimiser steps of the RL stage; 0 skips it. Unset: `epochs` decides."""
    epochs: Annotated[PositiveFloat, Resume.RL] = 1.0
    """Passes over the training problems."""
    problems: Annotated[PositiveInt, Resume.BEFORE_RL] = 8
    """Problems per rollout, over all processes."""
    group_size: Annotated[int, Field(ge=2), Resume.RL] = 8
    """Samples compared with each other (G)."""
    minibatches: Annotated[PositiveInt, Resume.BEFORE_RL] = 1
    """Optimiser steps that one pass over a rollout is split into."""
    updates_per_rollout: Annotated[PositiveInt, Resume.BEFORE_RL] = 1
    """Passes over each rollout (μ)."""
    dynamic_sampling: Annotated[NonNegativeInt, Resume.RL] = 0
    """Most extra draws of problems made to replace tied groups."""
    tied_weight: Annotated[float, Field(ge=0.01, le=1), Resume.BEFORE_RL] = 1.0
    """Each tie in a row halves a problem's chance of being drawn, down to this. 1 draws all alike."""
    rollout_lag: Annotated[int, Field(ge=0, le=1), Resume.BEFORE_RL] = 0
    """1 samples the next rollout during the update, from the weights before it. Needs a vLLM server."""
    learning_rate: Annotated[PositiveFloat, Resume.RL] = 1e-6
    """Peak rate of the RL stage."""
    lora_rank: Annotated[NonNegativeInt, Resume.BEFORE_RL] = 0
    """0 trains all weights."""
    lora_alpha: Annotated[PositiveFloat | None, Resume.BEFORE_RL] = None
    """Unset: twice the rank."""
    lora_experts: bool = False
    """In a mixture of experts, give the routed experts adapters too. Needs `engine=local` or `graphs`."""
    quantize: Annotated[Literal["4bit"] | None, Resume.BEFORE_RL] = None
    """Hold the frozen weights under LoRA in 4 bits. Needs the `quantize` extra, and samples without vLLM."""
    train_vision: bool = False
    """Also train the vision tower when all weights are trained."""

    advantage: Annotated[Literal["standard", "leave_one_out", "centered", "by_mean"], Resume.RL] = "standard"
    """How rewards become advantages."""
    advantage_epsilon: Annotated[NonNegativeFloat, Resume.RL] = 1e-4
    """Added to the standard deviation of `standard` advantages."""
    clip_low: Annotated[float, Field(ge=0, lt=1), Resume.RL] = 0.2
    """Ratios are clipped below 1 − this."""
    clip_high: Annotated[NonNegativeFloat, Resume.RL] = 0.2
    """Ratios are clipped above 1 + this."""
    ratio: Annotated[Literal["token", "sequence", "segment"], Resume.RL] = "token"
    """The span over which the importance ratio is a geometric mean."""
    average: Annotated[Literal["token", "sequence", "segment", "fixed"], Resume.RL] = "token"
    """What weighs equally in the loss. `fixed` is Dr. GRPO's: each sample counts as `max_new_tokens` long."""
    objective: Annotated[Literal["clip", "cispo", "sapo"], Resume.RL] = "clip"
    """PPO's clipped ratio; CISPO's log-probability under a capped weight; or SAPO's soft gate."""
    cispo_cap: Annotated[PositiveFloat, Resume.RL] = 5.0
    """The most that CISPO's weight may be."""
    sapo_temperatures: Annotated[tuple[PositiveFloat, PositiveFloat], Resume.RL] = (1.0, 1.05)
    """Of SAPO's gate, under a positive and a negative advantage."""
    kl_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.0
    """Weight of the KL penalty towards the model that the RL stage starts from."""

    max_prompt_tokens: PositiveInt = 1024
    """Longest prompt, counting images and hints. Nothing is ever cut."""
    max_new_tokens: Annotated[PositiveInt, Resume.BEFORE_RL] = 256
    """Longest generated turn."""
    temperature: Annotated[PositiveFloat, Resume.RL] = 1.0
    """For sampling and scoring alike."""
    top_p: Annotated[Fraction, Resume.RL] = 1.0
    """Nucleus sampling mass."""
    top_k: Annotated[NonNegativeInt, Resume.RL] = 0
    """0 keeps every token."""
    constrain: Annotated[bool | None, Resume.BEFORE_RL] = None
    """Confine replies to what the task can read. Unset: on for your own labels, JSON, catalog or `reply_pattern`."""
    reply_pattern: Annotated[str, Resume.BEFORE_RL] = ""
    """A regular expression that confines each reply after its thinking, in place of the task's own grammar."""
    label_smoothing: Annotated[NonNegativeFloat, Resume.RL] = 0.0
    """Weight of the cross-entropy to an even choice among a grammar's options, so that none stops being sampled."""
    grammar_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.1
    """Weight of the term that teaches the model to keep a grammar's format without it."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    image_size: PositiveInt | None = None
    """Shrink images to this longest side, and do not split them into tiles."""
    tile_size: Annotated[int, Field(gt=0, multiple_of=64)] | None = None
    """SmolVLM and Idefics3: read an image as one tile of this side, and sample without vLLM. Unset: the model's."""

    engine: Annotated[Literal["auto", "local", "graphs", "vllm"], Resume.BEFORE_RL] = "auto"
    """The sampler. `graphs` is the local one under CUDA graphs. `auto` takes vLLM when it and a GPU are present."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Resume.BEFORE_RL] = "auto"
    """Arithmetic. `auto` is bfloat16 on a GPU that has it, else float32."""
    fast: bool = True
    """Share each prompt between its samples. Off: the plain padded path."""
    pack_tokens: Annotated[PositiveInt, Resume.ALWAYS] = 2048
    """Tokens per forward pass in training. Changes memory, not the gradient."""
    sample_rows: Annotated[PositiveInt, Resume.ALWAYS] = 128
    """Most sequences decoded at once."""
    sync_folder: Annotated[Source, Resume.ALWAYS] = ""
    """Where weights are written for a vLLM server, which must see the same path. Empty: the current folder."""

    report_to: Annotated[Strings, Resume.ALWAYS] = []
    """Trackers, such as wandb or tensorboard."""
    save_rollouts_every: Annotated[NonNegativeInt, Resume.ALWAYS] = 10
    """Rollouts between saved transcripts; 0 saves none."""
    save_rollouts_problems: Annotated[PositiveInt, Resume.ALWAYS] = 4
    """Problems in each saved transcript."""
    eval: Annotated[EvalSettings, Resume.BEFORE_RL] = EvalSettings()
    warm_start: WarmStart = WarmStart(epochs=0)
    distill: DistillSettings = DistillSettings()
    collapse: Annotated[CollapseSettings, Resume.ALWAYS] = CollapseSettings()
    trl: TrlSettings = TrlSettings()
    hardware: Annotated[Hardware, Resume.ALWAYS] = Hardware()

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        if self.minibatches > self.problems:
            raise ValueError(f"minibatches ({self.minibatches}) must not exceed problems ({self.problems})")
        if self.data_weights and (len(self.data_weights) != len(self.data) or not any(self.data_weights)):
            raise ValueError(f"data_weights needs one value for each of the {len(self.data)} --data, and one above 0")
        return self

    @property
    def steps_per_rollout(self) -> int:
        return self.minibatches * self.updates_per_rollout

    def step_count(self, rows: int) -> int:
        if self.steps is not None:
            return self.steps
        return math.ceil(self.epochs * rows / self.problems) * self.steps_per_rollout
