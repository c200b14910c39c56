"""Supervised and preference stages, on TRL's `SFTTrainer` and `DPOTrainer`: on the token tree, or padded."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import DPOConfig, SFTConfig, SFTTrainer

from ..runs.weights import MARKER
from ..samples import Prompt, Sample
from ..sampling.engines.choosing import load_engine
from ..sampling.generation import Sampler, Sampling
from ..sampling.policies import probe_trained
from ..scoring.network import Network, padded_inputs
from ..settings import StageSettings
from ..stages import Preference, Supervised
from ..system import world
from ..system.errors import UserError, log
from ..system.files import read_jsonl, write_jsonl
from ..system.seeds import derive
from ..text.chat import Chat
from ..weights.loading import load_model, load_reference, lora_config, uses_bfloat16
from .job import FiniteGradients, Job
from .trainer import TokenisedDPOTrainer, on_one_gpu
from .tree_trainers import TreeDPOTrainer, TreeSFTTrainer

IGNORED = -100
PADDED_ONLY = ("attention_dropout", "attn_pdrop")


def supervised_batch(model: Any, chat: Chat, samples: list[Sample], whole_sequence: bool) -> dict[str, Any]:
    """Inputs and labels of the padded path. Visual tokens are attended to, and never predicted."""
    batch = padded_inputs(model, chat, [(sample.prompt, sample.ids) for sample in samples])
    trained = batch["attention_mask"].bool()
    if not whole_sequence:
        for row, sample in enumerate(samples):
            mask = [False] * len(sample.prompt.ids) + sample.mask
            trained[row, : len(mask)] = torch.tensor(mask)
    visual = torch.isin(batch["input_ids"], torch.tensor(sorted(chat.visual_ids), dtype=torch.long))
    return batch | {"labels": batch["input_ids"].masked_fill(~trained | visual, IGNORED)}


def _arguments(job: Job, stage: StageSettings, examples: int) -> dict[str, Any]:
    share = stage.batch_size // world.size()
    micro = max(size for size in range(1, stage.micro_batch_size + 1) if share % size == 0)
    return job.arguments() | {
        "max_steps": stage.step_count(examples),
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": share // micro,
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": stage.schedule,
        "warmup_steps": int(stage.warmup * stage.step_count(examples)),  # Down: the first one has rate 0.
        "max_length": None,
    }


def _trainable(job: Job, stage: StageSettings) -> dict[str, Any]:
    """TRL makes the adapter. Given one ready-made, it adds a second, and resuming then loads only that."""
    settings = job.recipe.settings
    model = load_model(job.start, settings, frozen=stage.lora_rank > 0)
    torch.manual_seed(settings.seed)
    adapter = lora_config(model, stage.lora_rank, None, settings.lora_experts) if stage.lora_rank else None
    return {"model": model, "peft_config": adapter}


def _probed(job: Job, model: Any) -> Network:
    """The tree has no attention dropout, so a model that trains with it stays padded."""
    settings, config = job.recipe.settings, model.config.get_text_config()
    network = Network(model, job.chat, uses_bfloat16(settings))
    if settings.fast and not any(getattr(config, name, 0) for name in PADDED_ONLY):
        probe_trained(network)
    if getattr(config, "router_aux_loss_coef", 0):  # Our plain path has no router loss, and TRL's has.
        network.shares &= network.shares_images
    return network


def _finish(job: Job, trainer: Any, folder: Path) -> None:
    """Train, then leave merged weights: the next stage's reference and vLLM load by path."""
    last = job.checkpoints / f"checkpoint-{trainer.args.max_steps}"
    if not world.on_main((last / MARKER).exists):  # Resumed from there, TRL would take one step too many.
        job.train(trainer)
    world.on_main(lambda: job.store_model(str(last), folder / "model"))


