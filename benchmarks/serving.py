"""`serve` on requests of 74 + 16 tokens, beside `eval`, the bare engine and llama.cpp's server."""

import json
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
from grpo_recipes import api
from grpo_recipes.common.commands import evaluating
from grpo_recipes.common.evaluation.serving import Service
from grpo_recipes.common.resolving.precedence import Choice
from grpo_recipes.common.samples import DEFAULT_POLICY, user
from grpo_recipes.common.sampling import generation
from transformers import AutoConfig, AutoTokenizer

from .inputs import COMMAND, ONE_STEP, PLAIN, PROMPT_TOKENS, REPLY_TOKENS, questions, saved, seconds
from .shapes import Shape, words_for

CLIENTS, ALONE = 16, 9
Rows = list[dict[str, Any]]
_open = build_opener(ProxyHandler({})).open


def post(url: str, body: dict[str, Any], key: str = "") -> Any:
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    with _open(Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


@contextmanager
def _running(log: Path, *words: object) -> Iterator[subprocess.Popen[str]]:
    with (
        log.open("w") as errors,
        subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=errors, text=True) as server,
    ):
        try:
            yield server
        finally:
            server.kill()


def _rate(ask: Callable[[dict[str, Any]], Any], rounds: list[Rows]) -> float:
    """Requests a second. Each client sends its next as soon as it has a reply. The first round is the warm-up."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        return median([len(rows) / seconds(lambda rows: list(pool.map(ask, rows)), rows) for rows in rounds][1:])


def _bare(service: Service, rows: Rows) -> tuple[float, float]:
    """The engine's seconds for one request in an open session, and for as many decoding steps with no prefill."""
    whole, steps, sampling = [], [], generation.Sampling(REPLY_TOKENS, temperature=0)
    with service.engine.session():
        for row in rows:
            request, times = generation.Request(service.chat.prompt([user(row["question"])]), 0), list[float]()
            stream = generation.Stream(request, sampling, lambda _, times=times: times.append(time.perf_counter()))  # type: ignore[misc]
            whole.append(seconds(service.engine.advance, [stream], DEFAULT_POLICY, lambda: False))
            steps += [(times[-1] - times[0]) / (len(times) - 1) * len(times)] if times[1:] else []
    return median(whole), median(steps)


def time_serving(folder: str, model: str, requests: int = 96, repeats: int = 3) -> Iterator[dict[str, Any]]:
    """On a LoRA run, in float32. Both sides get the same rows, and no row comes twice. Loading is not timed.

    Each timed `eval` is a whole call, so it reads and scores its rows and repacks the weights, which `serve` does once.
    """
    root, tokenizer = Path(folder), AutoTokenizer.from_pretrained(model)
    make = partial(questions, words=words_for(Shape(model, PROMPT_TOKENS, REPLY_TOKENS), tokenizer))
    sizes = [min(CLIENTS, requests), *[requests] * repeats]
    rounds = [make(range(n * requests, n * requests + size)) for n, size in enumerate(sizes, 1)]
    alone = make(range(2**20, 2**20 + ALONE))
    run = api.train("grpo", model=model, data=make([0, 1]), out=root / "run", **PLAIN, **ONE_STEP).path

    subject = evaluating.subject(api.CATALOG, None, Choice(), run, None)
    rates = [len(rows) / seconds(subject.evaluate, [saved(root / "rows.jsonl", rows)]) for rows in rounds]
    evaluated, (bare, steps) = median(rates[1:]), _bare(service := subject.service(), alone)
    usage = []

    def ask(url: str, row: dict[str, Any]) -> None:
        usage.append(post(f"{url}/chat/completions", {"messages": [user(row["question"]).as_dict()]})["usage"])

    with _running(root / "serve.log", *COMMAND, "serve", run, "--port", 0) as server:
        assert server.stdout
        client = partial(ask, server.stdout.readline().strip())
        served, one = _rate(client, rounds), median(seconds(client, row) for row in alone)
    figures = {"eval_rows_per_second": evaluated, "serve_requests_per_second": served}
    figures |= {"one_request_seconds": one, "bare_request_seconds": bare, "bare_steps_seconds": steps}
    figures |= {"serve_over_eval": served / evaluated, "one_over_bare": one / bare, "one_over_steps": one / steps}
    figures |= {name: fmean(used[name] for used in usage) for name in ("prompt_tokens", "completion_tokens")}
    yield {name: round(value, 3) for name, value in figures.items()}
    if program := shutil.which("llama-server"):
        fewer = [rounds[0][:1], rounds[1][:CLIENTS]]  # It is timed once under each of three sets of flags.
        prompts = [[{"prompt": service.chat.prompt([user(r["question"])]).ids} for r in rows] for rows in fewer]
        peer = _llama_rates(program, model, root / "model.gguf", prompts)
        built = re.search(r"CPU : .*", (root / "model.log").read_text(errors="replace"))
        yield {"llama_cpp_build": built and built[0]}  # One without the CPU's vector instructions is no fair peer.
        yield {"llama_cpp_requests_per_second": peer, "serve_over_llama_cpp": round(served / max(peer.values()), 2)}


def _llama_rates(program: str, model: str, file: Path, rounds: list[Rows]) -> dict[str, float]:
    """With random float32 weights. It is sent token ids, so it is spared the template and the tokenizer."""
    from .llama_cpp import FLAGS, write_model

    write_model(AutoConfig.from_pretrained(model), file)
    rates, options = {}, {"n_predict": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
    for flags in FLAGS:
        with socket.create_server(("127.0.0.1", 0)) as free:
            url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
        sizes = f"-np {CLIENTS} -c {CLIENTS * 256} -t {torch.get_num_threads()} --host 127.0.0.1 --port {port}"
        with _running(file.with_suffix(".log"), program, "-m", file, *f"{sizes} {flags}".split()) as server:
            while not _is_ready(url):
                if server.poll() is not None:
                    raise SystemExit(f"{program} {flags} did not start.")
                time.sleep(0.1)
            rates[flags] = round(_rate(lambda row, url=url: post(f"{url}/completion", row | options), rounds), 2)  # type: ignore[misc]
    return rates


def _is_ready(url: str) -> bool:
    with suppress(OSError), _open(f"{url}/health"):
        return True
    return False
