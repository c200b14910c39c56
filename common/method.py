"""A method: the stages, which samples are compared, their credit, and the loss."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic

from . import credit
from .component import Component
from .loss import Term, grpo_terms
from .metrics import Tally
from .model_interface import Sampler
from .samples import DEFAULT_POLICY, Group
from .settings.fields import Section
from .stages import Reinforcement, Stage
from .task import Ability, P, S, Step, Task

HOOKS = ("stages", "policies", "samples_per_problem", "rollout", "credit", "loss", "observe", "review")


class Method(Component, Generic[S, P]):
    """A method wraps another, and overrides the hooks that it changes. The innermost one is `PlainGRPO`."""

    needs: ClassVar[tuple[Ability, ...]] = ()
    """What it asks of the task. A pair whose task lacks one is refused."""
    part_settings: ClassVar[type[Section] | None] = None
    """Set by a method that `--with` can add to others: the settings that it brings along."""
    task: Task[Any, P]
    settings: S
    state: dict[str, Any]
    """JSON that checkpoints keep for this process. All of a recipe's methods share it."""

    def __init__(self, inner: "Method") -> None:
        self.inner, self.task, self.settings, self.state = inner, inner.task, inner.settings, inner.state

    def stages(self, problems: list[P]) -> list[Stage]:
        return self.inner.stages(problems)

    def policies(self) -> dict[str, bool]:
        """Each policy's name, and whether it is trained."""
        return self.inner.policies()

    def samples_per_problem(self) -> int:
        """The most sequences that one problem's rollout draws, for the plan."""
        return self.inner.samples_per_problem()

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        """The groups of samples to compare, with their rewards."""
        return self.inner.rollout(problems, sampler, step)

    def credit(self, group: Group) -> None:
        """Set `advantages` on the group's members."""
        self.inner.credit(group)

    def loss(self, step: Step[P]) -> list[Term]:
        return self.inner.loss(step)

    def observe(self, groups: list[Group], tally: Tally) -> None:
        """Log what is known only once credit is assigned."""
        self.inner.observe(groups, tally)

    def review(self, metrics: dict[str, float]) -> str | None:
        """A warning for the user, from one rollout's metrics over all processes."""
        return self.inner.review(metrics)


def rewarded_groups(task: Task, problems: Sequence[Any], sampler: Sampler, step: Step, size: int) -> list[Group]:
    """For each problem, one group of `size` attempts."""
    drawn = task.draw(problems, sampler, size)
    groups = [Group(problem.id, samples) for problem, samples in zip(problems, drawn, strict=True)]
    task.reward_groups(problems, groups, step)
    return groups


class PlainGRPO(Method[S, P]):
    def __init__(self, task: Task[S, P], state: dict[str, Any]) -> None:
        self.task, self.settings, self.state = task, task.settings, state

    def stages(self, problems: list[P]) -> list[Stage]:
        return [Reinforcement()]

    def policies(self) -> dict[str, bool]:
        return {DEFAULT_POLICY: True}

    def samples_per_problem(self) -> int:
        return self.settings.group_size

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        return rewarded_groups(self.task, problems, sampler, step, self.settings.group_size)

    def credit(self, group: Group) -> None:
        credit.assign(group, self.settings.advantage, self.settings.advantage_epsilon)

    def loss(self, step: Step[P]) -> list[Term]:
        return grpo_terms(self.settings)

    def observe(self, groups: list[Group], tally: Tally) -> None:
        pass

    def review(self, metrics: dict[str, float]) -> str | None:
        return None
