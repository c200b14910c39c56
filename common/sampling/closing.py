"""Completing a confined reply that the token limit cut off, without the model."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from llguidance import LLMatcher

from ..grammar import Grammar
from ..text.chat import Chat
from ..text.matching import TokenSet

MAX_STEPS = 2048
_CLOSING_TAG = re.compile(r"</[^<>\s]{1,40}>")
_BYTES = bytes(dict.fromkeys(b",:n0{" + (string.punctuation + string.ascii_letters).encode() + bytes(range(256))))
"""In order of preference. `n` and `0` begin the shortest JSON values."""
Move = tuple[int, ...]


@lru_cache(maxsize=64)
def _compiled(chat: Chat, grammar: Grammar) -> LLMatcher:
    return LLMatcher(chat.grammars.tokenizer, LLMatcher.grammar_from_lark(chat.grammars.lark(grammar)), log_level=0)


class _Moves:
    """The token sequences that a closing is made of."""

    def __init__(self, chat: Chat) -> None:
        tokenizer, tags = (
            chat.grammars.tokenizer,
            {"</think>", *_CLOSING_TAG.findall(str(chat.processor.chat_template))},
        )

        def single(letters: bytes) -> list[Move]:
            return [(tokens[-1],) for byte in letters if (tokens := chat.grammars.by_bytes.get(bytes([byte])))]

        control = [(token,) for token in chat.tokenizer.added_tokens_decoder if tokenizer.is_special_token(token)]
        spelled = [tuple(tokenizer.tokenize_str(before + tag)) for tag in sorted(tags) for before in ("\n", "")]
        self.brackets, self.text = single(b'}]"'), single(b"n}]")
        self.markers: list[Move] = [*single(b'"'), *spelled, *control]
        self.all: list[Move] = [*self.brackets, *spelled, *single(_BYTES), *control]


_moves = lru_cache(maxsize=4)(_Moves)


def _allowed(matcher: LLMatcher, moves: Iterable[Move]) -> Iterator[Move]:
    return (move for move in moves if matcher.validate_tokens(list(move)) == len(move))


def closing_tokens(chat: Chat, grammar: Grammar, ids: Sequence[int]) -> list[int]:
    """A short way from `ids` to the end of the turn, or nothing if none is found.

    Each step closes what is open if it can. Where the same tokens are allowed again, it tries another way out.
    """
    moves, matcher = _moves(chat), _compiled(chat, grammar).deep_copy()
    matcher.consume_tokens(list(ids))
    closing: list[int] = []
    tried: Counter[tuple[bytes, Move]] = Counter()

    def in_text(place: LLMatcher) -> bool:
        """Whether it is inside a string or a thought, where a bracket closes nothing."""
        return list(_allowed(place, moves.text)) == moves.text

    def endings(allowed: bytes) -> list[int]:
        return [token for token in (chat.end_id, *chat.stop_ids) if allowed[token // 8] >> token % 8 & 1]

    def leads_out(marker: Move) -> bool:
        (after := matcher.deep_copy()).consume_tokens(list(marker))
        return bool(endings(after.compute_bitmask())) or (is_text and not in_text(after))

    for _ in range(MAX_STEPS):
        here, is_text = matcher.compute_bitmask(), in_text(matcher)
        if matcher.is_error():
            break
        if ends := endings(here):
            return [*closing, ends[0]]
        forced = TokenSet(here).only
        move = next(filter(leads_out, _allowed(matcher, moves.markers)), None) if forced is None else (forced,)
        others = moves.text if is_text else sorted(moves.all, key=lambda option: tried[here, option])
        if not (move := move or next(_allowed(matcher, others), None)):
            break
        if move in moves.brackets and len(closing) < MAX_STEPS // 4:
            tried.clear()  # The next value starts afresh, unless that has been leading in circles.
        tried[here, move] += 1
        matcher.consume_tokens(list(move))
        closing += move
    return []
