"""The turns of a judgement: writing their prompts, and reading the replies."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...common.grading.answers import after_thinking
from ...common.samples import Conversation, Message, assistant, user
from ...common.settings.fields import fill
from .config import BrrmSettings, Procedure
from .wording import GRADED_HINTS, HINTS, Markers


@dataclass(frozen=True)
class Turn:
    prompt: str
    """Its name under `prompts`."""
    blocks: tuple[str, ...]


_NOTES, _CHECKS = ("notes_1", "notes_2"), ("check_1", "check_2")
_RETHINK = Turn("rethink", (*_CHECKS, "verdict"))
TURNS: dict[Procedure, tuple[Turn, ...]] = {
    "two_turns": (Turn("branch", ("criteria", *_NOTES)), _RETHINK),
    "direct": (Turn("direct", (*_CHECKS, "verdict")),),
    "branch_only": (Turn("branch_only", ("criteria", *_NOTES, "verdict")),),
    "no_branching": (Turn("no_branching", _NOTES), _RETHINK),
    "one_turn": (Turn("one_turn", ("criteria", *_NOTES, *_CHECKS, "verdict")),),
}
STRENGTHS = (1, 2, 3)


def grade_of(verdict: int, strength: int) -> int:
    return -strength if verdict == 1 else strength


@dataclass(frozen=True)
class Case:
    """A request and two responses, in the order in which the judge sees them."""

    request: str
    response_1: str
    response_2: str


@dataclass(frozen=True)
class Reading:
    """A parsed trace: its verdict (1 or 2), or else why it is malformed."""

    verdict: int | None = None
    failure: str | None = None
    criteria: tuple[str, ...] = ()
    grade: int | None = None
    """With `graded`: below 0 for response 1, and above it for response 2."""


class Malformed(Exception):
    """A reply breaks the format."""


def defuse(text: str, markers: Markers) -> str:
    """Put a zero-width space into markers and thinking tags, so that judged text cannot inject them when quoted."""
    starts = "|".join(map(re.escape, [*markers.texts(), "<think>", "</think>"]))
    return re.sub(f"(?={starts})(.)", "\\1\u200b", text, flags=re.IGNORECASE)


def write_blocks(turn: Turn, bodies: Mapping[str, str], markers: Markers, between: str = "\n") -> str:
    return between.join(bodies[name].join(getattr(markers, name)) for name in turn.blocks)


def chosen_criteria(first_turn: str, settings: BrrmSettings) -> Sequence[str]:
    """The criteria that turn 2 should check. Empty if turn 1 did not name them properly."""
    if settings.procedure == "no_branching":
        return settings.criteria
    try:
        body = read_blocks(after_thinking(first_turn), ["criteria"], settings.markers)["criteria"]
        return read_criteria(body, settings)
    except Malformed:
        return ()


def guidance(criteria: Sequence[str], settings: BrrmSettings) -> str:
    lines = [f"- {name}: {settings.checks[name]}" if name in settings.checks else f"- {name}" for name in criteria]
    return fill(settings.prompts.guidance, checks="\n".join(lines)) if lines else ""


def worst_case_first_turn(settings: BrrmSettings) -> str:
    """The turn 1 that leads to the longest rethink message, for checking prompt lengths."""
    if not settings.guided:
        return ""
    names = sorted(settings.criteria, key=lambda name: -len(guidance([name], settings)))
    return ", ".join(names[: settings.max_criteria]).join(settings.markers.criteria)


def message(turn: Turn, case: Case, settings: BrrmSettings, first_turn: str | None = None) -> Message:
    """The user's message that opens a turn. `first_turn` is the reply before it, if there is one."""
    markers = settings.markers
    judged = {name: f"\n{defuse(text, markers)}\n".join(getattr(markers, name)) for name, text in vars(case).items()}
    graded = settings.graded and "verdict" in turn.blocks
    text = fill(
        getattr(settings.prompts, turn.prompt) + (settings.prompts.grading if graded else ""),
        **judged,
        criteria=", ".join(settings.criteria),
        max_criteria=settings.max_criteria,
        format=write_blocks(turn, GRADED_HINTS if graded else HINTS, markers),
    )
    guided = settings.guided and first_turn is not None
    return user(guidance(chosen_criteria(first_turn or "", settings) if guided else (), settings) + text)


def dialogue(case: Case, replies: Sequence[str], settings: BrrmSettings) -> Conversation:
    """The conversation up to the last of `replies`, followed by the next turn's message if there is one."""
    conversation = []
    for number, turn in enumerate(TURNS[settings.procedure][: len(replies) + 1]):
        conversation.append(message(turn, case, settings, replies[0] if number else None))
        conversation += map(assistant, replies[number : number + 1])
    return conversation


