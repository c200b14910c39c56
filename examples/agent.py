"""An agent of one's own: it drafts, then checks its draft. Any OpenAI client will do. Run this file, or name it:

grpo-recipes train grpo --data questions.csv --agent examples/agent.py:draft_and_check
"""

import sys

import grpo_recipes
from openai import OpenAI


def draft_and_check(row: dict, base_url: str, api_key: str) -> str:
    """Returns the final answer, which the checker scores. It could return a reward instead."""
    client, messages = OpenAI(base_url=base_url, api_key=api_key), []
    for asked in (row["question"], "Check that, and give only the final number."):
        messages.append({"role": "user", "content": asked})
        reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
    return reply.content


if __name__ == "__main__":
    run = grpo_recipes.train(
        "grpo",
        model=sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct",
        agent=draft_and_check,
        data="builtin:word-problems/train",
        answer_format="any",
        max_new_tokens=32,
        steps=2,
        eval={"limit": 8},
    )
    print(run.evaluation("after")["metrics"]["accuracy"])
