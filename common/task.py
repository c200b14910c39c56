"""A task: how rows become problems, and how replies to them are asked for, rewarded and scored."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Generic, Literal, TypeVar

from .component import Component, Purpose
from .grammar import Grammar, GrammarError, pattern_grammar
from .harness import Harness, Prompts
from .metrics import Metrics, Tally, fraction
from .model_interface import Sampler
from .rows.row import Row
from .samples import DEFAULT_POLICY, Conversation, Group, Sample
from .settings import Settings
from .settings.fields import fill
from .stages import TinyModel
from .system.errors import UserError, log

Output = dict[str, Any]
"""What a model did with one problem, as JSON. `outputs` is always there: a list of texts."""
Ability = Literal["known answers", "answers that can be compared"]
"""What a method may need of a task."""


@dataclass(frozen=True)
class Wording:
    """What near copies are found by. They have nearly the same `text`, and are equal in the other fields."""

    text: str
    answer: str | None
    rest: str = ""


@dataclass(kw_only=True)
class Problem:
    """One row of data. Its fields are the canonical JSONL that `prepare` writes."""

    id: str
    from_file: str = field(default="", compare=False, repr=False)
    """The short name of its source, where there are several. Like `from_task`, it is no part of the record."""
    from_task: str = field(default="", compare=False, repr=False)
    """The name of its task, in a run of several."""

    def record(self) -> dict[str, Any]:
        cells = asdict(self) | {"from_file": None, "from_task": None}
        return {name: value for name, value in cells.items() if value not in (None, [], {})}

    def identity(self) -> str:
        """What makes two rows the same problem."""
        return repr({name: value for name, value in self.record().items() if name != "id"})

    def family(self) -> str:
        """Rows of one family are held out together."""
        return self.identity()

    def parts(self) -> list[str]:
        """An evaluation row overlaps with training if any of these is also a training row's."""
        return [self.identity()]

    def wording(self) -> Wording | None:
        """None for a problem that has no near copies, such as a board."""
        return None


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


@dataclass(frozen=True)
class Known:
    """A problem's known answer, in the forms that teaching it needs."""

    answer: str
    template: str
    """How a reply ends in its `{answer}`."""
    hint: str
    """A wording that gives the `{answer}` away after the `{question}`, and asks for the reasons."""
    working: Callable[[str], str]
    """The part of a reply before it states an answer."""
    right: Callable[[str], bool | None]
    """Whether a reply gives this answer."""
    derives: Callable[[str], bool]
    """Whether a reply works the answer out, and does not merely state it."""
    solution: str | None = None


