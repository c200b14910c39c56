"""AT-GRPO: a team of agents, trained on groups that branch at every (problem, agent, turn)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.data.rows import Row
from ...common.errors import UserError, log
from ...common.metrics import Metrics
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Conversation, Group, user
from ...common.stages import Stage, TinyModel
from ...data import word_problems
from . import data, envs, evaluate, rollout, tiny
from .config import AtgrpoSettings
from .data import Instance
from .team import FRAMING_TOKENS, Team

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler


class ATGRPO(Recipe[AtgrpoSettings, Instance]):
    name = "atgrpo"
    title = "AT-GRPO"
    paper = "arXiv 2510.11062"
    summary = "Trains a team of agents by branching at every agent's turn and comparing replies to one prompt."
    headline = "success"
    settings_type = AtgrpoSettings
    fields = envs.BUILT_IN["plan-path"].fields
    baselines = ("grpo", "adapters", "models")

    def __init__(self, settings: AtgrpoSettings, preset: str = "", variant: str = "") -> None:
        super().__init__(settings, preset, variant)
        self.env = envs.find(settings.env)(settings)
        self.team = Team(self.env)
        self.fields = self.env.fields  # type: ignore[misc]
        self._reviewed = False

    def read(self, row: Row, purpose: Purpose) -> Iterable[Instance]:
        return [data.instance(self.env, self.env.read(row, labelled=purpose != "predict"), row.id)]

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        kind, _, split = name.partition("/")
        if kind != "generated" or split not in data.SPLITS:
            return word_problems.rows(name)
        if self.settings.env == "math":
            return word_problems.rows(f"word-problems/{split}")
        return data.generated(self.env, split)

    def side_files(self) -> list[Path]:
        return [file] if (file := envs.file_of(self.settings.env)) else []

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and not any(self.policies().values()):
            raise UserError("Every role is frozen, so nothing would be trained. Unfreeze one.")
        if self.env.runs_code:
            self.env.sandbox.check()

    def tiny_model(self) -> TinyModel:
        return tiny.MODEL

    def conversation(self, problem: Instance) -> Conversation:
        return self.contexts(problem, "train")[0]

    def contexts(self, problem: Instance, purpose: Purpose) -> list[Conversation]:
        """Each role's first prompt. What later ones quote is bounded, and counted in `generated_tokens`."""
        state = self.team.begin(problem).state
        return [said for role in self.team.roles if (said := self.team.conversation(state, role))] or [[user("")]]

    def generated_tokens(self) -> int:
        replies = [super().generated_tokens(), *(role.max_new_tokens or 0 for role in self.settings.roles.values())]
        return max(replies) + self.settings.history_bytes + FRAMING_TOKENS

    def stages(self, problems: list[Instance]) -> list[Stage]:
        if not self._reviewed and (warning := self.env.review([problem.task for problem in problems])):
            log.warning(warning)
        self._reviewed = True
        return super().stages(problems)

    def policies(self) -> dict[str, bool]:
        return {self.team.policy(role): not self.settings.role(role).frozen for role in self.team.roles}

    def samples_per_problem(self) -> int:
        return self.settings.group_size * self.team.turns * len(self.team.roles)

    def rollout(self, problems: Sequence[Instance], sampler: Sampler, step: Step[Instance]) -> list[Group]:
        return rollout.roll_out(self.team, problems, sampler, step.tally)

    def credit(self, group: Group) -> None:
        if self.settings.sampling == "trajectory":
            rollout.assign_by_episode(group, self.settings)
        else:
            super().credit(group)

    def solve(self, problems: Sequence[Instance], sampler: Sampler) -> list[Output]:
        return evaluate.solve(self.team, problems, sampler)

    def score(self, problems: Sequence[Instance], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(self.team, problems, outputs)

    def answer(self, problem: Instance, output: Output) -> dict[str, Any]:
        return {"result": output["episodes"][0]["result"], **output}


RECIPE = ATGRPO
