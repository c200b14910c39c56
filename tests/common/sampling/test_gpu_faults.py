"""What goes wrong only where there is a GPU, with stand-ins for it."""

import sys
from functools import wraps
from types import SimpleNamespace

import kit
import pytest
import torch
from grpo_recipes.common.sampling import placement
from grpo_recipes.common.sampling.decoding.eager import EagerDecoder
from grpo_recipes.common.sampling.engines import choosing
from grpo_recipes.common.sampling.engines.vllm_server import ServerEngine
from grpo_recipes.common.scoring import delta_kernel
from grpo_recipes.common.scoring.tree.recurrent import DELTA_KERNEL
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.weights.loading import load_chat, load_model
from trees import assert_equals_the_padded_path, random_samples


@pytest.mark.parametrize("saved", ["adapter", "base"])
def test_weights_that_were_saved_in_4_bits_never_go_to_vllm(models, tmp_path, monkeypatch, saved):
    chat, folder = load_chat(models("qwen2"), Settings()), tmp_path / "saved"
    if saved == "adapter":
        policies = kit.load_policies(models("qwen2"), Settings(quantize="4bit", lora_rank=2))
        policies.first.module.save_pretrained(folder)
        policies.mark_base(folder)
    else:
        load_model(models("qwen2"), Settings(quantize="4bit"), frozen=True).save_pretrained(folder)
    monkeypatch.setattr(choosing, "placement", lambda settings, gpu: "colocate")
    assert isinstance(choosing.load_engine(kit.make_recipe("grpo").workload(), str(folder), chat), choosing.LocalEngine)
    with pytest.raises(UserError, match=r"in 4 bits.*engine=local"):
        choosing.load_engine(kit.make_recipe("grpo", engine="vllm").workload(), str(folder), chat)


def test_the_thread_that_samples_ahead_takes_its_process_s_gpu(monkeypatch):
    chosen, engine = [], SimpleNamespace(_publish=lambda: None)
    for name, function in {
        "is_available": lambda: True,
        "current_device": lambda: 3,
        "set_device": chosen.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    assert ServerEngine.in_background(engine, lambda: list(chosen)).result() == [3]


def test_a_gpu_without_the_fast_recurrent_kernel_gets_a_notice(notices):
    recurrent_layers = kit.network_of("qwen3_5_text").recurrent_layers
    assert not notices.text
    delta_kernel.check_delta_kernel(
        SimpleNamespace(recurrent_layers=recurrent_layers, device=torch.device("cuda")), training=True
    )
    assert "pip install flash-linear-attention" in notices.text


def test_a_recurrent_kernel_whose_backward_pass_fails_is_replaced_at_start_up(monkeypatch, notices):
    network = kit.network_of("qwen3_5_text")
    module = sys.modules[type(network.recurrent_layers[0]).__module__]
    reference = getattr(module, DELTA_KERNEL)

    @wraps(reference)
    def fast(*args, **kwargs):
        output, state = reference(*args, **kwargs)
        if output.requires_grad:
            output.register_hook(lambda gradient: 1 / 0)
        return output, state

    monkeypatch.setattr(module, DELTA_KERNEL, fast)
    delta_kernel.replace_if_failing(network.recurrent_layers[0], network.device, torch.float32, training=False)
    assert getattr(module, DELTA_KERNEL) is fast
    delta_kernel.replace_if_failing(network.recurrent_layers[0], network.device, torch.float32, training=True)
    assert "flash-linear-attention fails here (division by zero)" in notices.text
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 10**6)


def test_without_a_gpu_the_graphs_give_way_to_the_eager_decoder(models, notices):
    recipe = kit.make_recipe("grpo", engine="graphs")
    engine = choosing.load_engine(recipe.workload(), models(), load_chat(models(), recipe.settings))
    assert isinstance(engine.decoders["default"], EagerDecoder)
    assert "cannot decode under CUDA graphs" in notices.text


@pytest.mark.parametrize(
    ("passed", "gpu", "expected"), [(False, True, "local"), (True, False, "local"), (True, True, "graphs")]
)
def test_auto_takes_the_graphs_only_once_they_have_passed_on_a_gpu(monkeypatch, passed, gpu, expected):
    monkeypatch.setattr(placement, "GRAPHS_PASSED", passed)
    assert placement.placement(Settings(quantize="4bit"), gpu) == expected
    assert placement.placement(Settings(engine="local"), gpu) == "local"
