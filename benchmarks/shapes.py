"""The work that both trainers are given."""

import random
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from grpo_recipes.common.settings import Settings
from PIL import Image

WORDS = "the a one two red blue box cat tree road water light small large runs finds takes gives near under".split()  # noqa: SIM905
SLIDING, RECURRENT = "random/gemma3", "random/qwen3.5"
"""Models that `weights.py` builds."""
GRANITE = "ibm-granite/granite-4.0-350m"
LORA_RANK = 16


@dataclass(frozen=True)
class Shape:
    model: str
    prompt_tokens: int
    """With an image or a system message, this counts only the problem's text."""
    completion_tokens: int
    """The tokens generated in each turn."""
    problems: int = 2
    group_size: int = 8
    tied: bool = False
    """Every second group has equal rewards."""
    image: bool = False
    system_tokens: int = 0
    """A system message that all problems have in common."""
    turns: int = 1
    result_tokens: int = 0
    """The tokens of the tool result between two turns."""
    dtype: Literal["auto", "bfloat16"] = "auto"
    stock_rows: tuple[int, ...] = (2, 8)
    """Stock's rows per forward pass. The best differs between machines, so each is timed and the fastest counts."""
    pack_tokens: int = 2048
    lora_rank: int = 0

    @property
    def samples(self) -> int:
        return self.problems * self.group_size

    @property
    def written(self) -> int:
        """The tokens of an episode that follow its prompt."""
        return self.turns * self.completion_tokens + (self.turns - 1) * self.result_tokens

    def token_ratio(self, prompt_tokens: int) -> float:
        """The ratio of the tokens in stock's rows to the distinct tokens, given the length of a whole prompt."""
        prompts = self.system_tokens + self.problems * (prompt_tokens - self.system_tokens)
        return self.samples * (prompt_tokens + self.written) / (prompts + self.samples * self.written)

    def settings(self, steps: int, train_vision: bool) -> Settings:
        return Settings(
            model=self.model,
            steps=steps,
            problems=self.problems,
            group_size=self.group_size,
            max_new_tokens=self.completion_tokens,
            max_prompt_tokens=self.system_tokens + self.prompt_tokens + self.written - self.completion_tokens + 128,
            image_size=512,
            train_vision=train_vision,
            pack_tokens=self.pack_tokens,
            dtype=self.dtype,
            lora_rank=self.lora_rank,
        )

    def reduced(self) -> "Shape":
        """The work of a warm-up."""
        return Shape(self.model, 48, 2, problems=1, group_size=2)


def shapes(gpu: bool, model: str | None = None, vision_model: str | None = None) -> dict[str, Shape]:
    if gpu:
        short = Shape(model or "Qwen/Qwen2.5-1.5B-Instruct", 256, 512, problems=8, stock_rows=(16,), pack_tokens=8192)
        long = replace(short, prompt_tokens=2048, completion_tokens=128, stock_rows=(4,))
    else:
        short = Shape(model or "HuggingFaceTB/SmolLM2-135M-Instruct", 107, 64)
        long = replace(short, prompt_tokens=538, completion_tokens=16, stock_rows=(2, 4))
    vision_model = vision_model or "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = replace(long, model=vision_model, prompt_tokens=24, image=True, stock_rows=(64 if gpu else 2,))
    rulebook = replace(long, system_tokens=500, prompt_tokens=30, completion_tokens=8, problems=4, group_size=4)
    reasoning = replace(short, prompt_tokens=128, completion_tokens=384, problems=8 if gpu else 1)
    agent = replace(long, system_tokens=300, prompt_tokens=30, completion_tokens=24, turns=4, result_tokens=40)
    reasoning = reasoning if gpu else replace(reasoning, stock_rows=long.stock_rows)
    return {
        "short": short,
        "short-lora": replace(short, lora_rank=LORA_RANK),
        "long": long,
        "tied": replace(short, tied=True),
        "image": image,
        "rulebook": rulebook,
        "reasoning": reasoning,
        "reasoning-lora": replace(reasoning, lora_rank=LORA_RANK),
        "agent": agent,
        "agent-granite": replace(agent, model=GRANITE),
        "sliding": replace(long, model=SLIDING, problems=1),
        "recurrent": replace(long, model=RECURRENT, problems=1),
    }


def text_of(number: int, tokens: int) -> str:
    """Distinct text for each problem. Each word is one token."""
    return " ".join(random.Random(number).choices(WORDS, k=tokens))


def result_of(shape: Shape, tokenizer: Any, row: int, turn: int) -> list[int]:
    """A tool result, different for each episode and turn."""
    text = text_of(2**20 + row * shape.turns + turn, shape.result_tokens)
    return tokenizer(text, add_special_tokens=False)["input_ids"][: shape.result_tokens]


def image_of(number: int) -> Image.Image:
    """A new image for each problem, so that no step profits from an earlier one."""
    return Image.fromarray(np.random.default_rng(number).integers(0, 255, (512, 512, 3), dtype=np.uint8))


def words_for(shape: Shape, tokenizer: Any) -> int:
    """How many words make a prompt of the shape's length, once the chat template is around them."""
    if shape.image or shape.system_tokens:
        return shape.prompt_tokens
    message = [{"role": "user", "content": text_of(0, 10)}]
    rendered = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True)
    return shape.prompt_tokens - len(tokenizer(rendered, add_special_tokens=False)["input_ids"]) + 10


def messages_of(shape: Shape, number: int, words: int) -> list[dict[str, str]]:
    system = [{"role": "system", "content": text_of(2**31, shape.system_tokens)}] if shape.system_tokens else []
    return [*system, {"role": "user", "content": text_of(number, words)}]


def reward_of(shape: Shape, position: int) -> float:
    """The reward of a step's n-th sample."""
    group, member = divmod(position, shape.group_size)
    return 0.0 if shape.tied and group % 2 else float(member % 2)
