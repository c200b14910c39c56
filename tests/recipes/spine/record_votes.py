"""`record_votes.py FOLDER ARGUMENTS…` runs the command line, and each process writes down the groups it made."""

import json
import os
import sys
from pathlib import Path

from grpo_recipes.cli import main
from grpo_recipes.recipes.spine import SPINE

rollout = SPINE.rollout


def recording(recipe, problems, sampler, step):
    groups = rollout(recipe, problems, sampler, step)
    with Path(sys.argv[1], f"votes-{os.environ['RANK']}.jsonl").open("a") as file:
        for group in groups:
            record = {
                "step": step.number,
                "problem": group.problem,
                "majority": group.info["majority"],
                "answers": [sample.info["answer"] for sample in group.samples],
                "rewards": [sample.reward for sample in group.samples],
            }
            print(json.dumps(record), file=file)
    return groups


if __name__ == "__main__":
    SPINE.rollout = recording
    main(sys.argv[2:])
