"""Episodes of 10 turns and of 100: how the time grows, with attention's own growth and without it.

With full attention a turn must read all earlier ones, so some growth beyond 10× is the model's own. To take that out,
the same episodes are also played by the same model with a sliding window of 64 tokens, whose attention costs the same
at every turn. Only the attention kernels know of the window: prompts, caches and packs still hold the whole history.

The model has 4 layers of SmolLM2's width and a vocabulary of 512. So a turn's arithmetic is an eighth of SmolLM2's,
and any bookkeeping that grows shows all the more. Loading, scoring and the optimiser's step are not timed: costs that
do not grow with the turns would make the ratio look better.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpo_recipes

from .inputs import saved, small_model
from .serving import post
from .shapes import text_of

EPISODES, REPLY_TOKENS, RESULT_WORDS, WINDOW = 4, 8, 20, 64
_moments: list[float] = []
"""When the episodes made each observation."""


def _observation(row: dict[str, Any], turn: int) -> str:
    _moments.append(time.perf_counter())
    return text_of(1000 * int(row["number"]) + turn, RESULT_WORDS)


class Talk(grpo_recipes.TextEnvironment):
    def reset(self, **row: Any) -> str:
        self.row, self.turn = row, 0
        return _observation(row, 0)

    def step(self, reply: str) -> tuple[str, float, bool]:
        self.turn += 1
        return _observation(self.row, self.turn), sum(reply.encode()) % 97, self.turn == self.row["length"]


def talk(row: dict[str, Any], base_url: str, api_key: str) -> float:
    messages = [{"role": "user", "content": _observation(row, 0)}]
    for turn in range(1, row["length"] + 1):
        reply = post(f"{base_url}/chat/completions", {"messages": messages}, api_key)["choices"][0]["message"]
        messages += [reply, {"role": "user", "content": _observation(row, turn)}]
    return sum(str(messages).encode()) % 97


def _seconds(folder: Path, model: str, case: str, turns: int, repeats: int) -> Iterator[float]:
    command, harness = case.split(" --")
    rows = [{"prompt": "Talk.", "number": number, "length": turns} for number in range(EPISODES)]
    settings: dict[str, Any] = {"env": Talk} if harness == "env" else {"agent": talk, "agent_returns": "reward"}
    settings |= {"model": model, "turns": turns, "max_new_tokens": REPLY_TOKENS, "max_prompt_tokens": 2**14}
    if command == "eval":
        for _ in range(repeats):
            _moments.clear()
            grpo_recipes.evaluate("grpo", data=saved(folder / "rows.jsonl", rows), **settings)
            yield sorted(_moments)[EPISODES * (turns + 1) - 1] - min(_moments)
        return
    settings |= {"steps": repeats, "problems": 1, "group_size": EPISODES, "lora_rank": 16, "overwrite": True}
    run = grpo_recipes.train("grpo", data=rows[1:], eval_data=[rows[0] | {"length": 1}], out=folder / "run", **settings)
    yield from (line["seconds/step"] - line["seconds/optimizer"] for line in run.history() if "seconds/step" in line)


def time_turns(folder: str, turns: int = 10, repeats: int = 2) -> Iterator[dict[str, Any]]:
    """Each length counts at its fastest of `repeats` evaluations, or steps of one run. All timings are given too.

    A run's first step also pays for mapping the memory that later ones reuse.
    """
    lengths = [turns, 10 * turns]
    for attention, window in (("windowed", WINDOW), ("full", None)):
        model = small_model(Path(folder, attention), 576, 4, window=window)
        for case in ("eval --env", "train --env", *["eval --agent"] * bool(window)):
            short, long = ([round(x, 3) for x in _seconds(Path(folder), model, case, n, repeats)] for n in lengths)
            figures = {
                "short_seconds": min(short),
                "long_seconds": min(long),
                "short_timings": short,
                "long_timings": long,
            }
            yield {"turns": lengths, attention: {case: figures | {"growth": round(min(long) / min(short), 1)}}}
