"""`drift`: how far training moved the model on everyday requests. It takes two forward passes and no sampling."""

from pathlib import Path
from statistics import fmean

from ..runs.weights import kept_start
from ..samples import assistant, user
from ..sampling.policies import Policies
from ..system import world
from ..system.files import read_jsonl, write_jsonl
from .general import EXCHANGES
from .job import Job
from .update import Updater


def _file(job: Job) -> Path:
    return job.run.evals / "general.jsonl"


def _logprobs(job: Job, model: str, policies: Policies | None) -> list[dict[str, list[float]]]:
    """The log-probabilities of each reply's tokens, by policy. `model` is loaded unless `policies` are given."""
    policies = policies or Policies.load(model, job.chat, job.recipe.settings, job.recipe.method.policies())
    replies = [job.chat.demonstration([user(request), assistant(reply)]) for request, reply in EXCHANGES]
    found: list[dict[str, list[float]]] = [{} for _ in replies]
    for name in (name for name, trained in job.recipe.method.policies().items() if trained):
        for sample in replies:
            sample.policy = name
        Updater(policies, job.recipe.settings).prescore(replies)
        for by_policy, sample in zip(found, replies, strict=True):
            by_policy[name] = sample.values["logprobs"].astype(float).round(4).tolist()
    return found


def note_base(job: Job, policies: Policies | None = None) -> None:
    """Store the base model's log-probabilities, if no stage has trained yet. Pass `policies` if they are loaded."""
    if job.start == kept_start(job.run) or not Path(job.start).is_relative_to(job.run.stages):
        scored = zip(EXCHANGES, _logprobs(job, job.start, policies), strict=True)
        lines = [{"request": request, "reply": reply, "base": logprobs} for (request, reply), logprobs in scored]
        world.on_main(lambda: write_jsonl(_file(job), lines))


def measure(job: Job, policies: Policies | None = None) -> None:
    """Record `drift`: the mean of |log π − log π_base| over the replies' tokens, for the policy that moved most."""
    lines = world.on_main(lambda: read_jsonl(_file(job)))
    if [(line["request"], line["reply"]) for line in lines] != list(EXCHANGES):
        return  # Nothing was trained, or the base was never scored on these.
    now = _logprobs(job, str(job.run.model), policies)

    def moved(name: str) -> float:
        pairs = (
            zip(by_policy[name], line["base"][name], strict=True) for by_policy, line in zip(now, lines, strict=True)
        )
        return fmean(abs(new - old) for reply in pairs for new, old in reply)

    world.on_main(lambda: job.run.update(drift=round(max(map(moved, now[0])), 4)))
