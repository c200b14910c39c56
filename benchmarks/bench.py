"""`make bench`: stock `GRPOTrainer` and ours on the same work, each in a process of its own."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from grpo_recipes.common.kernels.matmul import product
from grpo_recipes.common.kernels.native import large
from grpo_recipes.common.resolving.yamltext import merge
from grpo_recipes.common.runs.provenance import hardware, versions
from grpo_recipes.common.system.files import write_json

from .shapes import RECURRENT, SLIDING, Shape, shapes
from .worker import MARK

ROOT = Path(__file__).parents[1]
GROUP_SIZES = (8, 24, 80)
MOST_STEPS, ENOUGH_SECONDS = 5, 30
"""A short step is timed several times, because a single timing is noisy."""
START_SECONDS = 120
"""The start-up time allowed to another of stock's samplers, on top of twice the default sampler's time."""
PHASES = ("rollout", "update", "optimizer")
WITHOUT_ONEDNN = ("short", "reasoning")
COMMANDS = {
    "startup": "startup.time_commands",
    "serving": "serving.time_serving",
    "turns": "turns.time_turns",
    "features": "features.time_features",
}
"""The jobs that time a CPU's commands."""
SECTIONS = ("no-onednn", "bfloat16", "scaling", "drop-in", "recipes", "samplers", "llama.cpp", *COMMANDS)
Result = dict[str, Any]


