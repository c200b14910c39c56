"""The memory estimate against a GPU, for a `gpu` preset's shapes with random weights."""

import gc
import socket

import kit
import pytest
import torch
import transformers as tf
import yaml
from grpo_recipes.common.sampling.memory.machine import GB
from grpo_recipes.common.sampling.memory.shapes import PUBLISHED
from grpo_recipes.common.training.update import Updater

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("qwen"), kit.build_tokenizer()
    shape = PUBLISHED["Qwen/Qwen2.5-1.5B-Instruct"]
    config = tf.Qwen2Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.queries // 128,
        num_key_value_heads=shape.keys // 128,
        tie_word_embeddings=shape.tied,
    )
    with torch.device("cuda"):
        tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def absent_server():
    """Server mode on a port of our own where nothing listens. Its estimate is that of the updates alone."""
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        yield kit.sets(trl__vllm_mode="server", trl__vllm_server_base_url=url)


@pytest.mark.parametrize("lora_rank", [32, 0])
def test_the_estimate_is_near_the_peak_of_a_run_and_of_its_updates(cli, model, absent_server, monkeypatch, lora_rank):
    """A random model never stops early, and with a KL term every sample is trained."""
    train = ("train", "grpo", "--preset", "gpu", "--model", model, "--steps", 2)
    train += ("--data", "builtin:word-problems/train", "--eval-data", "builtin:word-problems/test")
    train += (*kit.sets(lora_rank=lora_rank, kl_weight=0.01, eval__limit=2, eval__max_new_tokens=4),)
    peaks, backward = {"local": 0, "server": 0}, Updater.backward

    def measured(*arguments):
        peaks["local"] = max(peaks["local"], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        result = backward(*arguments)
        peaks["server"] = max(peaks["server"], torch.cuda.max_memory_allocated())
        return result

    monkeypatch.setattr(Updater, "backward", measured)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    cli(*train, *kit.sets(engine="local"), "--out", "run")
    peaks["local"] = max(*peaks.values(), torch.cuda.max_memory_allocated())
    estimates = {}
    for engine, flags in (("local", kit.sets(engine="local")), ("server", absent_server)):
        plan = yaml.safe_load(cli(*train, *flags, "--dry-run").out)["plan"]
        estimates[engine] = plan["memory_gb"] - plan["memory_parts"]["runtime"]
        print(engine, plan["memory_parts"], f"measured {peaks[engine] / GB:.1f}, estimated {estimates[engine]:.1f}")
    print(f"reserved {torch.cuda.max_memory_reserved() / GB:.1f}")
    assert estimates == pytest.approx({engine: peak / GB for engine, peak in peaks.items()}, rel=0.25)
