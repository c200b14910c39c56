"""Tree sampling, and the two baselines that sample whole episodes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...common.credit import penalise_truncated
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import Group, Sample, is_constant
from .data import Instance
from .envs import Reward
from .team import Team, TeamEpisode

CHOSEN = "chosen"


def mixed_reward(reward: Reward, team_weight: float) -> float:
    """r = α·r_team + r_local."""
    return team_weight * reward.team + reward.local


def best(rewards: Sequence[float]) -> int:
    """The candidate that continues: the highest reward, and the first of those that differ only by rounding."""
    return int(np.argmax(np.round(rewards, 9)))


@dataclass
class Action:
    turn: int
    role: str
    samples: list[Sample]
    reward: Reward
    """Of the candidate that continued."""

    @property
    def name(self) -> str:
        return f"turn {self.turn}, {self.role}"


def roll_out(team: Team, problems: Sequence[Instance], sampler: Sampler, tally: Tally) -> list[Group]:
    settings = team.settings
    copies, candidates = (1, settings.group_size) if settings.sampling == "tree" else (settings.group_size, 1)
    episodes = [[team.begin(problem) for _ in range(copies)] for problem in problems]
    everyone = [episode for own in episodes for episode in own]
    for role, replies in team.play(everyone, sampler, candidates):
        tried = _try(team, role, replies)
        if settings.looks_ahead:
            tried = _look_ahead(team, role, replies, tried, sampler)
        _advance(team, role, replies, tried, tally)
    for episode, won in zip(everyone, team.map(lambda e: _won(team, e.state, e), everyone), strict=True):
        tally.add("episode/success", won)
        tally.add("episode/turns", episode.turns)
    grouped = {"tree": _tree, "parallel": _by_turn, "trajectory": _by_return}[settings.sampling]
    return [group for own in episodes for group in grouped(team, own)]


def _won(team: Team, state: Any, episode: TeamEpisode) -> bool:
    return bool(team.env.success(team.env.result(state), episode.problem.task))


def _outcome(team: Team, state: Any, role: str, episode: TeamEpisode) -> bool:
    """The partner has not answered a proposal yet, so sharing its success means trying the proposal in its place."""
    if team.settings.shared_outcome and role != team.answerer:
        state = copy.deepcopy(state)
        team.env.adopt(state, role)
    return _won(team, state, episode)


Replies = list[tuple[TeamEpisode, list[Sample]]]
Tried = dict[tuple[TeamEpisode, str], tuple[Any, bool, Reward]]
"""For each distinct reply in an episode: the state that it leads to, whether it was valid, and its reward."""


def _try(team: Team, role: str, replies: Replies) -> Tried:
    """Score each candidate on its own copy of the state."""

    def attempt(job: tuple[TeamEpisode, str]) -> tuple[Any, bool, Reward]:
        episode, text = job
        state = copy.deepcopy(episode.state)
        valid = team.act(state, role, text)
        if team.settings.rewards == "outcome":
            return state, valid, Reward(float(_outcome(team, state, role, episode)), valid - 1.0)
        return state, valid, Reward(*map(float, team.env.reward(state, role, episode.problem.task)))

    jobs = list(dict.fromkeys((episode, sample.text) for episode, samples in replies for sample in samples))
    return dict(zip(jobs, team.map(attempt, jobs), strict=True))


def _look_ahead(team: Team, role: str, replies: Replies, tried: Tried, sampler: Sampler) -> Tried:
    """Where the team's reward cannot tell the candidates apart yet, it becomes the return of playing each one out."""
    branches: dict[tuple[TeamEpisode, str], TeamEpisode] = {}
    for episode, samples in replies:
        own = {sample.text: tried[episode, sample.text] for sample in samples}
        if len(own) > 1 and is_constant(np.array([reward.team for _, _, reward in own.values()])):
            for text, (state, _, reward) in own.items():
                taken = [Action(episode.turns, role, [], reward)]
                branches[episode, text] = TeamEpisode(episode.problem, copy.deepcopy(state), episode.turns, taken)
    for later, answers in team.play(list(branches.values()), sampler, after=(replies[0][0].turns, role)):
        for (branch, _), (state, _, reward) in _try(team, later, answers).items():
            branch.state = state
            branch.actions.append(Action(branch.turns, later, [], reward))
    returns = {job: _return(team, branch, role).team for job, branch in branches.items()}
    return {
        job: (state, valid, own._replace(team=returns.get(job, own.team))) for job, (state, valid, own) in tried.items()
    }


def _return(team: Team, episode: TeamEpisode, role: str) -> Reward:
    at_turn_ends = list({action.turn: action.reward.team for action in episode.actions}.values())
    return team.env.total(at_turn_ends, [action.reward.local for action in episode.actions if action.role == role])


def _advance(team: Team, role: str, replies: Replies, tried: Tried, tally: Tally) -> None:
    """Reward the candidates. The chosen one's copy becomes the episode's state."""
    settings = team.settings
    for episode, samples in replies:
        for sample in samples:
            _, valid, reward = tried[episode, sample.text]
            sample.reward = mixed_reward(reward, settings.team_weight)
            sample.compared = not settings.role(role).frozen
            sample.info = {"valid": valid, "team": round(reward.team, 6), "local": round(reward.local, 6)}
            tally.add(f"{role}/reward", sample.reward)
            tally.add(f"{role}/invalid", not valid)
        penalise_truncated(samples, settings.truncation_penalty)
        chosen = samples[best([s.reward or 0.0 for s in samples]) if settings.continuation == "best" else 0]
        chosen.label = CHOSEN
        episode.state, _, reward = tried[episode, chosen.text]
        episode.actions.append(Action(episode.turns, role, samples, reward))


def _tree(team: Team, episodes: list[TeamEpisode]) -> list[Group]:
    """A group for each (problem, agent, turn). Its samples share one prompt."""
    (episode,) = episodes
    parents = [None, *(action.name for action in episode.actions)]
    return [
        Group(episode.problem.id, action.samples, action.name, parent, {"turn": action.turn, "role": action.role})
        for action, parent in zip(episode.actions, parents, strict=False)
    ]


def _by_turn(team: Team, episodes: list[TeamEpisode]) -> list[Group]:
    """The same keys over separate episodes, whose prompts drift apart."""
    groups: dict[str, Group] = {}
    for number, episode in enumerate(episodes, 1):
        for action in episode.actions:
            action.samples[0].label = f"episode {number}"
            empty = Group(episode.problem.id, [], action.name, info={"turn": action.turn, "role": action.role})
            groups.setdefault(action.name, empty).samples += action.samples
    return list(groups.values())


def _by_return(team: Team, episodes: list[TeamEpisode]) -> list[Group]:
    """A group for each (problem, agent). Every reply carries its episode's return."""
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
