"""Run by `test_distributed.py` under torchrun: gradients of fixed rollouts, replicated and sharded."""

import sys
from types import SimpleNamespace

import kit
import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_prepare_model
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.samples import user
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.sampling.policies import load_teacher
from grpo_recipes.common.system import world
from grpo_recipes.common.task import Step
from grpo_recipes.common.training.update import Updater
from grpo_recipes.common.weights.loading import load_model

UNEVEN = ((1, 0, 0, 1), (0, 1, 0, 0), (0.5, 0, 1, 0), (1, 0))
TIED = (*UNEVEN[:3], (1, 1))
"""The first process gets three groups and the second gets the last."""
CASES = {
    "uneven": ("llama", UNEVEN, {"kl_weight": 0.1, "updates_per_rollout": 2}),
    "tied process": ("qwen2", TIED, {}),
    "lora": ("llama", UNEVEN, {"kl_weight": 0.1, "lora_rank": 2}),
    "teacher": ("llama", UNEVEN, {"distill": {"model": "qwen2"}}),
    "image on one process": ("llava", UNEVEN, {"train_vision": True}),
}


def shard(network):
    """As Accelerate does it."""
    layer = type(network.decoder.layers[0]).__name__
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP", transformer_cls_names_to_wrap=[layer]
    )
    if network.bfloat16:
        plugin.set_mixed_precision("bf16")
    state = SimpleNamespace(fsdp_plugin=plugin)
    fsdp2_prepare_model(SimpleNamespace(state=state, mixed_precision="no", device=network.device), network.module)


def run(case, folders, sharded=False):
    """Two optimiser steps, then a sample. Returns the last gradient and the sample's log-probabilities."""
    model, rewards, settings = CASES[case]
    recipe = kit.make_recipe("expo", variant="grpo", pack_tokens=20, **settings)
    policies = kit.load_policies(folders[model], recipe.settings)
    kit.shake_adapters(policies)
    if recipe.settings.kl_weight and not policies.adapters:
        policies.set_reference(load_model(folders[model], recipe.settings))
    engine, chat = LocalEngine(policies, 4, copy=sharded), policies.first.chat
    frozen = [policies.reference_network]
    if teacher := recipe.settings.distill.model:
        policies.teacher = load_teacher(folders[teacher], chat, recipe.settings, ["default"])
        with policies.teacher.network("default") as network:
            frozen.append(network)
    for network in filter(None, (policies.first, *frozen)) if sharded else ():
        shard(network)

    groups = kit.rollouts(chat, rewards)
    for sample in groups[0].samples if chat.sees_images else ():
        sample.prompt = chat.prompt([user(kit.noise(0), "?")])
    groups = groups if world.size() == 1 else (groups[:3], groups[3:])[world.rank()]
    for group in groups:
        recipe.method.credit(group)
    updater, samples = Updater(policies, recipe.settings), [s for group in groups for s in group.samples]
    updater.prescore(samples)
    optimizer = torch.optim.SGD(policies.parameters("default"), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        updater.backward(samples, recipe.method.loss(Step()), Tally())
        optimizer.step()
    parts = [p.grad.full_tensor() if sharded else p.grad for p in policies.parameters("default")]
    with engine.session():
        for _ in range(1 + 2 * (world.size() - 1 - world.rank())):  # Processes sample at their own pace.
            (drawn,) = engine.generate([Request(chat.prompt([user("The")]), 0)], Sampling(4), "default")
    return torch.cat([part.flatten() for part in parts]), torch.tensor(drawn.logprobs)


def reference_first(folder):
    """The gradient's norm when FSDP's very first pass, in bfloat16, has the adapters switched off."""
    recipe = kit.make_recipe("expo", variant="grpo", lora_rank=2, kl_weight=0.1, dtype="bfloat16")
    policies = kit.load_policies(folder, recipe.settings)
    shard(policies.first)
    groups = kit.rollouts(policies.first.chat)
    for group in groups:
        recipe.method.credit(group)
    samples = [sample for group in groups for sample in group.samples]
    return Updater(policies, recipe.settings).backward(samples, recipe.method.loss(Step()), Tally())[1]


if __name__ == "__main__":
    world.start()
    folders = dict(argument.split("=") for argument in sys.argv[2:])
    results = {(case, sharded): run(case, folders, sharded) for case in CASES for sharded in (False, True)}
    results["timeout"] = torch.distributed.group.WORLD._get_backend(
        torch.device("cpu")
    ).options._timeout.total_seconds()
    results["shares"] = world.split_work(range(5), lambda items: [(item, world.rank()) for item in items])
    results["uneven"] = world.split_work(range(5), lambda items: [item for item in items if item != 1])
    results["reference first"] = reference_first(folders["llama"])
    torch.save(results, f"{sys.argv[1]}/{world.rank()}.pt")
