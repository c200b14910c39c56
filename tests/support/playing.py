"""Episodes with a scripted model, and chat templates with and without tools."""

import json

import kit
from families import build_tokenizer
from grpo_recipes.common.commands.keywords import plain
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from trl import chat_template_utils

SUM = Question(id="1", question="Add 2 and 3.", answer="5")


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def qwen_tokenizer(template="qwen3"):
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    tokenizer.chat_template = getattr(chat_template_utils, f"{template}_chat_template")
    return tokenizer


def qwen_chat(template="qwen3"):
    return Chat(qwen_tokenizer(template))


def recipe_with(method="grpo", variant=None, **settings):
    """Functions and classes may be given as they are."""
    recipe = kit.make_recipe(method, variant=variant, **plain({"group_size": 2, "checker": "math"} | settings, []))
    recipe.check_all("train")
    return recipe


def in_turn(*replies):
    """A sampler that gives each episode these replies, one for each time that it is asked."""

    def reply(prompt, policy):
        return replies[min(len(replies), prompt.count("<|assistant|>") + prompt.count("<|im_start|>assistant")) - 1]

    return reply


def roll(recipe, reply, problems=(SUM,), chat=None):
    """The groups of one rollout, what it logged, and the sampler."""
    sampler, step = kit.scripted(reply, chat), Step()
    step.upcoming = lambda count: list(problems)
    return recipe.roll_out(list(problems), sampler, step), step.tally.result(), sampler


def pieces(sample, chat):
    """The text that carries a loss, and the text that was put between."""
    pairs = list(zip(sample.ids, sample.mask, strict=True))
    return [
        chat.decode([token for token, generated in pairs if generated == kind], control=True) for kind in (True, False)
    ]
