"""Whatever would stop a run in its first minute, found before any weights load. A dry run does the same.

torch and transformers are imported only for a check that cannot be settled without them.
"""

import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..data.problems import with_room_for_answers
from ..data.sources import Unreachable
from ..grpo.mixture import members_of
from ..recipe import Recipe
from ..sampling.memory.budget import Budget
from ..sampling.memory.machine import Machine, detect
from ..sampling.memory.shapes import known_shape, tiny_shape
from ..sampling.placement import placement
from ..settings import Hardware, Settings, TrlSettings
from ..stages import Preference, Reinforcement, Stage, Supervised
from ..system import launch
from ..system.errors import UserError, first_line, log, require, suggest
from ..system.files import read_json
from ..task import Purpose
from ..weights.locating import model_files, prompt_limit, token_counter
from .plan import active_stages, check_processes, memory_summary
from .teacher_check import check_teacher_model
from .validation import RunRows

MESSAGE_TOKENS = 12
"""The most that a chat template puts around one message."""
Counter = tuple[Callable[[list[str]], list[int]], int]


def preflight(recipe: Recipe, splits: RunRows | None, dry: bool = False, model: str | None = None) -> dict[str, Any]:
    """Raises `UserError`, or returns the memory estimate for the plan.

    `splits` is None where the data is out of reach. `model` is the copy that a resumed run kept.
    """
    settings, model = recipe.settings, model or recipe.settings.model
    launch.check()
    machine = detect(settings.hardware if dry else Hardware())
    stages = active_stages(recipe, splits.train if splits else [])
    check_processes(recipe, stages, machine.processes, machine.sharded)
    _check_optimiser(settings)
    _check_schedules(settings, stages)
    _check_trackers(settings.report_to)
    _check_quantize(settings, stages, machine, dry)
    _check_lag(recipe, machine)
    engine = _check_engine(settings, machine, dry)
    folder = None if model == "tiny" else model_files(model)
    try:
        if splits or settings.data:  # A preset that names no data has said so, and can still be looked at.
            recipe.check_all("train")
    except Unreachable as error:
        if not dry:
            raise
        log.warning(error)

    prompt, evaluated = settings.max_prompt_tokens, settings.eval.limit or 256
    if splits:
        evaluated = max(len(splits.held_out), len(splits.validation))
        if (folder or model == "tiny") and (dry or settings.bad_rows == "error"):  # A run names skipped rows later.
            _check_answers(recipe, splits, model, folder)
        prompt = _longest_prompt(recipe, splits, model, folder, exact=dry) if folder or model == "tiny" else prompt
    check_teacher_model(recipe, model, splits.train if splits else [], prompt, lambda name: _chat(recipe, name))
    if not (shape := tiny_shape(recipe.task.tiny_model()) if model == "tiny" else known_shape(model, folder)):
        return {"memory_gb": "unknown"}
    bfloat16 = settings.dtype == "bfloat16" or (settings.dtype == "auto" and machine.gpu)
    return memory_summary(Budget(recipe.workload(), shape, machine, prompt, bfloat16, evaluated), stages, engine)


def _check_optimiser(settings: Settings) -> None:
    trl = settings.trl
    if trl.optim == TrlSettings().optim and not trl.optim_args:
        return
    import torch
    from transformers import Trainer
    from transformers.training_args import OptimizerNames

    if trl.optim not in (known := [name.value for name in OptimizerNames]):
        raise UserError(f"Setting trl.optim: there is no optimiser '{trl.optim}'. {suggest(trl.optim, known)}")
    given = trl.model_dump() | {"optim": OptimizerNames(trl.optim), "optim_target_modules": None}
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(SimpleNamespace(**given, learning_rate=1e-3))
        kind([torch.nn.Parameter(torch.zeros(2, 2))], **options)
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"Settings trl.optim and trl.optim_args: {trl.optim} cannot be built ({first_line(error)}). "
            "Arguments are written as NAME=VALUE,NAME=VALUE."
        ) from error


