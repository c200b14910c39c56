"""The harness for episodes: an attempt at a question is played among tools, in an environment, or by an agent."""

import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ..data.questions import Question
from ..episodes.agent import record_requests
from ..episodes.config import OPENENV
from ..episodes.episode import Episode
from ..episodes.failures import FailureCheck, rank_last
from ..episodes.playing import EpisodeRunner, Start, describe
from ..episodes.returns import number_in
from ..episodes.tools import ToolRunner
from ..episodes.world import World
from ..harness import Harness, Prompts
from ..method import Method
from ..metrics import Metrics, fraction, quantity
from ..model_interface import Chat, Sampler
from ..samples import DEFAULT_POLICY, Conversation, Group, Sample, offering
from ..system.seeds import derive
from ..task import Output, Purpose, Step
from .episode_rewards import EpisodeRewarder, finished
from .saved_outputs import dialogues_of

if TYPE_CHECKING:
    from .task import QuestionTask


class EpisodeHarness(Harness):
    task: "QuestionTask"
    confines_calls = True

    def __init__(self, task: "QuestionTask") -> None:
        super().__init__(task)
        self.player, self.rewarder = EpisodeRunner(self.settings), EpisodeRewarder(task)
        self._check_failures = FailureCheck()
        self._purpose: Purpose = "eval"
        self._step: Step | None = None
        """The training step whose rollout is running. None during evaluation."""
        self._scripts: Sequence[Sequence[Sample]] = ()
        self._offered: list[dict[str, Any]] | None = None

    def survey(self, problems: list[Question], purpose: Purpose) -> None:
        if self.settings.constrain is None:  # Labels or a schema alone do not confine an episode.
            self.settings.constrain = bool(self.settings.reply_pattern)
        if self.settings.agent and (answers := [number_in(p.answer) for p in problems if p.answer is not None]):
            self.rewarder.numbers.small_answers = all(answer is not None and abs(answer) <= 1 for answer in answers)

    def user_code(self) -> list[str]:
        return self.settings.episode_code()

    def check(self, purpose: Purpose) -> None:
        self.player.check()
        self._purpose = purpose

    # Prompts

    def with_tools(self, conversation: Conversation) -> Conversation:
        return offering(conversation, self.player.schemas(World(ToolRunner(self.settings), self.player.functions)))

    def offered(self, problem: Question, conversation: Conversation) -> Conversation:
        """Add the schemas of all tools that the problem's episodes have, including the environment's."""
        if self._offered is None:
            player, caller, start = self.player, ToolRunner(self.settings), self._start(problem)
            with player.keep_open():
                if self.settings.env.startswith(OPENENV):
                    with player.remote(start, caller, []) as world:
                        self._offered = player.schemas(world)
                else:
                    self._offered = player.schemas(player.worlds(start, 1, caller)[0])
        return offering(conversation, self._offered)

    def agent_wording(self, conversation: Conversation, values: Mapping[str, str] | None = None) -> Conversation:
        """Apply the prompt template to the first user message of an agent's request, the same on every turn."""
        return self.task.apply_template(conversation, values=values, skip_if=operator.eq)

    def like_agent(self, problems: Sequence[Question], conversations: Sequence[Conversation]) -> list[Conversation]:
        """Give demonstrations the tools that the agent sends, and its system message if that is constant."""
        agent, limits = self.player.agent, (self.settings.turns, self.settings.agent_seconds)
        openings = [sent[0] for p in problems[:2] for sent in record_requests(agent, self._start(p).row, *limits)]
        schemas = [json.loads(tool) for opening in openings for tool in opening.tools]
        shared = {replace(opening, tools=()) for opening in openings}
        system = [message for message in shared if len(shared) == 1 and message.role == "system"]

        def adapted(conversation: Conversation) -> Conversation:
            first, *rest = conversation
            if system and first.role != "system":
                conversation = [replace(system[0], tools=first.tools), replace(first, tools=()), *rest]
            return offering(conversation, schemas)

        return list(map(adapted, conversations))

    # Running the model

    def _start(self, problem: Question) -> Start:
        """A problem's initial state is fixed within a training step, and the same in every evaluation."""
        row = problem.cells() | ({"prompt": problem.messages() if problem.chat else problem.question})
        seed = row.get("seed")
        if not (isinstance(seed, int) and 0 <= seed < 2**32):
            seed = derive(problem.identity(), self._step and (self.settings.seed, self._step.number)) % 2**31
        worded = partial(self.agent_wording, values=problem.prompt_values)
        return Start(
            row, self.task.conversation(problem), seed, worded=worded, answer_grammar=self.task.confining(problem)
        )

    @contextmanager
    def replaying(self, scripts: Sequence[Sequence[Sample]]) -> Iterator[None]:
        """Within this block, each problem's episodes replay the turns of its script before they sample new ones."""
        self._scripts = scripts
        try:
            yield
        finally:
            self._scripts = ()

    def play(
        self, problems: Sequence[Question], sampler: Sampler, n: int, prompts: Prompts = ()
    ) -> list[list[Episode]]:
        starts = [self._start(problem) for problem in problems]
        for start, prompt, script in zip_longest(starts, prompts, self._scripts):
            start.hinted, start.script = prompt, script or ()
        groups = self.player.play(starts, sampler, n, self.task.policy_names)
        played = [(problem, episode) for problem, group in zip(problems, groups, strict=True) for episode in group]
        episodes = [episode for _, episode in played]
        self._check_failures.has_worked |= bool(self._step and self._step.number)  # A resumed run has got this far.
        untaught = self._purpose == "train" and not self._step and bool(self.settings.warm_start.data)
        self._check_failures(episodes, may_all_fail=untaught)
        self.rewarder.read_numbers(played, self._purpose == "predict")
        if self._step:
            plain = (group for start, group in zip(starts, groups, strict=True) if not start.hinted)
            describe([episode for group in plain for episode in group], self._step.tally)
        return groups

    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        """`policy` is unused: an agent selects the policy of each call by its `model` name."""
        return [[episode.sample() for episode in group] for group in self.play(problems, sampler, n, prompts)]

    def under_training_prompt(self, problem: Question, sample: Sample, chat: Chat) -> Sample:
        return replace(sample.source.sample(chat), reward=sample.reward, answer=sample.answer, info=sample.info)

    # Training

    def rollout(self, method: Method, problems: Sequence[Question], sampler: Sampler, step: Step) -> list[Group]:
        self._step = step
        try:
            with self.player.keep_open():  # Environments stay open, for the rewards to read.
                groups = method.rollout(problems, sampler, step)
        finally:
            self._step = None
        for sample in (sample for group in groups for sample in group.members):
            if isinstance(sample.source, Episode) and sample.source.unscored:
                sample.reward = None
        rank_last(groups, self.settings.failure_reward)  # A method may give rewards of its own, such as votes.
        return groups

    def review(self, metrics: dict[str, float]) -> str | None:
        """Warn once if most episodes hit a limit. Using all turns is normal where they are an environment's horizon."""
        out_of_turns = min(metrics.get("episode/out_of_turns", 0), metrics.get("episode/broken", 0))
        if not self.settings.score_failures and not self.settings.env:
            out_of_turns = metrics.get("episode/out_of_turns", 0)
        told = self.task.state.setdefault("limits_told", [])
        for share, limit, fix in (
            (out_of_turns, "turns", "Raise turns, or ask for fewer calls."),
            (metrics.get("episode/out_of_context", 0), "context", "Raise max_prompt_tokens, or lower result_chars."),
        ):
            if share > 0.5 and limit not in told:
                told.append(limit)
                return f"{share:.0%} of the episodes run out of {limit}. {fix}"
        return None

    # Evaluation

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        """Evaluate in chunks, to limit the number of environments that are open at once."""
        size = max(1, self.settings.sample_rows // self.settings.eval.samples) if self.settings.env else len(problems)
        outputs: list[Output] = []
        for start in range(0, len(problems), max(1, size)):
            with self.player.keep_open():
                solved = super().solve(chunk := problems[start : start + size], sampler)
                for problem, output in zip(chunk, solved, strict=True) if self._purpose != "train" else ():
                    episodes = [sample.source for sample in output[_SAMPLES]]
                    output |= dialogues_of(episodes, self.task.conversation(problem))
                drawn = [finished(output.pop(_SAMPLES)) for output in solved]
                if self.settings.reward and self.settings.env and self._purpose != "predict":
                    solved = list(map(operator.or_, solved, self.rewarder.rewarded(chunk, drawn)))
                outputs += solved
        return outputs

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        """Attempts that failed for a reason other than the model are left out, unless all of them did."""
        scored = [sample for sample in samples if not sample.source.unscored] or samples
        episodes: list[Episode] = [sample.source for sample in scored]
        counts = [(len(e.calls), e.tool_calls.total(), e.tool_failures.total()) for e in episodes]
        output = super().output(scored, sampler) | {
            "messages": [episode.transcript for episode in episodes],
            "episode": dict(zip(("turns", "calls", "failures"), map(fmean, zip(*counts, strict=True)), strict=True)),
            _SAMPLES: samples,
        }
        if any(earned := list(map(self.rewarder.earned, episodes))):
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
            for problem, verdicts in zip(problems, self.task.verdicts(problems, scored), strict=True)
            if problem.answer is not None
        ]:
            metrics.setdefault("accuracy", fraction(shares))
        elif not self.task.transductive:
            metrics.pop("parse_rate", None)
        if all("episode" in output for output in scored):
            for name in ("turns", "calls", "failures"):
                metrics[f"mean_{name}"] = quantity((output["episode"][name] for output in scored), counts=True)
        if any(crashed := [output.get("crashed_share") or output.get("failed_share", 0.0) for output in outputs]):
            metrics["crash_rate"] = fraction(crashed)
        for limit in ("turns", "context"):
            if any(shares := [fmean(met == limit for met in output.get("ran_out_of", [""])) for output in scored]):
                metrics[f"out_of_{limit}_rate"] = fraction(shares)
        return metrics


_SAMPLES = "_samples"
"""A temporary key of an output, which `solve` removes."""
