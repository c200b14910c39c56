"""The episode task: the question task, where an attempt is an episode among tools, in an environment, or an agent's."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Self

from ..data.questions import Labels, Question
from ..episodes.agent import requests_of
from ..episodes.config import OPENENV
from ..episodes.episode import Episode
from ..episodes.failures import FailureCheck, rank_last
from ..episodes.playing import Player, Start, describe
from ..episodes.tools import Caller
from ..episodes.world import World
from ..method import Method
from ..metrics import Metrics, fraction, quantity
from ..model_interface import Chat, Sampler
from ..rows.cells import as_json
from ..rows.row import Row, RowError
from ..samples import Conversation, Group, Sample, offering
from ..system.seeds import derive
from ..task import Output, Purpose, Step
from .config import NeedsAnswers
from .episode_rewards import EpisodeRewards, finished

OWN_ROWS = {"episodes/train": range(1024), "episodes/validation": range(1024, 1124), "episodes/test": range(2048, 2148)}
"""For an environment or an agent that makes its own problems: each row is only a `seed`."""


@dataclass(kw_only=True)
class Situation(Question):
    """A row for an environment or an agent, to which any column may be what sets the problem."""

    def identity(self) -> str:
        return (
            f"{super().identity()} {self.answer!r} {sorted((k, repr(v)) for k, v in self.columns.items() if k != 'id')}"
        )


class Episodes(EpisodeRewards, Method[Any, Question]):
    """It goes in front of a recipe on the question task, whose method then meets episodes through `draw`."""

    _plain: "Episodes | None" = None
    """The task without its hint, where this is a copy that `asking` made."""
    _step: Step | None = None

    @cached_property
    def player(self) -> Player:
        return Player(self.settings)

    @cached_property
    def _check_failures(self) -> FailureCheck:
        return FailureCheck()

    # Data

    @property
    def makes_calls(self) -> bool:
        return True

    @property
    def gives_columns(self) -> bool:
        return self._self_contained or super().gives_columns

    def labels_for(self, purpose: Purpose) -> Labels:
        taught = purpose != "predict" and isinstance(self.settings, NeedsAnswers)
        if not self._self_contained or taught or (self.transductive and purpose == "train"):
            return super().labels_for(purpose)
        return "optional"

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        return [{"seed": seed} for seed in OWN_ROWS[name]] if name in OWN_ROWS else super().builtin(name)

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        try:
            problems = list(super().read(row, purpose))
        except RowError:
            if not self._self_contained or row.has("question") or row.has("instruction"):
                raise
            problems = [self._without_prompt(row, purpose)]
        return (Situation(**vars(problem)) if self._self_contained else problem for problem in problems)

    def _without_prompt(self, row: Row, purpose: Purpose) -> Question:
        prepared = isinstance(row.original.get("columns"), dict) and "question" in row.original
        cells, labels = as_json(row.original["columns"] if prepared else dict(row.original)), self.labels_for(purpose)
        if labels == "hidden":
            return Question(id=row.id, question="", columns={k: v for k, v in cells.items() if k != "answer"})
        single = not isinstance(row.get("answer"), list | dict)
        answer = row.text("answer", None if labels == "required" else "") if single else ""
        return Question(id=row.id, question="", answer=answer or None, columns=cells)

    def user_code(self) -> list[str]:
        return [*super().user_code(), *self.settings.episode_code()]

    def check(self, purpose: Purpose) -> None:
        self.player.check()
        self._purpose = purpose
        super().check(purpose)

    # Running the model

    def reworded(self, problem: Question, wording: str, **slots: object) -> Conversation:
        schemas = self.player.schemas(World(Caller(self.settings), self.player.functions))
        return offering(super().reworded(problem, wording, **slots), schemas)

    def offered(self, problem: Question, conversation: Conversation) -> Conversation:
        """With the tools that the problem's episodes have, the environment's among them."""
        if self._offered is None:
            self._offered = self._schemas_for(problem)
        return offering(conversation, self._offered)

    _offered: list[dict[str, Any]] | None = None

    def _schemas_for(self, problem: Question) -> list[dict[str, Any]]:
        player, caller = self.player, Caller(self.settings)
        with player.keeping():
            if self.settings.env.startswith(OPENENV):
                with player.remote(self._start(problem), caller, []) as world:
                    return player.schemas(world)
            return player.schemas(player.worlds(self._start(problem), 1, caller)[0])

    def agent_wording(self, conversation: Conversation, values: Mapping[str, str] | None = None) -> Conversation:
        """An agent's request with `prompt` around its first user message, which stays the same from turn to turn."""
        place = next((place for place, message in enumerate(conversation) if message.role == "user"), None)
        if place is None:
            return conversation
        asked = conversation[place]
        plain = Question(id="", question=asked.text, prompt_values=dict(values or {}))
        if (text := (self._plain or self).conversation(plain)[-1].text) == asked.text:
            return conversation
        pictures = (part for part in asked.parts if not isinstance(part, str))
        return [*conversation[:place], replace(asked, parts=(*pictures, text)), *conversation[place + 1 :]]

    def like_agent(self, problems: Sequence[Question], conversations: Sequence[Conversation]) -> list[Conversation]:
        """With the tools that the agent sends for a few problems, and its system message if that never varies."""
        ask = partial(requests_of, self.player.agent, turns=self.settings.turns, seconds=self.settings.agent_seconds)
        openings = [sent[0] for problem in problems[:2] for sent in ask(self._start(problem).row)]
        schemas = [json.loads(tool) for opening in openings for tool in opening.tools]
        shared = {replace(opening, tools=()) for opening in openings}
        system = [message for message in shared if len(shared) == 1 and message.role == "system"]

        def adapted(conversation: Conversation) -> Conversation:
            first, *rest = conversation
            if system and first.role != "system":
                conversation = [replace(system[0], tools=first.tools), replace(first, tools=()), *rest]
            return offering(conversation, schemas)

        return list(map(adapted, conversations))

    def asking(self, conversation: Callable[[Question], Conversation]) -> Self:
        other = super().asking(conversation)
        other._plain, other.player = self._plain or self, self.player
        other._numbers, other._check_failures = self._numbers, self._check_failures
        return other

    def _start(self, problem: Question) -> Start:
        """A problem starts alike throughout a step of training, and in every evaluation."""
        row = problem.cells() | ({"prompt": problem.messages() if problem.chat else problem.question})
        seed = row.get("seed")
        if not (isinstance(seed, int) and 0 <= seed < 2**32):
            seed = derive(problem.identity(), self._step and (self.settings.seed, self._step.number)) % 2**31
        hinted = self.conversation(problem) if self._plain else None
        worded = partial(self.agent_wording, values=problem.prompt_values)
        return Start(row, (self._plain or self).conversation(problem), seed, hinted, worded=worded)

    def play(
        self, problems: Sequence[Question], sampler: Sampler, n: int, scripts: Sequence[Sequence[Sample]] = ()
    ) -> list[list[Episode]]:
        """A problem's script is the turns that its episodes replay before they draw their own."""
        starts = [self._start(problem) for problem in problems]
        for start, script in zip(starts, scripts, strict=False):
            start.script = script
        groups = self.player.play(starts, sampler, n, list(self.policies()))
        played = [(problem, episode) for problem, group in zip(problems, groups, strict=True) for episode in group]
        episodes = [episode for _, episode in played]
        self._check_failures.has_worked |= bool(self._step and self._step.number)  # A resumed run has got this far.
        untaught = self._purpose == "train" and not self._step and bool(self.settings.warm_start.data)
        self._check_failures(episodes, may_all_fail=untaught)
        self._read_numbers(played)
        if self._step and not self._plain:
            describe(episodes, self._step.tally)
        return groups

    def draw(self, problems: Sequence[Question], sampler: Sampler, n: int = 1) -> list[list[Sample]]:
        return [[episode.sample() for episode in group] for group in self.play(problems, sampler, n)]

    def retold(self, problem: Question, sample: Sample, chat: Chat) -> Sample:
        told = sample.source.sample(chat)
        return replace(told, reward=sample.reward, answer=sample.answer, info=sample.info)

    # Training

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        """Environments stay open until it ends, for the rewards to read."""
        self._step = step
        try:
            with self.player.keeping():
                yield
        finally:
            self._step = None

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        with self.during(step):
            groups = super().rollout(problems, sampler, step)
        for sample in (sample for group in groups for sample in group.members):
            if isinstance(sample.source, Episode) and sample.source.unscored:
                sample.reward = None
        rank_last(groups, self.settings.failure_reward)  # A method may give rewards of its own, such as votes.
        return groups

    def review(self, metrics: dict[str, float]) -> str | None:
        """Where an environment's turns are simply its horizon, no episode is broken by them."""
        out_of_turns = min(metrics.get("episode/out_of_turns", 0), metrics.get("episode/broken", 0))
        if not self.settings.score_failures and not self.settings.env:
            out_of_turns = metrics.get("episode/out_of_turns", 0)
        told = self.state.setdefault("limits_told", [])
        for share, limit, fix in (
            (out_of_turns, "turns", "Raise turns, or ask for fewer calls."),
            (metrics.get("episode/out_of_context", 0), "context", "Raise max_prompt_tokens, or lower result_chars."),
        ):
            if share > 0.5 and limit not in told:
                told.append(limit)
                return f"{share:.0%} of the episodes run out of {limit}. {fix}"
        return super().review(metrics)

    # Evaluation

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        """A few problems at a time, so that no more environments are open than in a rollout of that size."""
        size = max(1, self.settings.sample_rows // self.settings.eval.samples) if self.settings.env else len(problems)
        outputs: list[Output] = []
        for start in range(0, len(problems), max(1, size)):
            with self.player.keeping():
                own = super().solve(chunk := problems[start : start + size], sampler)
                drawn = [finished(output.pop(_SAMPLES)) for output in own]
                if self.settings.reward and self.settings.env and self._purpose != "predict":
                    own = [first | more for first, more in zip(own, self.rewarded(chunk, drawn), strict=True)]
                outputs += own
        return outputs

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        """An attempt that failed, and not through the model, is left out unless all did."""
        scored = [sample for sample in samples if not sample.source.unscored] or samples
        episodes: list[Episode] = [sample.source for sample in scored]
        counts = [(len(own.calls), own.tool_calls.total(), own.tool_failures.total()) for own in episodes]
        output = super().output(scored, sampler) | {
            "messages": [episode.transcript for episode in episodes],
            "episode": dict(zip(("turns", "calls", "failures"), map(fmean, zip(*counts, strict=True)), strict=True)),
            _SAMPLES: samples,
        }
        if any(earned := list(map(self._earned, episodes))):
            output["earned"] = earned
        if any(isinstance(episode.returned, str) for episode in episodes):
            output["agent_answered"] = True
        for name in ("broken", "ran_out_of"):
            if any(values := [getattr(episode, name) for episode in episodes]):
                output[name] = values
        if failures := [sample.source.error for sample in samples if sample.source.error]:
            output |= {"failures": failures, "crashed_share": len(failures) / len(samples)}
            output["failed_share"] = fmean(sample.source.unscored for sample in samples)
        return output

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        kept = [place for place, output in enumerate(outputs) if output.get("failed_share") != 1]
        problems, scored = [problems[place] for place in kept], [outputs[place] for place in kept]
        metrics = super().score(problems, scored)
        if shares := [
            verdicts.count(True) / len(verdicts)
            for problem, verdicts in zip(problems, self.verdicts(problems, scored), strict=True)
            if problem.answer is not None
        ]:
            metrics.setdefault("accuracy", fraction(shares))
        elif not self.transductive:
            metrics.pop("parse_rate", None)
        if self.headline == "accuracy" and "mean_reward" in metrics:
            self.headline = "mean_reward"
        elif self.headline == "mean_reward" and not self.settings.reward and any("agent_answered" in o for o in scored):
            self.headline = "mean_reward" if "mean_reward" in metrics else "accuracy"  # At first it only failed.
        if all("episode" in output for output in scored):
            for name in ("turns", "calls", "failures"):
                metrics[f"mean_{name}"] = quantity(output["episode"][name] for output in scored)
        if any(crashed := [output.get("crashed_share") or output.get("failed_share", 0.0) for output in outputs]):
            metrics["crash_rate"] = fraction(crashed)
        for limit in ("turns", "context"):
            if any(shares := [fmean(met == limit for met in output.get("ran_out_of", [""])) for output in scored]):
                metrics[f"out_of_{limit}_rate"] = fraction(shares)
        return metrics


_SAMPLES = "_samples"
"""In an output, until `solve` has used them."""
