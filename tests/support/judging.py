"""BR-RM's tests: one pair, well-formed turns, and scripted rollouts."""

import itertools

import kit
from grpo_recipes.common.scoring import tiny_model as tiny
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.recipes.brrm.data import Comparison

PAIR = Comparison(id="1", prompt="What is 2 + 2?", responses=["five", "four"], preferred=[2])
BRANCH = "<criteria>calculation, Logic</criteria>\n<notes1>the sum</notes1>\n<notes2>nothing</notes2>"
CHECKS = "<check1>wrong</check1>\n<check2>right</check2>\n"
# Like Qwen3's, this template drops the thinking of earlier turns.
THINKING = tiny.TEMPLATE.replace("{{ message.content }}", "{{ message.content.split('</think>')[-1] }}")
PREFILLED = THINKING.replace("<|assistant|>{% endif %}", "<|assistant|><think>\n{% endif %}")


def verdict(value):
    return f"<verdict>\n\\boxed{{{value}}}\n</verdict>"


def recipe(variant=None, **settings):
    """The `gpu` preset has the default prompts and markers."""
    return kit.make_recipe("brrm", "gpu", variant, **{"group_size": 4, "both_orders": False} | settings)


def chat_with(template):
    tokenizer = kit.build_tokenizer()
    tokenizer.chat_template = template
    return Chat(tokenizer)


def is_second_turn(prompt):
    return prompt.count("<|user|>") == 2


def group_for(brrm, first_turns, second_turns, **options):
    """The group in which PAIR stands in its own order, so that 2 is right."""
    first, second = itertools.cycle(first_turns), itertools.cycle(second_turns)
    sampler = kit.scripted(lambda prompt, _: next(second if is_second_turn(prompt) else first), **options)
    brrm.settings.both_orders = True
    (group,) = [g for g in brrm.rollout([PAIR], sampler, Step()) if g.info["right verdict"] == 2]
    return group, sampler
