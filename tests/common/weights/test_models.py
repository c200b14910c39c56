"""Models that are not plain dense chat models, and the reference model."""

from dataclasses import replace
from importlib.resources import files

import kit
import pytest
import torch
import transformers as tf
from grpo_recipes.common.samples import assistant, user
from grpo_recipes.common.sampling import policies as policies_module
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.text.chat import Chat

CONTROL = {
    "gptoss": ["<|start|>", "<|channel|>", "<|message|>", "<|return|>"],
    "gemma4": ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"],
}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


def chat_for(family):
    """With the model's own template, which TRL ships."""
    tokenizer = kit.build_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": CONTROL[family]})
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    return Chat(tokenizer)


@pytest.mark.parametrize(
    ("family", "generated", "text"),
    [
        ("gptoss", f"{ANALYSIS}Is it 3?<|end|><|start|>assistant{FINAL}4<|return|>", "<think>Is it 3?</think>4"),
        ("gptoss", f"{FINAL}4\nand more<|return|>", "4\nand more"),
        ("gptoss", f"{ANALYSIS}The answer is 3, or", "<think>The answer is 3, or"),
        ("gptoss", f"{ANALYSIS}3<|end|><|start|>assistant", "<think>3</think>"),
        ("gptoss", "<|channel|>anal", "<think>"),
        ("gemma4", "<|channel>thought\nIs it 3?<channel|>4<turn|>", "<think>Is it 3?</think>4"),
        ("gemma4", "<|channel>thought\nThe answer is 3, or", "<think>The answer is 3, or"),
        ("gemma4", "4<turn|>", "4"),
    ],
)
def test_reasoning_in_a_channel_reads_as_a_think_block(family, generated, text):
    chat = chat_for(family)
    assert chat.decode(chat.encode(generated)) == text
    assert chat.decode(chat.encode(generated), control=True) == generated


@pytest.mark.parametrize("family", CONTROL)
def test_a_written_reply_is_in_the_models_own_channels(family):
    chat = chat_for(family)
    plain = chat.demonstration([user("Sum?"), assistant("4")])
    messages = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "4"}]
    rendered = chat.tokenizer.apply_chat_template(messages, tokenize=False)
    assert chat.decode([*plain.prompt.ids, *plain.ids], control=True) == rendered.rstrip()
    reasoned = chat.reply(plain.prompt, "<think>2 and 2</think>4")
    assert "<think>" not in chat.decode(reasoned.ids, control=True)
    assert chat.decode(reasoned.ids) == "<think>2 and 2</think>4"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("mixture"), kit.build_tokenizer()
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("experts", [False, True])
def test_adapters_reach_the_experts_or_say_that_they_do_not(mixture, notices, experts):
    recipe = kit.make_recipe("expo", variant="grpo", lora_rank=2, lora_experts=experts, kl_weight=0.1)
    policies = kit.load_policies(mixture, recipe.settings)
    assert ("get no adapters" in notices.text) != experts
    kit.shake_adapters(policies)
    names = [name for name, weight in policies.first.module.named_parameters() if weight.requires_grad]
    sizes = [weight.numel() for weight in policies.parameters("default")]
    _, gradient = kit.recipe_gradient(recipe, policies, kit.rollouts(policies.first.chat))
    moved = [name for name, part in zip(names, gradient.split(sizes), strict=True) if part.any()]
    assert sum(".experts." in name for name in moved) == (4 if experts else 0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_term_gets_the_reference_model_without_a_kl_weight(models, lora_rank):
    def gradient(recipe):
        policies = kit.load_policies(models(), recipe.settings)
        assert policies.reference_network is None
        torch.manual_seed(0)
        for weight in policies.parameters("default"):
            weight.data += 0.05 * torch.randn_like(weight)
        return kit.recipe_gradient(recipe, policies, kit.rollouts(policies.first.chat, [(1, 1)]))[1]

    built_in = kit.make_recipe("expo", variant="grpo", lora_rank=lora_rank, kl_weight=0.5)
    custom = kit.make_recipe("expo", variant="grpo", lora_rank=lora_rank, kl_weight=0)
    custom.loss = lambda step: [replace(term, name=f"own {term.name}") for term in built_in.loss(step)]
    kit.assert_close(gradient(custom), gradient(built_in))


def test_a_model_that_waits_to_be_sharded_is_probed_on_a_copy_of_its_first_layers(models, monkeypatch):
    probed, probe = [], policies_module.enable_sharing
    monkeypatch.setattr(policies_module.world, "sharded", lambda: True)
    monkeypatch.setattr(policies_module, "PROBED_LAYERS", 1)
    monkeypatch.setattr(
        policies_module, "enable_sharing", lambda twin, **given: probed.append(twin) or probe(twin, **given)
    )
    network = kit.load_policies(models("qwen3"), Settings(lora_rank=2)).first
    assert [len(twin.decoder.layers) for twin in probed] == [1]
    assert network.shares and len(network.decoder.layers) == 2
