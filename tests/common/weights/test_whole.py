"""Weights are whole, or refused, and a name means the same weights later."""

import json
import shutil
from pathlib import Path

import kit
import pytest
import torch
import transformers as tf
from grpo_recipes.common.samples import user
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.weights import integrity as whole
from grpo_recipes.common.weights import loading, locating
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file


def rewrite(folder, change):
    (file,) = Path(folder).glob("*.safetensors")
    save_file(change({name: value.clone() for name, value in load_file(file).items()}), file, {"format": "pt"})


def without(part):
    return lambda folder: rewrite(folder, lambda held: {k: v for k, v in held.items() if part not in k})


def holding(value, part="layers.1.mlp.up_proj"):
    def change(held):
        next(tensor for name, tensor in held.items() if part in name).view(-1)[-1] = value
        return held

    return lambda folder: rewrite(folder, change)


def cut(folder):
    (file,) = Path(folder).glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-9])


def configured(file="config.json", **changes):
    def change(folder):
        path = Path(folder, file)
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def compiled(folder):
    rewrite(folder, lambda held: {f"_orig_mod.{name}": value for name, value in held.items()})


def with_bias(folder):
    rewrite(folder, lambda held: held | {"model.layers.0.mlp.up_proj.bias": torch.ones(64)})


def load(source, **given):
    settings = Settings(**given)
    return Policies.load(str(source), loading.load_chat(str(source), settings), settings, {"default": True})


@pytest.fixture
def model(models, tmp_path):
    return shutil.copytree(models(), tmp_path / "model")


@pytest.fixture
def adapter(model, tmp_path):
    policies = kit.load_policies(str(model), Settings(lora_rank=2))
    kit.shake_adapters(policies)
    policies.save(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (without("layers.1."), "lacks 9 of its tensors: model.layers.1.input_layernorm.weight"),
        (without("embed_tokens"), "embed_tokens.weight"),
        (configured(tie_word_embeddings=False), "lacks 1 of its tensors: lm_head.weight"),
        (compiled, "torch.compile"),
        (configured(intermediate_size=32), r"down_proj.weight is \[64, 64\], not \[64, 32\]"),
        (configured(num_hidden_layers=1), "no place for: model.layers.1."),
        (with_bias, "no place for: model.layers.0.mlp.up_proj.bias"),
        (holding(float("nan")), "not finite, in model.layers.1.mlp.up_proj.weight"),
        (holding(-float("inf")), "not finite, in model.layers.1.mlp.up_proj.weight"),
        (cut, "model.safetensors is damaged or was cut short"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json"),
    ],
)
@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_a_model_that_is_not_whole_is_refused(model, damage, said, quantize):
    damage(model)
    with pytest.raises(UserError, match=said):
        load(model, quantize=quantize)


def test_a_tied_head_and_a_head_for_another_task_are_no_fault(model):
    assert "lm_head.weight" not in load_file(model / "model.safetensors")
    rewrite(model, lambda held: held | {"v_head.summary.weight": torch.ones(1, 64)})
    loaded = load(model).first.module
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_missing_expert_is_refused(tmp_path):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
    config = tf.Qwen3MoeConfig(vocab_size=9, num_hidden_layers=1, num_attention_heads=4, **sizes)
    tf.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path)
    for part in ("experts.3.up_proj", "experts.3."):
        without(part)(tmp_path)
        with pytest.raises(UserError, match="The model"):
            loading.load_model(str(tmp_path), Settings())


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (without("layers.1.mlp.up_proj.lora_B"), "missing adapter keys.*layers.1.mlp.up_proj.lora_B"),
        (configured("adapter_config.json", target_modules=["q_proj"]), "unexpected adapter keys"),
        (configured("adapter_config.json", r=3), "size mismatch for.*lora_A"),
        (holding(float("nan")), "not finite, in .*layers.1.mlp.up_proj.lora_A"),
        (cut, "adapter_model.safetensors is damaged"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
    ],
)
def test_an_adapter_that_is_not_whole_is_refused_as_it_is_and_for_merging(adapter, damage, said):
    damage(adapter)
    for use in (load, lambda source: loading.load_model(str(source), Settings())):
        with pytest.raises(UserError, match=said):
            use(adapter)


