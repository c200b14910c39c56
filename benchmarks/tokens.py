"""One RL step of each recipe: its seconds, and the ratio of tokens forwarded to distinct tokens.

The count uses nothing of the token tree: a hook on the decoder, and a plain trie over what was sampled and trained.
`python -m benchmarks.tokens [METHOD ...]` prints it.
"""

import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from grpo_recipes import recipes
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.method import Method
from grpo_recipes.common.recipe import Recipe
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.resolving.yamltext import merge
from grpo_recipes.common.samples import Group, Prompt
from grpo_recipes.common.sampling.engines.choosing import open_engine
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.scoring import tiny_model as tiny
from grpo_recipes.common.stages import TinyModel
from grpo_recipes.common.task import Step
from grpo_recipes.common.training.loop import Loop
from grpo_recipes.common.weights.loading import load_chat

from .clock import Clock
from .ours import train

LIMIT = 1.15
TURN = 40
"""The mean length of a turn that is never cut off."""
COMMON = {
    "steps": 1,
    "problems": 4,
    "max_new_tokens": 2 * TURN,
    "engine": "local",
    "eval_data": [],
    "kl_weight": 0,  # The reference is another model, with tokens of its own.
    "trl": {"gradient_checkpointing": False},
}
OFFLINE: dict[str, dict[str, Any]] = {
    "atgrpo": {"instances": {"train": 4}},
    "brrm": {"data": "builtin:spoiled-answers/train"},
    "convrec": {"data": "builtin:films/train", "catalog": "builtin:films"},
    "expo": {"data": "builtin:word-problems/train", "truncated_explanations": "trim"},
    "spine": {"data": "builtin:word-problems/test"},
    "trimpi": {"clevr": {"drawn_train": 4}},
}
"""What each `gpu` preset needs to run with no download."""
Route = tuple[str, Prompt, Sequence[int]]
"""A policy, a prompt, and the tokens that follow it."""


def distinct_tokens(routes: Iterable[Route], image_token: int | None = None) -> int:
    """The nodes of a trie over the routes. A route's last token is left out, because nothing reads it."""
    root: dict[Any, Any] = {}
    count = 0
    for policy, prompt, ids in routes:
        pictures = iter(
            np.repeat(range(len(prompt.pictures)), prompt.ids.count(image_token) // (len(prompt.pictures) or 1))
        )
        keys = [prompt.pictures[next(pictures)].key if token == image_token else token for token in prompt.ids]
        node = root.setdefault(policy, {})
        for key in [*keys, *ids][:-1]:
            count += key not in node
            node = node.setdefault(key, {})
    return count


def _small_model(recipe: Recipe, problems: list[Any], folder: Path, hidden: int, layers: int) -> str:
    """Random weights, and a tokenizer that has about one token for each word of the prompts."""
    messages = [m for problem in problems for context in recipe.all_contexts(problem, "train") for m in context]
    sees = any(not isinstance(part, str) for message in messages for part in message.parts)
    spec = TinyModel(lambda _: [], 0, hidden=hidden, layers=layers, vocabulary=2000, image_size=64 * sees)
    processor = tiny.build_processor([message.text for message in messages], spec)
    torch.manual_seed(0)
    for part in (processor, tiny.build_model(processor, spec)):
        part.save_pretrained(folder)
    return str(folder)


class _Untied(Method):
    """Gives alternating advantages, since a random model earns no reward and would leave nothing to train."""

    def credit(self, group: Group) -> None:
        super().credit(group)
        for number, sample in enumerate(group.members):
            sample.advantages = np.full(sample.length, (-1.0) ** number)


def count_step(method: str, folder: str, hidden: int = 128, layers: int = 4) -> dict[str, Any]:
    model = Path(folder) / f"{method}-model"
    recipe = resolve(recipes.find(method), Choice("gpu", flags=merge(COMMON, OFFLINE[method] | {"model": str(model)})))
    settings = recipe.settings
    problems = load(recipe, settings.data, "train")[: settings.problems]
    chat = load_chat(_small_model(recipe, problems, model, hidden, layers), settings)
    policies = Policies.load(str(model), chat, settings, recipe.method.policies(), training=True)
    chat.stop_ids = {*chat.stop_ids, *range(TURN, len(chat.tokenizer), TURN)}
    recipe.add(_Untied)

    sampled: list[Route] = []
    engine, forwarded = open_engine(policies, recipe.workload()), []
    generate = engine.generate

    def recorded(requests: Any, sampling: Any, policy: str) -> Any:
        completions = generate(requests, sampling, policy)
        sampled.extend((policy, r.prompt, list(c.ids)) for r, c in zip(requests, completions, strict=True))
        return completions

    engine.generate = recorded  # type: ignore[method-assign]
    for network in policies.distinct:
        network.decoder.register_forward_hook(lambda _, __, output: forwarded.append(output[0].shape[:-1].numel()))
    loop, clock = Loop(recipe, problems, policies, engine), Clock()
    train(loop, clock, folder)

    terms = [term for term in recipe.method.loss(Step()) if term.weight]
    samples = (sample for group in loop.groups for sample in group.samples)
    trained = [(s.policy, s.prompt, s.ids) for s in samples if any(term.share(s)[0].any() for term in terms)]
    image = getattr(policies.first.base.config, "image_token_id", None)
    needed = {"distinct_sampled": distinct_tokens(sampled, image), "distinct_trained": distinct_tokens(trained, image)}
    ratio = round(sum(forwarded) / sum(needed.values()), 3)
    return {"seconds": round(clock.steps[0]["step"], 2), "forwarded": sum(forwarded), **needed, "ratio": ratio}


def count_steps(folder: str, methods: Sequence[str] = tuple(OFFLINE)) -> Iterator[dict[str, Any]]:
    for method in methods:
        yield {method: count_step(method, folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for counted in count_steps(scratch, sys.argv[1:] or tuple(OFFLINE)):
            print(counted)
