"""The drop-in against stock `GRPOTrainer`, through `train()`, on the same rollouts."""

import copy
import inspect
import os
import subprocess
import sys

import kit
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from grpo_recipes.common.training.drop_in import trainer as drop_in
from grpo_recipes.common.training.drop_in.trainer import GRPOTrainer
from stock_trainer import CHATS, TEXTS, Gradients, assert_as_stock, build, trained
from trees import distinct
from trl import chat_template_utils


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"])
def test_the_gradient_is_stock_s_for_each_loss_type_on_and_off_policy(models, tmp_path, loss_type):
    assert f'"{loss_type}"' in inspect.getsource(trl.GRPOTrainer._compute_loss)
    assert_as_stock(models(), tmp_path, loss_type=loss_type, num_iterations=2, beta=0.1, temperature=0.7)


@pytest.mark.parametrize(
    "config",
    [
        {"lora": True, "beta": 0.1},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "mask_truncated_completions": True},
        {"steps_per_generation": 2, "num_iterations": 2, "gradient_checkpointing": False},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "importance_sampling_level": "sequence"},
        {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 100.0, "off_policy_mask_threshold": 0.1},
        {"reward": lambda prompts, **_: [float(i % 2 and i < 4) for i in range(len(prompts))]},
        {"rows": [{"prompt": text} for text in TEXTS], "eval_strategy": "steps", "eval_steps": 1}
        | {"given": {"eval_dataset": Dataset.from_dict({"prompt": TEXTS[:2]})}, "beta": 0.1},
        {"top_entropy_quantile": 0.5, "left": ["top_entropy_quantile"]},
        {"bf16": None, "pad_to_multiple_of": "auto", "tolerance": 0.05},
    ],
    ids=["lora", "unaligned", "repeated", "one row", "entropy", "a tied group", "evaluation", "quantile", "defaults"],
)
def test_the_gradient_and_the_log_are_stock_s(models, tmp_path, config):
    assert_as_stock(models(), tmp_path, **config)


@pytest.mark.parametrize(("name", "lora"), [("llava", True), ("idefics3", False)])
def test_the_gradient_is_stock_s_with_images(models, tmp_path, name, lora):
    rows = [CHATS[0] | {"image": kit.noise(seed).load()} for seed in range(4)]
    assert_as_stock(models(name), tmp_path, rows=rows, lora=lora, beta=0.1, max_steps=1, tolerance=1e-3)
    build(GRPOTrainer, models(name), tmp_path, rows=rows, max_steps=1).train()


def test_a_wholly_tied_step_hands_the_optimiser_zeros(models, tmp_path):
    _, (gradient,) = trained(GRPOTrainer, models(), tmp_path, reward=lambda prompts, **_: [1.0] * 8, max_steps=1)
    assert len(gradient) and not gradient.any()


def test_absolute_positions_are_scored_as_stock_pads_them(tmp_path):
    tokenizer = kit.build_tokenizer()
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, eos_token_id=1)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path)
    assert_as_stock(str(tmp_path), tmp_path, disable_dropout=True, max_steps=1, left=["positions that are not rotary"])


def test_a_subclass_s_own_loss_is_kept(models, tmp_path):
    def doubled(kind):
        return type("Own", (kind,), {"_compute_loss": lambda self, *given: 2 * kind._compute_loss(self, *given)})

    kinds = doubled(trl.GRPOTrainer), doubled(GRPOTrainer)
    assert_as_stock(models(), tmp_path, kinds=kinds, left=["your own _compute_loss"], max_steps=1)


def test_each_prompt_is_read_once_to_sample_and_once_to_train_whatever_the_batch_size(models, tmp_path):
    rows = [{"prompt": str(number) + TEXTS[0] * 12} for number in range(2)]
    fixed = {"generation_kwargs": {"min_new_tokens": 8}, "per_device_train_batch_size": 1}
    trainer = build(GRPOTrainer, models(), tmp_path, rows, max_steps=1, gradient_accumulation_steps=8, **fixed)
    forwarded = []
    trainer.model.model.register_forward_hook(lambda _, __, output: forwarded.append(output[0].shape[:-1].numel()))
    trainer.train()
    prompt = len(trainer.processing_class(rows[0]["prompt"])["input_ids"])
    assert trainer.state.log_history[0]["completions/min_length"] == 8
    assert 4 * prompt < sum(forwarded) <= 4 * (prompt + 4 * 8)


