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
    """The number of replies sampled for each problem in an evaluation."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature in evaluation; 0 decodes greedily."""
    top_p: Fraction = 1.0
    """The probability mass kept by nucleus sampling in evaluation."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply during evaluation. Unset: as in training."""
    limit: PositiveInt | None = None
    """Evaluate only a fixed random subset of this many rows."""
    every: Annotated[NonNegativeInt, Resume.ALWAYS] = 0
    """RL steps between evaluations during training. At 0 there are none, or ten if there are validation rows."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of `data` that is held out for testing when there is no `eval_data`."""
    timeout: Annotated[PositiveFloat, Resume.ALWAYS] = 120.0
    """Seconds to wait for one reply from `--base-url`."""


class StageSettings(Section):
    """A supervised or preference stage."""

    steps: Annotated[NonNegativeInt | None, Resume.STAGE] = None
    """The optimiser steps of this stage; 0 skips it. Unset: its `epochs` decide."""
    epochs: Annotated[NonNegativeFloat, Resume.STAGE] = 1.0
    """The number of passes over this stage's examples."""
    batch_size: PositiveInt = 8
    """Examples per optimiser step, over all processes."""
    micro_batch_size: PositiveInt = 8
    """The most examples in one forward pass, which bounds memory."""
    learning_rate: Annotated[PositiveFloat, Resume.STAGE] = 1e-5
    """The peak learning rate of this stage."""
    schedule: Annotated[Schedule, Resume.STAGE] = "cosine"
    """This stage's schedule: `constant`, `constant_with_warmup`, `linear`, `cosine` or `cosine_with_min_lr`."""
    warmup: Annotated[float, Field(ge=0, lt=1), Resume.STAGE] = 0.05
    """The share of this stage's steps in which the learning rate warms up."""
    lora_rank: NonNegativeInt = 0
    """The rank of this stage's LoRA adapter; 0 trains all weights."""

    @property
    def enabled(self) -> bool:
        return (self.epochs if self.steps is None else self.steps) > 0

    def step_count(self, examples: int) -> int:
        return math.ceil(self.epochs * examples / self.batch_size) if self.steps is None else self.steps


