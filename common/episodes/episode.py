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
    """The conversation without any hint that was added for sampling."""
    prompt: Prompt
    seed: int
    policy: str = DEFAULT_POLICY
    role: str = ""
    """The `model` name that the agent's request gave."""
    parent: "Call | None" = None
    """The earlier call whose token ids this call's context extends, followed by the `inserted` ids."""
    inserted: list[int] = field(default_factory=list)
    sample: Sample = field(init=False)
    closed: Sample = field(init=False)
    """The sample, followed by any tokens that were added to complete its format. Those are never trained on."""
    reply: Message = field(init=False)


def _said(message: Message) -> tuple:
    """A comparison key for a message that survives a client, which may strip text or reformat JSON."""
    calls = [json.dumps(call.as_dict(), sort_keys=True) for call in message.calls if call.name]
    pictures = [part for part in message.parts if not isinstance(part, str)]
    return message.role, message.text.strip(), calls, pictures, message.tools


def _same(first: Message, second: Message) -> bool:
    return first is second or first == second or _said(first) == _said(second)


@dataclass(eq=False)
class Episode:
    seed: int
    turns: int
    """The maximum number of model calls."""
    hinted: Callable[[Conversation], Conversation] = lambda conversation: conversation
    """Adds the sampling-time hint, if any, to a conversation."""
    script: Sequence[Sample] = ()
    """Recorded turns to replay before any new one is sampled."""
    score_failures: bool = True
    calls: list[Call] = field(default_factory=list)
    transcript: list[dict[str, Any]] = field(default_factory=list)
    """The assistant's messages and the answers to them, in TRL's layout."""
    answer: str = ""
    """The final reply. Empty where the episode ended in a call."""
    reward: float | None = None
    """The reward from the environment or the agent."""
    environment: Any = None
    returned: str | float | bool | None = None
    """The agent's return value."""
    read_answer: bool = False
    """Whether the agent read its row's answer."""
    ran_out_of: Literal["", "turns", "context"] = ""
    error: str = ""
    """The traceback of the user's code, or a note that it timed out."""
    broken: bool = False
    """The episode failed because of the model's replies. It has no answer and earned no reward."""
    unscored: bool = False
    """The episode failed for a reason other than the model, and is left out of all scores."""
    results_cut: int = 0
    tool_calls: Counter[str] = field(default_factory=Counter)
    tool_failures: Counter[str] = field(default_factory=Counter)
    _asked: Counter[Prompt] = field(default_factory=Counter)

    def fail(self, error: BaseException | str) -> None:
        """Record a failure. It counts against the model once that has replied, unless `Unscorable` was raised."""
        self.error = error if isinstance(error, str) else usercode.user_traceback(error)
        excused = not self.calls or (not isinstance(error, str) and _is_unscorable(error))
        self.broken = self.score_failures and not excused
        self.unscored, self.answer, self.reward = not self.broken, "", None

    def leave_unfinished(self) -> None:
        """Record that the turn or context limit was hit before any answer or reward."""
        self.broken, self.answer = self.score_failures, ""

    def begin_call(self, conversation: Conversation, chat: Chat, room: int, policy: str, role: str) -> Call:
        """Build the next call's prompt. Earlier replies keep their sampled token ids, and are not re-tokenized."""
        if self._asked.total() >= self.turns:
            raise OutOfRoom("turns", f"the episode has made its {self.turns} model calls. Raise turns")
        if parent := self._continued(conversation, chat, policy):
            inserted = parent.closed.ids[len(parent.sample.ids) :]
            inserted += chat.next_turn(parent.closed, *conversation[len(parent.conversation) + 1 :])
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
        history, new = conversation[: place + 1], conversation[place + 1 :]
        if not new or any(not isinstance(part, str) for message in new for part in message.parts):
            return None
        for call in reversed(self.calls):
            alike = call.policy == policy and len(call.conversation) == place
            if alike and all(map(_same, [*call.conversation, call.reply], history)):
                return call if chat.keeps(conversation, conversation[place]) else None
        return None

    def end_call(self, call: Call, sample: Sample, chat: Chat, closed: Sample | None = None) -> Message:
        tools = call.conversation[0].tools
        # The sampler's entropies round by the batch that a call happened to be in, so they must not reach a gradient.
        call.sample = replace(sample, sampler_entropy=None)
        call.closed = closed = closed or call.sample
        call.reply = chat.message(closed, tools) if tools else Message("assistant", (closed.text,))
        self.calls.append(call)
        return call.reply

    def sequences(self, plain: Chat | None = None) -> list[Sample]:
        """Merge calls that extend each other into sequences. With `plain`, prompts are rebuilt without the hint."""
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
