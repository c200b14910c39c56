"""The reward interface, its input, and the parsing of reward specs in the settings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..samples import Conversation, Message
from ..settings import usercode
from ..settings.usermodules import helpers
from ..system.files import digest, file_digest
from ..task import Step

CHECKER = "checker"
"""Names the checker's own reward."""
JUDGE, RUBRIC, MODEL = KINDS = "judge", "rubric", "model"
"""The prefixes of reward specs: a trained judge's run, a rubric file, and a reward model."""
LOGGED = "custom/"
"""The prefix of metrics that a reward sends to `log_metric`, so that they cannot overwrite built-in ones."""


@dataclass(frozen=True)
class Reply:
    """One completion, with everything that a reward may read about it."""

    problem: Any
    prompt: str | list[dict[str, Any]]
    text: str
    ids: list[int] | None
    columns: dict[str, Any]
    shown: Conversation
    """The prompt as the model saw it, with the task's template applied."""
    messages: list[dict[str, Any]] | None = None
    """All that followed the prompt in an episode. Unset: the one reply, `text`."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Further arguments of a function, such as `environments`. Unlike the rest, they are not copied."""
    earned: dict[str, float | None] = field(default_factory=dict)
    """Rewards that it has already, such as its environment's. Each joins the sum with weight 1."""

    def as_messages(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The prompt and the completion."""
        prompt = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        return prompt, self.messages or [{"role": "assistant", "content": self.text}]

    def conversation(self) -> Conversation:
        """What the model was asked. An episode's `prompt` holds what its environment added."""
        if self.messages is None:
            return self.shown
        pictures = tuple(part for message in self.shown for part in message.parts if not isinstance(part, str))
        *earlier, last = map(Message.of, self.as_messages()[0])
        return [*earlier, replace(last, parts=(*pictures, *last.parts))]


class Reward(ABC):
    none_is_failure = False
    """Whether its None leaves a completion unscored, whatever the other rewards gave."""
    calls_per_group = 0
    """Requests to a judge per group, for the cost estimate."""

    @abstractmethod
    def score(self, groups: Sequence[Sequence[Reply]], step: Step) -> list[float | None]:
        """One number or None for each reply. A group holds the attempts at one problem."""

    def fingerprint(self) -> object:
        """What its scores depend on besides its name and its files, such as a model's weights. Any JSON."""
        return None

    def try_on(self, replies: Sequence[Reply], more: Sequence[str], call: bool) -> None:  # noqa: B027
        """Reject rows that it could not score. `more` names arguments that exist only in a real rollout."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A reward model that is given as an object."""

    model: Any
    tokenizer: Any = None

    @property
    def __name__(self) -> str:
        return MODEL


Opener = Callable[[str, Any, Any], Reward]
"""Builds a reward from its name, the part of its spec after the prefix, and the settings."""


def kind_of(spec: str) -> tuple[str | None, str]:
    """One of `KINDS` and what follows it. None for code and for the checker."""
    kind, _, rest = spec.partition(":")
    return (kind, rest) if kind in KINDS else (None, spec)


def anchored(spec: str) -> str:
    """The spec with an absolute path, so that a run can be used from anywhere."""
    kind, rest = kind_of(spec)
    if spec != CHECKER and not spec.partition(":")[2]:
        raise ValueError(
            f"write '{spec}' as FILE.py:FUNCTION, MODULE:FN, rubric:FILE, model:NAME, judge:RUN or checker"
        )
    if kind is None:
        return usercode.anchored(spec)
    path = Path(rest).expanduser()
    if kind != JUDGE and rest.isidentifier() and not path.exists() and Path(f"{kind}.py").is_file():
        return usercode.anchored(f"{kind}.py:{rest}")  # The user's own module of that name.
    return spec if kind == MODEL and not path.exists() else f"{kind}:{path.resolve()}"


def names_of(specs: Sequence[str]) -> list[str]:
    """What each reward is logged as."""
    names = [kind_of(spec)[0] or spec.rpartition(":")[2] for spec in specs]
    return [name if name not in names[:i] else f"{name}_{names[: i + 1].count(name)}" for i, name in enumerate(names)]


def is_code(spec: str) -> bool:
    return spec != CHECKER and kind_of(spec)[0] is None


def rubrics(specs: Sequence[str]) -> list[Path]:
    return [Path(rest) for kind, rest in map(kind_of, specs) if kind == RUBRIC]


def key_of(specs: Sequence[str]) -> str:
    """A hash of the reward specs and of their source and rubric files."""
    code = [path for file in map(usercode.file_of, specs) if file for path in (file, *helpers(file, file.parent))]
    return digest(specs, [file_digest(file) for file in (*code, *rubrics(specs)) if file.is_file()])[:16]