class WarmStart(StageSettings):
    data: Sources = []
    """Conversations, or rows with answers, for SFT before RL (`--demonstrations`). With them, this stage takes the
    run's `lora_rank` unless its own is set."""
    least_steps: Annotated[NonNegativeInt, Resume.STAGE] = 0
    """If `epochs` gives fewer steps than this, the stage makes further passes, up to eight in all."""
    first: bool = True
    """Run this stage before a method's own supervised stages, which it could otherwise undo. Off: just before RL."""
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
    """The number of checkpoints kept for each stage."""
    logging_steps: Annotated[PositiveInt, Resume.ALWAYS] = 1
    """Steps averaged into one line of metrics."""
    optim: Annotated[str, Resume.BEFORE_TRAINING] = "adamw_torch_fused"
    """The optimiser, by its name in transformers."""
    optim_args: Annotated[str | None, Resume.BEFORE_TRAINING] = None
    """Extra arguments for the optimiser, as transformers' `optim_args` takes them."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1), Resume.BEFORE_TRAINING] = 0.9
    """Adam's decay rate for the mean of the gradient."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1), Resume.BEFORE_TRAINING] = 0.999
    """Adam's decay rate for the mean of the squared gradient."""
    adam_epsilon: Annotated[PositiveFloat, Resume.BEFORE_TRAINING] = 1e-8
    """The constant that Adam adds to its denominator."""
    weight_decay: Annotated[NonNegativeFloat, Resume.BEFORE_TRAINING] = 0.0
    """The optimiser's decoupled weight decay."""
    max_grad_norm: Annotated[NonNegativeFloat, Resume.BEFORE_TRAINING] = 1.0
    """The norm to which each policy's gradient is clipped; 0 turns clipping off."""
    lr_scheduler_type: Annotated[Schedule, Resume.RL] = "constant_with_warmup"
    """The RL stage's schedule: `constant`, `constant_with_warmup`, `linear`, `cosine` or `cosine_with_min_lr`."""
    lr_scheduler_kwargs: Annotated[dict[str, float], Resume.RL] = {}
    """Extra arguments for the RL stage's learning-rate schedule."""
    warmup_steps: Annotated[NonNegativeFloat, Resume.RL] = 0
    """The RL stage's warm-up, as a number of steps or, below 1, as a share of them."""
    gradient_checkpointing: Annotated[bool, Resume.ALWAYS] = False
    """Recompute activations to save memory."""
    tf32: bool | None = None
    """Allow TF32 matrix products on a GPU."""
    trust_remote_code: bool = False
    """Run the model repository's own code."""
    run_name: Annotated[str | None, Resume.ALWAYS] = None
    """The run's name in trackers such as wandb."""
    vllm_mode: Annotated[Literal["colocate", "server"], Resume.ALWAYS] = "colocate"
    """Run vLLM inside each training process (`colocate`), or use a `server` on other GPUs."""
    vllm_server_base_url: Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$"), Resume.ALWAYS] = (
        "http://127.0.0.1:8000"
    )
    """The address at which the vLLM server listens."""
    vllm_server_timeout: Annotated[PositiveFloat, Resume.ALWAYS] = 240.0
    """Seconds to wait for the server to start, or to show a sign of life."""
    vllm_gpu_memory_utilization: Annotated[Fraction | None, Resume.ALWAYS] = None
    """Share of the GPU given to vLLM. Unset: derived from the model and the GPU."""
    vllm_enable_sleep_mode: Annotated[bool, Resume.ALWAYS] = False
    """Free vLLM's memory during updates."""
    vllm_max_model_length: Annotated[PositiveInt | None, Resume.BEFORE_RL] = None
    """vLLM's context length. Unset: the longest episode the settings allow."""
    vllm_model_impl: Annotated[Literal["vllm", "transformers"], Resume.BEFORE_RL] = "vllm"
    """Whether vLLM runs its own implementation of the model (`vllm`), or that of `transformers`."""
    vllm_importance_sampling_correction: bool = True
    """Weigh each token that vLLM sampled by the ratio of the trainer's probability to the sampler's."""
    vllm_importance_sampling_clip_max: PositiveFloat = 3.0
    """The largest weight that the importance sampling correction may give a token."""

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
    """The collapse warning compares this many of the latest rollouts with as many of the first; 0 turns it off."""
    change: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The warning needs a signal to move this share of the way from its first value to its worst possible one."""


class Hardware(Section):
    """The machine that a dry run estimates memory for. What is unset is taken from this one."""

    gpu_gb: PositiveFloat | None = None
    """The gigabytes of one GPU, for a dry run's memory estimate. Unset: this machine's."""
    gpus: PositiveInt | None = None
    """The number of GPUs that train, for a dry run's memory estimate. Unset: as on this machine."""
    sharded: bool | None = None
    """Whether a dry run's memory estimate assumes a launch with FSDP2. Unset: as this command was launched."""


