"""Who acts, with which policy and sampling settings, and the turn loop that training and evaluation share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from ...common.harness import Harness, Prompts
from ...common.model_interface import Sampler
from ...common.samples import DEFAULT_POLICY, Conversation, Message, Sample, user
from ...common.system.errors import RunError, UserError, suggest
from .data import Instance
from .envs import Environment
from .envs.base import kind_of

T = TypeVar("T")
R = TypeVar("R")
FRAMING_TOKENS = 64
"""Token allowance for the words that introduce a history, and for a board that tokenises differently after a move."""


@dataclass(eq=False)
class TeamEpisode:
    problem: Instance
    state: Any
    turns: int = 0
    actions: list[Any] = field(default_factory=list)
    """Whatever the caller records of each action."""


class TurnHarness(Harness):
    """One role's replies in one turn. Later prompts quote earlier replies, so their length is checked here."""

    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        encode = cache(lambda messages: sampler.chat.prompt(list(messages)))
        encoded = [encode(tuple(conversation)) for conversation in self.conversations(problems, prompts)]
        most = self.settings.max_prompt_tokens + self.settings.history_bytes + FRAMING_TOKENS
        for problem, prompt in zip(problems, encoded, strict=True):
            if len(prompt.ids) > most:
                raise RunError(
                    f"Problem {problem.id}: the prompt of a turn has {len(prompt.ids):,} tokens, over {most:,}. "
                    "Quote earlier replies through `self.history`, or raise history_bytes."
                )
        return sampler.sample(encoded, n, policy, grammars=list(map(self.task.confining, problems)))


class Team:
    def __init__(self, env: Environment, draw: Callable[..., list[list[Sample]]], alone: str | None = None) -> None:
        """`draw` is the task's. With `alone`, that role plays by itself, whatever the settings say."""
        self.draw = draw
        settings = self.settings = env.settings
        named = {f"roles.{name}": name for name in settings.roles} | {"solo_role": settings.solo_role}
        for setting, name in named.items():
            if name is not None and name not in env.roles:
                raise UserError(f"{setting}: env={settings.env} has no role '{name}'. {suggest(name, env.roles)}")
        solo = alone is not None or not settings.team
        self.env, self.answerer = env, alone or settings.solo_role or env.roles[env.answerer]
        self.roles = (self.answerer,) if solo else tuple(env.roles)
        limit = env.solo_turns if solo and not settings.solo_revises else None
        self.turns = min(settings.turns, limit or settings.turns)

    def in_training(self) -> list[Team]:
        """Who plays training episodes: this team, or each of its trained roles alone."""
        if not self.settings.apart:
            return [self]
        return [Team(self.env, self.draw, role) for role in self.roles if not self.settings.role(role).frozen]

    def policy(self, role: str, evaluating: bool = False) -> str:
        """The name of the policy that a role samples from: the paper's σ(i)."""
        if self.settings.policies == "shared" or not self.settings.team or len(self.env.roles) == 1:
            return DEFAULT_POLICY
        return self.roles[(self.roles.index(role) + (evaluating and self.settings.swap)) % len(self.roles)]

    def conversation(self, state: Any, role: str) -> Conversation | None:
        if (text := self.env.prompt(state, role)) is None:
            return None
        return self.with_system(role, [*self.env.opening(state), user(text)])

    def with_system(self, role: str, messages: Conversation) -> Conversation:
        """The role's system message comes first, joined to the conversation's if that has one."""
        system = self.settings.role(role).system
        system = self.settings.system if system is None else system
        if system and messages[0].role == "system":
            return [messages[0].with_text(f"{system}\n\n{messages[0].text}"), *messages[1:]]
        return [Message("system", (system,)), *messages] if system else messages

    def begin(self, problem: Instance) -> TeamEpisode:
        return TeamEpisode(problem, self.env.start(dict(problem.public)))

    def act(self, state: Any, role: str, reply: str) -> bool:
        """Apply a reply. When a proposing role works alone, its proposal becomes the answer."""
        valid = bool(self.env.act(state, role, reply))
        if role == self.answerer != self.env.roles[self.env.answerer]:
            self.env.adopt(state, role)
        return valid

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.env.sandbox.map(work, items) if self.env.runs_code else [work(item) for item in items]

    def play(
        self,
        episodes: Sequence[TeamEpisode],
        sampler: Sampler,
        candidates: int = 1,
        evaluating: bool = False,
        after: tuple[int, str] | None = None,
    ) -> Iterator[tuple[str, list[tuple[TeamEpisode, list[Sample]]]]]:
        """Yield each role in turn, with its replies in all unfinished episodes, sampled as one batch.

        The caller applies them before the next role's prompts are written, so that role sees their effect.
        `after` is the turn and role that have just acted, in episodes that are under way.
        """
        live = list(episodes)
        first, acted = (after[0], self.roles.index(after[1]) + 1) if after else (1, 0)
        for turn in range(first, self.turns + 1):
            for episode in live:
                episode.turns = turn
            for role in self.roles[acted if turn == first else 0 :]:
                options = self.settings.role(role)
                asked = [] if turn in options.skip_turns else [(e, self.conversation(e.state, role)) for e in live]
                if prompts := {episode: conversation for episode, conversation in asked if conversation}:
                    problems = [replace(episode.problem, turn=(episode.state, role)) for episode in prompts]
                    count = 1 if options.frozen else candidates
                    draw_options = {"prompts": list(prompts.values()), "policy": self.policy(role, evaluating)}
                    with sampler.using(**self._sampling(role, evaluating)):
                        replies = self.draw(problems, sampler, count, **draw_options)
                    yield role, list(zip(prompts, replies, strict=True))
            ended = self.map(lambda episode: self.env.done(episode.state), live)
            live = [episode for episode, done in zip(live, ended, strict=True) if not done]

    def _repeats_earlier_agent(self, role: str) -> bool:
        """Whether an earlier agent of the same kind has this prompt, so that greedy decoding would repeat its reply."""
        return bool(self.settings.agents) and kind_of(role) in map(kind_of, self.roles[: self.roles.index(role)])

    def _sampling(self, role: str, evaluating: bool) -> dict[str, Any]:
        options = self.settings.role(role)
        changes: dict[str, Any] = {"stop": tuple(options.stop), "max_new_tokens": options.max_new_tokens}
        if evaluating:
            changes["temperature"] = options.eval_temperature
            if (
                options.eval_temperature is None
                and not self.settings.eval.temperature
                and self._repeats_earlier_agent(role)
            ):
                changes["temperature"] = options.temperature or self.settings.temperature
        else:
            changes |= {"temperature": options.temperature, "top_p": options.top_p}
        return {name: value for name, value in changes.items() if value is not None}
