"""Stock `GRPOTrainer` and the drop-in, through `train()`, on the same rollouts."""

import zlib

import kit
import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from grpo_recipes.common.training.drop_in.trainer import GRPOTrainer
from peft import LoraConfig

TEXTS = ["The answer is the sum of the numbers. " * 2 + end for end in ("Step", "then give the result", "1999", "?")]
CHATS = [{"prompt": [{"role": "user", "content": text}]} for text in TEXTS]
SMALL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_generations": 4}


def varied(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))


def fix_rollouts(trainer, support=False):
    """Completions of unequal length that depend on the prompt alone. Some are cut off, and two start alike.

    With `support`, each token comes with the set that it was drawn from, as vLLM's do under `top_k`.
    """

    def written(prompt_ids, *_, **__):
        completions = []
        for row, prompt in enumerate(prompt_ids):
            draw = np.random.default_rng([zlib.crc32(repr(list(prompt)).encode()), row, trainer.state.global_step])
            ids = [20 + row % 2, *draw.integers(10, 280, draw.integers(0, 6)).tolist()]
            completions.append(ids + trainer.eos_token_ids[:1] * (row % 3 > 0))
        allowed = [[[token, *range(token % 7, 9 - row % 3)] for token in ids] for row, ids in enumerate(completions)]
        return completions, None, allowed if support else None

    trainer._generate_single_turn = written


def build(kind, model, folder, rows=CHATS, reward=varied, lora=False, given=None, **config):
    defaults = {"max_steps": 2, "max_completion_length": 8, "learning_rate": 0.01, "optim": "sgd", "max_grad_norm": 0}
    quiet = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}
    fixed = {"bf16": False, "use_cpu": True, "pad_to_multiple_of": 8}
    adapter = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return kind(
        model,
        reward_funcs=reward,
        args=trl.GRPOConfig(str(folder), **defaults | quiet | fixed | SMALL | config),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(**adapter | ({} if lora is True else lora)) if lora else None,
        **given or {},
    )


def trained(*args, support=False, **kwargs):
    trainer, gradients = build(*args, **kwargs), Gradients()
    fix_rollouts(trainer, support)
    trainer.add_callback(gradients)
    trainer.train()
    return trainer, gradients.steps


def assert_as_stock(*args, tolerance=1e-4, left=(), kinds=(trl.GRPOTrainer, GRPOTrainer), **kwargs):
    (stock, expected), (ours, actual) = (trained(kind, *args, **kwargs) for kind in kinds)
    assert left is None or ours.left_to_stock == list(left)
    assert len(actual) == len(expected)
    kit.assert_close(torch.cat(actual), torch.cat(expected), tolerance)
    for ours_logged, theirs in zip(ours.state.log_history[:-1], stock.state.log_history[:-1], strict=True):
        assert ours_logged.keys() == theirs.keys()
        for name in {"loss", "entropy", "kl", "reward", "eval_loss", "aux_loss"} & ours_logged.keys():
            assert ours_logged[name] == pytest.approx(theirs[name], rel=20 * tolerance, abs=tolerance)
    return ours
