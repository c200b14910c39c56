"""The grammar of each turn: what `read_trace` accepts, with nothing between the blocks."""

from dataclasses import replace
from functools import lru_cache

from ...common.grammar import Grammar, pattern_grammar, quoted
from .config import BrrmSettings
from .protocol import TURNS, Turn

_ANY = "/(?s:.*)/"


def turn_grammars(settings: BrrmSettings) -> list[Grammar | None]:
    """The grammar that the settings hold each turn to."""
    return [_grammar(turn, settings) if settings.constrain else None for turn in TURNS[settings.procedure]]


def _grammar(turn: Turn, settings: BrrmSettings) -> Grammar | None:
    """Without `strict` only the verdict's block is required, so a turn without one is free."""
    markers, thinks = settings.markers, "<think>" in getattr(settings.prompts, turn.prompt)
    if settings.reply_pattern:
        return replace(pattern_grammar(settings.reply_pattern), thinks=thinks)

    def block(name: str) -> str:
        opening, closing = map(quoted, getattr(markers, name))
        return f"{opening} {name.upper() if name in ('criteria', 'verdict') else 'NOTE'} {closing}"

    if not (blocks := [block(name) for name in turn.blocks if settings.strict or name == "verdict"]):
        return None
    reply = "PROSE? " * (not settings.strict) + " GAP? ".join(blocks)
    read = tuple(markers.texts()) if settings.strict else markers.verdict
    terminals = _terminals(read, tuple(settings.criteria), settings.max_criteria, settings.graded)
    return Grammar(f"reply: REPLY\nREPLY: {reply}\n{terminals}", thinks=thinks)


@lru_cache(maxsize=8)
def _terminals(markers: tuple[str, ...], criteria: tuple[str, ...], most: int, graded: bool) -> str:
    reserved = " | ".join(map(quoted, [*markers, "<think>", "</think>"]))
    repeated = " | ".join(f'{name} ", " (NAME ", ")* {name}' for name in map(quoted, criteria))
    further = f' (", " NAME){{0,{most - 1}}}' if most > 1 else ""
    return "\n".join(
        [
            r"GAP: /[ \n]{1,2}/",
            f"PROSE: /(?s:.+)/ & ~({_ANY} ({reserved}) {_ANY})",
            rf"NOTE: PROSE & ({_ANY} /[^\s\x1c-\x1f]/ {_ANY})",
            f"NAME: {' | '.join(map(quoted, criteria))}",
            f'CRITERIA: GAP? ((NAME{further}) & ~((NAME ", ")* ({repeated}) (", " NAME)*)) GAP?',
            rf'VERDICT: GAP? "\\boxed{{" /{"-?[123]" if graded else "[12]"}/ "}}" GAP?',
        ]
    )
