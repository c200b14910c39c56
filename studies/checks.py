"""Before ExPO's and SPINE's studies: can a model explain an answer, and does its vote beat greedy decoding?"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import grpo_recipes
from grpo_recipes.common.grading.checkers import MathChecker
from grpo_recipes.common.settings.fields import fill
from grpo_recipes.common.system.files import digest, read_jsonl
from grpo_recipes.recipes.expo.explanations import MENTIONS_HINT

from . import word_problems
from .study import Json

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m")
HINT = word_problems.SETTINGS["prompt"] + " It equals {answer}."
SAMPLING = {"temperature": 0.7, "votes": 8}
LEAST_EXPLAINED = 0.2


def passes(answer: str, text: str, truncated: bool) -> bool:
    """ExPO's filter: the explanation is whole, does not mention the hint, and has an equation that gives the answer."""
    return not truncated and not MENTIONS_HINT.search(text) and MathChecker("any").derives(answer, text)


def check(model: str, rows: list[Json], out: Path) -> Json:
    """Replies are kept in `out`, so that repeating the command samples nothing again."""
    shared: Json = word_problems.SETTINGS | {"dtype": "bfloat16"}
    stem = out / f"{Path(model).name}-{digest(model, shared, rows, HINT, SAMPLING)[:8]}"
    explained, voted = Path(f"{stem}-explanations.jsonl"), Path(f"{stem}-votes.jsonl")
    if not explained.exists():
        hinted = [{"question": fill(HINT, **row)} for row in rows]
        sampled: Json = {"prompt": "{question}", "eval": {"temperature": SAMPLING["temperature"]}}
        grpo_recipes.predict("grpo", data=hinted, out=explained, model=model, **shared | sampled)
    voting: Json = shared | {
        "eval_votes": SAMPLING["votes"],
        "temperature": SAMPLING["temperature"],
        "limit": len(rows),
    }
    if not voted.exists():
        grpo_recipes.evaluate("spine", data=rows, out=voted, model=model, **voting)
    metrics = grpo_recipes.evaluate("spine", data=rows, predictions=voted, **voting)["metrics"]
    replies = zip(rows, read_jsonl(explained), strict=True)
    return {
        "explained": fmean(passes(row["answer"], line["outputs"][0], line["truncated"][0]) for row, line in replies),
        "greedy": metrics["pass@1"]["value"],
        "cut_off": metrics["truncation_rate"]["value"],
        "vote": metrics["majority_vote"]["value"],
    }


def run(folder: Path | None, out: Path, models: Sequence[str] = MODELS) -> Json:
    """What the result file holds. Only validation rows are read."""
    rows = word_problems.two_steps(folder).validation
    found = {model: check(model, rows, out) for model in models}
    return {"rows": len(rows), "least_explained": LEAST_EXPLAINED, **SAMPLING, "models": found}
