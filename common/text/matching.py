"""Following a grammar token by token: which tokens it allows next, for the sampler and the trainer alike."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from ..grammar import Grammar, check_matcher, quoted
from ..system.errors import RunError, first_line

FREE_TEXT = "/(?s:.*)/"
_THOUGHT_IN_TEXT = r"thought[lazy]: /(?s:.*)<\/think>/"
_NO_FORCING = '%llguidance {"no_forcing": true}'
"""llguidance finds a forced token by its text, and so fails where a byte token has the same text, as in Llama 2."""


class TokenSet:
    """A set of token ids. Equal sets are usually one object, so that work on them can be shared."""

    def __init__(self, bits: bytes) -> None:
        self.bits, self.count = bits, int.from_bytes(bits, "little").bit_count()

    def mask(self, size: int) -> np.ndarray:
        """For a model's `size` logits, which may be more than the tokenizer has."""
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=size, bitorder="little").view(bool)

    @property
    def only(self) -> int | None:
        """Its token, if it has just one."""
        return int.from_bytes(self.bits, "little").bit_length() - 1 if self.count == 1 else None

    def __contains__(self, token: int) -> bool:
        return bool(self.bits[token // 8] >> token % 8 & 1)

    def without(self, tokens: Sequence[int]) -> "TokenSet":
        kept = int.from_bytes(self.bits, "little") & ~sum(1 << token for token in set(tokens))
        return _token_set(kept.to_bytes(len(self.bits), "little"))


_token_set = lru_cache(maxsize=4096)(TokenSet)


class Grammars:
    """Compiles grammars for one tokenizer and its chat template."""

    def __init__(self, chat: Any) -> None:
        """`chat` is the `Chat` that holds this."""
        self.chat = chat
        try:
            self.tokenizer = from_tokenizer(chat.tokenizer)
        except ValueError as error:
            raise RunError(
                f"Replies cannot be confined with this tokenizer ({first_line(error)}). Set constrain=false."
            ) from error
        added = chat.tokenizer.added_tokens_decoder
        self._control = {token.content: i for i, token in added.items() if self.tokenizer.is_special_token(i)}
        controls = "|".join(map(re.escape, sorted(self._control, key=len, reverse=True))) or "(?!)"
        self._at_control = re.compile(f"({controls})")
        self._compiled = lru_cache(maxsize=256)(self._compile)
        self.allowed_at = lru_cache(maxsize=4096)(self._replay)
        """For a grammar and the tuple of tokens that were drawn under it, the set that each was drawn from."""

    def pieces(self, text: str) -> list[str]:
        """Plain text, which may be empty, and control tokens, by turns."""
        return self._at_control.split(text)

    def literal(self, text: str) -> str:
        """Fixed text in Lark. A control token stands by its id, since text never matches one."""
        pieces = filter(None, self.pieces(text))
        return " ".join(f"<[{self._control[piece]}]>" if piece in self._control else quoted(piece) for piece in pieces)

    def lark(self, grammar: Grammar) -> str:
        """The grammar of a whole turn: any thinking, the reply, and the token that ends it."""
        chat, channels = self.chat, self.chat.channels
        opening, _, closing = (channels.thinking if channels else "<think>{}</think>").partition("{}")
        has_tokens = self.literal(closing).startswith("<[")
        thought = f"thought: {FREE_TEXT} {self.literal(closing)}" if has_tokens else _THOUGHT_IN_TEXT
        thinking = "thought /\\n{0,2}/" if not channels else "thought"
        if not chat.opens_thinking():
            thinking = f"({self.literal(opening)} {thinking})?" if has_tokens or grammar.thinks else ""
        space = '" "?' if grammar.is_json and self._opens_with_a_space else ""
        reply = f"{self.literal(channels.answer if channels else '')} {space} reply <[{chat.end_id}]>"
        line_break = '"\\n"?' if chat.replies_on_a_new_line else ""
        rules = self._spelled(grammar.choices) if grammar.choices else grammar.rules
        return f"start: {line_break} {thinking} {'reply' if grammar.whole_turn else reply}\n{thought}\n{rules}"

    @cached_property
    def _opens_with_a_space(self) -> bool:
        """Whether the tokenizer puts a space before every text, as SentencePiece does."""
        return self.tokenizer.decode_bytes(self.chat.encode("a")).startswith(b" ")

    def checked(self, grammar: Grammar, called: str) -> Grammar:
        """Refuse a grammar that does not compile for this tokenizer."""
        check_matcher(self._compiled(grammar)[0], called)
        return grammar

    def _spelled(self, choices: str) -> str:
        """Other spellings would only split a label's probability, and each would have to be learned apart."""
        spellings = (self.chat.encode(self.chat.inert(text)) for text in json.loads(choices))
        rule = "reply: " + " | ".join(" ".join(f"<[{token}]>" for token in tokens) for tokens in spellings)
        return f"{rule}\n{_NO_FORCING}" if len(self.by_bytes.get(b"a", ())) > 1 else rule

    def matcher(self, grammar: Grammar) -> "Matcher":
        compiled, lines = self._compiled(replace(grammar, used_lines=()))
        return Matcher(compiled.deep_copy(), _UniqueLines(self, lines, grammar.used_lines) if lines else None)

    def _compile(self, grammar: Grammar) -> tuple[LLMatcher, list[bytes]]:
        lines = sorted(f"{line}\n".encode() for line in grammar.unique_lines.split("\n") if line)
        return LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(self.lark(grammar)), log_level=0), lines

    def _replay(self, grammar: Grammar, tokens: tuple[int, ...]) -> list[TokenSet]:
        matcher, sets = self.matcher(grammar), []
        for token in tokens:
            sets.append(matcher.allowed)
            matcher.consume(token)
        return sets

    @cached_property
    def by_bytes(self) -> dict[bytes, list[int]]:
        """The ordinary tokens, by their text."""
        found: dict[bytes, list[int]] = {}
        for token in range(self.tokenizer.vocab_size):
            if not self.tokenizer.is_special_token(token):
                found.setdefault(self.tokenizer.decode_bytes([token]), []).append(token)
        return found

    @cached_property
    def free_text_only(self) -> int:
        """A token that a list of lines allows only inside the thinking: a control character, if there is one."""
        characters = (bytes([code]) for code in (*range(1, 9), *range(14, 32), *b"`^~|\\"))
        return next((self.by_bytes[text][0] for text in characters if text in self.by_bytes), self.chat.end_id)


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, lines: "_UniqueLines | None") -> None:
        self._matcher, self._lines = matcher, lines
        self._allowed: TokenSet | None = None

    @property
    def allowed(self) -> TokenSet:
        if self._allowed is None:
            self._allowed = _token_set(self._matcher.compute_bitmask())
            if self._matcher.is_error():
                raise RunError(f"A reply's grammar failed ({self._matcher.get_error().splitlines()[0]}). Simplify it.")
            if self._lines and (repeating := self._lines.repeating()):
                self._allowed = self._allowed.without(repeating)
        return self._allowed

    def consume(self, token: int) -> None:
        if self._lines:
            self._lines.add(token, self.allowed)
        self._matcher.consume_token(token)
        self._allowed = None


