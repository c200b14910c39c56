"""The tiny task: twelve criteria, of which the request makes two matter. A response is a list of its faults.

The warm-up imitates a judge that checks one criterion flawlessly, and says 1 when the responses tie on it.
Its favourite criterion for each request is a useless one. RL has to bring out those that matter.
"""

import random
from functools import partial
from typing import Any

from ....common.samples import Conversation, assistant, user
from ....common.stages import TinyModel
from ....common.system.seeds import rng
from ..config import BrrmSettings, Procedure
from ..protocol import TURNS, Case, Turn, boxed, demonstration, message, write_blocks
from .tiny import split_of

SIZES = {"rubric/train": 2000, "rubric/validation": 500, "rubric/test": 1000}
FAULTS = {
    "facts": "false",
    "logic": "circular",
    "tone": "rude",
    "clarity": "vague",
    "safety": "risky",
    "sums": "wrong",
    "code": "buggy",
    "scope": "partial",
    "length": "wordy",
    "sources": "uncited",
    "format": "messy",
    "news": "dated",
}
MATTERS = {
    "tides": ("facts", "sums"),
    "taxes": ("sums", "news"),
    "drugs": ("safety", "facts"),
    "grief": ("tone", "clarity"),
    "proofs": ("logic", "clarity"),
    "scripts": ("code", "safety"),
}
"""Each request's two criteria. The other faults never decide, for this request."""
PER_RESPONSE = 4
_MIX: tuple[Procedure, ...] = (
    *("two_turns",) * 4,
    *("direct", "direct", "two_turns", "branch_only", "no_branching", "one_turn"),
)
_GRADED = 6
"""The index in `_MIX` whose verdict is a grade."""
_PICKS = (0.4, 0.3, 0.3)
"""How often the warm-up judge picks its favourite for the request, a criterion that matters, and any one."""
DRILLS = 14_000
"""Drills make up most of the warm-up until this conversation."""
_CHECK = Turn("", ("check_1", "check_2"))


def _response(faults: list[str]) -> str:
    return " ".join(["is", *(word for name, word in FAULTS.items() if name in faults), "too"])


def _pair(draw: random.Random, split: str) -> dict[str, Any]:
    """Both responses have equally many faults. The worse has one or both of those that matter."""
    while True:
        topic = draw.choice(list(MATTERS))
        others = [name for name in FAULTS if name not in MATTERS[topic]]
        deciding = draw.sample(MATTERS[topic], draw.randint(1, 2))
        chosen = _response(draw.sample(others, PER_RESPONSE))
        rejected = _response(deciding + draw.sample(others, PER_RESPONSE - len(deciding)))
        if split_of([chosen, rejected]) == split:
            return {"prompt": topic, "chosen": chosen, "rejected": rejected, "strength": len(deciding)}


def rows(name: str) -> list[dict[str, Any]] | None:
    if name not in SIZES:
        return None
    draw = rng(name)
    return [_pair(draw, name.partition("/")[2]) for _ in range(SIZES[name])]


def _findings(name: str, found: list[bool]) -> dict[str, str]:
    return {f"check_{side}": f"{name} {'fault' if faulty else 'fine'}" for side, faulty in enumerate(found, 1)}


def _drill(case: Case, faults: list[list[str]], draw: random.Random, settings: BrrmSettings) -> Conversation:
    """Many checks of one pair, then a list of one side's faults. A trace's two checks are too few to learn from."""
    checks = [_findings(name, [name in side for side in faults]) for name in draw.sample(list(FAULTS), 6)]
    side = draw.randrange(2)
    listed = [FAULTS[name] for name in draw.sample(faults[side], PER_RESPONSE)]
    reply = [
        *(write_blocks(_CHECK, check, settings.markers, " ") for check in checks),
        ("first", "second")[side],
        *listed,
    ]
    return [user(message(TURNS["direct"][0], case, settings).text, " list"), assistant(" ".join(["", *reply]))]


def warm_up_conversation(number: int, settings: BrrmSettings) -> Conversation:
    """One judge under every procedure, so all variants share one start. Without branching, it names no criterion."""
    draw, place = rng("rubric warm-up", number), number % len(_MIX)
    procedure, graded = _MIX[place], place == _GRADED
    while True:
        faults = [draw.sample(list(FAULTS), PER_RESPONSE) for _ in range(2)]
        responses = list(map(_response, faults))
        if split_of(responses) == "train":
            break
    topic = draw.choice(list(MATTERS))
    if draw.random() < (0.75 if number < DRILLS else 0.1):
        return _drill(Case(topic, *responses), faults, draw, settings)
    habit = rng("rubric habit", topic).choice([name for name in FAULTS if name not in MATTERS[topic]])
    (pool,) = draw.choices([[habit], MATTERS[topic], list(FAULTS)], _PICKS)
    criterion = draw.choice(pool)
    found = [criterion in side for side in faults]
    variant = settings.model_copy(update={"procedure": procedure, "graded": graded})
    verdict = 2 if found == [True, False] else 1
    named = "overall" if procedure in ("direct", "no_branching") else criterion
    bodies = {"criteria": criterion, "verdict": boxed(verdict, draw, variant), **_findings(named, found)}
    for side in (1, 2):
        bodies[f"notes_{side}"] = bodies[f"check_{side}"] if procedure == "branch_only" else "?"
    conversation = demonstration(Case(topic, *responses), bodies, variant, between=" ")
    # After a space, a block is the same token wherever it stands.
    return [assistant(f" {turn.text}") if turn.role == "assistant" else turn for turn in conversation]


def model(settings: BrrmSettings) -> TinyModel:
    conversation = partial(warm_up_conversation, settings=settings.model_copy(update={"graded": False}))
    return TinyModel(conversation, steps=800, learning_rate=3e-3, hidden=64, vocabulary=800, init_std=0.06)