def _check_schedules(settings: Settings, stages: list[Stage]) -> None:
    for stage in stages:
        if isinstance(stage, Supervised | Preference) and stage.settings.schedule == "cosine_with_min_lr":
            raise UserError(f"The {stage.name} stage has no min_lr for cosine_with_min_lr. Set its schedule to cosine.")
    name, options = settings.trl.lr_scheduler_type, settings.trl.lr_scheduler_kwargs
    if not any(isinstance(stage, Reinforcement) for stage in stages):
        return
    if name == "cosine_with_min_lr" and not options:
        raise UserError("The schedule cosine_with_min_lr needs min_lr. Add --set trl.lr_scheduler_kwargs.min_lr=1e-7.")
    if options:
        import torch
        from transformers import get_scheduler

        try:
            get_scheduler(name, torch.optim.SGD([torch.zeros(1)], settings.learning_rate), 0, 10, dict(options))
        except (ValueError, TypeError) as error:
            raise UserError(f"Setting trl.lr_scheduler_kwargs does not suit {name}: {first_line(error)}") from error


def _check_trackers(names: list[str]) -> None:
    if not names:
        return
    from transformers.integrations import get_reporting_integration_callbacks

    try:
        for tracker in get_reporting_integration_callbacks(names):
            tracker()
    except (ValueError, RuntimeError, ImportError) as error:
        raise UserError(f"Setting report_to: {first_line(error)}") from error


def _check_quantize(settings: Settings, stages: list[Stage], machine: Machine, dry: bool) -> None:
    if not settings.quantize:
        return
    for stage in stages:
        if isinstance(stage, Reinforcement) and not settings.lora_rank:
            raise UserError("4-bit weights cannot be trained themselves. With quantize=4bit, also set lora_rank=16.")
        if isinstance(stage, Supervised | Preference) and not stage.settings.lora_rank:
            section = next((name for name, value in settings if value is stage.settings), stage.name)
            raise UserError(
                f"The {stage.name} stage trains all weights. With quantize=4bit, also set {section}.lora_rank=16."
            )
    if settings.engine == "vllm" or (settings.engine == "auto" and settings.trl.vllm_mode == "server"):
        raise UserError("vLLM is not given 4-bit weights. With quantize=4bit, also set engine=local.")
    if machine.sharded:
        raise UserError("4-bit weights are not sharded. With quantize=4bit, launch with configs/ddp.yaml.")
    if not (dry and settings.hardware.gpu_gb) and not find_spec("bitsandbytes"):
        require("bitsandbytes", "quantize", "quantize=4bit")


def _check_lag(recipe: Recipe, machine: Machine) -> None:
    settings = recipe.settings
    if not settings.rollout_lag:
        return
    if placement(settings, machine.gpu) != "server":
        raise UserError("rollout_lag=1 needs a vLLM server to sample on. Set trl.vllm_mode=server, or rollout_lag=0.")
    if not settings.trl.vllm_importance_sampling_correction:
        raise UserError("rollout_lag=1 draws stale samples, which need trl.vllm_importance_sampling_correction=true.")
    if len(recipe.method.policies()) > 1 and not settings.lora_rank:
        raise UserError(
            "A server holds one full model at a time. With rollout_lag=1 and several policies, set lora_rank."
        )


def _check_engine(settings: Settings, machine: Machine, dry: bool) -> str:
    """What will sample: `local`, `graphs`, `colocate` or `server`."""
    trl, where = settings.trl, placement(settings, machine.gpu)
    if settings.engine in ("local", "graphs") or settings.quantize:
        return where
    if settings.lora_experts:
        raise UserError("vLLM is not given adapters on experts. With lora_experts=true, also set engine=local.")
    if where == "server":
        from ..sampling.engines.vllm_client import VllmClient

        try:
            tempfile.TemporaryFile(dir=settings.sync_folder or ".").close()
        except OSError as error:
            raise UserError(
                f"Setting sync_folder: cannot write to '{settings.sync_folder}' ({error.strerror})."
            ) from error
        if dry and not VllmClient(settings).alive():
            log.warning(f"No vLLM server answers at {trl.vllm_server_base_url} yet, so it is not checked.")
        else:
            VllmClient(settings).check(settings.lora_rank)
        return "server"
    if trl.vllm_server_base_url != TrlSettings().vllm_server_base_url:
        log.warning("trl.vllm_server_base_url is not used without trl.vllm_mode=server.")
    described = dry and settings.hardware.gpu_gb  # Then the vLLM that counts is that machine's.
    return "colocate" if described else where


