"""Time and peak memory of `prepare` as the number of rows grows."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROW = {"question": "A shop has {n} apples and sells some of them every day. " * 4, "answer": "{n}"}
ROW |= {"prompt": "Name a number near {n}.", "chosen": "{n} is one. " * 10, "rejected": "I cannot. " * 10}


def measure(method: str, rows: int, folder: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    source, line = folder / "rows.jsonl", json.dumps(ROW) + "\n"
    with source.open("w") as file:
        file.writelines(line.replace("{n}", str(n)) for n in range(rows))
    command = [sys.executable, "-m", "grpo_recipes.cli", "prepare", method, "--data", str(source)]
    process = subprocess.Popen([*command, "--out", str(folder / "out.jsonl")], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"prepare {method} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ["expo"]:
            for count in (50_000, 500_000):
                print("{} {:,} rows: {:.1f} s, {:.0f} MB".format(name, count, *measure(name, count, Path(scratch))))
