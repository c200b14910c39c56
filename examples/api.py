"""Teach a model to be brief, from Python: python examples/api.py [MODEL]"""

import sys

import grpo_recipes

THINGS = ["rain", "a bicycle", "an atom", "bread", "a river", "chess", "a violin", "the Moon", "a tax", "sleep"]
ASKS = ["What is {}?", "Describe {}.", "Tell me about {}.", "Explain {} to a child."]


def brevity(completions: list[str], **columns: object) -> list[float]:
    return [-len(text) / 100 for text in completions]


run = grpo_recipes.train(
    "grpo",
    data=[{"prompt": ask.format(thing)} for thing in THINGS for ask in ASKS],
    reward=brevity,
    model=sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps=10,
    problems=4,
    max_new_tokens=40,
)
for when in ("before", "after"):
    print(when, run.evaluation(when)["metrics"]["mean_reward"]["value"])
print(grpo_recipes.load(run.path).predict([{"prompt": "What is a volcano?"}])[0]["outputs"][0])
