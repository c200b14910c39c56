"""Sums of two-digit numbers, each after the same two turns that show the form of a reply."""

from itertools import combinations
from typing import Any

from ....common.system.seeds import rng

SPLITS = {"sums/test": slice(300), "sums/validation": slice(300, 600)}
SHOWN = ((52, 7), (25, 61))


def rows(name: str) -> list[dict[str, Any]]:
    draw, pairs = rng("sums"), list(combinations(range(10, 50), 2))
    chosen = [draw.sample(pair, 2) for pair in draw.sample(pairs, len(pairs))][SPLITS[name]]
    shown = [
        {"role": role, "content": text}
        for a, b in SHOWN
        for role, text in (("user", f"Calculate {a} + {b}."), ("assistant", f"{a} + {b} = {a + b}"))
    ]
    return [
        {"prompt": [*shown, {"role": "user", "content": f"Calculate {a} + {b}."}], "answer": str(a + b)}
        for a, b in chosen
    ]