def test_it_samples_what_stock_does_when_there_is_no_choice(models, tmp_path):
    written = []
    for kind in (trl.GRPOTrainer, GRPOTrainer):
        trainer = build(kind, models("qwen2"), tmp_path, top_k=1)
        prompts = trainer._tokenize_prompts([row["prompt"] for row in CHATS])[0]
        trainer.eos_token_ids = trainer.generation_config.eos_token_id = [186]
        written.append(trainer._generate_single_turn(prompts, None, {}, 1)[0])
    assert written[0] == written[1]
    assert len(set(map(len, written[0]))) > 1


def test_it_never_draws_what_the_model_s_generation_config_suppresses(models, tmp_path):
    trainer, written = build(GRPOTrainer, models(), tmp_path), []
    trainer.model.generation_config.suppress_tokens = list(range(10, 280))
    for ids in trainer._generate([row["prompt"] for row in CHATS * 2])[1]:
        written += ids
    assert written and not set(written) & set(range(10, 280)) and not trainer.left_to_stock
    trainer.model.generation_config.no_repeat_ngram_size = 2
    trainer._generate([row["prompt"] for row in CHATS * 2])
    assert trainer.left_to_stock == ["no_repeat_ngram_size"]


def look_up(word: str) -> str:
    """Finds a word.

    Args:
        word: The word.
    """
    return f"{word} is the sum"


class Shelf:
    def reset(self, **_):
        return " Step by step."

    def look_up(self, word: str) -> str:
        """Finds a word.

        Args:
            word: The word.
        """
        return look_up(word)


@pytest.mark.parametrize(
    ("name", "given"), [("qwen3", {"tools": [look_up]}), ("qwen3_5_text", {"environment_factory": Shelf})]
)
def test_no_turn_with_tools_reads_its_history_again_and_the_gradient_is_stock_s(
    models, tmp_path, monkeypatch, name, given
):
    def parsed(tokenizer, ids, **_):
        """A random model writes no call, so three replies in four count as one."""
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"word": str(ids[0])}}}
        return {"role": "assistant", "content": ""} | ({"tool_calls": [call]} if ids and sum(ids) % 4 else {})

    monkeypatch.setattr(trl.trainer.grpo_trainer, "parse_response", parsed)
    tokenizer = kit.build_tokenizer()
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template.replace("<|im_end|>", tokenizer.eos_token)
    tokenizer.response_template = chat_template_utils.qwen3_template
    config = {"given": given | {"processing_class": tokenizer}, "max_steps": 1, "max_completion_length": 500}
    config |= {"max_tool_calling_iterations": 3, "generation_kwargs": {"max_new_tokens": 6}}
    ours, stock = (build(kind, models(name), tmp_path, **config) for kind in (GRPOTrainer, trl.GRPOTrainer))
    turns, forwarded, draw = [], [], ours._generate_single_turn

    def recorded(prompts, *args, **kwargs):
        turns.append((copy.deepcopy(prompts), copy.deepcopy(drawn := draw(prompts, *args, **kwargs))))
        return drawn

    ours._generate_single_turn, replayed = recorded, iter(turns)
    stock._generate_single_turn = lambda *_, **__: copy.deepcopy(next(replayed)[1])
    ours.model.model.register_forward_hook(lambda _, __, output: forwarded.append(output[0].shape[:-1].numel()))
    gradients = Gradients()
    for trainer in (ours, stock):
        trainer.add_callback(gradients)
        trainer.train()
    kit.assert_close(*gradients.steps, 1e-4)
    read = [prompt + ids[:-1] for prompts, drawn in turns for prompt, ids in zip(prompts, drawn[0], strict=True)]
    assert len(turns) == 4 and not ours.left_to_stock
    assert 1 <= sum(forwarded) / (2 * distinct(read)) <= 1.15  # Once to sample, and once to train.


