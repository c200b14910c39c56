"""A real vLLM server on loopback, started as docs/gpus.md says."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import kit
from grpo_recipes.common.sampling.engines.vllm_client import VllmClient
from grpo_recipes.common.settings import Settings

SHARDED_CLI = Path(__file__).with_name("sharded_cli.py")
ENVIRONMENT = {
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Server:
    def __init__(self, model, scratch):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", scratch / "server.log"
        self.flags = kit.sets(trl__vllm_mode="server", trl__vllm_server_base_url=self.url)
        # What `vllm serve` runs. The command itself looks up a package name that the CPU build does not have.
        self.command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model]
        self.command += ["--host", "127.0.0.1", "--port", port]
        self.command += ["--enable-scale-out", "--logprobs-mode", "processed_logprobs"]
        self.command += ["--enable-lora", "--max-lora-rank", 8, "--enforce-eager", "--max-model-len", 2048]
        self.command += ["--gpu-memory-utilization", 0.1, "--max-num-seqs", 32]
        self.command += ["--worker-extension-cls", "plain_linear.Extension"]
        self.command += [] if kit.torch.cuda.is_available() else ["--dtype", "float32"]

    def __enter__(self):
        switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        switches["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                env=os.environ | ENVIRONMENT | switches,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        client, deadline = VllmClient(Settings(trl={"vllm_server_base_url": self.url})), time.monotonic() + 1200
        try:
            while not client.alive():
                assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-6000:]
                time.sleep(1)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __exit__(self, *error):
        self.stop()