def _check_answers(recipe: Recipe, splits: RunRows, model: str, folder: Path | None) -> None:
    settings = recipe.settings
    limit = min(member.settings.max_new_tokens for member in members_of(recipe))
    limit = min(limit, settings.eval.max_new_tokens or limit)

    def count_tokens(texts: list[str]) -> list[int]:
        sizes = [len(text.encode()) for text in texts]
        if max(sizes, default=0) < limit:  # No text has more tokens than bytes.
            return sizes
        if counter := folder and token_counter(folder):
            return counter[0](texts)
        return list(map(len, map(_chat(recipe, model).encode, texts)))

    with_room_for_answers(recipe, splits.train, "train", count_tokens)
    with_room_for_answers(recipe, splits.held_out + splits.validation, "eval", count_tokens)


def _longest_prompt(recipe: Recipe, splits: RunRows, model: str, folder: Path | None, exact: bool) -> int:
    """From plain token counts. With `exact`, rows that may be too long go through the real template and check."""
    settings = recipe.settings
    counter = token_counter(folder) if folder else ((lambda texts: [len(text.encode()) for text in texts]), 0)
    config = read_json(folder / "config.json") if folder else {}
    positions = (config | (config.get("text_config") or {})).get("max_position_embeddings")
    limit, _ = prompt_limit(recipe.settings, recipe.task.generated_tokens(), positions)
    longest, chat = 0, None
    parts: dict[Purpose, list[Any]] = {"train": splits.train, "eval": splits.held_out}
    for purpose, problems in (*parts.items(), ("eval", splits.validation)):
        rows = problems if exact else problems[:: 1 + len(problems) // 256]  # A real run checks them all later.
        lengths = _lengths(recipe, rows, purpose, counter) if counter else [limit + 1] * len(rows)
        slack = counter[1] if counter else 0
        longest = max([longest, *lengths])
        if exact and any(length + slack > limit for length in lengths):
            from ..evaluation.solving import fitting

            chat = chat or _chat(recipe, model)
            doubtful = [row for row, length in zip(rows, lengths, strict=True) if length + slack > limit]
            cleared = (row for row, length in zip(rows, lengths, strict=True) if length + slack <= limit)
            fitting(recipe, chat, [*doubtful, *islice(cleared, 1)], purpose)  # With none that fits, it never skips.
    return min(longest, settings.max_prompt_tokens)


def _lengths(recipe: Recipe, problems: list[Any], purpose: Purpose, counter: Counter) -> list[int]:
    """Each problem's longest context. Only the processor knows what an image adds, so that counts as too long."""
    lengths = []
    for problem in problems:
        sizes = [0]
        for context in recipe.all_contexts(problem, purpose):
            if any(not isinstance(part, str) for message in context for part in message.parts):
                sizes.append(recipe.settings.max_prompt_tokens + 1)
            else:
                sizes.append(sum(counter[0]([message.text for message in context])) + MESSAGE_TOKENS * len(context))
        lengths.append(max(sizes))
    return lengths


def _chat(recipe: Recipe, model: str) -> Any:
    from ..evaluation.solving import locate_model
    from ..scoring.tiny_model import build_processor
    from ..text.chat import Chat
    from ..weights.loading import load_chat

    if model != "tiny":
        return load_chat(locate_model(recipe, model), recipe.settings)
    spec = recipe.task.tiny_model()  # Its tokenizer alone, which spares the warm-up.
    texts = [message.text for i in range(1000) for message in spec.conversation(i)]
    return Chat(build_processor(texts, spec), image_size=recipe.settings.image_size)