def peak_flops(bfloat16: bool) -> float:
    """The machine's best rate on a large matrix product, in the precision that training uses."""
    gpu = torch.cuda.is_available()
    size = 8192 if gpu else 1536
    x = torch.randn(size, size, device="cuda" if gpu else "cpu", dtype=torch.bfloat16 if bfloat16 else torch.float32)
    kernels: list[Callable[..., torch.Tensor]] = [torch.matmul, product]  # oneDNN's can be twice as fast as BLAS's.
    seconds = []
    for multiply in kernels * 100:
        start = time.perf_counter()
        multiply(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peak_bandwidth() -> float:
    """The machine's best rate of reading memory, in bytes a second."""
    values, seconds = torch.ones(2**27, device="cuda") if torch.cuda.is_available() else large((2**27,)).fill_(1), []
    for _ in range(20):
        start = time.perf_counter()
        values.sum().item()
        seconds.append(time.perf_counter() - start)
    return values.nbytes / min(seconds)


def run(job: str, python: str = sys.executable, limit: float | None = None, **given: Any) -> tuple[Result, str]:
    """What a worker reported, and why it ended early, if it did."""
    command = [python, "-m", "benchmarks.worker", job, json.dumps(given)]
    try:
        done = subprocess.run(command, capture_output=True, cwd=ROOT, timeout=limit)
        out, failure = done.stdout, ""
        if done.returncode:
            failure = f"{done.stderr.decode(errors='replace')[-3000:].strip()} (exit {done.returncode})"
    except subprocess.TimeoutExpired as late:
        out, failure = late.stdout or b"", f"not finished after {limit:.0f} s"
    result: Result = {}
    for line in out.decode(errors="replace").splitlines():
        if line.startswith(MARK):
            result = merge(result, json.loads(line.removeprefix(MARK)))
    return result, failure


def measure(job: str, shape: Shape, steps: int | None, **given: Any) -> Result:
    """Medians over the timed steps. On a CPU the warm-up is cut down, unless `steps` is given."""
    timing: Result = {"steps": steps - 1 if steps else MOST_STEPS, "enough": None if steps else ENOUGH_SECONDS}
    timing["whole_warm_up"] = bool(steps) or torch.cuda.is_available()
    result, failure = run(job, work=asdict(shape), **timing | given)
    if "steps" not in result:
        raise SystemExit(f"{job} failed on {shape}:\n{failure}")
    if failure:
        print(f"Leaving out stock's remaining trials: {failure}", file=sys.stderr)
        result["failure"] = failure.splitlines()[-1]
    if result["completion_tokens"] != shape.written:
        raise SystemExit(f"{job} wrote {result['completion_tokens']} tokens, not {shape.written}.")
    return result | {name: round(median(s[name] for s in result["steps"]), 2) for name in ("step", *PHASES)}


def side_by_side(stock: Result, ours: Result) -> Result:
    entry: Result = {"speedup": round(stock["step"] / ours["step"], 2)}
    for name, side in (("stock", stock), ("ours", ours)):
        entry[f"{name}_seconds"] = side["step"]
        entry[f"{name}_timed_steps"] = [round(timed["step"], 2) for timed in side["steps"]]
        entry[f"{name}_phases"] = {phase: side[phase] for phase in PHASES}
        entry[f"{name}_peak_gb"] = round(side["peak_gb"], 2)
    return entry


def compare(
    shape: Shape, flops: float, bandwidth: float, arguments: argparse.Namespace, without_onednn: bool = False
) -> Result:
    """Time both trainers. On a CPU, stock's batches are not padded to multiples of 128, which is its default."""
    shape = replace(shape, stock_rows=tuple(arguments.stock_micro_batch or shape.stock_rows))
    vision, settings = not arguments.freeze_vision, {"gradient_checkpointing": arguments.stock_checkpointing}
    settings |= {} if torch.cuda.is_available() else {"pad_to_multiple_of": None}
    options = {"train_vision": vision, "trials": not arguments.no_trials}
    stock = measure("stock.time_steps", shape, arguments.steps, **options, **settings)
    updates = {min(shape.stock_rows): stock["update"]}
    updates |= {int(rows): round(seconds, 2) for rows, seconds in stock.get("update_by_rows", {}).items()}
    by_rows = {rows: round(stock["step"] - stock["update"] + seconds, 2) for rows, seconds in updates.items()}
    rows = min(by_rows, key=by_rows.__getitem__)

    ours = measure("ours.time_steps", shape, arguments.steps, train_vision=vision)
    entry = side_by_side(stock | {"step": by_rows[rows], "update": updates[rows]}, ours)
    entry["token_ratio"] = round(shape.token_ratio(ours["prompt_tokens"]), 2)
    if without_onednn:
        plain = measure("ours.time_steps", shape, arguments.steps, train_vision=vision, onednn=False)
        entry["ours_seconds_without_onednn"] = plain["step"]
        entry["speedup_without_onednn"] = round(by_rows[rows] / plain["step"], 2)
    entry["stock_seconds_by_rows"] = by_rows
    entry["stock_settings"] = {"micro_batch": rows} | settings
    entry["stock_rollouts"] = {"plain": stock["rollout"]}
    entry["stock_failures"] = {"remaining trials": stock["failure"]} if "failure" in stock else {}
    entry["floor_seconds"] = round(ours["flop"] / flops, 2)
    entry["over_floor"] = round(ours["step"] * flops / ours["flop"], 2)
    entry["reading_seconds"] = round(ours["decoding_bytes"] / bandwidth, 2)
    entry["work"] = asdict(shape) | {"prompt_tokens": ours["prompt_tokens"], "train_vision": vision}
    entry["work"]["model"] = Path(shape.model).name
    return entry | at_its_best(entry)


def at_its_best(entry: Result) -> Result:
    """Stock's step with the fastest of the samplers that were timed."""
    rollouts = entry["stock_rollouts"]
    sampler = min(rollouts, key=rollouts.get)
    seconds = round(entry["stock_seconds"] - rollouts["plain"] + rollouts[sampler], 2)
    speedup = round(seconds / entry["ours_seconds"], 2)
    return {"stock_best_seconds": seconds, "stock_best_sampler": sampler, "speedup_over_best": speedup}


def try_sampler(mode: str, python: str, entries: dict[Shape, Result]) -> None:
    """Add one more of stock's samplers to the entries, which have one model."""
    names = {shape: repr(replace(shape, tied=False)) for shape in entries}
    plain = {names[shape]: entry["stock_rollouts"]["plain"] for shape, entry in entries.items()}
    works = {name: asdict(shape) for shape, name in names.items()}
    seconds, failure = run(
        "stock.time_rollouts", python, START_SECONDS + 2 * sum(plain.values()), works=works, mode=mode
    )
    for shape, entry in entries.items():
        if names[shape] in seconds:
            entry["stock_rollouts"][mode] = seconds[names[shape]]
        else:
            entry["stock_failures"][mode] = failure.splitlines()[-1]
        entry |= at_its_best(entry)


def other_samplers(vllm_python: Path) -> dict[str, str]:
    """Stock's other samplers, each with the Python that has it. On a GPU, both trainers already use vLLM."""
    found = {"continuous_batching": sys.executable}
    if not torch.cuda.is_available() and (find_spec("vllm") or vllm_python.exists()):
        found["vllm"] = sys.executable if find_spec("vllm") else str(vllm_python.absolute())
    return found


def growth(scaling: dict[int, Result]) -> Result:
    """The largest group's figures over the smallest's."""
    fewest, most = min(scaling), max(scaling)
    return {"rows": most / fewest} | {
        name: round(scaling[most][name] / scaling[fewest][name], 2) for name in scaling[fewest]
    }


def parse(names: list[str], argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="run only these shapes and sections")
    parser.add_argument("--no-trials", action="store_true", help="do not try stock's other batch sizes")
    parser.add_argument("--model", help="a Hub id or folder for the text shapes")
    parser.add_argument("--vision-model", help="a SmolVLM model for the image shape")
    parser.add_argument("--random-weights", action="store_true", help="use random weights, which need no download")
    parser.add_argument("--steps", type=int, choices=range(2, 100), metavar="N", help="run N steps, the first untimed")
    parser.add_argument("--freeze-vision", action="store_true", help="freeze the vision tower in both trainers")
    parser.add_argument("--stock-micro-batch", type=int, nargs="+", help="rows per pass; the fastest counts")
    parser.add_argument("--stock-checkpointing", action="store_true")
    parser.add_argument(
        "--vllm-python", type=Path, default=ROOT / ".venv-vllm/bin/python", help="a Python with CPU vLLM"
    )
    parser.add_argument("--llama-cpp", default=shutil.which("llama-batched-bench"), help="path of llama-batched-bench")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments, gpu = parse([*shapes(gpu=False), *SECTIONS], argv), torch.cuda.is_available()
    only, known = arguments.only, shapes(gpu, arguments.model, arguments.vision_model)
    flops, bandwidth = peak_flops(bfloat16=gpu), peak_bandwidth()
    native = gpu or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    report: Result = {"hardware": hardware(), "versions": versions(), "gflops": round(flops / 1e9)}
    report |= {"read_gb_per_second": round(bandwidth / 1e9), "random_weights": arguments.random_weights}
    report |= {"cpu_name": torch.cpu.get_capabilities()["cpu_name"], "shapes": {}, "scaling": {}}
    failures: list[str] = []

    def located(name: str, **changes: Any) -> Shape:
        model = known[name].model
        if arguments.random_weights or model in (SLIDING, RECURRENT):
            from .weights import random_model

            model = random_model(model)
        return replace(known[name], model=str(Path(model).resolve()) if Path(model).exists() else model, **changes)

    def note(line: str) -> None:
        print(line, flush=True)
        write_json(arguments.out, report)

    def note_speed(name: str, entry: Result) -> None:
        line = f"{name}: stock {entry['stock_seconds']} s, ours {entry['ours_seconds']} s, {entry['speedup']}×"
        beside = {"speedup_without_onednn": ", {}× without oneDNN", "over_floor": ", {}× the floor"}
        note(line + "".join(words.format(entry[key]) for key, words in beside.items() if key in entry))

    for name in (name for name in known if name in only):
        without_onednn = "no-onednn" in only and name in WITHOUT_ONEDNN and not gpu
        report["shapes"][name] = compare(located(name), flops, bandwidth, arguments, without_onednn)
        note_speed(name, report["shapes"][name])
    for name in (name for name in COMMANDS if name in only and not gpu):
        given: Result = {} if name == "turns" else {"model": located("short").model}
        report[name], failure = run(COMMANDS[name], **given)
        note(f"{name}: {report[name]}")
        failures += [f"{name}: {failure}"] * bool(failure)
    if "recipes" in only:
        report["recipes"], failure = run("tokens.count_steps")
        for name, entry in report["recipes"].items():
            note(f"{name}: {entry['seconds']} s, {entry['forwarded']:,} tokens forwarded, ratio {entry['ratio']}")
        failures += [f"A recipe's step: {failure}"] * bool(failure)
    for size in GROUP_SIZES if "scaling" in only else ():
        shape = located("long", problems=1, group_size=size)
        ours = measure("ours.time_steps", shape, arguments.steps, train_vision=True)
        tokens = ours["prompt_tokens"] + size * shape.completion_tokens
        report["scaling"][size] = {
            "seconds": ours["step"],
            "peak_gb": round(ours["peak_gb"], 2),
            "distinct_tokens": tokens,
        }
        report["growth"] = growth(report["scaling"])
        note(f"G = {size}: {ours['step']} s, {ours['peak_gb']:.2f} GB")
    if "drop-in" in only:
        shape = located("short", prompt_tokens=400, completion_tokens=16, problems=1)
        # TRL's defaults: 8 rows per pass, activation checkpointing and, unless it is emulated, bfloat16.
        defaults = {"train_vision": False, "trials": False, "sampler": "generate", "bf16": None if native else False}
        timed = partial(measure, "stock.time_steps", replace(shape, stock_rows=(8,)), arguments.steps, **defaults)
        report["drop_in"] = side_by_side(timed(drop_in=False), timed(drop_in=True))
        report["drop_in"] |= {
            "work": asdict(shape) | {"model": Path(shape.model).name},
            "dtype": "bfloat16" if native else "float32",
        }
        note_speed("drop-in", report["drop_in"])
    if "bfloat16" in only and native and not gpu:
        entry = compare(located("short", dtype="bfloat16"), peak_flops(bfloat16=True), bandwidth, arguments)
        report["bfloat16"] = {"short": entry}
        note_speed("short in bfloat16", entry)
    if {"llama.cpp", "reasoning"} <= set(only) and arguments.llama_cpp and not gpu:
        from .llama_cpp import time_rollout

        entry = report["shapes"]["reasoning"]
        entry["llama_cpp_rollouts"] = peer = time_rollout(arguments.llama_cpp, located("reasoning"))
        note(f"reasoning's rollout: llama.cpp {min(peer.values())} s, ours {entry['ours_phases']['rollout']} s")
    usual = [name for name in report["shapes"] if known[name].model == known["short"].model]
    entries = {located(name): report["shapes"][name] for name in usual if not known[name].lora_rank}
    for mode, python in other_samplers(arguments.vllm_python).items() if "samplers" in only and entries else ():
        try_sampler(mode, python, entries)
        note(f"{mode}: {[entry['stock_rollouts'].get(mode) for entry in entries.values()]} s")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
