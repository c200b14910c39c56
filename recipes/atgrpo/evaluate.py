"""Unbranched episodes. They are played without rewards or gold answers, and scored afterwards."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ...common.metrics import Metrics, fraction, quantity
from ...common.model_interface import Sampler
from ...common.samples import Sample
from ...common.system.errors import UserError
from ...common.system.seeds import rng
from ...common.task import Output, truncation_rate
from .data import Instance
from .team import Team, TeamEpisode


def solve(team: Team, problems: Sequence[Instance], sampler: Sampler) -> list[Output]:
    """`episodes` holds every action. `outputs` repeats the answering role's replies in the first episode."""
    episodes = [[team.begin(problem) for _ in range(team.settings.eval.samples)] for problem in problems]
    for role, replies in team.play([e for played in episodes for e in played], sampler, evaluating=True):

        def apply(reply: tuple[TeamEpisode, list[Sample]], role: str = role) -> None:
            episode, (sample,) = reply
            _act(team, episode, role, sample.text)
            episode.actions[-1]["truncated"] = sample.truncated

        team.map(apply, replies)
    return [
        {
            "outputs": [action["text"] for action in played[0].actions if action["role"] == team.answerer] or [""],
            "truncated": [action.pop("truncated") for episode in played for action in episode.actions],
            "episodes": [_record(team, episode) for episode in played],
        }
        for played in episodes
    ]


def _act(team: Team, episode: TeamEpisode, role: str, text: str) -> None:
    valid = team.act(episode.state, role, text)
    episode.actions.append({"turn": episode.turns, "role": role, "text": text, "valid": valid})


def _record(team: Team, episode: TeamEpisode) -> dict[str, Any]:
    return {"result": team.env.result(episode.state), "turns": episode.turns, "actions": episode.actions}


def _is_record(episode: Any) -> bool:
    match episode:
        case {"result": _, "turns": int(), "actions": list(actions)}:
            return all(isinstance(action, dict) and {"role", "valid"} <= action.keys() for action in actions)
    return False


def replay(team: Team, problem: Instance, texts: Sequence[str]) -> dict[str, Any]:
    """The episode in which the answering role gives these replies, one a turn."""
    episode = team.begin(problem)
    for episode.turns, text in enumerate(texts[: team.settings.turns], 1):
        _act(team, episode, team.answerer, text)
        if team.env.done(episode.state):
            break
    return _record(team, episode)


def score(team: Team, problems: Sequence[Instance], outputs: Sequence[Output]) -> Metrics:
    def judge(pair: tuple[Instance, Output]) -> tuple[list[dict[str, Any]], float]:
        problem, output = pair
        episodes = output.get("episodes") or [replay(team, problem, output["outputs"])]
        if not (isinstance(episodes, list) and all(map(_is_record, episodes))):
            raise UserError(
                f"The saved 'episodes' of row {problem.id} are not as an evaluation writes them. "
                "Remove that key, and 'outputs' is played instead."
            )
        return episodes, fmean(bool(team.env.success(episode["result"], problem.task)) for episode in episodes)

    judged = team.map(judge, list(zip(problems, outputs, strict=True)))
    metrics = {"success": fraction(success for _, success in judged)}
    baselines = [team.env.baselines(problem.task, rng("baseline", problem.identity())) for problem in problems]
    metrics |= {name: fraction(scores[name] for scores in baselines) for name in baselines[0]}
    turns = (fmean(episode["turns"] for episode in episodes) for episodes, _ in judged)
    metrics["mean_turns"] = quantity(turns, counts=True)
    for role in team.env.roles:
        invalid = [[not a["valid"] for e in played for a in e["actions"] if a["role"] == role] for played, _ in judged]
        if any(invalid):
            metrics[f"{role}_invalid_rate"] = fraction(fmean(flags) for flags in invalid if flags)
    return metrics | truncation_rate(outputs)
