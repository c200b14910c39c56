"""The tiny task: a response is one word for each of four criteria, and one word of the pair is a fault.

The warm-up imitates a judge that checks one criterion flawlessly, but picks it by habit and guesses when
it finds nothing. What is left for RL is the branching: picking the criterion that decides the pair.
"""

import random
from collections.abc import Collection
from string import ascii_lowercase
from typing import Any

from ....common.samples import Conversation
from ....common.system.seeds import derive, rng
from ..config import BrrmSettings, Procedure
from ..protocol import Case, demonstration, templated_trace

SIZES = {"faults/train": 1000, "faults/validation": 1000, "faults/test": 1000}
TOPICS = ("tides", "taxes", "bread", "chess", "bees", "sleep")
WORDS = {
    "facts": (("true", "exact", "cited", "proven"), ("false", "invented")),
    "logic": (("sound", "valid", "careful", "coherent"), ("circular", "hasty")),
    "tone": (("polite", "warm", "calm", "kind"), ("rude", "smug")),
    "clarity": (("plain", "crisp", "tidy", "lucid"), ("vague", "garbled")),
}
"""Each criterion's good words, and its faults."""
_HABIT = (0.34, 0.22, 0.22, 0.22)
"""Uneven, so that greedy decoding follows the habit and not some faint trace of the fault."""
_MIX: tuple[Procedure, ...] = (*("two_turns", "direct") * 3, "branch_only", "no_branching", "one_turn")


def _response(draw: random.Random, faults: Collection[str]) -> str:
    return " ".join(draw.choice(words[name in faults]) for name, words in WORDS.items())


def split_of(responses: list[str]) -> str:
    """A pair of responses always belongs to the same split. The warm-up draws from the training split."""
    return ("train", "train", "validation", "test")[derive(sorted(responses)) % 4]


def _pair(draw: random.Random, split: str) -> dict[str, Any]:
    while True:
        fault = draw.choice(list(WORDS))
        chosen, rejected = _response(draw, []), _response(draw, [fault])
        if split_of([chosen, rejected]) == split:
            return {"prompt": draw.choice(TOPICS), "chosen": chosen, "rejected": rejected, "subset": fault}


def rows(name: str) -> list[dict[str, Any]] | None:
    if name not in SIZES:
        return None
    draw = rng(name)
    return [_pair(draw, name.partition("/")[2]) for _ in range(SIZES[name])]


def warm_up_conversation(number: int, settings: BrrmSettings) -> Conversation:
    """Every procedure is shown, by the same judge, so that all variants start from one model.

    Faults are frequent here, or the model would learn to call everything fine.
    """
    draw, procedure = rng("faults warm-up", number), _MIX[number % len(_MIX)]
    while True:
        faults = [[name for name in WORDS if draw.random() < 0.35] for _ in range(2)]
        responses = [_response(draw, side) for side in faults]
        if split_of(responses) == "train":
            break
    (criterion,) = draw.choices(list(WORDS), _HABIT)
    found = [criterion in side for side in faults]
    verdict = draw.randint(1, 2) if found[0] == found[1] else 1 + found[0]
    bodies = {"criteria": criterion, "verdict": f"\\boxed{{{verdict}}}"}
    for side, faulty in enumerate(found, 1):
        bodies[f"check_{side}"] = finding = f"{criterion}:{'fault' if faulty else 'fine'}"
        bodies[f"notes_{side}"] = finding if procedure == "branch_only" else f"{criterion}?"
    variant = settings.model_copy(update={"procedure": procedure})
    return demonstration(Case(draw.choice(TOPICS), *responses), bodies, variant, between=" ")


def format_conversation(number: int, settings: BrrmSettings) -> Conversation:
    """For a user's pairs: the format under their wording, on texts of many lengths, with a random verdict."""
    draw = rng("format warm-up", number)
    texts = (" ".join("".join(draw.sample(ascii_lowercase, 4)) for _ in range(draw.randint(1, 12))) for _ in range(3))
    return templated_trace(Case(*texts), draw, settings.model_copy(update={"procedure": _MIX[number % len(_MIX)]}))
