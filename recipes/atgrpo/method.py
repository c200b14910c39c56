"""AT-GRPO: for each problem, turn and agent, in that order,

1. sample K replies to the agent's one prompt, from its policy σ(i);
2. score each on a separate copy of the state: r = α·r_team + r_local;
3. make these K a group, so that the core's A = (r − mean) / (std + ε) compares replies to the same prompt;
4. continue the episode from the reply with the highest reward.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...common.credit import penalise_truncated
from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import Group, Sample, is_constant
from ...common.stages import Stage
from ...common.system.errors import UserError, log
from ...common.task import Purpose, Step
from .config import AtgrpoSettings
from .data import Instance
from .envs import Reward
from .task import EnvironmentTask
from .team import Team, TeamEpisode


def mixed_reward(reward: Reward, team_weight: float) -> float:
    """r = α·r_team + r_local."""
    return team_weight * reward.team + reward.local


def choose(candidates: Sequence[Sample], continuation: str) -> int:
    """Label the candidate to continue from, and return its index: the highest reward, and the first on near ties."""
    index = int(np.argmax(np.round([s.reward or 0.0 for s in candidates], 9))) if continuation == "best" else 0
    candidates[index].label = "chosen"
    return index


@dataclass
class Action:
    turn: int
    role: str
    samples: list[Sample]
    reward: Reward
    """That of the candidate that the episode continued from."""

    @property
    def name(self) -> str:
        return f"turn {self.turn}, {self.role}"


def roll_out(team: Team, problems: Sequence[Instance], sampler: Sampler, tally: Tally) -> list[Group]:
    """The tree plays one episode with K candidates per action. The baselines play K episodes with one."""
    settings = team.settings
    copies, candidates = (1, settings.group_size) if settings.sampling == "tree" else (settings.group_size, 1)
    episodes = [[team.begin(problem) for _ in range(copies)] for problem in problems]
    all_episodes = [episode for of_problem in episodes for episode in of_problem]
    for role, replies in team.play(all_episodes, sampler, candidates):
        outcomes = _score_candidates(team, role, replies)
        if settings.looks_ahead:
            outcomes = _look_ahead(team, role, replies, outcomes, sampler)
        _advance(team, role, replies, outcomes, tally)
    for episode, won in zip(all_episodes, team.map(lambda e: _won(team, e.state, e), all_episodes), strict=True):
        tally.add("episode/success", won)
        tally.add("episode/turns", episode.turns)
    grouped = {"tree": _tree_groups, "parallel": _parallel_groups, "trajectory": _trajectory_groups}[settings.sampling]
    return [group for of_problem in episodes for group in grouped(team, of_problem)]


class TreeMethod(Method[AtgrpoSettings, Instance]):
    """The hooks that put tree sampling in place of plain GRPO's rollout."""

    task: EnvironmentTask
    _reviewed = False

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and not any(self.policies().values()):
            raise UserError("Every role is frozen, so nothing would be trained. Unfreeze one.")

    def stages(self, problems: list[Instance]) -> list[Stage]:
        if not self._reviewed and (warning := self.task.team.env.review([problem.task for problem in problems])):
            log.warning(warning)
        self._reviewed = True
        return super().stages(problems)

    def policies(self) -> dict[str, bool]:
        return {self.task.team.policy(role): not self.settings.role(role).frozen for role in self.task.team.roles}

    def samples_per_problem(self) -> int:
        actions = [team.turns * len(team.roles) for team in self.task.team.in_training()]
        return self.settings.group_size * sum(n * (n + 1) // 2 if self.settings.looks_ahead else n for n in actions)

    def rollout(self, problems: Sequence[Instance], sampler: Sampler, step: Step[Instance]) -> list[Group]:
        teams = self.task.team.in_training()
        return [group for team in teams for group in roll_out(team, problems, sampler, step.tally)]


def _won(team: Team, state: Any, episode: TeamEpisode) -> bool:
    return bool(team.env.success(team.env.result(state), episode.problem.task))


Replies = list[tuple[TeamEpisode, list[Sample]]]
Outcomes = dict[tuple[TeamEpisode, str], tuple[Any, bool, Reward]]
"""For each distinct reply in an episode: the state that it leads to, whether it was valid, and its reward."""


def _score_candidates(team: Team, role: str, replies: Replies) -> Outcomes:
    """Score each candidate on a separate copy of the state."""

    def attempt(job: tuple[TeamEpisode, str]) -> tuple[Any, bool, Reward]:
        episode, text = job
        state = copy.deepcopy(episode.state)
        valid = team.act(state, role, text)
        if team.settings.rewards == "outcome":
            judged = state
            if team.settings.shared_outcome and role != team.answerer:  # Score a proposal as if the team played it.
                judged = copy.deepcopy(state)
                team.env.adopt(judged, role)
            return state, valid, Reward(float(_won(team, judged, episode)), valid - 1.0)
        return state, valid, Reward(*map(float, team.env.reward(state, role, episode.problem.task)))

    jobs = list(dict.fromkeys((episode, sample.text) for episode, samples in replies for sample in samples))
    return dict(zip(jobs, team.map(attempt, jobs), strict=True))


def _look_ahead(team: Team, role: str, replies: Replies, outcomes: Outcomes, sampler: Sampler) -> Outcomes:
    """Where all candidates get the same team reward, play each one's episode to the end, and use that return."""
    branches: dict[tuple[TeamEpisode, str], TeamEpisode] = {}
    for episode, samples in replies:
        candidates = {sample.text: outcomes[episode, sample.text] for sample in samples}
        if len(candidates) > 1 and is_constant(np.array([reward.team for _, _, reward in candidates.values()])):
            for text, (state, _, reward) in candidates.items():
                taken = [Action(episode.turns, role, [], reward)]
                branches[episode, text] = TeamEpisode(episode.problem, copy.deepcopy(state), episode.turns, taken)
    for later, answers in team.play(list(branches.values()), sampler, after=(replies[0][0].turns, role)):
        for (branch, _), (state, _, reward) in _score_candidates(team, later, answers).items():
            branch.state = state
            branch.actions.append(Action(branch.turns, later, [], reward))
    returns = {job: _return(team, branch, role).team for job, branch in branches.items()}
    return {
        job: (state, valid, r._replace(team=returns.get(job, r.team))) for job, (state, valid, r) in outcomes.items()
    }


def _return(team: Team, episode: TeamEpisode, role: str) -> Reward:
    at_turn_ends = list({action.turn: action.reward.team for action in episode.actions}.values())
    return team.env.total(at_turn_ends, [action.reward.local for action in episode.actions if action.role == role])


def _advance(team: Team, role: str, replies: Replies, outcomes: Outcomes, tally: Tally) -> None:
    """Reward the candidates. The chosen one's copy becomes the episode's state."""
    settings = team.settings
    for episode, samples in replies:
        for sample in samples:
            _, valid, reward = outcomes[episode, sample.text]
            sample.reward = mixed_reward(reward, settings.team_weight)
            sample.compared = not settings.role(role).frozen
            sample.info = {"valid": valid, "team": round(reward.team, 6), "local": round(reward.local, 6)}
            tally.add(f"{role}/reward", sample.reward)
            tally.add(f"{role}/invalid", not valid)
        penalise_truncated(samples, settings.truncation_penalty)
        chosen = samples[choose(samples, settings.continuation)]
        episode.state, _, reward = outcomes[episode, chosen.text]
        episode.actions.append(Action(episode.turns, role, samples, reward))


def _tree_groups(team: Team, episodes: list[TeamEpisode]) -> list[Group]:
    """A group for each (problem, agent, turn). Its samples share one prompt."""
    (episode,) = episodes
    parents = [None, *(action.name for action in episode.actions)]
    return [
        Group(episode.problem.id, action.samples, action.name, parent, {"turn": action.turn, "role": action.role})
        for action, parent in zip(episode.actions, parents, strict=False)
    ]


def _parallel_groups(team: Team, episodes: list[TeamEpisode]) -> list[Group]:
    """Baseline: a group for each (problem, agent, turn) across separate episodes, whose prompts differ."""
    groups: dict[str, Group] = {}
    for number, episode in enumerate(episodes, 1):
        for action in episode.actions:
            action.samples[0].label = f"episode {number}"
            empty = Group(episode.problem.id, [], action.name, info={"turn": action.turn, "role": action.role})
            groups.setdefault(action.name, empty).samples += action.samples
    return list(groups.values())


def _trajectory_groups(team: Team, episodes: list[TeamEpisode]) -> list[Group]:
    """Baseline: a group for each (problem, agent). Every reply carries its episode's return."""
    groups = {role: Group(episodes[0].problem.id, [], role, info={"role": role}) for role in team.roles}
    for number, episode in enumerate(episodes, 1):
        for action in episode.actions:
            (sample,) = action.samples
            sample.reward = mixed_reward(_return(team, episode, action.role), team.settings.team_weight)
            sample.label, sample.episode = f"episode {number}, turn {action.turn}", number
            groups[action.role].samples.append(sample)
    for group in groups.values():
        penalise_truncated(group.samples, team.settings.truncation_penalty)
    return [group for group in groups.values() if group.samples]