class Settings(Section):
    model: Source = "tiny"
    """The model to start from: a Hub id, a folder, or `tiny` for the recipe's own small model."""
    data: Sources = []
    """The files, folders or Hub ids to train on."""
    eval_data: Sources = []
    """The sources of the test rows. Empty: part of `data` is held out."""
    validation_data: Sources = []
    """Rows that are scored during training to keep the best checkpoint, and are never trained on."""
    data_weights: Annotated[list[NonNegativeFloat], Resume.BEFORE_RL] = []
    """Each `data` source's share of a rollout. Empty: by task, and within a task by rows."""
    columns: dict[str, str] = {}
    """Maps a field to the name of its column in your files, as in `columns.question=text`."""
    bad_rows: Literal["error", "skip"] = "error"
    """Whether an unusable or over-long row is an `error`, or one to `skip` and name in the log."""
    overlap: Annotated[Literal["drop", "keep"], Resume.ALWAYS] = "drop"
    """Whether to `drop` or `keep` training rows that are also test or validation rows."""
    near_copies: bool = True
    """Rows with nearly the same words, and the same numbers and answer, count as copies when rows are split."""
    full_chats: bool = True
    """Read saved outputs, and chat rows' call ids, weights and `instructions`. It is off in runs of earlier
    releases."""
    label_base: Annotated[int, Field(ge=0, le=1)] | None = None
    """Whether numbered labels count from 0 or 1. Unset: each file must show it."""
    answer_kind: Literal["letter", "text", "index"] | None = None
    """Whether answers name an option by its `letter`, its `text` or its `index`. Unset: each file must show it."""
    decimal_mark: Literal["point", "comma"] | None = None
    """Whether math answers have a decimal `point` or `comma`. Unset: each file must show it."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """The seed of the problem order, of sampling and of the adapters' initial weights."""

    parts: Annotated[Strings, Resume.BEFORE_RL] = []
    """The methods that are combined with this one (`--with`)."""
    method_hooks: bool = True
    """Use a custom recipe's changes to the method. Its baselines turn this off, and keep only its task."""
    steps: Annotated[NonNegativeInt | None, Resume.RL] = None
    """Optimiser steps of the RL stage; 0 skips it. Unset: `epochs` decides."""
    epochs: Annotated[PositiveFloat, Resume.RL] = 1.0
    """Shuffled passes over the training problems, with no row dropped."""
    problems: Annotated[PositiveInt, Resume.BEFORE_RL] = 8
    """Problems sampled in each rollout, over all processes."""
    group_size: Annotated[int, Field(ge=2), Resume.RL] = 8
    """Samples of one problem that are compared with each other."""
    minibatches: Annotated[PositiveInt, Resume.BEFORE_RL] = 1
    """Optimiser steps that one pass over a rollout is split into. A problem's groups stay together where they can."""
    updates_per_rollout: Annotated[PositiveInt, Resume.BEFORE_RL] = 1
    """Passes over each rollout. Clipping acts only if a rollout feeds more than one step."""
    dynamic_sampling: Annotated[NonNegativeInt, Resume.RL] = 0
    """The most extra draws of problems to replace groups whose rewards all tie. After that, the step uses what it
    has."""
    tied_weight: Annotated[float, Field(ge=0.01, le=1), Resume.BEFORE_RL] = 1.0
    """Each consecutive tied group halves a problem's chance of being drawn, down to this weight; 1 turns that off."""
    rollout_lag: Annotated[int, Field(ge=0, le=1), Resume.BEFORE_RL] = 0
    """1 samples the next rollout during the update, from the weights before it. Needs a vLLM server."""
    learning_rate: Annotated[PositiveFloat, Resume.RL] = 1e-6
    """Peak learning rate of the RL stage."""
    lora_rank: Annotated[NonNegativeInt, Resume.BEFORE_RL] = 0
    """Rank of the RL stage's LoRA adapter; 0 trains all weights."""
    lora_alpha: Annotated[PositiveFloat | None, Resume.BEFORE_RL] = None
    """LoRA's alpha: the adapter's output is scaled by alpha over the rank. Unset: twice the rank."""
    lora_experts: bool = False
    """In a mixture of experts, give the routed experts adapters too. Needs `engine=local` or `graphs`."""
    quantize: Annotated[Literal["4bit"] | None, Resume.BEFORE_RL] = None
    """`4bit` holds the frozen weights under LoRA in 4 bits. It needs the `quantize` extra, and samples without vLLM."""
    train_vision: bool = False
    """Also train the vision tower when all weights are trained."""

    advantage: Annotated[Literal["standard", "leave_one_out", "centered", "by_mean"], Resume.RL] = "standard"
    """`standard` is (reward − mean) / std within the group, and `centered` is reward − mean. `by_mean` divides that by
    mean − min. `leave_one_out` takes the mean and std from the other samples."""
    advantage_epsilon: Annotated[NonNegativeFloat, Resume.RL] = 1e-4
    """Added to the standard deviation in `standard` advantages."""
    clip_low: Annotated[float, Field(ge=0, lt=1), Resume.RL] = 0.2
    """The importance ratio is clipped below 1 minus this."""
    clip_high: Annotated[NonNegativeFloat, Resume.RL] = 0.2
    """The importance ratio is clipped above 1 plus this."""
    ratio: Annotated[Literal["token", "sequence", "segment"], Resume.RL] = "token"
    """The importance ratio is per `token`, or the geometric mean over a `sequence` (GSPO) or over each `segment` that a
    method marks in it."""
    average: Annotated[Literal["token", "sequence", "segment", "fixed"], Resume.RL] = "token"
    """The loss weighs each `token` (TRL's `dapo`), `sequence` (TRL's `grpo`) or `segment` equally. `fixed` is Dr.
    GRPO's constant denominator."""
    objective: Annotated[Literal["clip", "cispo", "sapo"], Resume.RL] = "clip"
    """The policy loss: PPO's `clip`, `cispo` or `sapo`."""
    cispo_cap: Annotated[PositiveFloat, Resume.RL] = 5.0
    """The largest importance weight under `cispo`."""
    sapo_temperatures: Annotated[tuple[PositiveFloat, PositiveFloat], Resume.RL] = (1.0, 1.05)
    """The temperatures of `sapo`'s gate for positive and negative advantages."""
    kl_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.0
    """Weight of the KL penalty towards the model that RL starts from."""

    max_prompt_tokens: PositiveInt = 1024
    """The longest prompt allowed, images and hints included. Prompts are never truncated."""
    max_new_tokens: Annotated[PositiveInt, Resume.BEFORE_RL] = 256
    """The most tokens generated in one turn."""
    temperature: Annotated[PositiveFloat, Resume.RL] = 1.0
    """The temperature of both sampling and scoring. A model's own generation defaults never apply."""
    top_p: Annotated[Fraction, Resume.RL] = 1.0
    """The probability mass kept by nucleus sampling in training."""
    top_k: Annotated[NonNegativeInt, Resume.RL] = 0
    """In training, sample only among this many of the likeliest tokens; 0 keeps them all."""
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
    """The sampler: our `local` one, the same with CUDA `graphs`, or `vllm`. `auto` takes vLLM if it and a GPU are
    present."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Resume.BEFORE_RL] = "auto"
    """Arithmetic. `auto` is bfloat16 on a GPU that has it, else float32."""
    fast: bool = True
    """Share each prompt between its samples. Off: the plain padded path."""
    pack_tokens: Annotated[PositiveInt, Resume.ALWAYS] = 2048
    """Tokens per forward pass in training. It sets memory use in place of gradient accumulation."""
    sample_rows: Annotated[PositiveInt, Resume.ALWAYS] = 128
    """The most sequences decoded at once, which bounds the sampler's memory."""
    sync_folder: Annotated[Source, Resume.ALWAYS] = ""
    """Where weights are written for a vLLM server, which must see the same path. Empty: the current folder."""

    report_to: Annotated[Strings, Resume.ALWAYS] = []
    """Installed trackers to log to, such as `wandb` or `tensorboard`."""
    save_rollouts_every: Annotated[NonNegativeInt, Resume.ALWAYS] = 10
    """Rollouts between saved transcripts; 0 saves none."""
    save_rollouts_problems: Annotated[PositiveInt, Resume.ALWAYS] = 4
    """The number of problems in each saved transcript."""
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
