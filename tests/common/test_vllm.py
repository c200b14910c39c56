"""Against a real vLLM engine: its CPU build under `make test-vllm`, or the CUDA one under `make test-gpu`."""

import json
import os
from pathlib import Path

import contract
import kit
import pytest
import torch
from grpo_recipes import recipes
from grpo_recipes.common.model.sampler import Sampler, Sampling
from grpo_recipes.common.samples import user
from grpo_recipes.common.training import checkpoints
from grpo_recipes.common.training.update import Updater

pytestmark = [pytest.mark.vllm, *([pytest.mark.gpu] if torch.cuda.is_available() else [])]
GAP = 1e-3


@pytest.fixture(scope="module", autouse=True)
def rig():
    os.environ.update(TORCH_COMPILE_DISABLE="1", VLLM_CPU_KVCACHE_SPACE="1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind")
    vllm = pytest.importorskip("vllm")
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    def plain_linear(layer, *args, **kwargs):
        """The CPU build repacks weights at load, and would then ignore every weight sync."""
        layer.cpu_linear = torch.nn.functional.linear

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "dispatch_cpu_unquantized_gemm", plain_linear)
        patch.setattr(vllm_generation, "LLM", lambda **given: vllm.LLM(**given, dtype="float32", enforce_eager=True))
        yield


ON_VLLM = kit.sets(
    engine="vllm", dtype="float32", trl__vllm_max_model_length=2048, trl__vllm_gpu_memory_utilization=0.1
)


@pytest.fixture
def train(models):
    small = kit.sets(problems=3, max_new_tokens=6, truncated_explanations="trim", eval__limit=3, learning_rate=0.02)
    # KL makes every sample scored, and so compared with what the engine said of it.
    return (
        "train",
        "expo",
        "--preset",
        "tiny",
        "--model",
        models(),
        "--steps",
        4,
        *small,
        *ON_VLLM,
        "--set",
        "kl_weight=0.01",
    )


def gaps(run):
    return [record["sampler_gap"] for record in kit.read_jsonl(Path(run) / "metrics.jsonl") if "sampler_gap" in record]


def assert_sampler_follows(run):
    assert len(gaps(run)) == 4  # The start, and after each of three updates.
    assert max(gaps(run)) < GAP


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_sampler_follows_every_update_and_a_resume(cli, train, monkeypatch, lora_rank):
    command = (*train, *kit.sets(lora_rank=lora_rank, trl__save_steps=1))
    cli(*command, "--out", "whole")
    assert_sampler_follows("whole")

    def dying(folder):
        if folder.name == "checkpoint-3":
            raise contract.Killed

    with monkeypatch.context() as patch, pytest.raises(contract.Killed):
        patch.setattr(checkpoints, "sync_folder", dying)
        cli(*command, "--out", "resumed")
    cli("eval", "expo", "--run", "whole")  # Leaves other weights in the engine.
    assert "after step 2" in cli(*command, "--out", "resumed", "--resume").err
    assert_sampler_follows("resumed")


def test_that_check_fails_without_weight_sync(cli, train, monkeypatch):
    from trl.generation.vllm_generation import VLLMGeneration

    sync, calls = VLLMGeneration.sync_weights, []
    monkeypatch.setattr(VLLMGeneration, "sync_weights", lambda self: calls or calls.append(sync(self)))
    cli(*train, "--out", "stale")
    assert gaps("stale")[0] < GAP
    with pytest.raises(AssertionError):
        assert_sampler_follows("stale")


def engine_for(folder, **settings):
    from grpo_recipes.common.model.engines import open_engine

    options = {"vllm_max_model_length": 2048, "vllm_gpu_memory_utilization": 0.1}
    recipe = kit.make_recipe("expo", engine="vllm", dtype="float32", trl=options, **settings)
    policies = kit.load_policies(folder, recipe.settings)
    return open_engine(policies, recipe), Updater(policies, recipe.settings)


def test_seeds_limits_stop_strings_and_finish_reasons(models):
    engine, updater = engine_for(models(), lora_rank=2)
    kit.shake_adapters(engine.policies)
    before = {name: weight.clone() for name, weight in engine.policies.first.module.state_dict().items()}
    prompts = [engine.chat.prompt([user(text)]) for text in ("The sum", "Step by step")]

    def draw(seed, **changes):
        with engine.session():
            groups = Sampler(engine, engine.chat, Sampling(12, 0.6), seed).sample(prompts, 8, **changes)
        return [sample for group in groups for sample in group]

    first = draw(0)
    assert len({tuple(sample.ids) for sample in first}) == 16
    assert [s.ids for s in draw(0)] == [s.ids for s in first] != [s.ids for s in draw(1)]
    assert all(s.truncated == (s.ids[-1] != engine.chat.end_id) for s in first)
    assert max(len(sample.ids) for sample in draw(0, max_new_tokens=3)) == 3
    stopped = [sample for sample in draw(0, stop=("e",), max_new_tokens=40) if "e" in sample.text]
    assert stopped and not any(s.truncated or "e" in engine.chat.decode(s.ids[:-1]) for s in stopped)
    updater.prescore(first)
    assert max(abs(s.values["logprobs"] - s.sampler_logprobs).max() for s in first) < GAP
    assert all(torch.equal(before[name], weight) for name, weight in engine.policies.first.module.state_dict().items())


def test_sleep_mode_wakes_and_sleeps_once_per_rollout(models, monkeypatch):
    """The CPU build cannot release memory, so this records the calls that a GPU would act on."""
    engine, _ = engine_for(models())
    calls = []
    monkeypatch.setattr(engine.generation, "enable_sleep_mode", True)
    monkeypatch.setattr(engine.generation.llm, "wake_up", lambda tags: calls.extend(tags))
    monkeypatch.setattr(engine.generation.llm, "sleep", lambda level: calls.append("sleep"))
    sampler = Sampler(engine, engine.chat, Sampling(2))
    with engine.session():
        for _ in range(3):
            sampler.sample([engine.chat.prompt([user("a")])])
    assert calls == ["weights", "kv_cache", "sleep"]


def test_images_reach_the_engine_unexpanded(models):
    engine, updater = engine_for(models("idefics3"))
    prompts = [engine.chat.prompt([user(*map(kit.noise, seeds), "?")]) for seeds in ([0], [1, 2], [])]
    with engine.session():
        samples = [s for (s,) in Sampler(engine, engine.chat, Sampling(6)).sample(prompts)]
    updater.prescore(samples)
    # Placeholders are barred from sampling, which moves this small vocabulary's probabilities a little.
    assert max(abs(s.values["logprobs"] - s.sampler_logprobs).max() for s in samples) < 0.01


@pytest.mark.parametrize(
    ("method", "variant"), [*((name, name) for name in recipes.names()), ("atgrpo", "adapters"), ("atgrpo", "models")]
)
def test_every_recipe_runs_on_the_engine(cli, models, method, variant):
    config, model = kit.small_config(method)
    model = model.replace("llava", "idefics3")  # vLLM's LLaVA needs torchvision, which the CPU rig lacks.
    cli(
        "train",
        method,
        "--config",
        config,
        "--variant",
        variant,
        "--model",
        models(model),
        "--out",
        "run",
        *ON_VLLM,
        "--set",
        "kl_weight=0.01",
    )
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"
    assert max(gaps("run")) < (GAP if model == "llama" else 0.01)
