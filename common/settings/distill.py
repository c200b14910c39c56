"""The settings of distillation."""

from typing import Annotated

from pydantic import NonNegativeFloat, PositiveInt

from .fields import Resume, Section, Source, template

TASK_POLICY = "builtin:policy"
"""As `distill.context`: the long instruction that the task itself supplies, such as TriMPI's rulebook."""


class DistillSettings(Section):
    model: Annotated[Source, Resume.RL] = ""
    """The teacher (`--distill`): a Hub id, a folder or a run. Empty with a `context`: the model that RL starts from."""
    weight: Annotated[NonNegativeFloat, Resume.RL] = 1.0
    """Weight of the reverse KL to the teacher. 0 turns distillation off."""
    context: Annotated[Source, Resume.BEFORE_RL] = ""
    """A text file with an instruction that only the teacher reads."""
    prompt: Annotated[Annotated[str, template("question")] | None, Resume.BEFORE_RL] = None
    """The teacher's `prompt`. Unset: that of the teacher's run, or else the student's."""
    choice_prompt: Annotated[Annotated[str, template("question", "choices")] | None, Resume.BEFORE_RL] = None
    """The teacher's `choice_prompt`, for rows with options. Unset: that of its run, or else the student's."""
    samples: Annotated[PositiveInt, Resume.RL] = 1
    """Samples per problem where no row can be rewarded, in place of `group_size`."""

    @property
    def enabled(self) -> bool:
        return bool(self.weight and (self.model or self.context))
