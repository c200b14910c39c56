"""Rewards in TRL's form. Run this file, or name its functions:

grpo-recipes train grpo --data examples/tickets.csv --reward examples/reward.py:brevity
"""

import sys
from pathlib import Path


def brevity(completions: list[str], **columns: object) -> list[float]:
    """Minus the reply's length, in hundreds of characters."""
    return [-len(text) / 100 for text in completions]


async def within_limit(completions: list[str], max_words: list[str], **columns: object) -> list[float]:
    """`max_words` is a column of the file. A reward may be `async`, to call a service."""
    return [float(len(text.split()) <= int(limit)) for text, limit in zip(completions, max_words, strict=True)]


if __name__ == "__main__":
    import grpo_recipes

    run = grpo_recipes.train(
        "grpo",
        model=sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct",
        data=str(Path(__file__).with_name("tickets.csv")),
        reward=[brevity, within_limit],
        reward_weights=[1, 0.2],
        steps=3,
    )
    print(run.evaluation("after")["metrics"]["mean_reward"])