class Task(Component, ABC, Generic[S, P]):
    name: str
    headline: str
    fields: ClassVar[dict[str, tuple[str, ...]]]
    """Each field that `read` asks a row for, with the other names its column may have."""
    subject: ClassVar[tuple[str, ...]] = ("data",)
    """The settings that say what is trained on. When one differs from a preset's, its `own_data` does not apply."""
    transductive: ClassVar[bool] = False
    """True when the rows that are trained on are also the ones to be evaluated."""
    keeps_cells: ClassVar[bool] = False
    """Whether prepared rows keep every cell as the file has it, because a reward may be given them later."""
    harness_type: ClassVar[type[Harness]] = Harness
    """How the model is run on its problems."""
    settings: S
    harness: Harness
    policy_names: list[str]
    state: dict[str, Any]
    """JSON that checkpoints keep for this process."""

    @property
    def gives_columns(self) -> bool:
        """Whether the user's own code gets a row's further columns, which are then part of the data."""
        return False

    # A task may be made of tasks

    def for_problem(self, problem: P) -> "Task":
        """The task whose settings apply to a problem."""
        return self

    def for_source(self, source: str, name: str) -> tuple[str, "Task"]:
        """The task that reads a source with this short name, after the `from_task` of its problems."""
        return "", self

    # Data

    @abstractmethod
    def read(self, row: Row, purpose: Purpose) -> Iterable[P]:
        """The problems in one row. Raises `row.error(...)` when it is unusable."""

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        """The rows of the source `builtin:NAME`, if the task generates them."""
        return None

    def tiny_model(self) -> TinyModel:
        raise UserError(f"{self.name} has no tiny model. Give one with --model.")

    # Prompts

    @abstractmethod
    def conversation(self, problem: P) -> Conversation:
        """The prompt that the model is trained and evaluated under."""

    def reworded(self, problem: P, wording: str, **slots: object) -> Conversation:
        """The prompt with `wording` as its last message, where `{question}` stands for what that asks."""
        *earlier, last = self.conversation(problem)
        return [*earlier, last.with_text(fill(wording, question=last.text, **slots))]

    def contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        return [self.conversation(problem)]

    def shortest_reply(self, problem: P) -> str | None:
        """The least that a right reply holds, for checking that one can fit. None where that is not known."""
        return None

    def generated_tokens(self) -> int:
        """The most generated tokens that one context can come to hold."""
        return max(self.settings.max_new_tokens, self.settings.eval.max_new_tokens or 0)

    # Confined replies

    def grammar(self, problem: P) -> Grammar | None:
        """What the task can read as a reply to this problem, if a grammar can say so."""
        return None

    def gold_reply(self, problem: P) -> str | None:
        """A right reply, spelled as its grammar would write it."""
        return None

    def confines_by_default(self, problems: list[P]) -> bool:
        return all(map(self.grammar, problems))

    def confining(self, problem: P) -> Grammar | None:
        """The grammar that the settings hold a reply to."""
        if not self.settings.constrain:
            return None
        if pattern := self.settings.reply_pattern:
            return replace(pattern_grammar(pattern), thinks=self.thinks(problem))
        return self.grammar(problem)

    def thinks(self, problem: P) -> bool:
        """Whether replies are asked or taught to open with a `<think>` block, which a grammar must then allow."""
        taught = getattr(self.settings, "teaches_reasoning", False)
        return taught or any("<think>" in message.text for message in self.conversation(problem))

    def settle_confinement(self, problems: list[P]) -> None:
        """Decide `constrain` by the first rows that are loaded, and turn it off at a gold that it would rule out."""
        settings = self.settings
        try:
            if settings.constrain is None:
                settings.constrain = bool(settings.reply_pattern) or self.confines_by_default(problems)
            if not (settings.constrain and problems):
                return
            if settings.reply_pattern:
                pattern_grammar(settings.reply_pattern)  # Raises if it is not supported.
                return
            grammars = list(map(self.confining, problems))
        except GrammarError as error:
            raise GrammarError(f"{error} Or leave replies free with --set constrain=false.") from error
        if not (any(grammars) or self.harness.confines_calls):
            raise UserError(
                f"constrain=true needs labels, options, a JSON Schema or a catalog, and {self.name} has none for these "
                "rows. Describe the replies with --set reply_pattern=REGEX, or set constrain=false."
            )
        if self.transductive:
            return
        golds = {(grammar, self.gold_reply(row)): row for row, grammar in zip(problems, grammars, strict=True)}
        for (grammar, gold), problem in golds.items():
            if grammar and gold is not None and not grammar.accepts(gold):
                log.warning(
                    f"Replies are not confined, since that would rule out the answer of id {problem.id}: {gold[:80]}"
                )
                settings.constrain = False
                return

    # Running the model

    def make_harness(self) -> Harness:
        return self.harness_type(self)

    def draw(
        self,
        problems: Sequence[P],
        sampler: Sampler,
        n: int = 1,
        prompts: Prompts = (),
        policy: str = DEFAULT_POLICY,
    ) -> list[list[Sample]]:
        """`n` attempts at each problem, under `prompts` if those are not the task's own, as with a hint.

        Rollouts, votes, explanations and evaluation all come through here on their way to the harness.
        """
        return self.harness.draw(problems, sampler, n, prompts, policy)

    def check_other_prompts(self, method: str) -> None:
        """Refuse a method that draws under prompts of its own, if this task cannot be asked under them."""
        try:
            inspect.signature(self.draw).bind([], None, 1, prompts=())
        except TypeError:
            raise UserError(
                f"{method} draws under prompts of its own, which the draw of {self.name} does not take. "
                "Define it as draw(self, problems, sampler, n=1, **options), and pass the options on to super().draw."
            ) from None

    # What methods rely on

    def lacks(self, ability: Ability) -> str | None:
        """Why the task cannot give a method what it needs, or None if it can."""
        return "its task has no single answer that a reply ends in"

    def known(self, problem: P) -> Known:
        """Defined by a task that has known answers."""
        raise NotImplementedError

    def reward(self, problem: P, sample: Sample) -> float | None:
        raise NotImplementedError("define `reward`, or replace `rollout`")

    def reward_groups(self, problems: Sequence[P], groups: Sequence[Group], step: Step[P]) -> None:
        """Set `reward` on every sample of a rollout."""
        for problem, group in zip(problems, groups, strict=True):
            for sample in group.samples:
                sample.reward = self.reward(problem, sample)

    def rewards_attempts(self) -> bool:
        return type(self).reward is not Task.reward or type(self).reward_groups is not Task.reward_groups

    def counters(self) -> dict[str, int]:
        """Running totals. What each rollout adds to them is logged."""
        return {}

    # Evaluation and use

    def solve(self, problems: Sequence[P], sampler: Sampler) -> list[Output]:
        """Run the model on problems, without their labels."""
        drawn = self.draw(problems, sampler, self.settings.eval.samples)
        return [self.harness.output(samples, sampler) for samples in drawn]

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        """What an evaluation keeps of one problem's attempts."""
        return output_of(samples)

    @abstractmethod
    def score(self, problems: Sequence[P], outputs: Sequence[Output]) -> Metrics:
        """Metrics that include `headline`, wherever labels allow it."""

    def lacks_headline(self, problems: Sequence[P]) -> str | None:
        """Why a transductive task's rows will give no `headline`. None if they will."""
        return None

    def headline_of(self, metrics: Metrics) -> str:
        """The name of the main one among an evaluation's metrics."""
        return self.headline

    def answer(self, problem: P, output: Output) -> dict[str, Any]:
        """What `predict` adds to a row."""
        return output

    def example(self) -> dict[str, Any] | None:
        """For the model card of a task with several prompts: a made-up `row`, and its `prompts` by name."""
        return None

    def describe_change(self, problems: Sequence[P], before: Sequence[Output], after: Sequence[Output]) -> list[str]:
        """Lines for a run's summary, where the rows have no labels and so no score shows what training did."""
        return []

    # Serving

    def request_cells(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """The row that a plain chat request stands for."""
        return {"prompt": messages}

    def response(self, problem: P, output: Output) -> str:
        """The text that a request is answered with."""
        return self.answer(problem, output).get("response") or output["outputs"][0]

    def roles(self) -> dict[str, str]:
        """The roles that a request may name as its `model` to get one reply, each with its policy."""
        return {}

    def role_conversation(self, role: str, conversation: Conversation) -> Conversation:
        """A request's messages as that role reads them."""
        return conversation


def output_of(samples: Sequence[Sample]) -> Output:
    return {"outputs": [sample.text for sample in samples], "truncated": [s.truncated for s in samples]}


def truncation_rate(outputs: Sequence[Output]) -> Metrics:
    """Absent for saved text that does not say whether it was cut off."""
    if not all(output.get("truncated") for output in outputs):
        return {}
    return {"truncation_rate": fraction(sum(o["truncated"]) / len(o["truncated"]) for o in outputs)}
