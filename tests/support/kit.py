"""Small random models, scripted samplers, and other helpers for tests."""

import json
from pathlib import Path

import numpy as np
import torch
from families import ARCHITECTURES as ARCHITECTURES
from families import build, build_tokenizer
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.samples import Group, Picture, Sample, user
from grpo_recipes.common.sampling.generation import Completion, Engine, Sampler, Sampling
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.sampling.probe import enable_sharing
from grpo_recipes.common.scoring.network import Network
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.training.update import Updater
from grpo_recipes.common.weights.loading import load_chat, lora_config
from peft import get_peft_model
from PIL import Image
from safetensors.torch import load_file


def model_folder(root, name):
    folder = root / name
    if not folder.exists():
        for part in build(name):
            part.save_pretrained(folder)
    return str(folder)


def noise(seed, size=(40, 40)):
    pixels = np.random.default_rng(seed).integers(0, 255, (*size[::-1], 3), dtype=np.uint8)
    return Picture(f"noise-{seed}-{size}", lambda: Image.fromarray(pixels))


def make_recipe(method, preset="tiny", variant=None, **settings):
    return resolve(CATALOG.select(method, choice := Choice(preset, variant, flags=settings)), choice)


def load_policies(folder, settings=None, wanted=None):
    settings = settings or Settings()
    return Policies.load(folder, load_chat(folder, settings), settings, wanted or {"default": True}, training=True)


def shake_adapters(policies):
    """LoRA starts as the identity, which hides half of its gradient."""
    torch.manual_seed(1)
    for name, parameter in policies.first.module.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)


class Scripted(Engine):
    """Answers with `reply(prompt_text, policy)`: a string, or the strings of an iterator in turn."""

    def __init__(self, chat, reply):
        self.chat, self.reply, self.requests = chat, reply, []

    def generate(self, requests, sampling, policy):
        self.requests += requests
        completions = []
        for request in requests:
            prompt = self.chat.decode(request.prompt.ids, control=True)
            text = self.reply(prompt, policy) if callable(self.reply) else next(self.reply)
            stops = [text.index(stop) + len(stop) for stop in sampling.stop if stop in text]
            ids = self.chat.encode(text[: min(stops)]) if stops else [*self.chat.encode(text), self.chat.end_id]
            kept = ids[: sampling.max_new_tokens]
            completions.append(Completion(kept, [-1.0] * len(kept), len(kept) < len(ids)))
        return completions


def scripted(reply, chat=None, max_new_tokens=1000):
    """A sampler with no model behind it."""
    chat = chat or Chat(build_tokenizer())
    return Sampler(Scripted(chat, reply), chat, Sampling(max_new_tokens))


def gradient(policies):
    """Every trained weight's gradient as one vector, which is then cleared."""
    parameters = [p for name in policies.trained for p in policies.parameters(name)]
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    for parameter in parameters:
        parameter.grad = None
    return flat


def recipe_gradient(recipe, policies, groups):
    """The loss and unclipped gradient that the recipe's credit and loss give on these groups."""
    settings = recipe.settings.model_copy(deep=True)
    settings.trl.max_grad_norm = 0
    updater, samples = Updater(policies, settings), [s for group in groups for s in group.samples]
    updater.prescore([s for s in samples if s.prescore or settings.steps_per_rollout > 1], entropy=True)
    for group in groups:
        recipe.method.credit(group)
    loss, _ = updater.backward(samples, recipe.method.loss(Step()), Tally())
    return loss, gradient(policies)


