"""The table in docs/drop-in.md. Each row is tried, and running this file prints the table."""

from pathlib import Path
from typing import NamedTuple

import pytest
import transformers
import trl
from grpo_recipes.common.training.drop_in.trainer import GRPOTrainer
from stock_trainer import assert_as_stock, build

ALL, NOTHING = ("ours", "ours"), ("stock", "stock")
SAMPLING, SCORING, EACH_PASS = ("ours", "stock"), ("stock", "ours"), ("ours", "ours, pass by pass")


class Case(NamedTuple):
    model: str = "llama"
    config: dict = {}
    pretended: dict = {}
    """Attributes set on the trainer, for what cannot start on a CPU with the tests' packages."""


def families(*names, **config):
    return [Case(name, config) for name in names]


def options(*configs):
    return [Case(config=config) for config in configs]


def pretended(**attributes):
    return [Case(pretended={name.replace("__", "."): value}) for name, value in attributes.items()]


def loaded(**arguments):
    return {"model_init_kwargs": arguments}


FOUR_BITS = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
ROWS = {
    "Llama, Qwen2, Qwen3, Granite, Cohere": (ALL, families("llama", "qwen2", "qwen3", "granite", "cohere")),
    "Sliding windows: Gemma 2 to 4, Mistral, OLMo 3, gpt-oss": (
        ALL,
        families("gemma2", **loaded(attn_implementation="eager"))
        + families("gemma3_text", "gemma4_text", "mistral", "olmo3", "gpt_oss"),
    ),
    "Recurrent and convolution layers: Qwen3.5, Qwen3-Next, LFM2": (
        ALL,
        families("qwen3_5_text", "qwen3_next", "lfm2"),
    ),
    "Mamba-2 layers: Granite 4.0-H, Bamba, Falcon-H1, Nemotron-H": (
        ALL,
        families("granitemoehybrid", "bamba", "falcon_h1", "nemotron_h"),
    ),
    "A router's auxiliary loss": (
        ALL,
        families(
            "qwen3_moe", mask_truncated_completions=True, per_device_train_batch_size=1, gradient_accumulation_steps=8
        )
        + families("qwen3_5_moe_text"),
    ),
    "4-bit weights under LoRA": (ALL, options({"lora": True, "given": FOUR_BITS, "tolerance": 0.05})),
    "`use_vllm`, also with `top_k`, `top_p` or `min_p`": (
        SCORING,
        [*pretended(use_vllm=True), Case(config={"support": True, "beta": 0.1, "min_p": 0.1})],
    ),
    "`rollout_func`, `min_p`, `repetition_penalty`, other generation settings": (
        SCORING,
        pretended(rollout_func=print) + options({"repetition_penalty": 1.2}, {"generation_kwargs": {"typical_p": 0.5}}),
    ),
    "`top_entropy_quantile`": (EACH_PASS, options({"top_entropy_quantile": 0.5})),
    "`use_reentrant`, attention dropout": (
        SAMPLING,
        options({"gradient_checkpointing_kwargs": {"use_reentrant": True}}, loaded(attention_dropout=0.1)),
    ),
    "aLoRA, LongRoPE and dynamic RoPE": (
        NOTHING,
        options(
            {"lora": {"alora_invocation_tokens": [20], "task_type": "CAUSAL_LM"}},
            loaded(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
        ),
    ),
    "DeepSpeed, FSDP, `fp16`, `torch_compile`, Liger, NEFTune, continuous batching, other quantisation": (
        NOTHING,
        pretended(is_deepspeed_enabled=True, is_fsdp_enabled=True, args__fp16=True, args__torch_compile=True)
        + pretended(args__use_liger_kernel=True, args__neftune_noise_alpha=5, model__is_quantized=True)
        + pretended(args__use_transformers_continuous_batching=True),
    ),
}


def table():
    rows = [f"| {label} | {sampling} | {scoring} |" for label, ((sampling, scoring), _) in ROWS.items()]
    return "\n".join(["| Family or option | Sampling | Scoring |", "|---|---|---|", *rows])


@pytest.mark.parametrize(
    ("expected", "case"),
    [
        pytest.param(expected, case, id="-".join([case.model, *case.config, *case.pretended]))
        for expected, cases in ROWS.values()
        for case in cases
    ],
)
def test_a_row_of_the_table(models, tmp_path, monkeypatch, notices, expected, case):
    start = trl.GRPOTrainer.__init__

    def pretending(trainer, *args, **kwargs):
        start(trainer, *args, **kwargs)
        for path, value in case.pretended.items():
            owner, _, name = path.rpartition(".")
            setattr(getattr(trainer, owner) if owner else trainer, name, value)

    if case.config.get("given") is FOUR_BITS:
        pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(trl.GRPOTrainer, "__init__", pretending)
    if expected[1] == "stock" or case.pretended:
        ours = build(GRPOTrainer, models(case.model), tmp_path, **case.config)
    else:
        ours = assert_as_stock(models(case.model), tmp_path, left=None, max_steps=1, **case.config)
    scoring = "ours" if ours._whole_steps else "ours, pass by pass" if ours._scores_on_tree else "stock"
    assert ("ours" if ours._samples_on_tree else "stock", scoring) == expected
    assert bool(ours.left_to_stock) == (expected != ALL)
    assert all(name in notices.text for name in ours.left_to_stock)


def test_the_manual_has_this_table():
    assert table() in (Path(__file__).parents[4] / "docs" / "drop-in.md").read_text(encoding="utf-8")


if __name__ == "__main__":
    print(table())
