"""One episode's record: each model call with its exact context and its sampled ids, and what the episode earned."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..model_interface import Chat
from ..samples import DEFAULT_POLICY, Conversation, Message, Prompt, Sample
from ..settings import usercode
from ..system.seeds import derive


class OutOfRoom(Exception):
    """The episode has used its turns, or its context is too long for another."""

    def __init__(self, limit: Literal["turns", "context"], message: str) -> None:
        super().__init__(message)
        self.limit = limit


class Unscorable(Exception):
    """Raise it in a tool, an environment or an agent for a failure that is not the model's, such as an outage.

    The episode is then left out of its group and of every score.
    """


def _is_unscorable(error: BaseException | None, depth: int = 8) -> bool:
    """Agent frameworks wrap what their tools raise."""
    if error is None or isinstance(error, Unscorable) or not depth:
        return isinstance(error, Unscorable)
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]
    return any(_is_unscorable(cause, depth - 1) for cause in inner)


@dataclass(eq=False)
class Call:
    conversation: Conversation
    """Without any hint that it was sampled under."""
    prompt: Prompt
    seed: int
    policy: str = DEFAULT_POLICY
    role: str = ""
    """The name under which an agent asked."""
    parent: "Call | None" = None
    """The call whose ids this one's context continues, with `inserted` after them."""
    inserted: list[int] = field(default_factory=list)
    sample: Sample = field(init=False)
    reply: Message = field(init=False)


def _said(message: Message) -> tuple:
    """What stays of a message on its way through a client, which may strip its text or write its JSON anew."""
    calls = [json.dumps(call.as_dict(), sort_keys=True) for call in message.calls if call.name]
    pictures = [part for part in message.parts if not isinstance(part, str)]
    return message.role, message.text.strip(), calls, pictures, message.tools


@dataclass(eq=False)
class Episode:
    seed: int
    turns: int
    """The most calls that it may make."""
    hinted: Callable[[Conversation], Conversation] = lambda conversation: conversation
    """The conversation as the model is to see it while sampling."""
    script: Sequence[Sample] = ()
    """Turns that it replays, before it draws any."""
    score_failures: bool = True
    calls: list[Call] = field(default_factory=list)
    transcript: list[dict[str, Any]] = field(default_factory=list)
    """The assistant's messages and the answers to them, in TRL's layout."""
    answer: str = ""
    """The final reply. Empty where the episode ended in a call."""
    reward: float | None = None
    """What the environment or the agent gave."""
    environment: Any = None
    returned: str | float | bool | None = None
    """By the agent."""
    read_answer: bool = False
    """Whether the agent read its row's answer."""
    ran_out_of: Literal["", "turns", "context"] = ""
    error: str = ""
    """What the user's code raised, or that it hung."""
    broken: bool = False
    """The model's replies kept it from finishing. It has no answer and no reward of its own."""
    unscored: bool = False
    """It failed, and not through the model."""
    results_cut: int = 0
    tool_calls: Counter[str] = field(default_factory=Counter)
    tool_failures: Counter[str] = field(default_factory=Counter)
    _asked: Counter[Prompt] = field(default_factory=Counter)

    def fail(self, error: BaseException | str) -> None:
        """The model is at fault once it has replied, unless the user's code says otherwise."""
        self.error = error if isinstance(error, str) else usercode.own_traceback(error)
        excused = not self.calls or (not isinstance(error, str) and _is_unscorable(error))
        self.broken = self.score_failures and not excused
        self.unscored, self.answer, self.reward = not self.broken, "", None

    def leave_unfinished(self) -> None:
        """It ran out of room, with neither an answer nor a reward."""
        self.broken, self.answer = self.score_failures, ""

    def begin_call(self, conversation: Conversation, chat: Chat, room: int, policy: str, role: str) -> Call:
        """A reply that comes back in the conversation keeps the ids that were sampled for it."""
        if self._asked.total() >= self.turns:
            raise OutOfRoom("turns", f"the episode has made its {self.turns} model calls. Raise turns")
        if parent := self._continued(conversation, chat, policy):
            inserted = chat.next_turn(parent.sample, *conversation[len(parent.conversation) + 1 :])
            prompt = parent.sample.context(inserted)
        else:
            prompt, inserted = chat.prompt(self.hinted(conversation)), []
        if len(prompt.ids) > room:
            told = f"the context has {len(prompt.ids):,} tokens, over {room:,}. Raise max_prompt_tokens"
            raise OutOfRoom("context", told)
        self._asked[prompt] += 1
        seed = derive(self.seed, prompt.ids, self._asked[prompt])  # Calls may come side by side, in any order.
        return Call(list(conversation), prompt, seed, policy, role, parent, inserted)

    def _continued(self, conversation: Conversation, chat: Chat, policy: str) -> Call | None:
        place = max((i for i, message in enumerate(conversation) if message.role == "assistant"), default=0)
        history, new = list(map(_said, conversation[: place + 1])), conversation[place + 1 :]
        if not new or any(not isinstance(part, str) for message in new for part in message.parts):
            return None
        for call in reversed(self.calls):
            if call.policy == policy and list(map(_said, [*call.conversation, call.reply])) == history:
                return call if chat.keeps(conversation, conversation[place]) else None
        return None

    def end_call(self, call: Call, sample: Sample, chat: Chat) -> Message:
        tools = call.conversation[0].tools
        # The sampler's entropies round by the batch that a call happened to be in, so they must not reach a gradient.
        call.sample = replace(sample, sampler_entropy=None)
        call.reply = chat.message(sample, tools) if tools else Message("assistant", (sample.text,))
        self.calls.append(call)
        return call.reply

    def sequences(self, plain: Chat | None = None) -> list[Sample]:
        """Calls that continue each other are one sequence. With `plain`, they stand under prompts without the hint."""
        turns: dict[Call, Sample] = {}
        open_ends: dict[Call, Sample] = {}
        for call in self.calls:
            turn = call.sample
            if plain:
                prompt = turns[call.parent].context(call.inserted) if call.parent else plain.prompt(call.conversation)
                turn = turn.under(prompt)
            turns[call] = turn = replace(turn, label=call.role, values={}, info={})
            open_ends[call] = open_ends.pop(call.parent).then(call.inserted, turn) if call.parent in open_ends else turn
        return list(open_ends.values())

    def sample(self, plain: Chat | None = None) -> Sample:
        """The whole attempt: its last sequence, with the final reply as its text."""
        *earlier, last = self.sequences(plain) or [Sample(Prompt(()), [], [])]
        failure = self.error or (self.broken and f"It ran out of {self.ran_out_of}.")
        info: dict[str, Any] = {"messages": self.transcript} | ({"failure": failure} if failure else {})
        truncated = bool(self.calls and self.calls[-1].sample.truncated)
        return replace(last, text=self.answer, truncated=truncated, info=info, earlier=earlier, source=self)