def test_a_model_with_no_template_trains_resumes_and_loads_in_plain_transformers(tmp_path):
    tokenizer, model = kit.build("llama")
    tokenizer.chat_template = None
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "base")
    start = GRPOTrainer, str(tmp_path / "base"), tmp_path / "run", [{"prompt": text} for text in TEXTS]
    whole = build(*start, save_strategy="steps", save_steps=1)
    whole.train()
    whole.save_model(tmp_path / "model")
    resumed = build(*start)
    resumed.train(str(tmp_path / "run" / "checkpoint-1"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert (whole.left_to_stock, loaded.config._attn_implementation) == ([], "sdpa")
    ids = torch.tensor([[20, 30, 40]])
    assert not torch.equal(loaded(ids).logits, model(ids).logits)
    assert torch.equal(loaded(ids).logits, whole.model(ids).logits)
    assert torch.equal(loaded(ids).logits, resumed.model(ids).logits)


@pytest.mark.parametrize(
    ("name", "config", "notice"),
    [
        ("llama", {"repetition_penalty": 1.2}, "repetition_penalty, so sampling runs as in stock"),
        ("llama", {"generation_kwargs": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size, so sampling"),
        ("llama", {"gradient_checkpointing_kwargs": {"use_reentrant": True}}, "use_reentrant, so scoring"),
        ("llama", {"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32, so everything"),
    ],
)
def test_what_is_not_taken_on_runs_as_stock_and_is_named(models, tmp_path, notices, monkeypatch, name, config, notice):
    if "scoring" not in notice:
        monkeypatch.setattr(drop_in, "generate", None)
    if "sampling" not in notice:
        monkeypatch.setattr(drop_in, "score", None)
    assert build(GRPOTrainer, models(name), tmp_path, max_steps=1, **config).train().global_step == 1
    assert notice in notices.text


@pytest.mark.slow
def test_two_processes_give_stock_s_gradient(models, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=0"]
    loopback = [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*launch, *loopback, __file__, models(), tmp_path], env=env, check=True, timeout=900)


OVERRIDDEN = {
    "_generate": ["prompts"],
    "_generate_single_turn": ["prompt_ids", "images"],
    "_generate_and_score_completions": ["inputs"],
    "_get_per_token_logps_and_entropies": [
        *("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size", "compute_entropy")
    ],
    "get_batch_samples": [],
    "train": [],
    "compute_loss": ["model", "inputs"],
    "training_step": ["model", "inputs", "num_items_in_batch"],
}
READ = ["_step", "_buffered_inputs", "_metrics", "_entropy_bonus_enabled", "_is_vlm", "eos_token_ids"]


def test_each_private_part_of_trl_that_it_relies_on_is_listed_and_still_there(models, tmp_path):
    stock, ours = (build(kind, models(), tmp_path) for kind in (trl.GRPOTrainer, GRPOTrainer))
    assert {name for name in vars(GRPOTrainer) if hasattr(stock, name) and name[:2] != "__"} == set(OVERRIDDEN)
    for name, expected in (OVERRIDDEN | {"_compute_loss": ["model", "inputs"]}).items():
        assert list(inspect.signature(getattr(stock, name)).parameters)[: len(expected)] == expected
    assert all(hasattr(stock, name) for name in READ)
    assert inspect.signature(GRPOTrainer) == inspect.signature(trl.GRPOTrainer)
    assert not [name for name in vars(ours).keys() - vars(stock).keys() if hasattr(trl.GRPOTrainer, name)]
    chosen = "self._buffered_inputs[self._step % self.args.steps_per_generation]"
    assert chosen in inspect.getsource(trl.GRPOTrainer._prepare_inputs)
    returned = inspect.getsource(trl.GRPOTrainer._generate).rpartition("return (")[2].split(",")
    assert [name.strip() for name in returned[7:9]] == ["images", "tool_images"]


if __name__ == "__main__":  # Each of the two processes.
    for options in (
        {"beta": 0.1},
        {"reward": lambda prompts, **_: [float(i % 2 * int(os.environ["RANK"])) for i in range(8)]},
    ):
        assert assert_as_stock(*sys.argv[1:], **options).accelerator.num_processes == 2
