"""Sampling on a vLLM server: token ids in and out, and weights through a folder that both sides see."""

import base64
import io
import json
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from ...model_interface import Workload
from ...samples import Prompt
from ...scoring.network import Network
from ...system import world
from ...system.errors import RunError, UserError
from ..generation import Completion, Engine, Request, Sampling
from ..policies import Policies
from . import vllm_sync as sync
from .vllm_client import VllmClient

T = TypeVar("T")
PREFIX = "grpo-workloads-"


class ServerEngine(Engine):
    """The first process sends the weights, and every process then samples at its own pace."""

    exact = False

    def __init__(self, policies: Policies, workload: Workload) -> None:
        self.policies, self.chat, self.client = policies, policies.first.chat, VllmClient(workload.settings)
        if len(policies.distinct) > 1 and world.size() > 1:
            raise UserError("A server holds one full model at a time. Use one process, or set engine=local.")
        world.on_main(lambda: self.client.check(sync.adapter_rank(policies), sync.context_length(workload, self.chat)))
        self.root = Path(workload.settings.sync_folder or ".").resolve()
        self.holds: Network | None = None
        self.version = ""
        """The version of the weights last sent. Every reply names the version that generated it."""
        self.adapters: dict[str, str] = {}
        self.adapter_folder: TemporaryDirectory | None = None
        self.background: threading.Thread | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        if threading.current_thread() is not self.background:
            self._publish()
        yield

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Send the weights now, and let `work` sample from them on a thread. Any other session waits for it."""
        self._publish()
        outcome: Future[T] = Future()
        gpu = torch.cuda.current_device() if torch.cuda.is_available() else None

        def run() -> None:
            try:
                if gpu is not None:  # A new thread's is the first GPU, in every process.
                    torch.cuda.set_device(gpu)
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        # Not an executor's thread, which a second Ctrl-C would have to wait for.
        self.background = threading.Thread(target=copy_context().run, args=(run,), daemon=True)
        self.background.start()
        return outcome

    def _publish(self) -> None:
        policies = self.policies
        if self.background:
            self.background.join()
        world.gather(None)  # No process may still be sampling from the last weights.
        served = world.on_main(lambda: self.client.get("/weight_info")["weight_version"])
        if served != self.version or (policies.trained and not policies.adapters):
            self.holds = None
        self._load(policies.first)
        if policies.adapters:
            weights = {policy: sync.adapter_weights(policies, policy) for policy in policies.networks}
            self.adapters = world.on_main(lambda: self._send_adapters(weights))

    def _folder(self) -> TemporaryDirectory:
        return TemporaryDirectory(prefix=".vllm-sync-", dir=self.root)

    def _load(self, network: Network) -> None:
        if self.holds is not network:
            weights = sync.base_weights(network)
            if network.sharded and not world.is_main():
                deque(weights, maxlen=0)  # Takes part in gathering them.
            self.version, self.holds = world.on_main(lambda: self._send_weights(weights)), network

    def _send_weights(self, weights: sync.Weights) -> str:
        version = PREFIX + uuid.uuid4().hex
        with self._folder() as folder:
            sync.write_weights(weights, Path(folder))
            # First, so that another run on this server, or this one after a failure, sees that its weights are gone.
            self.client.post("/update_weight_version", new_version=version)
            self.client.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
        if not self.client.post("/reset_prefix_cache")["success"]:
            raise self._shared()
        self.client.post("/reset_encoder_cache")
        return version

    def _send_adapters(self, weights: dict[str, dict]) -> dict[str, str]:
        """Send each under a new name, since vLLM caches by name. The files stay, because it may read them again."""
        for card in self.client.get("/v1/models")["data"]:
            if card["id"].startswith(PREFIX):
                self.client.post("/v1/unload_lora_adapter", lora_name=card["id"])
        if self.adapter_folder:
            self.adapter_folder.cleanup()
        self.adapter_folder = self._folder()
        names = {policy: PREFIX + uuid.uuid4().hex for policy in weights}
        for policy, name in names.items():
            path = Path(self.adapter_folder.name, name)
            sync.write_adapter(self.policies, policy, weights[policy], path)
            self.client.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path))
        return names

    def _shared(self) -> RunError:
        return RunError(
            f"The vLLM server at {self.client.url} was restarted during a rollout, or something else is using it. "
            "The last checkpoint is unharmed. Give the run a server of its own, and resume."
        )

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        self._load(self.policies.networks[policy])
        prompts = {prompt: self._prompt(prompt) for prompt in dict.fromkeys(request.prompt for request in requests)}
        options = sync.sampling_options(self.chat, sampling)
        common = {"model": self.adapters.get(policy), "return_token_ids": True}
        bodies = []
        for request in requests:
            parameters = options | {
                "seed": request.seed,
                "structured_outputs": sync.structured_outputs(self.chat, request),
            }
            bodies.append(common | prompts[request.prompt] | {"sampling_params": parameters})
        replies = self.client.post_all("/inference/v1/generate", bodies)
        return [self._completion(request.prompt, reply) for request, reply in zip(requests, replies, strict=True)]

    def _completion(self, prompt: Prompt, reply: dict[str, Any]) -> Completion:
        (drawn,) = reply["choices"]
        if drawn["finish_reason"] not in ("stop", "length"):
            raise self.client.gone(f"it ended a request with '{drawn['finish_reason']}'")
        if {span["version"] for span in drawn["weight_versions"] or ()} != {self.version}:
            raise self._shared()
        images = sync.image_options(self.chat) if prompt.pictures else None
        flag = f" and --mm-processor-kwargs '{json.dumps(images)}'" if images else ""
        sync.check_context(prompt, reply["prompt_token_ids"], f"Start the server with the run's model{flag}.")
        logprobs = [step["logprob"] for step in drawn["logprobs"]["content"]]
        return Completion(drawn["token_ids"], logprobs, drawn["finish_reason"] == "length")

    def _prompt(self, prompt: Prompt) -> dict[str, Any]:
        if not prompt.pictures:
            return {"token_ids": list(prompt.ids)}
        parts = []
        for picture in prompt.pictures:
            self.chat.image(picture).save(file := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts.append({"type": "image_url", "url": url})
        return {"token_ids": list(prompt.unexpanded or prompt.ids), "content_parts": parts}
