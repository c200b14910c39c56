"""Refusing a precision so low that rounding would erase the last training update."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..settings import Settings
from ..system.errors import UserError, first_line, log
from ..system.files import FOUR_BITS
from ..weights.loading import load_base, load_model, uses_bfloat16
from ..weights.locating import is_adapter, policy_folders
from ..weights.quantizing import dequantized
from . import weights
from .folder import RunFolder

LEAST_KEPT, MOST_ERROR = 0.9, 0.5
"""Of an update: the share that rounding must keep, and the largest rounding error, by their norms."""
SAMPLED = 20_000_000
"""About how many weights are compared, so that two whole models are never in memory together."""

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Update:
    """The same weights before and after training, for the tensors that it changed."""

    before: Weights
    after: Weights

    def lost_in(self, rounded: Weights) -> str | None:
        """A description of how `rounded` loses the update, or None if it preserves it."""
        size = error = along = 0.0
        for name, after in self.after.items():
            step, noise = (after - self.before[name]).double(), (rounded[name].float() - after).double()
            size, error = size + step.square().sum().item(), error + noise.square().sum().item()
            along += (step * noise).sum().item()
        if not size or not math.isfinite(error):  # An overflow has a message of its own.
            return None
        if (kept := 1 + along / size) < LEAST_KEPT:
            return f"keeps only {max(kept, 0):.0%} of the update"
        if (times := math.sqrt(error / size)) > MOST_ERROR:
            return f"adds an error of {times:.2g} times the size of the update"
        return None

    def lost_as(self, dtype: str) -> str | None:
        return self.lost_in({name: tensor.to(getattr(torch, dtype)) for name, tensor in self.after.items()})


def sample(model: Any) -> Weights:
    """Evenly spaced weights of every tensor. An odd step reaches every column."""
    tensors = dict(dequantized(model).named_parameters())
    step = sum(tensor.numel() for tensor in tensors.values()) // SAMPLED | 1
    return {
        name: tensor.detach().flatten()[::step].to("cpu", torch.float32, copy=True) for name, tensor in tensors.items()
    }


def _earlier_models(run: RunFolder, source: Path, settings: Settings) -> Iterator[Weights]:
    """Sampled weights of the models that `source` was trained from, the latest first."""
    exact = settings.model_copy(update={"dtype": "float32"})
    if is_adapter(source):
        yield sample(load_base(source, exact))
    staged = [run.stages / name / "model" for name in run.finished_stages()]
    if source in (order := [run.start, *staged]):
        staged = order[1 : order.index(source)]
    for folder in filter(run.holds, reversed(staged)):
        yield sample(load_model(str(folder), exact, frozen=True, host=True))
    start = weights.kept_start(run) or (run.record()["start"] or run.settings())["model"]
    weights.check_start(run, start)
    yield sample(load_model(str(policy_folders(start).get(source.name, start)), exact, frozen=True, host=True))


def last_update(run: RunFolder, source: Path, settings: Settings) -> Update:
    """The update of the last stage that changed `source`. A large warm start must not hide a small RL update."""
    after = sample(load_model(str(source), settings, host=True))
    try:
        for before in _earlier_models(run, source, settings):
            if changed := {name: tensor for name, tensor in after.items() if not torch.equal(tensor, before[name])}:
                return Update(before, changed)
    except UserError as error:
        log.warning(f"Without the run's start, what rounding keeps of its update is not known. {first_line(error)}")
    return Update({}, {})


def was_scored_in_bfloat16(run: RunFolder, source: Path) -> bool:
    """Full weights that RL trained in bfloat16 were rounded in every pass, so rounding them changes no answer."""
    dtype, record = run.settings().get("dtype", "auto"), run.record()
    rounded = dtype == "bfloat16" or (dtype == "auto" and bool(record.get("hardware", {}).get("gpu")))
    supervised = source in (run.finished / "step-0", *run.stages.glob("*/model"))
    return rounded and not is_adapter(source) and "rl" in record["finished_stages"] and not supervised


def check_export(run: RunFolder, source: Path, settings: Settings, dtype: str) -> None:
    """Refuse to export merged weights in a `dtype` that would lose the last update."""
    if dtype == "float32" or was_scored_in_bfloat16(run, source):
        return
    update = last_update(run, source, settings)
    if loss := update.lost_as(dtype):
        keeping = [f"--dtype {other}" for other in ("float16", "float32") if not update.lost_as(other)]
        raise UserError(
            f"Rounding to {dtype} {loss} that {run.path} last learned. "
            f"To keep it, export with {' or '.join(keeping + ['--adapter'] * is_adapter(source))}."
        )


def rounds_frozen(settings: Settings) -> bool:
    """Whether the frozen weights under a stage's adapters have less precision than float32."""
    return bool(settings.quantize) or uses_bfloat16(settings)


def check_frozen(run: RunFolder, source: Path, start: str, settings: Settings) -> None:
    """Refuse to train adapters on a rounded `start`, a copy of `run`'s model `source`, if that loses its update."""
    if (Path(start) / FOUR_BITS).exists() if settings.quantize else was_scored_in_bfloat16(run, source):
        return
    update = last_update(run, source, settings.model_copy(update={"quantize": run.settings().get("quantize")}))
    if settings.quantize:
        rounded = load_model(start, settings.model_copy(update={"dtype": "float32"}), frozen=True, host=True)
        loss, form, fix = update.lost_in(sample(rounded)), "4 bits", "quantize=null"
    else:
        loss, form, fix = update.lost_as("bfloat16"), "bfloat16", "dtype=float32"
    if loss:
        raise UserError(
            f"The next stage would train adapters on {source} rounded to {form}, which {loss} that it last learned. "
            f"To keep it, add --set {fix}, which --resume accepts."
        )
