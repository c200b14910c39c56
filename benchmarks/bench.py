"""`make bench`: stock `GRPOTrainer` and ours on the same work, each in a process of its own."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from grpo_recipes.common.files import write_json
from grpo_recipes.common.runs.provenance import hardware, versions

from .shapes import Shape, shapes

GROUP_SIZES = (8, 24, 80)
MOST_STEPS, ENOUGH_SECONDS = 6, 30
"""A short step is timed several times, because one alone is at the mercy of the machine's other work."""
PHASES = ("rollout", "update", "optimizer")


class TrainerFailed(SystemExit):
    """A trainer's process ended early, as it does when memory runs out."""


def peak_flops() -> float:
    """The machine's best rate on a large matrix product, in the precision that training uses."""
    gpu = torch.cuda.is_available()
    size = 8192 if gpu else 1536
    x = torch.randn(size, size, device="cuda" if gpu else "cpu", dtype=torch.bfloat16 if gpu else torch.float32)
    seconds = []
    for _ in range(100):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def measure(trainer: str, shape: Shape, steps: int | None, train_vision: bool, **options: Any) -> dict[str, Any]:
    """Medians over the steps after the first, which pays for allocating the optimiser's state."""
    job = {"trainer": trainer, "shape": asdict(shape), "train_vision": train_vision, "options": options}
    job |= {"steps": steps or MOST_STEPS, "enough": None if steps else ENOUGH_SECONDS}
    done = subprocess.run([sys.executable, "-m", "benchmarks.worker", json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        raise TrainerFailed(f"{trainer} failed on {shape}:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    if result["completion_tokens"] != shape.completion_tokens:
        raise SystemExit(f"{trainer} wrote {result['completion_tokens']} tokens, not {shape.completion_tokens}.")
    return result | {name: round(median(s[name] for s in result["steps"][1:]), 2) for name in ("step", *PHASES)}


def measure_stock(shape: Shape, arguments: argparse.Namespace) -> dict[int, dict[str, Any]]:
    """By rows per pass. More rows than the machine can hold are left out, once fewer have run."""
    tried: dict[int, dict[str, Any]] = {}
    for rows in sorted(arguments.stock_micro_batch or shape.stock_rows):
        options = {"micro_batch": rows, "gradient_checkpointing": arguments.stock_checkpointing}
        try:
            result = measure("stock", shape, arguments.steps, not arguments.freeze_vision, **options)
            tried[rows] = result | {"settings": options}
        except TrainerFailed as failure:
            if not tried:
                raise
            print(f"Leaving out {rows} rows per pass: {failure}", file=sys.stderr)
    return tried


def compare(shape: Shape, flops: float, arguments: argparse.Namespace) -> dict[str, Any]:
    vision = not arguments.freeze_vision
    tried = measure_stock(shape, arguments)
    best = min(tried.values(), key=lambda side: side["step"])
    sides = {"stock": best, "ours": measure("ours", shape, arguments.steps, vision)}
    entry: dict[str, Any] = {"speedup": round(sides["stock"]["step"] / sides["ours"]["step"], 2)}
    for name, side in sides.items():
        entry[f"{name}_seconds"] = side["step"]
        entry[f"{name}_timed_steps"] = [round(timed["step"], 2) for timed in side["steps"][1:]]
        entry[f"{name}_phases"] = {phase: side[phase] for phase in PHASES}
        entry[f"{name}_peak_gb"] = round(side["peak_gb"], 2)
    entry["stock_seconds_by_rows"] = {rows: side["step"] for rows, side in tried.items()}
    entry["stock_settings"] = best["settings"]
    work = asdict(shape) | {"prompt_tokens": sides["ours"]["prompt_tokens"], "train_vision": vision}
    return entry | {"floor_seconds": round(sides["ours"]["flop"] / flops, 2), "work": work}


def main() -> None:
    names = [*shapes(gpu=False), "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--model", help="a Hub id or folder for the text shapes")
    parser.add_argument("--vision-model", help="one of the SmolVLM family for the image shape")
    parser.add_argument("--steps", type=int, choices=range(2, 100), metavar="N", help="exactly N, the first untimed")
    parser.add_argument("--freeze-vision", action="store_true", help="for both trainers")
    parser.add_argument("--stock-micro-batch", type=int, nargs="+", help="rows per pass; the fastest counts")
    parser.add_argument("--stock-checkpointing", action="store_true")
    arguments = parser.parse_args()

    known = shapes(torch.cuda.is_available(), arguments.model, arguments.vision_model)
    flops = peak_flops()
    report: dict[str, Any] = {"hardware": hardware(), "versions": versions(), "gflops": round(flops / 1e9)}
    report |= {"shapes": {}, "scaling": {}}
    for name in (name for name in known if name in arguments.only):
        entry = report["shapes"][name] = compare(known[name], flops, arguments)
        print(f"{name}: stock {entry['stock_seconds']} s, ours {entry['ours_seconds']} s, {entry['speedup']}×")
        write_json(arguments.out, report)
    for size in GROUP_SIZES if "scaling" in arguments.only else ():
        ours = measure("ours", replace(known["long"], problems=1, group_size=size), arguments.steps, True)
        report["scaling"][size] = {"seconds": ours["step"], "peak_gb": round(ours["peak_gb"], 2)}
        print(f"G = {size}: {ours['step']} s, {ours['peak_gb']:.2f} GB")
        write_json(arguments.out, report)


if __name__ == "__main__":
    main()