def run_supervised(job: Job, stage: Supervised) -> None:
    conversations = stage.examples(job.run.stages)
    if not conversations:
        raise UserError(f"The {stage.name} stage has no examples. Check the data, or set its steps to 0.")
    trainable = _trainable(job, stage.settings)
    network, whole = _probed(job, trainable["model"]), stage.whole_sequence

    def collate(rows: list[dict[str, int]]) -> dict[str, Any]:
        samples = [job.chat.demonstration(conversations[row["index"]]) for row in rows]
        return {"samples": samples} if network.shares else supervised_batch(network.base, job.chat, samples, whole)

    on_tree = partial(TreeSFTTrainer, like=network, pack_tokens=job.recipe.settings.pack_tokens, whole=whole)
    config = SFTConfig(
        **_arguments(job, stage.settings, len(conversations)),
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
    )
    trainer = (on_tree if network.shares else SFTTrainer)(
        **trainable,
        args=on_one_gpu(config),
        data_collator=collate,
        train_dataset=Dataset.from_dict({"index": range(len(conversations))}),
        processing_class=job.chat.processor,
        callbacks=[FiniteGradients()],
    )
    _finish(job, trainer, job.run.stages / stage.name)


def run_preference(job: Job, stage: Preference, reference: str) -> None:
    folder = job.run.stages / stage.name
    file = folder / "pairs.jsonl"
    if not world.on_main(file.exists):
        pairs = _sample_pairs(job, stage)
        world.on_main(lambda: write_jsonl(file, pairs))
    rows = [{k: v for k, v in pair.items() if k.endswith("_ids")} for pair in read_jsonl(file)]
    log.info(f"{stage.name}: {len(rows):,} pairs from {len(stage.problems):,} problems.")
    if not rows:
        log.warning(f"{stage.name} has no pairs to learn from, so the model stays as it is.")
        world.on_main(lambda: job.store_model(job.start, folder / "model"))
        return
    adapter_only = stage.settings.lora_rank and reference == job.start
    trainable = _trainable(job, stage.settings)
    network = _probed(job, trainable["model"])
    on_tree = partial(TreeDPOTrainer, like=network, data_collator=_replies)
    trainer = (on_tree if network.shares else TokenisedDPOTrainer)(
        **trainable,
        ref_model=None if adapter_only else _reference(job, reference),
        args=on_one_gpu(DPOConfig(**_arguments(job, stage.settings, len(rows)), beta=stage.beta)),
        train_dataset=Dataset.from_list(rows),
        processing_class=job.chat.processor,
        callbacks=[FiniteGradients()],
    )
    _finish(job, trainer, folder)


def _reference(job: Job, source: str) -> Any:
    settings = job.recipe.settings
    return load_reference(source, settings) if world.sharded() else load_model(source, settings, frozen=True)


def _replies(pairs: list[dict[str, list[int]]]) -> dict[str, list[Sample]]:
    sides = [(pair["prompt_ids"], pair[side]) for side in ("chosen_ids", "rejected_ids") for pair in pairs]
    return {"samples": [Sample(Prompt(tuple(prompt)), ids, [True] * len(ids)) for prompt, ids in sides]}


def _sample_pairs(job: Job, stage: Preference) -> list[dict[str, Any]]:
    recipe, settings = job.recipe, job.recipe.settings
    engine = load_engine(recipe.workload(), job.start, job.chat)
    seed = derive(settings.seed, stage.name, world.rank())
    sampler = Sampler(engine, job.chat, Sampling.for_training(settings), seed)

    def records(problems: list[Any]) -> list[dict[str, Any]]:
        return [
            {
                "prompt_ids": list(chosen.prompt.ids),
                "chosen_ids": chosen.ids,
                "rejected_ids": rejected.ids,
                "chosen": chosen.text,
                "rejected": rejected.text,
            }
            for chosen, rejected in stage.pairs(problems, sampler)
        ]

    with engine.session():
        return world.split_work(stage.problems, records)