def stock_gradient(folder, groups, scratch, **config):
    """The loss and gradient of stock `GRPOTrainer` on the same rollouts. Groups must be equally large."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    members = [sample for group in groups for sample in group.members]
    shift = config.pop("shift", None)
    rollouts = {
        "prompt_ids": [list(sample.prompt.ids) for sample in members],
        "completion_ids": [sample.ids for sample in members],
        "env_mask": [[int(generated) for generated in sample.mask] for sample in members],
        "logprobs": None,
    }
    arguments = GRPOConfig(
        str(scratch),
        **{"loss_type": "dapo", "use_bias_correction_kl": False, "gradient_checkpointing": False} | config,
        per_device_train_batch_size=len(members),
        num_generations=len(groups[0].members),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
    )
    trainer = GRPOTrainer(
        folder,
        reward_funcs=lambda **_: [sample.reward for sample in members],
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": ["a"] * len(groups)}),
        rollout_func=lambda *_: dict(rollouts),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "a"} for _ in members])
    if shift:
        shift(trainer.model)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    return loss.item(), torch.cat([p.grad.flatten() for p in trainer.model.parameters()])


def assert_close(actual, expected, tolerance=1e-4):
    """Equal in relative norm, and not trivially so."""
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def weights(folder):
    files = sorted(Path(folder).rglob("*.safetensors"))
    assert files
    return {f"{file.relative_to(folder)}:{name}": value for file in files for name, value in load_file(file).items()}


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def sets(**settings):
    """`--set` flags. Two underscores in a name stand for a dot."""
    return [word for name, value in settings.items() for word in ("--set", f"{name.replace('__', '.')}={value}")]


def rollouts(chat, rewards=((1, 0, 0, 1), (0, 0, 0, 0), (0.5, 0, 1, 0)), temperature=1.0):
    """Fixed groups of finished samples with unequal lengths."""
    draw, groups = np.random.default_rng(0), []
    for number, group_rewards in enumerate(rewards):
        prompt = chat.prompt([user("The sum " * (number + 1))])
        drawn = [[*draw.integers(10, 280, draw.integers(1, 9)).tolist(), chat.end_id] for _ in group_rewards]
        samples = [
            Sample(prompt, ids, [True] * len(ids), reward=float(reward), temperature=temperature)
            for ids, reward in zip(drawn, group_rewards, strict=True)
        ]
        groups.append(Group(str(number), samples))
    return groups


def small_config(method):
    """A configuration that runs all of a recipe's stages in seconds, and the kind of model that it needs."""
    path = Path(__file__).parents[1] / "recipes" / method / "small.yaml"
    return path, path.read_text().splitlines()[0].removeprefix("# model:").strip()


def network_of(name, lora=False, device="cpu", bfloat16=False, **changes):
    processor, model = build(name, **changes)
    torch.manual_seed(0)  # `build` is cached, so it leaves the generator where an earlier test did.
    if lora:
        model = get_peft_model(model, lora_config(model, 4, None))
        for path, parameter in model.named_parameters():
            if "lora_B" in path:
                parameter.data.normal_(std=0.1)
    network = Network(model.to(device), Chat(processor), bfloat16)
    enable_sharing(network)
    return network


def prompts_for(chat):
    messages = [user("What is the sum?"), user("Give the final result, step by step, of the numbers.")]
    if chat.sees_images:
        messages += [user(noise(0), "This?"), user("And", noise(1, (120, 60)), "or", noise(0), "?")]
    return [chat.prompt([message]) for message in messages]


def pack_for(chat):
    draw, pack = np.random.default_rng(0), []
    for prompt in prompts_for(chat):
        for length in (1, 4, 9):
            mask = [not 3 <= i < 6 for i in range(length)]
            pack.append(Sample(prompt, draw.integers(10, 280, length).tolist(), mask, temperature=0.7))
    return pack


def numbers(network, packs):
    scored = [score(network, pack, entropy=True) for pack in packs]
    logprobs, entropy = torch.cat([s.logprobs for s in scored]), torch.cat([s.entropy for s in scored])
    (logprobs @ torch.linspace(-1, 2, len(logprobs)).to(logprobs) + entropy.sum()).backward()
    gradient = torch.cat([p.grad.flatten() for p in network.module.parameters() if p.grad is not None])
    network.module.zero_grad()
    return logprobs.detach(), entropy.detach(), gradient
