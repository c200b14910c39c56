"""A recipe outside the package: plain GRPO with other credit. Run this file, or name its class:

grpo-recipes train examples/recipe.py:Brief --set length_weight=0.3
"""

import sys

import grpo_recipes
import numpy as np
from grpo_recipes.common import credit
from grpo_recipes.common.grpo import GRPO, QuestionSettings
from grpo_recipes.common.samples import Group


class BriefSettings(QuestionSettings):
    length_weight: float = 0.2
    """What the group's longest correct answer loses."""


class Brief(GRPO):
    """Among a group's correct answers, the shorter ones get more credit."""

    settings_type = BriefSettings
    settings: BriefSettings

    def credit(self, group: Group) -> None:
        lengths = np.array([sample.length for sample in group.members])
        rewards = np.array([sample.reward or 0 for sample in group.members])
        shaped = rewards * (1 - self.settings.length_weight * lengths / lengths.max())
        for sample, advantage in zip(group.members, credit.standard(shaped), strict=True):
            sample.advantages = np.full(sample.length, advantage)


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    run = grpo_recipes.train(Brief, model=model, steps=3, eval={"limit": 16})
    print(run.evaluation("after")["method"], run.evaluation("after")["metrics"]["accuracy"])
