"""A recipe: a task, the harness that runs the model on it, and a method with its stages, under one name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from .component import Component, Purpose
from .loss import Term, format_term, smoothing_term
from .method import HOOKS, Method, PlainGRPO
from .model_interface import Sampler, Workload
from .samples import Conversation, Group
from .settings import Settings, usermodules
from .system.errors import UserError
from .task import P, S, Step, Task


class Recipe(Method[S, P], Task[S, P]):
    """The core works with what it holds: `task`, `harness` and `method`, whose `stages` it runs.

    A recipe's class derives from its task's class and lists its `methods`. A subclass may override the hooks of both:
    its task hooks are the task's, and its method hooks wrap the listed methods, which `super()` reaches.
    """

    title: str = ""
    summary: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    settings_type: ClassVar[type[Settings]] = Settings
    methods: ClassVar[tuple[type[Method], ...]] = ()
    """Each wraps the one before it, and the first wraps plain GRPO."""
    baselines: ClassVar[tuple[str, ...]] = ("grpo",)
    """The variants that `compare` sets against the method."""
    part: ClassVar[type[Method] | None] = None
    """What `--with` adds of this recipe to another."""
    origin: str = ""
    """`FILE.py:CLASS`, for a recipe from outside the package."""

    def __init__(self, settings: S, preset: str = "", variant: str = "") -> None:
        self.settings, self.preset, self.variant, self.state = settings, preset, variant, {}
        self.compose(self)

    def compose(self, task: Task) -> None:
        """Build the harness and the methods around a task: the recipe's own, or a mixture of such tasks."""
        settings, self.task = self.settings, task
        self.harness = task.make_harness()
        self.components: list[Component] = [self.task, self.harness]
        self.method: Method = PlainGRPO(self.task, self.state)
        for method in self.methods if settings.method_hooks else self.built_in_base().methods:
            self.add(method)
        self.inner = self.method
        if settings.method_hooks:
            self._check_needs(type(self), "Its method")
            self.method = self
        elif isinstance(self.method, PlainGRPO) and not self.rewards_attempts():
            raise UserError(
                f"Plain GRPO needs a reward for each attempt, and {type(self).__name__} gives them only in its "
                "rollout. Define reward(self, problem, sample) as well."
            )

    @property
    def policy_names(self) -> list[str]:  # type: ignore[override]
        return list(self.method.policies())

    def add(self, method: type[Method], called: str = "Its method") -> None:
        """Wrap one more method around the recipe's."""
        self._check_needs(method, called)
        self.method = method(self.method)
        self.components.append(self.method)

    def _check_needs(self, method: type[Method], called: str) -> None:
        for ability in (ability for base in method.__mro__ for ability in vars(base).get("needs", ())):
            if reason := self.task.lacks(ability):
                raise UserError(f"{called} needs {ability}, and {self.name} has none: {reason}.")

    @classmethod
    def for_settings(cls, stored: dict[str, Any], named: dict[str, Any]) -> type["Recipe"]:
        """The class to use, where a method has several. Code that is `named` may be run, and none `stored`."""
        return cls

    @classmethod
    def built_in_base(cls) -> type["Recipe"]:
        """The nearest recipe of this package that it derives from, or is."""
        return next(base for base in cls.__mro__ if issubclass(base, Recipe) and is_built_in(base))

    @classmethod
    def changes_method(cls) -> bool:
        """Whether `method_hooks=false` leaves anything out."""
        overridden = any(getattr(cls, hook) is not getattr(Method, hook) for hook in HOOKS)
        return overridden or cls.methods != cls.built_in_base().methods

    def roll_out(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        """The method's rollout, within the harness."""
        groups = self.harness.rollout(self.method, problems, sampler, step)
        drawn = [sample for group in groups for sample in group.members if sample.length]
        if self.settings.constrain and self.settings.reply_pattern and drawn and not any(s.confined for s in drawn):
            raise UserError(
                f"{self.name} does not hold these replies to reply_pattern. Unset it, or in a recipe of your own, "
                "draw with super().draw."
            )
        return groups

    def workload(self) -> Workload:
        """What the samplers and the memory estimate need to know of this recipe."""
        method = self.method
        needs = {need for term in method.loss(Step()) if term.weight for need in term.needs}
        return Workload(
            settings=self.settings,
            policies=method.policies(),
            generated_tokens=self.task.generated_tokens(),
            samples_per_problem=method.samples_per_problem(),
            needs_reference=bool(needs & {"reference", "divergence"}),
        )

    def terms(self, step: Step[P]) -> list[Term]:
        """The method's loss, and the term that acts on any confined reply."""
        return [
            *self.method.loss(step),
            format_term(self.settings.grammar_weight),
            smoothing_term(self.settings.label_smoothing),
        ]

    def restore(self, state: dict[str, Any]) -> None:
        """In place, since its components share it."""
        kept = dict(state)
        self.state.clear()
        self.state.update(kept)

    # Asking every component

    def survey_all(self, problems: list[P], purpose: Purpose) -> None:
        for component in self.components:
            component.survey(problems, purpose)
        self.task.settle_confinement(problems)

    def check_all(self, purpose: Purpose) -> None:
        for component in self.components:
            component.check(purpose)

    def all_side_files(self) -> list[Path]:
        return [file for component in self.components for file in component.side_files()]

    def all_user_code(self) -> list[str]:
        return [
            *filter(None, [self.origin]),
            *(spec for component in self.components for spec in component.user_code()),
        ]

    def all_contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        return [context for component in self.components for context in component.contexts(problem, purpose)]


def is_built_in(kind: type) -> bool:
    """Whether the class is this package's. The user's files are imported as submodules of `usermodules`."""
    return kind.__module__.startswith("grpo_recipes.") and not kind.__module__.startswith(usermodules.__name__)
