"""Warnings from a finished run's records: a falling score, a collapse, or a large drift from the base model."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

from .. import collapse
from ..folder import RunFolder
from .display import interval

LARGE_DRIFT = 0.8
"""Nats per token. One run set it: SmolLM2-135M, learning to write JSON, still answered six unrelated requests in prose
at 0.5, and answered all of them in JSON at 1.3."""
STEPS_AVERAGED = 5


def review(run: RunFolder) -> None:
    """Add the findings to the run's warnings."""
    warnings, collapsed = [*run.record()["warnings"], *map(partial(_fell, run), collapse.falls(run))], None
    if collapse.has_collapsed(run):
        collapsed = {"good": next((found.step for found in collapse.good_checkpoints(run)), None)}
        warnings.append(f"The run collapsed, so its last step is used only if you name it. {collapse.way_back(run)}")
    run.update(warnings=list(dict.fromkeys([*warnings, *_large_move(run)])), collapse=collapsed)


def _large_move(run: RunFolder) -> Iterator[str]:
    drift = run.record().get("drift") or 0
    if drift >= LARGE_DRIFT and run.settings()["model"] != "tiny":  # Which knows nothing but its task.
        yield (
            f"The model has moved far from its base on general prompts ({drift:.2f} nats per token), so it may now "
            "answer any request in this task's form. Use it for this task only. To keep it general, lower "
            "learning_rate or steps, set kl_weight, or add rows of other kinds to the data."
        )


def _fell(run: RunFolder, fall: collapse.Fall) -> str:
    name, advice = fall.later["headline"], "Lower learning_rate or steps, or raise kl_weight."
    if label := fall.earlier.get("checkpoint"):
        advice = f"--checkpoint {'best' if label['name'] == 'best' else fall.step} has the earlier weights."
    text = f"The {fall.rows} score fell from {interval(name, fall.earlier)} at step {fall.step}"
    text += f" to {interval(name, fall.later)}"
    if (rewards := _rewards(run, fall.step)) and rewards[1] > rewards[0]:
        text += " while the training reward rose ({:.3g} → {:.3g})".format(*rewards)
        advice = f"The model is overfitting, or the reward pays for what the score does not. {advice}"
    return f"{text}. {advice}"


def _rewards(run: RunFolder, step: int) -> tuple[float, float] | None:
    """The mean training reward just before `step` (or at the start), and at the end of the run."""
    logged = {line["step"]: line["reward"] for line in run.history() if "reward" in line}
    values, count = list(logged.values()), min(STEPS_AVERAGED, len(logged) // 2)
    until = [reward for logged_step, reward in logged.items() if logged_step <= step]
    return (fmean(until[-count:] or values[:count]), fmean(values[-count:])) if count else None