def demonstration(case: Case, bodies: Mapping[str, str], settings: BrrmSettings, between: str = "\n") -> Conversation:
    """A whole judgement whose blocks hold `bodies`."""
    replies = [write_blocks(turn, bodies, settings.markers, between) for turn in TURNS[settings.procedure]]
    return dialogue(case, replies, settings)


def boxed(verdict: int, draw: random.Random, settings: BrrmSettings) -> str:
    """A demonstration's verdict. A grade gets a random size."""
    return f"\\boxed{{{grade_of(verdict, draw.choice(STRENGTHS)) if settings.graded else verdict}}}"


def templated_trace(case: Case, draw: random.Random, settings: BrrmSettings) -> Conversation:
    """A warm-start example. Its criteria and verdict are random, so it teaches the format and nothing else."""
    count = draw.randint(1, min(2, settings.max_criteria, len(settings.criteria)))
    criteria, verdict = draw.sample(settings.criteria, count), draw.randint(1, 2)
    bodies = {"criteria": ", ".join(criteria), "verdict": boxed(verdict, draw, settings)}
    for number in (1, 2):
        bodies[f"notes_{number}"] = f"Check {criteria[0]}"
        bodies[f"check_{number}"] = "Stronger" if number == verdict else "Weaker"
    return demonstration(case, bodies, settings)


def read_blocks(text: str, names: Sequence[str], markers: Markers) -> dict[str, str]:
    """Each block's content. Blocks must appear once each, in order, and not be empty. Prose may surround them."""
    bodies, position = {}, 0
    for name in names:
        opening, closing = getattr(markers, name)
        counts = text.count(opening), text.count(closing)
        if counts != (1, 1):
            raise Malformed(f"the {name} block is {'repeated' if max(counts) > 1 else 'missing'}")
        start, end = text.index(opening), text.index(closing)
        if not position <= start < end:
            raise Malformed(f"the {name} block is out of order")
        bodies[name], position = text[start + len(opening) : end].strip(), end
        if not bodies[name]:
            raise Malformed(f"the {name} block is empty")
    return bodies


def read_criteria(body: str, settings: BrrmSettings) -> tuple[str, ...]:
    """Names separated by commas or line breaks, with or without bullets."""
    known = {name.casefold().strip(" ."): name for name in settings.criteria}
    items = (re.sub(r"^[\W\d]+", "", item).strip(" .*\t\r").casefold() for item in re.split(r"[,;\n]", body))
    named = [item for item in items if item]
    if any(item not in known for item in named):
        raise Malformed("a criterion is not on the list")
    if not 1 <= len(named) <= settings.max_criteria or len(set(named)) < len(named):
        raise Malformed(f"it must name 1 to {settings.max_criteria} different criteria")
    return tuple(known[item] for item in named)


def read_verdict(body: str, criteria: tuple[str, ...], graded: bool) -> Reading:
    if not graded:
        if box := re.fullmatch(r"\\boxed\{\s*([12])\s*\}", body):
            return Reading(int(box[1]), criteria=criteria)
        raise Malformed("the verdict is not \\boxed{1} or \\boxed{2}")
    if box := re.fullmatch(r"\\boxed\{\s*([-+]?[123])\s*\}", body.replace("−", "-")):
        return Reading(1 if int(box[1]) < 0 else 2, criteria=criteria, grade=int(box[1]))
    raise Malformed("the verdict is not a boxed grade from -3 to 3, other than 0")


def read_trace(replies: Sequence[str | None], truncated: bool, settings: BrrmSettings) -> Reading:
    """The format check. `replies` has one text per turn; an earlier turn that was not kept is None."""
    if truncated:
        return Reading(failure="it ran out of tokens")
    bodies: dict[str, str] = {}
    try:
        for turn, reply in zip(TURNS[settings.procedure], replies, strict=True):
            if reply is None:
                continue
            text = after_thinking(reply)
            required = [name for name in turn.blocks if settings.strict or name == "verdict"]
            bodies |= read_blocks(text, required, settings.markers)
            if settings.strict and "verdict" not in required and settings.markers.verdict[0] in text:
                raise Malformed("turn 1 gives a verdict")
        criteria = read_criteria(bodies["criteria"], settings) if "criteria" in bodies else ()
        return read_verdict(bodies["verdict"], criteria, settings.graded)
    except Malformed as error:
        return Reading(failure=str(error))
