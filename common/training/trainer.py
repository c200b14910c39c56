"""The only module that touches TRL's and transformers' private trainer methods.

`tests/common/training/test_trl_contract.py` names each one.
"""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from trl import DPOTrainer, GRPOConfig, GRPOTrainer

from ..system import world
from ..system.errors import Diverged, some
from ..weights.integrity import not_finite
from .loop import Loop


class RecipeTrainer(GRPOTrainer):
    """`GRPOTrainer` with its batch replaced by a `Loop` step, which takes any number of packs.

    TRL and Accelerate keep the optimiser, the schedule, sharding, checkpoints and trackers.
    """

    def __init__(self, loop: Loop, arguments: dict[str, Any], callbacks: list[Any]) -> None:
        self.loop, self.policies, settings = loop, loop.policies, loop.settings
        network = self.policies.first
        config = GRPOConfig(
            **arguments
            | {
                "max_steps": loop.total,
                "learning_rate": settings.learning_rate,
                "lr_scheduler_type": settings.trl.lr_scheduler_type,
                "lr_scheduler_kwargs": settings.trl.lr_scheduler_kwargs,
                "warmup_steps": settings.trl.warmup_steps,
                "beta": 0.0,  # `Policies` has the reference model, for whichever term needs it.
                "max_grad_norm": 0.0,  # The loop clips, per policy.
                "per_device_train_batch_size": 2,
                "num_generations": 2,
                "ignore_data_skip": True,  # Problems and seeds follow from the step number.
                "disable_dropout": True,
                "trust_remote_code": settings.trl.trust_remote_code,
            }
        )
        super().__init__(
            network.module,
            reward_funcs=_recipe_rewards,
            args=on_one_gpu(config),
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            processing_class=network.chat.processor,
            callbacks=callbacks,
        )
        for peer in self.policies.distinct[1:] if config.gradient_checkpointing else ():
            peer.module.train().gradient_checkpointing_enable()
        self._grad_norm = 0.0

    def get_train_dataloader(self) -> DataLoader:
        return DataLoader([{}] * self.args.max_steps, batch_size=None)  # type: ignore[arg-type]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()
        self.optimizer.zero_grad()
        loss, self._grad_norm, metrics = self.loop.step(self.state.global_step)
        self.add_metrics(metrics)
        return torch.tensor(loss, device=self.args.device)

    def add_metrics(self, metrics: dict[str, float]) -> None:
        """Add to the next line of the log, which trackers get too."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        return self._grad_norm

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        for peer in self.policies.distinct[1:]:
            decayed = set(self.get_decay_parameter_names(peer.module))
            trained = [(name, p) for name, p in peer.module.named_parameters() if p.requires_grad]
            for decays, weight_decay in ((True, self.args.weight_decay), (False, 0.0)):
                if chosen := [p for name, p in trained if (name in decayed) == decays]:
                    optimizer.add_param_group({"params": chosen, "weight_decay": weight_decay})
        return optimizer

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        if len(self.policies.networks) == 1:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            self.policies.save(Path(output_dir))
        if self.args.should_save:
            self.policies.mark_base(Path(output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """transformers reloads only some of several adapters, and freezes the rest."""
        if len(self.policies.networks) == 1:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self.policies.restore(Path(resume_from_checkpoint), self.loop.settings)

    def _save_rng_state(self, output_dir: str) -> None:
        """There is none to keep, and each process would write its own file."""

    def _load_rng_state(self, checkpoint: str) -> None:
        """See `_save_rng_state`."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL's card would credit its own method and settings."""


class _FiniteWeights(TrainerCallback):
    """A finite gradient can still overflow a weight. Such a step is neither scored nor saved."""

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **kwargs: Any) -> None:
        names = {weight: name for name, weight in model.named_parameters()}
        trained = (weight for group in optimizer.param_groups for weight in group["params"])
        in_process = not_finite((names.get(weight, f"tensor {i}"), weight) for i, weight in enumerate(trained))
        if broken := next(filter(None, world.gather(in_process)), None):
            raise Diverged(
                f"Step {state.global_step + 1} left weights that are not finite, in {some(broken, 3)}. They were not "
                "saved, and the last checkpoint is unharmed. Resume with a lower learning rate."
            )


def prepare_trainer(trainer: Any) -> None:
    """Before any of the trainers starts: choose FSDP's units, keep trained weights in float32, and check them."""
    trainer.add_callback(_FiniteWeights())
    if world.sharded():  # Only decoder layers, so that a pack's number of images needs no agreement.
        layer = type(trainer.model.get_decoder().layers[0]).__name__
        trainer.accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = [layer]
    for weight in trainer.model.parameters():
        if weight.requires_grad:  # TRL casts adapters on 4-bit weights to bfloat16, which rounds small updates away.
            weight.data = weight.data.float()


def on_one_gpu(config: Any) -> Any:
    """Without a launcher, transformers would spread over all visible GPUs, which TRL's constructors refuse."""
    config._n_gpu = min(config.n_gpu, 1)
    return config


def save_now(trainer: Any) -> None:
    """A checkpoint of the last finished step, from outside the trainer's loop."""
    trainer._save_checkpoint(trainer.model, None)
    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def _recipe_rewards(**_: Any) -> list[float]:
    raise AssertionError("rewards come from the recipe's rollout; TRL only insists on having a function")


class TokenisedDPOTrainer(DPOTrainer):
    """Takes `prompt_ids`, `chosen_ids` and `rejected_ids` as they were sampled."""

    def _prepare_dataset(self, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        return dataset