class _UniqueLines:
    """That no line comes twice is more than a grammar of this kind can say, so it is checked beside it."""

    def __init__(self, grammars: Grammars, lines: list[bytes], used: Sequence[str]) -> None:
        self.grammars, self.lines, self.text = grammars, lines, b""
        self.used = {line.encode() for line in used}

    def add(self, token: int, allowed: TokenSet) -> None:
        tokenizer = self.grammars.tokenizer
        thinking = self.grammars.free_text_only in allowed
        self.text = (
            b"" if thinking or tokenizer.is_special_token(token) else self.text + tokenizer.decode_bytes([token])
        )

    def repeating(self) -> list[int]:
        """The tokens after which the current line could only become one that has been written."""
        *written, begun = self.text.split(b"\n")
        used, barred = [line + b"\n" for line in self.used.union(written) if line and line.startswith(begun)], []
        for line in used:
            for end in range(len(begun) + 1, len(line) + 1):
                prefix = line[:end]
                matching = bisect_left(self.lines, prefix + b"\xff") - bisect_left(self.lines, prefix)
                if matching == sum(other.startswith(prefix) for other in used):
                    barred += self.grammars.by_bytes.get(line[len(begun) : end], [])
        return barred + [self.grammars.chat.end_id] * (begun + b"\n" in used)
