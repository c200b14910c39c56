"""What vLLM is sent, and the client's patience. `test_vllm.py` has the real engine and server."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kit
import pytest
import torch
from grpo_recipes.common.sampling.engines import vllm_sync
from grpo_recipes.common.sampling.engines.vllm_client import VllmClient
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.errors import RunError


def test_vllm_plans_for_no_video_and_no_image_larger_than_a_prompt_can_hold():
    for image_size, side in ((None, 2048), (512, 512)):
        limits = vllm_sync.media_limits([Settings(max_prompt_tokens=4096, image_size=image_size)])
        assert limits["limit_mm_per_prompt"]["video"] == 0
        assert limits["limit_mm_per_prompt"]["image"] == {"count": 1024, "width": side, "height": side}


def test_an_update_too_small_for_bfloat16_weights_is_sent_whole(models, tmp_path):
    policies = kit.load_policies(models(), Settings(lora_rank=2, dtype="bfloat16"), {"first": True, "b": True})
    before = {name: weight.clone() for name, weight in vllm_sync.base_weights(policies.first)}
    for weight in policies.parameters("b"):
        weight.data += 1e-6
    (tmp_path / "sent").mkdir()
    vllm_sync.write_adapter(policies, "b", vllm_sync.adapter_weights(policies, "b"), tmp_path / "sent")
    policies.save(tmp_path / "saved")
    assert kit.same_weights(tmp_path / "sent", tmp_path / "saved" / "b")
    assert all(torch.equal(before[name], weight) for name, weight in vllm_sync.base_weights(policies.first))


def test_weights_are_written_in_several_files_under_the_checkpoints_names(models, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_sync, "FILE_BYTES", 100_000)
    network = kit.load_policies(models(), Settings(lora_rank=2)).first
    vllm_sync.write_weights(vllm_sync.base_weights(network), tmp_path)
    sent, stored = ({k.partition(":")[2]: v for k, v in kit.weights(f).items()} for f in (tmp_path, models()))
    assert len(list(tmp_path.iterdir())) > 1
    assert sent.keys() == stored.keys() and all(torch.equal(sent[name], stored[name]) for name in sent)


@pytest.fixture
def slow():
    """A server that echoes after a while, and whose health is a switch."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if server.healthy else 503)
            self.end_headers()

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            time.sleep(json.loads(body)["wait"])
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *given):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.healthy, url = True, f"http://127.0.0.1:{server.server_port}/v1/"
        server.client = VllmClient(Settings(trl={"vllm_server_base_url": url, "vllm_server_timeout": 1}))
        yield server
        server.shutdown()


def test_a_slow_server_is_awaited_while_it_shows_signs_of_life(slow):
    bodies = [{"wait": 1.5}, {"wait": 0}]
    assert slow.client.post_all("/work", bodies) == bodies
    slow.healthy = False
    with pytest.raises(RunError, match="no sign of life"):
        slow.client.post("/work", wait=60)
