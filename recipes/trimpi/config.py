"""TriMPI's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ...common.grading.checkers import CheckerName
from ...common.grpo.config import TruncationSettings
from ...common.settings import Settings, StageSettings
from ...common.settings.distill import TASK_POLICY
from ...common.settings.fields import Resume, Section, Source, template
from ...common.system.errors import suggest
from ...common.teacher import TeacherSettings

ATTRIBUTES = {
    "shape": ("cube", "sphere", "cylinder"),
    "size": ("small", "large"),
    "material": ("rubber", "metal"),
    "color": ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
}
ATTRIBUTE_OF = {value: attribute for attribute, values in ATTRIBUTES.items() for value in values}
Share = Annotated[float, Field(ge=0, le=1)]


class ClevrSettings(Section):
    depth: Annotated[int, Field(ge=1, le=10)] = 2
    """Depth of each decision tree. 2, 4 and 6 give 4, 16 and 55 outcomes."""
    policies: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of decision trees. A scene that names none is asked under each."""
    seed: NonNegativeInt = 0
    """The seed of the trees and the drawn scenes, which is independent of the run's seed."""
    values: list[str] = list(ATTRIBUTE_OF)
    """The attribute values that trees test and drawn objects take."""
    pictured: Share = 0.0
    """Share of tests that show their value as an image crop. 0 is ClevrPolicy-T, and above it -M."""
    crops_from: Source = ""
    """A CLEVR scene file whose images supply those crops. Empty: they are drawn."""
    style: Literal["prose", "terse"] = "prose"
    """Write a tree as numbered sections of `prose`, or `terse`, with one word per test, for the tiny model."""
    images: Source = ""
    """The folder of a scene file's images, in which a missing one is an error. Empty: look beside the file, and draw
    those not found, with a warning."""
    max_scenes: PositiveInt | None = None
    """Read only this many unlabelled scenes of a file."""
    drawn_train: PositiveInt = 2000
    """The number of scenes in `builtin:clevr/train`."""
    drawn_test: PositiveInt = 200
    """Scenes in `builtin:clevr/validation`, and in `builtin:clevr/test`."""
    balanced: bool = False
    """Ask each drawn scene under one policy, and make that policy's outcomes equally common."""
    objects: tuple[PositiveInt, PositiveInt] = (3, 10)
    """Fewest and most objects in a drawn scene."""
    grid: Annotated[int, Field(ge=2, le=16)] = 4
    """Drawn objects stand in the cells of a grid with this many columns and rows."""
    side: Annotated[int, Field(ge=16, le=2048)] = 336
    """Side of a drawn scene, in pixels."""

    @field_validator("values")
    @classmethod
    def _known(cls, values: list[str]) -> list[str]:
        for value in values:
            if value not in ATTRIBUTE_OF:
                raise ValueError(f"'{value}' is not a CLEVR value. {suggest(value, ATTRIBUTE_OF)[:-1]}")
        if not values:
            raise ValueError("name at least one value")
        return list(dict.fromkeys(values))

    @model_validator(mode="after")
    def _objects_fit(self) -> Self:
        if not self.objects[0] <= self.objects[1] <= self.grid**2:
            raise ValueError(f"objects must be [fewest, most], and at most the grid's {self.grid**2} cells")
        return self


class TraceSettings(Section):
    rows: PositiveInt | None = None
    """The most training rows that get a trace for the supervised stages. Unset: all."""
    show_answer: bool | None = None
    """Tell the teacher the answer and keep every trace. Unset: on only for the paper's tool-call data."""
    rl_only_on_traced: bool = False
    """RL leaves out the rows that have no trace."""


class CheckSettings(Section):
    """What an evaluation measures besides accuracy."""

    with_policy: bool = False
    """Keep the policy in the prompt: the in-context baseline, or the policy restored after training."""
    override: bool = False
    """Also answer with a changed policy in the prompt, against that policy's answers."""
    override_policy: Source = ""
    """The changed Markdown file, for your own policy. Rows then need an `override_answer`."""
    blank_images: bool = False
    """Also answer with every image of the query blanked."""
    prefill_rows: NonNegativeInt = 0
    """Rows on which the time to the first token is measured, with and without the policy."""
    referral_rows: PositiveInt = 100
    """The number of responses that `judge` rates for how faithfully they cite the policy."""


