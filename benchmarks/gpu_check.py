"""`make gpu-check`: is the fast path right on this GPU, and how fast is it? Downloads nothing, and writes one file."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch
from grpo_recipes.common.runs.provenance import hardware, versions
from grpo_recipes.common.system.files import read_json, write_json

from . import bench
from .bench import ROOT, Result
from .shapes import LORA_RANK, RECURRENT, SLIDING, Shape, shapes
from .weights import random_model

GRACE_SECONDS = 10
SECONDS = 550
CHECKS = {
    "graphs": ["tests/common/sampling/test_graphs.py", "-m", "gpu or graphs"],
    "families": ["tests/common/scoring/test_families.py", "-m", "gpu"],
    "tree": ["tests/common/scoring/test_gpu.py", "-m", "gpu", "-k", "not every_recipe"],
}
"""Draws, scores and gradients against the plain path and stock TRL. `families` has windows, sinks and recurrence."""
CHECK_SHARE = 1 / 5
"""The largest share of the time limit that one check may take."""
SHAPES = ("reasoning", "reasoning-lora", "agent", "long", "agent-lora", "long-lora", "sliding", "recurrent")
OURS, STOCK = ("graphs", "local"), ("generate", "continuous_batching")
"""The samplers. Each is timed in whole steps of its trainer."""
SMALL_MODEL, LARGE_GB = "HuggingFaceTB/SmolLM2-135M-Instruct", 70
"""On a GPU with less memory than this, stock cannot train the default model, so this one's size is timed."""


def run(arguments: list[str], limit: float) -> str | None:
    """Run Python with these arguments. Returns why it failed, or None."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # On which pytest still reports the tests that it has run.
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return f"not finished after {limit:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its workers, which would keep the GPU.
            process.wait()
        log.seek(0)
        return _private(log.read()[-3000:]) if code else None


def check(tests: list[str], limit: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "checks.xml")
        failure = run(["-m", "pytest", "-q", "--tb=short", f"--junitxml={file}", *tests], limit)
        cases = list(ElementTree.parse(file).iter("testcase")) if file.exists() else []
    failed = {case.get("name"): part.text for case in cases for part in case if part.tag in ("failure", "error")}
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    result: Result = {"passed": passed, "skipped": skipped}
    result["failed"] = {name: _private((text or "")[-1500:]) for name, text in failed.items()}
    return result | {"failure": f"{len(failed)} failed" if failed else failure or (None if passed else "none ran")}


def timed(shape: Shape, sampler: str, steps: int, limit: float) -> Result:
    """Seconds of a whole step and of each phase, after one untimed step, and the peak memory."""
    options: Result = {"engine": sampler, "profile": True}
    if sampler in STOCK:
        options = {"sampler": sampler, "gradient_checkpointing": False, "trials": False}
    job = f"{'stock' if sampler in STOCK else 'ours'}.time_steps"
    try:
        found = bench.measure(job, shape, steps + 1, train_vision=False, limit=limit, **options)
    except SystemExit as error:
        return {"failure": _private(str(error).partition("\n")[2] or str(error))}
    kept = ("step", *bench.PHASES, "peak_gb", "estimated_gb", "decoding_step_ms", "reading_weights_ms")
    fell_back = sampler == "graphs" and not found.get("graphs")
    failure = "the probe turned the graphs down" if fell_back else found.get("failure")
    return {name: round(found[name], 2) for name in kept if name in found} | {"failure": failure}


def speedups(entry: Result) -> Result:
    """Each of our samplers' speed-up over stock's faster one, once both of stock's have been tried."""
    seconds = {name: entry[name]["step"] for name in (*OURS, *STOCK) if name in entry and not entry[name]["failure"]}
    stock = [seconds[name] for name in STOCK if name in seconds] if entry.keys() >= set(STOCK) else []
    return {name: round(min(stock) / seconds[name], 2) for name in OURS if stock and name in seconds}


def located(name: str, model: str | None, memory: float) -> Shape:
    """The shape, with its model as a local folder. Random weights are built here, once."""
    small = SMALL_MODEL if memory < LARGE_GB else None
    shape = shapes(bool(memory), small)[name.removesuffix("-lora")]
    given = model and shape.model not in (SLIDING, RECURRENT)
    folder = str(Path(str(model)).resolve()) if given else random_model(shape.model)
    return replace(shape, model=folder, lora_rank=LORA_RANK * name.endswith("-lora"))


def _private(text: str) -> str:
    return text.replace(str(Path.home()), "~")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser, parts = argparse.ArgumentParser(description=__doc__), [*CHECKS, *SHAPES]
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="run only these checks and shapes")
    parser.add_argument("--samplers", nargs="+", choices=OURS + STOCK, default=OURS + STOCK)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="time limit, not counting model building")
    parser.add_argument("--steps", type=int, default=1, help="number of timed steps")
    parser.add_argument("--resume", action="store_true", help="keep what --out holds, and run only the rest")
    parser.add_argument("--model", help="a folder to time in place of random weights; then it also runs without a GPU")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    os.environ["HF_HUB_OFFLINE"] = "1"
    memory = torch.cuda.get_device_properties(0).total_memory / 2**30 if torch.cuda.is_available() else 0
    machine: Result = {"hardware": hardware() | {"gpu_gb": round(memory, 1)}}
    machine["versions"] = versions() | {"cuda": torch.version.cuda}
    report = read_json(arguments.out) if arguments.resume and arguments.out.exists() else machine
    if any(report.get(name) != machine[name] for name in machine):
        raise SystemExit(f"{arguments.out} is from other hardware or versions. Give another --out.")
    write_json(arguments.out, report)
    if not memory and not arguments.model:
        raise SystemExit(f"torch {torch.__version__} sees no GPU, so nothing was checked. Install a CUDA build of it.")

    parts: list[tuple[str, Result, str, Callable[[float], Result]]] = []
    for name in arguments.only:
        if name in CHECKS:
            parts.append(("checks", report.setdefault("checks", {}), name, partial(check, CHECKS[name])))
            continue
        shape, entry = located(name, arguments.model, memory), report.setdefault("shapes", {}).setdefault(name, {})
        entry["work"] = asdict(shape) | {"model": Path(shape.model).name}
        parts += [(name, entry, side, partial(timed, shape, side, arguments.steps)) for side in arguments.samplers]

    deadline, failed, left = time.monotonic() + arguments.seconds, False, 0
    for section, entry, name, measure in parts:
        if name in entry and not entry[name]["failure"]:
            continue
        if (limit := deadline - time.monotonic()) <= 0:
            left += 1
            continue
        entry[name] = found = measure(min(limit, CHECK_SHARE * arguments.seconds) if section == "checks" else limit)
        if section != "checks":
            entry["speedup"] = speedups(entry)
        write_json(arguments.out, report)
        failed |= bool(found["failure"])
        figures = ", ".join(f"{key} {value}" for key, value in found.items() if isinstance(value, int | float))
        print(f"{section}, {name}: {(found['failure'] or figures).strip().splitlines()[-1]}", flush=True)
    for name, entry in report.get("shapes", {}).items():
        print(f"{name}:", ", ".join(f"{side} {ratio}× stock" for side, ratio in entry.get("speedup", {}).items()))
    print(f"Time ran out before {left} parts, which --resume adds." if left else "All parts have run.")
    print(f"Wrote {arguments.out}. Please send it to us, whatever it says.")
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
