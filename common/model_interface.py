"""What tasks and methods may ask of a model. The model layer, or a server, provides it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from .grammar import Grammar
from .samples import DEFAULT_POLICY, Conversation, Message, Prompt, Sample
from .settings import Settings


class Chat(Protocol):
    """Conversations ↔ token ids."""

    positions: int | None
    """The model's context length, where it states one."""
    sees_images: bool

    @property
    def piece(self) -> Callable[[int], str]:
        """One token's own text."""

    def inert(self, text: str) -> str:
        """The text with its special tokens escaped, so that it cannot end a turn."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int], control: bool = False) -> str: ...

    def prompt(self, conversation: Conversation) -> Prompt: ...

    def opens_thinking(self) -> bool:
        """Whether a reply starts inside a `<think>` block."""

    def next_turn(self, sample: Sample, *messages: Message) -> list[int]:
        """The ids that close `sample`'s turn, add `messages` and open the reply."""

    def keeps(self, conversation: Conversation, reply: Message) -> bool:
        """Whether the model is still shown all of `reply` once `conversation` has gone on past it."""

    def message(self, sample: Sample, tools: Sequence[str] = ()) -> Message:
        """A turn that was drawn with these tools on offer, with its calls. One that does not parse has no name."""

    def call_grammar(
        self, tools: Sequence[str], required: bool, parallel: bool = True, otherwise: Grammar | None = None
    ) -> Grammar:
        """Calls to `tools`. Unless one is `required`, the reply may instead be free text, or `otherwise` if given."""

    def reply(self, prompt: Prompt, text: str) -> Sample:
        """A finished reply that was written, not sampled."""


class Sampler(Protocol):
    @property
    def chat(self) -> Chat: ...

    @property
    def sampling(self) -> Any:
        """The token limit, temperature and stop strings that apply unless a call changes them."""

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int = 1,
        policy: str = DEFAULT_POLICY,
        seeds: Sequence[int] = (),
        grammars: Sequence[Grammar | None] = (),
        **changes: Any,
    ) -> list[list[Sample]]:
        """`n` samples of each prompt, confined to its grammar if it has one."""

    def closing(self, sample: Sample) -> list[int]:
        """The tokens that complete a confined reply that was cut off. Empty if none are found."""

    def seeds(self, count: int) -> list[int]:
        """The next seeds, for draws whose order is not fixed."""

    def using(self, **changes: Any) -> AbstractContextManager[None]:
        """Inside it, `sampling` has these changes."""


@dataclass(frozen=True)
class Workload:
    """What a run asks of the model. Samplers and memory estimates are sized from this, and never see a recipe."""

    settings: Settings
    policies: dict[str, bool]
    """Each policy's name, and whether it is trained."""
    generated_tokens: int
    """The most generated tokens that one context can come to hold."""
    samples_per_problem: int
    needs_reference: bool
    """Whether the loss reads a reference model."""