class PolicySettings(Section):
    """The settings that `--with trimpi` adds to another method."""

    policy: Source = ""
    """The long instruction that half of each group sees: a Markdown file, with or without images."""


class TrimpiSettings(TruncationSettings, Settings):
    policy: Source = ""
    """Your own policy: a Markdown file, with or without images. Empty: ClevrPolicy or GTAPolicy, by the rows."""
    policy_rollout: Annotated[bool, Resume.RL] = True
    """Add `group_size` samples drawn with the policy in the prompt to each group."""
    equal_samples: Annotated[bool, Resume.RL] = False
    """Draw twice `group_size` without PolicyRollout too, so that baselines sample as much as the method."""
    reasoning: bool = True
    """Ask for a trace before the answer. Off: the answer alone, which needs no teacher."""
    last_stage: Literal["rl", "answers"] = "rl"
    """End with `rl`, or with SFT on the `answers` of the rows without a trace, at RL's steps, batch and rate."""
    format_weight: Annotated[Share, Resume.RL] = 0.1
    """The format's share of the reward. Accuracy has the rest."""
    prompt: Annotated[str, template("query")] = (
        "{query}\n\nReason inside <think> </think>, then give the answer in \\boxed{}."
    )
    """The template of the user's message."""
    direct_prompt: Annotated[str, template("query")] = "{query}\n\nGive only the answer, in \\boxed{}."
    """Replaces `prompt` when `reasoning` is off."""
    checker: CheckerName | None = None
    """For your own rows: math, choice, text or json compares the boxed answer, and FILE.py:NAME grades the whole reply.
    Unset: text is compared without letter case, spacing and LaTeX escapes, and numbers and JSON by value."""
    answer_schema: Annotated[dict[str, Any] | None, Resume.BEFORE_RL] = None
    """For custom rows: the JSON Schema, or the `enum` of labels, that confines the box. Unset: that of the answers."""
    matching: Literal["exact", "paper"] = "exact"
    """For custom rows without a checker. `exact` is right or wrong; `paper` gives tool calls partial credit."""
    similarity_model: Source = ""
    """An encoder for BERTScore on a tool call's free-text arguments, under `matching=paper`. Empty: word-overlap F1."""
    similarity_layer: int = -1
    """The encoder's layer that BERTScore compares."""

    pretrain: StageSettings = StageSettings(epochs=5, learning_rate=1e-5)
    sft: StageSettings = StageSettings(epochs=5, learning_rate=1e-4, lora_rank=8)
    traces: TraceSettings = TraceSettings()
    teacher: TeacherSettings = TeacherSettings()
    judge: TeacherSettings = TeacherSettings()
    clevr: ClevrSettings = ClevrSettings()
    checks: CheckSettings = CheckSettings()

    @property
    def supervised(self) -> bool:
        return self.pretrain.enabled or self.sft.enabled

    @property
    def trains_with_policy(self) -> bool:
        """Whether some stage puts the policy in a prompt of the trained model."""
        in_rl = self.policy_rollout or (self.distill.enabled and self.distill.context == TASK_POLICY)
        return self.pretrain.enabled or (in_rl and self.steps != 0 and self.last_stage == "rl")

    @model_validator(mode="after")
    def _similarity_is_for_partial_credit(self) -> Self:
        if self.similarity_model:
            self.matching = "paper"
        return self

    @model_validator(mode="after")
    def _traces_divide_the_rows(self) -> Self:
        if (self.traces.rl_only_on_traced or self.last_stage == "answers") and not (self.supervised and self.reasoning):
            raise ValueError(
                "traces.rl_only_on_traced and last_stage=answers divide the rows by their traces, and none are "
                "written. Turn on reasoning, and pretrain or sft"
            )
        return self
