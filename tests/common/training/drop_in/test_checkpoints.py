"""Published checkpoints take the tree, and their gradient is stock's."""

import kit
import pytest
import transformers
from grpo_recipes.common.samples import Prompt, Sample
from grpo_recipes.common.sampling.decoding.engine import generate
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.scoring.score import score
from stock_trainer import CHATS, TEXTS, assert_as_stock
from trees import assert_equals_the_padded_path

pytestmark = pytest.mark.slow
ONE_STEP = {"max_steps": 1, "gradient_checkpointing": False, "disable_dropout": True, "tolerance": 1e-3}


def compared(model, folder, group, **options):
    """One group of completions, whose rewards all differ."""
    return assert_as_stock(
        model,
        folder,
        reward=lambda prompts, **_: list(map(float, range(len(prompts)))),
        num_generations=group,
        gradient_accumulation_steps=group // 2,
        model_init_kwargs={"dtype": "float32"},
        **ONE_STEP | options,
    )


def assert_samples_as_the_model_scores(network):
    prompt = Prompt(tuple(network.chat.encode(TEXTS[0])))
    drawn = generate(network, [Request(prompt, seed) for seed in range(3)], Sampling(8, min_new_tokens=8), rows=4)
    samples = [Sample(prompt, completion.ids, [True] * 8) for completion in drawn]
    network.shares = False
    expected = score(network, samples).logprobs.tolist()
    network.shares = True
    assert [logprob for completion in drawn for logprob in completion.logprobs] == pytest.approx(expected, abs=1e-3)
    return samples


@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"],
)
def test_a_chat_model(model, tmp_path):
    assert_samples_as_the_model_scores(compared(model, tmp_path, 4)._network)


def test_a_vision_model(tmp_path):
    model, rows = "HuggingFaceTB/SmolVLM-256M-Instruct", [CHATS[0] | {"image": kit.noise(0).load()}]
    processor = transformers.AutoProcessor.from_pretrained(model, do_image_splitting=False, padding_side="left")
    assert compared(model, tmp_path, 2, rows=rows, given={"processing_class": processor})._network.shares_images


@pytest.mark.parametrize("model", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_a_model_with_learned_positions(model, tmp_path):
    """The drop-in scores it as stock does, padding included. The recipes' tree equals the model's own forward pass."""
    rows = [{"prompt": text} for text in TEXTS]
    network = compared(model, tmp_path, 4, rows=rows, left=["positions that are not rotary"])._network
    network.module.eval()
    assert_equals_the_padded_path(network, assert_samples_as_the_model_scores(network), 10**6, tolerance=1e-3)