def test_a_reward_model_needs_its_head(model, tmp_path):
    with pytest.raises(UserError, match=r"lacks 1 of its tensors: score\.weight"):
        loading.load_reward_model(str(model))
    scorer = tf.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    scorer.save_pretrained(full := shutil.copytree(model, tmp_path / "full"))
    scorer = get_peft_model(scorer, LoraConfig(task_type="SEQ_CLS", r=2))
    scorer.save_pretrained(tmp_path / "adapter")
    ids = torch.arange(20, 30)[None]
    for folder in (full, tmp_path / "adapter"):
        kit.assert_close(loading.load_reward_model(str(folder))[0](ids).logits, scorer(ids).logits)
        without("score")(folder)
        with pytest.raises(UserError, match="score"):
            loading.load_reward_model(str(folder))


def test_an_encoder_that_another_library_loaded_may_lack_only_its_pooler(tmp_path):
    config = tf.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    tf.BertForMaskedLM(config).save_pretrained(tmp_path)
    whole.check_loaded(tf.AutoModel.from_pretrained(tmp_path), "encoder")
    whole.load_verified(tf.AutoModel, str(tmp_path), whole.ENCODER_UNUSED)
    without("query.weight")(tmp_path)
    with pytest.raises(UserError, match=r"lacks 1 of its tensors: encoder\.layer\.0\.attention\.self\.query\.weight"):
        whole.check_loaded(tf.AutoModel.from_pretrained(tmp_path), "encoder")


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(model, models, tmp_path):
    configured("tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")(model)
    message = [user("we need to add 9 and 6\nthen é")]
    expected = loading.load_chat(models(), Settings()).prompt(message)
    chat = loading.load_chat(str(model), Settings())
    assert chat.prompt(message) == expected
    chat.processor.save_pretrained(saved := shutil.copytree(model, tmp_path / "saved"))
    assert (
        tuple(tf.AutoTokenizer.from_pretrained(saved).encode(chat.decode(expected.ids, control=True))) == expected.ids
    )

    tf.AutoTokenizer.from_pretrained(model).save_pretrained(model)  # Now its own file is garbled too.
    with pytest.raises(UserError, match="into 'weneedtoadd9and6'"):
        loading.load_chat(str(model), Settings())


def test_an_adapter_keeps_the_revision_of_its_base_when_main_moves(models, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, first, second = tmp_path / "models--some--base", "a" * 40, "b" * 40
    for commit in (first, second):
        shutil.copytree(models(), repository / "snapshots" / commit)
    holding(9.0)(repository / "snapshots" / second)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first)
    source = locating.pinned("some/base")
    assert source == f"some/base@{first}"
    (repository / "refs" / "main").write_text(second)

    kit.load_policies(source, Settings(lora_rank=2)).save(adapter := tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/base", first)
    assert locating.model_files(str(adapter)).name == first
    for loaded in (load(adapter).first.base, loading.load_model(str(adapter), Settings())):
        assert loaded.model.layers[1].mlp.up_proj.weight.max() < 9
    assert load("some/base").first.base.model.layers[1].mlp.up_proj.weight.max() == 9


@pytest.mark.parametrize("setting", ["max_new_tokens", "eval.max_new_tokens"])
def test_replies_that_fill_the_context_are_refused_by_their_own_setting(cli, model, setting):
    configured(max_position_embeddings=2)(model)
    said = cli(
        "train", "grpo", "--preset", "tiny", "--model", model, "--set", f"{setting}=1024", "--dry-run", code=2
    ).err
    assert f"no room for one. Lower {setting}." in " ".join(said.split())
