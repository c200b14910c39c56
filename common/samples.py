"""What flows through training: prompts, samples and groups. Token ids are the truth."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
from PIL import Image

from .grammar import Grammar

DEFAULT_POLICY = "default"


@dataclass(frozen=True)
class Picture:
    """An image that is loaded when needed. Pictures with one key are encoded once."""

    key: str
    load: Callable[[], Image.Image] = field(compare=False, repr=False)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object, as text."""

    @classmethod
    def of(cls, call: Mapping[str, Any]) -> "ToolCall":
        """From the layout of OpenAI or of transformers."""
        function = call.get("function") or call
        given = function.get("arguments") or {}
        return cls(str(function["name"]), given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))

    def as_dict(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.arguments)
        except (ValueError, RecursionError):
            arguments = self.arguments
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Picture, ...]
    calls: tuple[ToolCall, ...] = ()
    """The assistant's."""
    name: str = ""
    """Of the tool whose result this is."""
    tools: tuple[str, ...] = ()
    """On a conversation's first message: each tool that the model may call, as the JSON of OpenAI's schema."""
    taught: bool = True
    """False for a demonstration's reply that is context only."""

    @classmethod
    def of(cls, message: Mapping[str, Any]) -> "Message":
        calls = tuple(map(ToolCall.of, message.get("tool_calls") or ()))
        name, taught = message.get("name") or "", message.get("weight") != 0
        return cls(message["role"], (message.get("content") or "",), calls, name, taught=taught)

    def as_dict(self) -> dict[str, Any]:
        """As transformers' chat templates and TRL's rewards take it, without its images."""
        more = {"tool_calls": [call.as_dict() for call in self.calls if call.name], "name": self.name}
        return {"role": self.role, "content": self.text} | {key: value for key, value in more.items() if value}

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def with_text(self, text: str) -> "Message":
        """Its images, followed by this text in place of its own."""
        return replace(self, parts=(*(part for part in self.parts if not isinstance(part, str)), text))


Conversation = list[Message]
"""As a prompt, it may end in the assistant's opening words, which the reply then continues."""


def offering(conversation: Conversation, schemas: Iterable[Mapping[str, Any]]) -> Conversation:
    """The conversation with further tools for the model to call. They replace those of the same name."""
    first, *rest = conversation
    named = {schema.get("function", schema)["name"]: schema for schema in (*map(json.loads, first.tools), *schemas)}
    return [replace(first, tools=tuple(json.dumps(schema, ensure_ascii=False) for schema in named.values())), *rest]


def images_after_results(conversation: Conversation) -> Conversation:
    """Move the images of each run of tool results to a user message after it, for readers that take only text there."""
    moved: Conversation = []
    for is_result, run in groupby(conversation, lambda message: message.role == "tool"):
        messages = list(run)
        images = [part for message in messages for part in message.parts if is_result and isinstance(part, Picture)]
        moved += [*(replace(m, parts=(m.text,)) for m in messages), user(*images)] if images else messages
    return moved


def user(*parts: str | Picture) -> Message:
    return Message("user", parts)


def assistant(text: str) -> Message:
    return Message("assistant", (text,))


@dataclass(frozen=True)
class Rendered:
    """A span of tokens that the chat template wrote from `messages`. A teacher renders them with its own template."""

    start: int
    length: int
    messages: tuple[Message, ...]


def _shifted(spans: Iterable[Rendered], offset: int) -> tuple[Rendered, ...]:
    return tuple(replace(span, start=span.start + offset) for span in spans)


class Inserted(list[int]):
    """The ids between two generated turns, with the messages that they stand for."""

    def __init__(self, ids: Iterable[int], messages: Iterable[Message] = ()) -> None:
        super().__init__(ids)
        self.messages = tuple(messages)


@dataclass(frozen=True)
class Prompt:
    """A context. Equal prompts are computed once, in sampling and in scoring."""

    ids: tuple[int, ...]
    """With image placeholders expanded, as the model reads them."""
    pictures: tuple[Picture, ...] = ()
    unexpanded: tuple[int, ...] | None = field(default=None, compare=False)
    """With one placeholder per image, as vLLM takes them."""
    rendered: tuple[Rendered, ...] = field(default=(), compare=False, repr=False)

    def extended(self, ids: list[int], rendered: Iterable[Rendered] = ()) -> "Prompt":
        spans = (*self.rendered, *_shifted(rendered, len(self.ids)))
        return Prompt((*self.ids, *ids), self.pictures, self.unexpanded and (*self.unexpanded, *ids), spans)


