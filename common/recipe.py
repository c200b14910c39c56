"""What a recipe is. The defaults of `rollout`, `credit` and `loss` are plain GRPO."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from . import credit
from .data.rows import Row
from .errors import UserError
from .loss import Term, grpo_terms
from .metrics import Metrics, Tally, fraction
from .samples import DEFAULT_POLICY, Conversation, Group, Sample
from .settings import Settings
from .stages import Reinforcement, Stage, TinyModel

if TYPE_CHECKING:
    from .model.sampler import Sampler

Purpose = Literal["train", "eval", "predict", "prepare"]
"""Why rows are being read. `predict` needs no labels; `prepare` keeps whatever training or evaluation reads."""
Output = dict[str, Any]
"""What a model did with one problem, as JSON. `outputs` is always there: a list of texts."""


@dataclass(kw_only=True)
class Problem:
    """One row of data. Its fields are the canonical JSONL that `prepare` writes."""

    id: str

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value not in (None, [], {})}

    def identity(self) -> str:
        """What makes two rows the same problem."""
        return repr({name: value for name, value in self.record().items() if name != "id"})

    def family(self) -> str:
        """Rows of one family are held out together."""
        return self.identity()

    def parts(self) -> list[str]:
        """An evaluation row overlaps with training if any of these is also a training row's."""
        return [self.identity()]


S = TypeVar("S", bound=Settings)
P = TypeVar("P", bound=Problem)


@dataclass
class Step(Generic[P]):
    """Where in training a rollout stands."""

    number: int = 0
    """Optimiser steps already taken."""
    total: int = 1
    tally: Tally = field(default_factory=Tally)
    """Whatever is added here is logged."""
    upcoming: Callable[[int], list[P]] = lambda rollouts: []
    """This process's problems in this rollout and the following ones."""


class Recipe(ABC, Generic[S, P]):
    name: ClassVar[str]
    title: ClassVar[str]
    summary: ClassVar[str]
    paper: ClassVar[str] = ""
    headline: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    fields: ClassVar[dict[str, tuple[str, ...]]]
    """Each field that `read` asks a row for, with the other names its column may have."""
    baselines: ClassVar[tuple[str, ...]] = ("grpo",)
    """The variants that `compare` sets against the method."""
    transductive: ClassVar[bool] = False
    """True when the method is meant to be evaluated on the rows it trains on."""

    def __init__(self, settings: S, preset: str = "", variant: str = "") -> None:
        self.settings, self.preset, self.variant = settings, preset, variant
        self.state: dict[str, Any] = {}
        """JSON that checkpoints keep for this process."""

    # Data

    @abstractmethod
    def read(self, row: Row, purpose: Purpose) -> Iterable[P]:
        """The problems in one row. Raises `row.error(...)` when it is unusable."""

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        """The rows of the source `builtin:NAME`, if the recipe generates them."""
        return None

    def side_files(self) -> list[Path]:
        """Files besides `data` that the settings name, such as a catalog. Resuming notices a change in them."""
        return []

    def user_code(self) -> list[str]:
        """The user's own code that the settings name, as `FILE.py:NAME` or `MODULE:NAME`. None of it is run here."""
        return []

    def survey(self, problems: list[P], purpose: Purpose) -> None:
        """Sees all loaded problems, to settle what no single row can, such as the set of labels."""

    def check(self, purpose: Purpose) -> None:
        """Refuse, before any weights load, what settings alone cannot show to be impossible."""

    def tiny_model(self) -> TinyModel:
        raise UserError(f"{self.name} has no tiny model. Give one with --model.")

    @abstractmethod
    def conversation(self, problem: P) -> Conversation:
        """The prompt that the model is trained and evaluated under."""

    def contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        """Every prompt that a problem leads to, for checking lengths. Generated turns are left empty."""
        return [self.conversation(problem)]

    def generated_tokens(self) -> int:
        """The most generated tokens that one context can come to hold."""
        return max(self.settings.max_new_tokens, self.settings.eval.max_new_tokens or 0)

    # Training

    def stages(self, problems: list[P]) -> list[Stage]:
        return [Reinforcement()]

    def policies(self) -> dict[str, bool]:
        """Each policy's name, and whether it is trained."""
        return {DEFAULT_POLICY: True}

    def samples_per_problem(self) -> int:
        """The most sequences that one problem's rollout draws, for the plan."""
        return self.settings.group_size

    def reward(self, problem: P, sample: Sample) -> float | None:
        raise NotImplementedError("define `reward`, or replace `rollout`")

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        prompts = [sampler.chat.prompt(self.conversation(problem)) for problem in problems]
        groups = []
        for problem, samples in zip(problems, sampler.sample(prompts, self.settings.group_size), strict=True):
            for sample in samples:
                sample.reward = self.reward(problem, sample)
            groups.append(Group(problem.id, samples))
        return groups

    def credit(self, group: Group) -> None:
        """Set `advantages` on the group's members."""
        credit.assign(group, self.settings.advantage, self.settings.advantage_epsilon)

    def loss(self, step: Step[P]) -> list[Term]:
        return grpo_terms(self.settings)

    def observe(self, groups: list[Group], tally: Tally) -> None:
        """Log what is known only once credit is assigned."""

    def review(self, metrics: dict[str, float]) -> str | None:
        """A warning for the user, from one rollout's metrics over all processes."""
        return None

    # Evaluation and use

    def solve(self, problems: Sequence[P], sampler: Sampler) -> list[Output]:
        """Run the model on problems, without their labels."""
        prompts = [sampler.chat.prompt(self.conversation(problem)) for problem in problems]
        return [output_of(samples) for samples in sampler.sample(prompts, self.settings.eval.samples)]

    @abstractmethod
    def score(self, problems: Sequence[P], outputs: Sequence[Output]) -> Metrics:
        """Metrics that include `headline`, wherever labels allow it."""

    def answer(self, problem: P, output: Output) -> dict[str, Any]:
        """What `predict` adds to a row."""
        return output


def output_of(samples: Sequence[Sample]) -> Output:
    return {"outputs": [sample.text for sample in samples], "truncated": [s.truncated for s in samples]}


def truncation_rate(outputs: Sequence[Output]) -> Metrics:
    """Absent for saved text that does not say whether it was cut off."""
    if not all(output.get("truncated") for output in outputs):
        return {}
    return {"truncation_rate": fraction(sum(o["truncated"]) / len(o["truncated"]) for o in outputs)}
