"""Each recipe's `demo` preset, as `grpo-recipes train METHOD` runs it."""

from pathlib import Path

import grpo_recipes
from grpo_recipes.common.runs.folder import RunFolder

from .study import Json

SEEDS = {"expo": [0], "spine": [0, 1, 2], "brrm": [0], "convrec": [0, 1, 2], "trimpi": [0], "atgrpo": [0]}


def one(method: str, seed: int, out: Path, preset: str) -> Json:
    trained = grpo_recipes.train(method, preset=preset, seed=seed, out=out / f"{method}-{seed}", resume=True)
    before, after, record = trained.evaluation("before"), trained.evaluation(), RunFolder(trained.path).record()
    start, score = (found["metrics"][after["headline"]]["value"] for found in (before, after))
    scores = {"metric": after["headline"], "start": start, "score": score}
    return scores | {key: record[key] for key in ("method", "seed", "eval_rows", "seconds", "hardware", "versions")}


def run(out: Path, preset: str = "demo") -> Json:
    """What the result file holds."""
    return {"runs": [one(method, seed, out, preset) for method, seeds in SEEDS.items() for seed in seeds]}
