"""A served reply while it is drawn: the text that is safe to stream, and its tokens' log-probabilities."""

import re
from dataclasses import dataclass

from ..endpoint.fields import Json
from ..endpoint.reply_format import ReplyFormat
from ..endpoint.requests import Asked, Piece
from ..samples import Prompt, Sample
from ..sampling.generation import Completion
from ..text.chat import Chat

_MAY_OPEN_A_CALL = re.compile(r"\s*([<\[{].{0,40})?\Z", re.DOTALL)


@dataclass
class ServedReply:
    chat: Chat
    asked: Asked
    reply_format: ReplyFormat | None
    prompt: Prompt
    with_logprobs: bool
    _sent_text: str = ""
    _sent_tokens: int = 0

    def stream(self, completion: Completion) -> None:
        """Send what no later token can change."""
        assert self.asked.send
        drawn = self.chat.decode(completion.ids)
        text = self._settled(self.reply_format.content(drawn, self.chat) if self.reply_format else drawn)
        if len(text) <= len(self._sent_text) or not text.startswith(self._sent_text):
            return
        if tools := self.asked.conversation[0].tools:
            sample = Sample(self.prompt, completion.ids, [True] * len(completion.ids), drawn)
            if self.chat.message(sample, tools).calls:
                return
        end = len(completion.ids) if drawn.endswith(text) else self._sent_tokens
        self.asked.send(Piece(text[len(self._sent_text) :], self._listed(completion, self._sent_tokens, end)))
        self._sent_text, self._sent_tokens = text, end

    def _settled(self, text: str) -> str:
        """Without half a character, a channel that has no name yet, or the beginning of a stop string or a call."""
        text = text.rstrip("\ufffd").removesuffix("<think>")
        begun = (
            n for stop in self.asked.stop for n in range(1, min(len(stop), len(text)) + 1) if text.endswith(stop[:n])
        )
        text = text[: len(text) - max(begun, default=0)]
        return _MAY_OPEN_A_CALL.sub("", text, count=1) if self.asked.conversation[0].tools else text

    def logprobs(self, completion: Completion) -> list[Json] | None:
        """Of all tokens but the one that ends the turn, and those that lie within a stop string."""
        ids, text = completion.ids, self.chat.decode(completion.ids)
        end = len(ids) - (ids[-1] in self.chat.stop_ids)
        if stops := [text.index(stop) for stop in self.asked.stop if stop in text]:
            while end and self.chat.decode(ids[: end - 1]).startswith(text[: min(stops)]):
                end -= 1
        return self._listed(completion, 0, end)

    def _listed(self, completion: Completion, start: int, end: int) -> list[Json] | None:
        if not self.with_logprobs:
            return None
        tops = completion.top_logprobs or [[]] * end
        return [
            self._token(completion.ids[place], completion.logprobs[place])
            | {"top_logprobs": [self._token(*likely) for likely in tops[place]]}
            for place in range(start, end)
        ]

    def _token(self, token: int, logprob: float) -> Json:
        tokenizer = self.chat.grammars.tokenizer
        is_text = token < tokenizer.vocab_size and not tokenizer.is_special_token(token)
        data = tokenizer.decode_bytes([token]) if is_text else self.chat.piece(token).encode()
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
