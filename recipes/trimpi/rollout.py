"""PolicyRollout: G samples of (I, Q) and G of (P, I, Q) make one group, and all are trained under (I, Q)."""

from collections.abc import Sequence

from ...common.credit import penalise_truncated
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import Group, Sample
from .config import TrimpiSettings
from .data import Query
from .prompts import Prompts
from .reward import reward, well_formed

WITHOUT, WITH = "without policy", "with policy"


def group_size(settings: TrimpiSettings) -> int:
    return settings.group_size * (2 if settings.policy_rollout or settings.equal_samples else 1)


def merge_halves(plain: list[Sample], guided: list[Sample]) -> list[Sample]:
    """The 2G samples. Moving the guided half under the plain prompt takes P's text and images out of its ratio."""
    for half, label in ((plain, WITHOUT), (guided, WITH)):
        for sample in half:
            sample.label = label
    return plain + [sample.under(plain[0].prompt) for sample in guided]


def policy_rollout(queries: Sequence[Query], sampler: Sampler, prompts: Prompts, tally: Tally) -> list[Group]:
    settings, chat = prompts.settings, sampler.chat
    contexts = [prompts.context(query) for query in queries]
    if settings.policy_rollout:
        contexts += [prompts.with_policy(query) for query in queries]
    each = settings.group_size if settings.policy_rollout else group_size(settings)
    drawn = sampler.sample([chat.prompt(context) for context in contexts], each)
    opened = chat.opens_thinking()

    groups = []
    for number, query in enumerate(queries):
        samples = merge_halves(drawn[number], drawn[len(queries) + number] if settings.policy_rollout else [])
        best = {WITHOUT: 0.0, WITH: 0.0}
        for sample in samples:
            formatted = well_formed(sample.text, settings.reasoning, opened)
            score = prompts.scorer.accuracy(query, sample.text)
            sample.reward = reward(formatted, score, settings.format_weight)
            sample.info = {"format": formatted, "accuracy": score}
            tally.add("format", formatted)
            half = WITH if sample.sampled_under else WITHOUT
            tally.add(f"accuracy/{half.replace(' ', '_')}", score)
            best[half] = max(best[half], score)
        penalise_truncated(samples, settings.truncation_penalty)
        if settings.policy_rollout:
            tally.add("rescued_groups", best[WITH] > best[WITHOUT])
        groups.append(Group(query.id, samples, info={"answer": query.answer}))
    return groups
