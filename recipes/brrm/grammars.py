"""The grammar of each turn: what `read_trace` accepts, with only white space between the blocks."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from ...common.grammar import Grammar, pattern_grammar, quoted
from .config import BrrmSettings
from .protocol import TURNS, Turn

MAX_CRITERIA_LISTS = 5_000
"""Up to this many lists of different criteria are spelled out. Past it, the grammar lets a criterion come twice."""
_ANY = "/(?s:.*)/"


def turn_grammars(settings: BrrmSettings) -> list[Grammar | None]:
    """The grammar that the settings hold each turn to."""
    return [_grammar(turn, settings) if settings.constrain else None for turn in TURNS[settings.procedure]]


def _grammar(turn: Turn, settings: BrrmSettings) -> Grammar | None:
    """Without `strict` only the verdict's block is required, so a turn without one is free."""
    markers, thinks = settings.markers, "<think>" in getattr(settings.prompts, turn.prompt)
    if settings.reply_pattern:
        return replace(pattern_grammar(settings.reply_pattern), thinks=thinks)
    if not (names := [name for name in turn.blocks if settings.strict or name == "verdict"]):
        return None

    def block(name: str) -> str:
        """Lazy, since llguidance 1.7 cannot tell that a greedy terminal with a `~` has ended, and then fails."""
        opening, closing = map(quoted, getattr(markers, name))
        before = "PROSE?" if not settings.strict else "" if name == names[0] else "GAP?"
        return (
            f"{name}[lazy]: {before} {opening} {name.upper() if name in ('criteria', 'verdict') else 'NOTE'} {closing}"
        )

    reserved = [*(markers.texts() if settings.strict else markers.verdict), "<think>", "</think>"]
    rules = [
        f"reply: {' '.join(names)}",
        *map(block, names),
        r"GAP: /[ \n]{1,2}/",
        f"PROSE: /(?s:.+)/ & ~({_ANY} ({' | '.join(map(quoted, reserved))}) {_ANY})",
        rf"NOTE: PROSE & ({_ANY} /[^\s\x1c-\x1f]/ {_ANY})",
        f"CRITERIA: GAP? ({_criteria_lists(tuple(settings.criteria), settings.max_criteria)}) GAP?",
        rf'VERDICT: GAP? "\\boxed{{" /{"-?[123]" if settings.graded else "[12]"}/ "}}" GAP?',
    ]
    return Grammar("\n".join(rules), thinks=thinks)


@lru_cache(maxsize=8)
def _criteria_lists(criteria: tuple[str, ...], most: int) -> str:
    sizes = range(1, min(most, len(criteria)) + 1)
    if most == 1 or sum(math.perm(len(criteria), size) for size in sizes) <= MAX_CRITERIA_LISTS:
        return " | ".join(quoted(", ".join(chosen)) for size in sizes for chosen in permutations(criteria, size))
    name = f"({' | '.join(map(quoted, criteria))})"
    return f'{name} (", " {name}){{0,{most - 1}}}'
