"""Talking to a `vllm serve` server. Each process has its own client, so no call is collective."""

import os
import time
from multiprocessing import TimeoutError as Waiting
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx2

from ...settings import Settings
from ...system.errors import RunError, UserError, first_line, log

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The largest adapter ranks that vLLM can be started with."""


def rank_limit(rank: int) -> int:
    if rank > RANKS[-1]:
        raise UserError(f"vLLM takes adapters up to rank {RANKS[-1]}. Lower lora_rank, or set engine=local.")
    return min(limit for limit in RANKS if limit >= rank)


class VllmClient:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.patience = settings, settings.trl.vllm_server_timeout
        self.url = settings.trl.vllm_server_base_url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        self.http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=self.patience),  # A reply may queue for long; `post_all` watches.
            # Ours expire before the server's, so that no request meets one that is just being closed.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
        )

    def alive(self, seconds: float = 5) -> bool:
        try:
            return self.http.get("/health", timeout=seconds).is_success
        except httpx2.TransportError:
            return False

    def check(self, rank: int, length: int = 0) -> None:
        """Wait for the server, and refuse one that was not started for training."""
        deadline = time.monotonic() + self.patience
        if not self.alive():
            log.info(f"Waiting up to {self.patience:g} s for the vLLM server at {self.url}.")
        while not self.alive():
            if time.monotonic() > deadline:
                raise self._unfit("does not answer", rank, "Or set trl.vllm_mode=colocate.")
            time.sleep(1)
        reply = self.http.get("/server_info", params={"config_format": "json"})
        if not reply.is_success:
            raise self._unfit("takes no new weights", rank)
        info = reply.json()
        model, adapters = info["vllm_config"]["model_config"], info["vllm_config"]["lora_config"]
        if model["logprobs_mode"] != "processed_logprobs":
            raise self._unfit("reports log-probabilities without the temperature", rank)
        trial = {"token_ids": [0], "sampling_params": {"max_tokens": 1}}
        if self.http.post("/inference/v1/generate", json=trial).status_code in (401, 403, 404):
            raise self._unfit("takes no token ids", rank, "If it has an API key, set VLLM_API_KEY.")
        if rank and not (adapters and info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")):
            raise self._unfit("takes no adapters", rank)
        if rank and adapters["max_lora_rank"] < rank:
            raise self._unfit(f"takes adapters up to rank {adapters['max_lora_rank']} only", rank)
        if model["max_model_len"] < length:
            raise self._unfit(f"reads {model['max_model_len']:,} tokens only", rank, f"Add --max-model-len {length}.")

    def _unfit(self, fault: str, rank: int, more: str = "") -> UserError:
        adapters = ("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 ", f" --enable-lora --max-lora-rank {rank_limit(rank)}")
        before, after = adapters if rank else ("", "")
        return UserError(
            f"The vLLM server at {self.url} {fault}. Start it with: VLLM_SERVER_DEV_MODE=1 {before}vllm serve "
            f"{self.settings.model} --enable-scale-out --logprobs-mode processed_logprobs{after}\n{more}".rstrip()
        )

    def get(self, path: str) -> Any:
        return self._call("GET", path, timeout=self.patience)

    def post(self, path: str, **body: Any) -> Any:
        return self.post_all(path, [body])[0]

    def post_all(self, path: str, bodies: list[dict[str, Any]]) -> list[Any]:
        """At most `sample_rows` at a time. However long they take, the server must keep showing signs of life."""
        replies: list[Any] = []
        with ThreadPool(min(len(bodies), self.settings.sample_rows)) as pool:
            pending = pool.imap(lambda body: self._call("POST", path, json=body), bodies)
            while len(replies) < len(bodies):
                try:
                    replies.append(pending.next(self.patience))
                except Waiting:
                    if not self.alive(self.patience):
                        raise self.gone(f"no sign of life for {self.patience:g} s") from None
        return replies

    def _call(self, method: str, path: str, **options: Any) -> Any:
        try:
            reply = self.http.request(method, path, **options)
        except httpx2.TransportError as error:
            raise self.gone(first_line(error)) from error
        if reply.is_success:
            return reply.json() if reply.headers.get("content-type") == "application/json" else None
        if not self.alive():
            raise self.gone(f"status {reply.status_code}")
        hint = "" if "generate" in path else " It must serve the same kind of model, and see the path of sync_folder."
        raise RunError(f"The vLLM server at {self.url} refused {path}: {reply.status_code} {reply.text[:400]}{hint}")

    def gone(self, reason: str) -> RunError:
        return RunError(
            f"The vLLM server at {self.url} went away ({reason}). The last checkpoint is unharmed. Start the server "
            "again and resume, with --set trl.vllm_server_base_url=URL if it has moved."
        )
