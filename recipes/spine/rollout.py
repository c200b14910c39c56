"""Sampling a question's responses, and rewarding those that agree with their vote."""

from ...common.grading.checkers import Checker
from ...common.metrics import Tally
from ...common.samples import Group, Sample
from .config import SpineSettings
from .voting import ballots_of, count, majority, vote_rewards

UNPARSED = "no answer"


def voted_group(problem: str, samples: list[Sample], checker: Checker, settings: SpineSettings, tally: Tally) -> Group:
    """Every sample votes, and the first `group_size` are trained on. They are independent draws."""
    ballots = ballots_of([(sample.text, sample.truncated) for sample in samples], checker, settings.trust_truncated)
    winner, share = majority(ballots)
    for sample, ballot, reward in zip(samples, ballots, vote_rewards(ballots, settings.leave_one_out), strict=True):
        sample.reward, sample.answer = reward, ballot
        sample.label = UNPARSED if ballot is None else "majority" if ballot == winner else "minority"
        sample.info["answer"] = ballot
    unparsed = ballots.count(None)
    tally.add("majority_share", share)
    tally.add("parse_rate", len(ballots) - unparsed, len(ballots))
    info = {"majority": winner, "majority_share": share, "votes": count(ballots), "unparsed": unparsed}
    return Group(problem, samples[: settings.group_size], info=info)
