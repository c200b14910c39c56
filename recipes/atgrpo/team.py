"""Who acts, with which policy and sampling settings, and the turn loop that training and evaluation share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ...common.errors import RunError, UserError, suggest
from ...common.samples import DEFAULT_POLICY, Conversation, Message, Prompt, Sample, user
from .data import Instance
from .envs import Environment

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler

T = TypeVar("T")
R = TypeVar("R")
FRAMING_TOKENS = 64
"""Room for the words that introduce a history, and for a board that tokenises differently after a move."""


@dataclass(eq=False)
class Episode:
    problem: Instance
    state: Any
    turns: int = 0
    actions: list[Any] = field(default_factory=list)
    """Whatever the caller records of each action."""


class Team:
    def __init__(self, env: Environment) -> None:
        settings = self.settings = env.settings
        self.env, self.answerer = env, env.roles[env.answerer]
        self.roles = tuple(env.roles) if settings.team else (self.answerer,)
        self.turns = settings.turns if settings.team else min(settings.turns, env.solo_turns or settings.turns)
        for name in settings.roles:
            if name not in env.roles:
                raise UserError(f"roles.{name}: env={settings.env} has no such role. {suggest(name, env.roles)}")

    def policy(self, role: str, evaluating: bool = False) -> str:
        """σ(i)."""
        if self.settings.policies == "shared" or len(self.roles) == 1:
            return DEFAULT_POLICY
        return self.roles[(self.roles.index(role) + (evaluating and self.settings.swap)) % len(self.roles)]

    def conversation(self, state: Any, role: str) -> Conversation | None:
        if (text := self.env.prompt(state, role)) is None:
            return None
        system = self.settings.role(role).system
        system = self.settings.system if system is None else system
        return [Message("system", (system,)), user(text)] if system else [user(text)]

    def begin(self, problem: Instance) -> Episode:
        return Episode(problem, self.env.start(dict(problem.public)))

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.env.sandbox.map(work, items) if self.env.runs_code else [work(item) for item in items]

    def play(
        self, episodes: Sequence[Episode], sampler: Sampler, candidates: int = 1, evaluating: bool = False
    ) -> Iterator[tuple[str, list[tuple[Episode, list[Sample]]]]]:
        """Yields a role with its replies in every live episode, drawn as one batch.

        The caller applies them before the next role's prompts are written, so that role sees their effect.
        """
        live = list(episodes)
        known: dict[tuple[Message, ...], Prompt] = {}
        for turn in range(1, self.turns + 1):
            for episode in live:
                episode.turns = turn
            for role in self.roles:
                own = self.settings.role(role)
                asked = [] if turn in own.skip_turns else [(e, self.conversation(e.state, role)) for e in live]
                prompts = {e: self._prompt(e, tuple(said), sampler, known) for e, said in asked if said}
                if prompts:
                    count, policy = 1 if own.frozen else candidates, self.policy(role, evaluating)
                    replies = sampler.sample(list(prompts.values()), count, policy, **self._sampling(role, evaluating))
                    yield role, list(zip(prompts, replies, strict=True))
            ended = self.map(lambda episode: self.env.done(episode.state), live)
            live = [episode for episode, done in zip(live, ended, strict=True) if not done]

    def _prompt(
        self, episode: Episode, said: tuple[Message, ...], sampler: Sampler, known: dict[tuple[Message, ...], Prompt]
    ) -> Prompt:
        if said not in known:
            known[said] = sampler.chat.prompt(list(said))
        most = self.settings.max_prompt_tokens + self.settings.history_bytes + FRAMING_TOKENS
        if (length := len(known[said].ids)) > most:
            raise RunError(
                f"Problem {episode.problem.id}: the prompt of turn {episode.turns} has {length:,} tokens, over "
                f"{most:,}. Quote earlier replies through `self.history`, or raise history_bytes."
            )
        return known[said]

    def _sampling(self, role: str, evaluating: bool) -> dict[str, Any]:
        own = self.settings.role(role)
        changes: dict[str, Any] = {"stop": tuple(own.stop), "max_new_tokens": own.max_new_tokens}
        if evaluating:
            changes["temperature"] = own.eval_temperature
        else:
            changes |= {"temperature": own.temperature, "top_p": own.top_p}
        return {name: value for name, value in changes.items() if value is not None}