@dataclass(eq=False)
class Sample:
    """A continuation of `prompt`, exactly as it is trained on.

    Every array holds one value per *generated* token, that is, per true entry of `mask`.
    """

    prompt: Prompt
    ids: list[int]
    mask: list[bool]
    text: str = ""
    truncated: bool = False
    policy: str = DEFAULT_POLICY
    temperature: float = 1.0
    sampler_logprobs: np.ndarray | None = None
    """None unless these tokens were sampled under `prompt`."""
    sampled_under: Prompt | None = None
    """The context of sampling, when it is not `prompt`."""
    confined: Sequence[tuple[int, int, Grammar]] = ()
    """The turns that were drawn under a grammar: where each starts among the generated tokens, and its length."""

    reward: float | None = None
    """None: unscorable. The sample then stays out of its group's baseline."""
    compared: bool = True
    """False for a sample that is in a group but gets no advantage, such as a supervised target."""
    advantages: np.ndarray | None = None
    segments: np.ndarray | None = None
    """Numbers from 0 that tie tokens into spans, for `ratio` and `average`."""
    prescore: bool = False
    """Ask for `values["logprobs"]` and `values["entropy"]` before credit is assigned."""
    values: dict[str, np.ndarray] = field(default_factory=dict)
    """Arrays that losses read by name. Transcripts keep them."""

    label: str = ""
    info: dict[str, Any] = field(default_factory=dict)
    """Shown in transcripts, with `label`."""

    rewards: np.ndarray | None = None
    """One per segment, where credit is given by segment. A group is then tied only if these are equal."""
    answer: str | None = None
    """What the checker found in the text."""
    taught: bool = False
    """A supervised target: the explanation term raises its likelihood."""
    sampler_entropy: np.ndarray | None = None
    """The entropy at each draw, from an engine that computes what the trainer does."""
    episode: int | None = None
    """Samples of a group with the same number are one attempt. It counts once, and they share its advantage."""
    earlier: list["Sample"] = field(default_factory=list)
    """The attempt's other sequences, where a call did not continue the one before. They are trained beside it."""
    source: Any = None
    """What the task that drew it keeps of the attempt, such as its episode."""
    rendered: Sequence[Rendered] = ()
    """The messages that were inserted between its turns, by their place in `ids`."""
    teacher_prompt: Conversation | None = None
    """The conversation that a teacher reads in place of the one that `prompt` opens with."""

    @property
    def length(self) -> int:
        return sum(self.mask)

    @property
    def generated(self) -> list[int]:
        return [token for token, generated in zip(self.ids, self.mask, strict=True) if generated]

    def under(self, prompt: Prompt) -> "Sample":
        """The same tokens, trained under another context than they were sampled under."""
        return replace(self, prompt=prompt, sampled_under=self.prompt, sampler_logprobs=None, sampler_entropy=None)

    def context(self, inserted: list[int]) -> Prompt:
        """The prompt of the next turn: this sample's exact ids, then a message."""
        return self.prompt.extended(self.ids + inserted, self._rendered_with(inserted))

    def _rendered_with(self, inserted: list[int]) -> list[Rendered]:
        added = [Rendered(len(self.ids), len(inserted), inserted.messages)] if isinstance(inserted, Inserted) else []
        return [*self.rendered, *added]

    def then(self, inserted: list[int], turn: "Sample") -> "Sample":
        """One sequence of this sample, an inserted message that carries no loss, and the next turn."""
        return replace(
            self,
            ids=self.ids + inserted + turn.ids,
            mask=self.mask + [False] * len(inserted) + turn.mask,
            text=f"{self.text}\n{turn.text}",
            truncated=self.truncated or turn.truncated,
            confined=[
                *self.confined,
                *((self.length + start, length, grammar) for start, length, grammar in turn.confined),
            ],
            rendered=[*self._rendered_with(inserted), *_shifted(turn.rendered, len(self.ids) + len(inserted))],
            sampler_logprobs=_joined(self.sampler_logprobs, turn.sampler_logprobs),
            sampler_entropy=_joined(self.sampler_entropy, turn.sampler_entropy),
        )


def _joined(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return None if first is None or second is None else np.concatenate([first, second])


_OF_THE_ATTEMPT = ("reward", "compared", "taught", "prescore", "episode")


@dataclass(eq=False)
class Group:
    """Samples that are compared with each other. A problem may have any number of groups."""

    problem: str
    samples: list[Sample]
    name: str = ""
    """Tells a problem's groups apart."""
    parent: str | None = None
    """The name of the group whose chosen sample this one continues."""
    info: dict[str, Any] = field(default_factory=dict)
    answer: str | None = None
    """The problem's known answer."""

    @property
    def members(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.compared]

    def unfolded(self) -> "Group":
        """With every sequence of each attempt as a sample of its own, and without those that hold no token."""
        samples: list[Sample] = []
        for number, last in enumerate(self.samples):
            if last.earlier:
                last.episode = number
            shared: dict[str, Any] = {name: getattr(last, name) for name in _OF_THE_ATTEMPT}
            samples += [*(replace(sequence, **shared) for sequence in last.earlier), last]
        return replace(self, samples=[sample for sample in samples if sample.length])

    @property
    def tied(self) -> bool:
        scored = [sample for sample in self.members if sample.reward is not None]
        rows = [[sample.reward] if sample.rewards is None else sample.rewards for sample in scored]
        return all(is_constant(np.array(column)) for column in zip_longest(*rows, fillvalue=0.0))


def is_constant(rewards: np.ndarray) -> bool:
    """Equal but for rounding residue, which normalising would blow up into a signal."""
    return len(rewards) < 2 or bool(np.ptp(rewards) <= 1e-9 * max(1.0, np.abs(rewards).max()))
