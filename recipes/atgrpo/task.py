"""AT-GRPO's task: an environment, played by a team."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ...common.data.questions import Question
from ...common.episodes.config import OPENENV
from ...common.grammar import Grammar
from ...common.metrics import Metrics
from ...common.model_interface import Sampler
from ...common.rows.row import Row
from ...common.samples import Conversation, user
from ...common.settings import usercode
from ...common.stages import TinyModel
from ...common.system.errors import UserError
from ...common.system.seeds import rng
from ...common.task import Ability, Output, Purpose, Task
from ...data import word_problems
from . import data, envs, evaluate
from .builtin import generated, tiny
from .config import AtgrpoSettings
from .data import Instance
from .envs.mathematics import Mathematics
from .team import FRAMING_TOKENS, Team, TurnHarness


class _Fields:
    """The chosen environment's fields; on the class, those of the default one."""

    def __get__(self, task: "EnvironmentTask | None", kind: type) -> dict[str, tuple[str, ...]]:
        return (task.env if task else envs.BUILT_IN["plan-path"]).fields


class EnvironmentTask(Task[AtgrpoSettings, Instance]):
    headline = "success"
    fields: ClassVar[Any] = _Fields()
    subject = ("data", "env")
    harness_type = TurnHarness

    @cached_property
    def env(self) -> envs.Environment:
        """The environment. A user's file is imported here, on first use."""
        return envs.find(self.settings.env)(self.settings)

    @cached_property
    def team(self) -> Team:
        return Team(self.env, self.draw)

    def read(self, row: Row, purpose: Purpose) -> Iterable[Instance]:
        return [data.instance(self.env, self.env.read(row, labelled=purpose != "predict"), row.id)]

    def survey(self, problems: list[Instance], purpose: Purpose) -> None:
        self.env.survey([problem.task for problem in problems], training=purpose == "train")

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        kind, _, split = name.partition("/")
        if kind not in generated.KINDS or split not in generated.SPLITS:
            return word_problems.rows(name)
        if self.settings.asks_questions:
            return word_problems.rows(f"word-problems/{split}")
        return generated.rows(self.env, split, kind)

    def side_files(self) -> list[Path]:
        return [file] if (file := usercode.file_of(self.settings.env)) else []

    def user_code(self) -> list[str]:
        return [*(name for name in (self.settings.env, self.settings.checker) if ":" in name), *super().user_code()]

    def check(self, purpose: Purpose) -> None:
        if self.team.env.runs_code:
            self.env.sandbox.check()

    def tiny_model(self) -> TinyModel:
        return tiny.SOKOBAN if self.settings.game.view == "offsets" else tiny.PLAN_PATH

    def conversation(self, problem: Instance) -> Conversation:
        return self.contexts(problem, "train")[0]

    def contexts(self, problem: Instance, purpose: Purpose) -> list[Conversation]:
        """Each role's first prompt. What later ones quote is bounded, and counted in `generated_tokens`."""
        state = self.team.begin(problem).state
        return [messages for role in self.team.roles if (messages := self.team.conversation(state, role))] or [
            [user("")]
        ]

    def check_other_prompts(self, method: str) -> None:
        raise UserError(f"{self.name} writes a prompt for each role and turn, so none can be swapped. Drop --with.")

    def generated_tokens(self) -> int:
        replies = [super().generated_tokens(), *(role.max_new_tokens or 0 for role in self.settings.roles.values())]
        return max(replies) + self.settings.history_bytes + FRAMING_TOKENS

    def grammar(self, problem: Instance) -> Grammar | None:
        """That of the role whose turn it is. Outside an episode, the first that any role has at its start."""
        if problem.turn:
            grammar = self.env.grammar(*problem.turn)
            return replace(grammar, thinks=True) if grammar and self.thinks(problem) else grammar
        state = self.team.begin(problem).state
        return next(filter(None, (self.env.grammar(state, role) for role in self.team.roles)), None)

    def confining(self, problem: Instance) -> Grammar | None:
        """`reply_pattern` is for the role that gives the answer. The others keep the environment's grammars."""
        if self.settings.constrain and problem.turn and problem.turn[1] != self.team.answerer:
            return self.grammar(problem)
        return super().confining(problem)

    def thinks(self, problem: Instance) -> bool:
        asked = self.team.conversation(*problem.turn) if problem.turn else self.conversation(problem)
        return any("<think>" in message.text for message in asked or ())

    def gold_reply(self, problem: Instance) -> str | None:
        env = self.env
        return env.questions.gold_reply(Question(id="", **problem.task)) if isinstance(env, Mathematics) else None

    def confines_by_default(self, problems: list[Instance]) -> bool:
        """Only a user's labels or JSON, as under plain GRPO."""
        if not (self.settings.asks_questions and isinstance(env := self.env, Mathematics)):
            return False
        return env.questions.confines_by_default([Question(id="", **problem.task) for problem in problems])

    def lacks(self, ability: Ability) -> str | None:
        return "a team's result comes from several roles and turns, so there is no one reply to teach or compare"

    def solve(self, problems: Sequence[Instance], sampler: Sampler) -> list[Output]:
        return evaluate.solve(self.team, problems, sampler)

    def score(self, problems: Sequence[Instance], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(self.team, problems, outputs)

    def answer(self, problem: Instance, output: Output) -> dict[str, Any]:
        return {"result": output["episodes"][0]["result"], **output}

    def example(self) -> dict[str, Any] | None:
        """Each role's first prompt, for a generated task or else with `{field}` for each of a row's fields."""
        env = self.env
        with suppress(Exception):  # The user's environment need not take a made-up task.
            task = {"question": "{question}"} if isinstance(env, Mathematics) else env.generate(rng("example"))
            episode = self.team.begin(data.instance(env, task or {name: f"{{{name}}}" for name in env.fields}))
            asked = {role: self.team.conversation(episode.state, role) for role in self.team.roles}
            prompts = {role: "\n\n".join(m.text for m in messages) for role, messages in asked.items() if messages}
            return {"row": task and episode.problem.public, "prompts": prompts}
        return None

    def request_cells(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """Questions take the whole conversation. Elsewhere its last message fills the first public field."""
        if isinstance(self.env, Mathematics):
            return super().request_cells(messages)
        content = messages[-1].get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        return dict.fromkeys([name for name in self.env.fields if name not in self.env.secret][:1], text)

    def response(self, problem: Instance, output: Output) -> str:
        """The team's result, as JSON unless it is text. Empty if the team reached none."""
        result = self.answer(problem, output)["result"]
        return "" if result is None else result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    def roles(self) -> dict[str, str]:
        return {role: self.team.policy(role, evaluating=True) for role in self.team.roles}

    def role_conversation(self, role: str, conversation: Conversation) -> Conversation:
        return self.team.with_system(role, conversation)


def names_episodes(named: dict[str, Any]) -> bool:
    """Whether the settings name tools, an agent, or an environment that is not a team's `Environment`."""
    env = str(named.get("env") or "")
    if named.get("tools") or named.get("agent") or env.startswith(OPENENV):
        return True
    if ":" not in env or ((file := usercode.file_of(env)) and not file.exists()):
        return False
    found = usercode.load(usercode.anchored(env), "env")
    return not isinstance(found, type) or (hasattr(found, "reset") and not issubclass(found, envs.Environment))
