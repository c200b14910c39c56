"""The methods around a mixture: each task's own credit and loss, and one warm start for all."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.folders import files_of
from ..data.grouping import file_names
from ..data.questions import Question
from ..loss import Term, masked, only
from ..method import Method
from ..metrics import Tally
from ..recipe import Recipe
from ..samples import Conversation, Group
from ..stages import WARM_START, Stage, Supervised
from ..task import Step
from .config import QuestionSettings
from .mixture import Mixture


class PerTask(Method[QuestionSettings, Question]):
    """Hands each group to the method of its task."""

    task: Mixture

    def credit(self, group: Group) -> None:
        for sample in group.samples:
            sample.info["from_task"] = group.info["from_task"]
        self.task.training(group.info["from_task"]).method.credit(group)

    def observe(self, groups: list[Group], tally: Tally) -> None:
        for name in self.task.members:
            if share := [group for group in groups if group.info["from_task"] == name]:
                self.task.training(name).method.observe(share, tally)


def terms_of(recipe: Recipe, step: Step) -> list[Term]:
    """A step's loss. In a mixture, it is the mean of the tasks' losses, weighted by their shares of the problems.

    One mean over all tokens would let a task with large groups or long replies drown the others.
    """
    if not isinstance(task := recipe.task, Mixture):
        return recipe.terms(step)
    least = recipe.settings.minibatches / recipe.settings.problems  # A rarer task is absent from some steps instead.
    shares = {name: max(share, least) for name, share in task.shares().items()}

    def within(name: str, term: Term) -> Term:
        weighted = masked(term.share, lambda sample: np.full(sample.length, shares[name]))
        return replace(term, share=only(lambda sample: sample.info["from_task"] == name, weighted))

    return [within(name, term) for name in task.members for term in task.training(name).terms(step)]


class MixedDemonstrations(Method[QuestionSettings, Question]):
    """One warm start on every task's demonstrations, each in the wording of the task that its file belongs to."""

    task: Mixture

    def side_files(self) -> list[Path]:
        return [file for source in self.settings.warm_start.data for file in files_of(source)]

    def stages(self, problems: list[Question]) -> list[Stage]:
        sources, shown = self.settings.warm_start.data, list[Supervised]()
        owners = [self.task.for_source(*pair)[1] for pair in zip(sources, file_names(sources), strict=True)]
        others, place = [stage for stage in super().stages(problems) if stage.name != WARM_START], 0
        for member, _, share in self.task.split(problems):
            member.settings.warm_start.data = [
                s for s, o in zip(sources, owners, strict=True) if o in (member, self.task)
            ]
            for number, stage in enumerate(member.method.stages(share) if member.settings.warm_start.data else ()):
                if isinstance(stage, Supervised) and stage.name == WARM_START:
                    shown, place = [*shown, stage], number

        def examples(folder: Path) -> list[Conversation]:
            return [example for stage in shown for example in stage.examples(folder)]

        together = Supervised(WARM_START, self.settings.warm_start, sum(stage.size for stage in shown), examples)
        return [*others[:place], together, *others[place:]]
