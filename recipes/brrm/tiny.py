"""The tiny task: a response is one word for each of four criteria, and one word of the pair is a fault.

The warm-up imitates a judge that checks one criterion flawlessly, but picks it at random and guesses when
it finds nothing. What is left for RL is the branching: picking the criterion that decides the pair.
"""

import random
from typing import Any

from ...common.samples import Conversation
from ...common.seeds import derive, rng
from .config import BrrmSettings, Procedure
from .protocol import Case, demonstration

SIZES = {"faults/train": 4000, "faults/validation": 1000, "faults/test": 1000}
TOPICS = ("tides", "taxes", "bread", "chess", "bees", "sleep")
WORDS = {
    "facts": (("true", "exact", "cited", "proven"), ("false", "invented")),
    "logic": (("sound", "valid", "careful", "coherent"), ("circular", "hasty")),
    "tone": (("polite", "warm", "calm", "kind"), ("rude", "smug")),
    "clarity": (("plain", "crisp", "tidy", "lucid"), ("vague", "garbled")),
}
"""Each criterion's good words, and its faults."""
_MIX: tuple[Procedure, ...] = (*("two_turns", "direct") * 3, "branch_only", "no_branching", "one_turn")


def _pair(draw: random.Random, split: str) -> dict[str, Any]:
    """Each two responses belong to one split. The warm-up draws from the training split."""
    while True:
        faulty = draw.choice(list(WORDS))
        chosen = " ".join(draw.choice(good) for good, _ in WORDS.values())
        rejected = " ".join(draw.choice(words[name == faulty]) for name, words in WORDS.items())
        if ("train", "train", "validation", "test")[derive(chosen, rejected) % 4] == split:
            return {"prompt": draw.choice(TOPICS), "chosen": chosen, "rejected": rejected, "subset": faulty}


def rows(name: str) -> list[dict[str, Any]] | None:
    if name not in SIZES:
        return None
    draw = rng(name)
    return [_pair(draw, name.partition("/")[2]) for _ in range(SIZES[name])]


def warm_up_conversation(number: int, settings: BrrmSettings) -> Conversation:
    """Every procedure is shown, by the same judge, so that all variants start from one model."""
    draw, procedure = rng("faults warm-up", number), _MIX[number % len(_MIX)]
    pair, label, criterion = _pair(draw, "train"), draw.randint(1, 2), draw.choice(list(WORDS))
    found = criterion == pair["subset"]
    bodies = {"criteria": criterion, "verdict": f"\\boxed{{{label if found else draw.randint(1, 2)}}}"}
    for side in (1, 2):
        finding = f"{criterion}:{'fault' if found and side != label else 'fine'}"
        bodies[f"notes_{side}"] = finding if procedure == "branch_only" else f"{criterion}?"
        bodies[f"check_{side}"] = finding
    responses = [pair["chosen"], pair["rejected"]][:: 1 if label == 1 else -1]
    own = settings.model_copy(update={"procedure": procedure})
    return demonstration(Case(pair["prompt"], *responses), bodies, own, between=" ")
