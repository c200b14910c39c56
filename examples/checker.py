"""A checker of your own. Run this file, or name its class:

grpo-recipes train expo --data examples/tickets.csv --set checker=examples/checker.py:Hashtag
"""

import re
import sys
from pathlib import Path


class Hashtag:
    """The answer is the reply's last hashtag."""

    instruction = "Which team should handle this? End with #billing, #shipping or #account."
    template = "\n#{answer}"

    def extract(self, text: str) -> str | None:
        tags = re.findall(r"#(\w+)", text)
        return tags[-1] if tags else None

    def equal(self, gold: str, answer: str) -> bool:
        return gold.casefold() == answer.casefold()


if __name__ == "__main__":
    import grpo_recipes

    run = grpo_recipes.train(
        "expo",
        model=sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct",
        data=str(Path(__file__).with_name("tickets.csv")),
        checker=Hashtag(),
        targets="answer",
        max_new_tokens=12,
        steps=3,
    )
    print(run.evaluation("after")["metrics"]["pass@1"])
