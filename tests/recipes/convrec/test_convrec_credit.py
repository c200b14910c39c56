"""Rank-GRPO: rewards, advantages, segments and the loss."""

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.loss import Scores
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.weights.loading import load_chat
from grpo_recipes.recipes.convrec import method
from hypothesis import given
from hypothesis import strategies as st
from ranking import AMELIE, BIG, ELF, HEAT, TOKENS, UP, WORKED, rolled, spans

HITS = np.array([[1.0, 0, 1], [0, 1, 0], [0, 0, 0]])


@pytest.fixture(
    scope="module", params=["bpe", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)]
)
def chat(request):
    return Chat(kit.build_tokenizer()) if request.param == "bpe" else load_chat(request.param, Settings())


def test_worked_example_rewards_and_advantages():
    rewards = np.array([method.log_decay(hits) for hits in HITS])
    assert rewards == pytest.approx(np.array([[1.5, 0.5, 0.5], [0.6309, 0.6309, 0], [0, 0, 0]]), abs=1e-4)
    assert method.rank_advantages(rewards)[0] == pytest.approx([1.0484, 0.3694, 1.1543], abs=1e-4)
    assert method.rank_advantages(HITS)[0] == pytest.approx([1.1545, -0.5773, 1.1545], abs=1e-4)


def test_finite_decay_and_its_limit():
    assert method.exp_decay(HITS[0], 2).tolist() == [1.25, 0.5, 1]
    assert method.exp_decay(HITS[0], 1e12) == pytest.approx(HITS[0])


def test_worked_example_ratio_is_a_geometric_mean_and_is_clipped():
    recipe, group = rolled(WORKED)
    sample = group.samples[0]
    sample.ids, sample.mask, sample.segments = [1] * 4, [True] * 4, np.array([0, 0, 1, 1])
    sample.advantages = np.array([1.1545, 1.1545, -1, -1])
    new = torch.tensor([0.3, -0.1, 0.3, -0.1], requires_grad=True)
    values = recipe.method.loss(Step())[0].value(Scores([sample], new, torch.zeros(4)))
    assert values.tolist() == pytest.approx([-1.2469, -1.2469, 1.1052, 1.1052], abs=1e-4)
    values.sum().backward()
    assert new.grad.tolist() == pytest.approx([0, 0, 1.1052, 1.1052], abs=1e-4)


@pytest.mark.parametrize(
    "parts",
    [
        (f"{UP}\n", f"{ELF}\n", HEAT),
        (f"{UP}\n", f"{ELF}\n", f"{HEAT}\n"),
        (f"\n\n{UP}\n\n\n", f"{ELF}\n \n", f"{HEAT}\n\n"),
        (f"1. {UP}\n\n", f"2) **{ELF}**\n", '3. "Heat" (1995) - tense\n'),
        (f"{UP}\r\n", "Something else entirely\r\n", HEAT),
        (f"{UP}\n", f"{AMELIE} 🎬\n", HEAT),
    ],
)
def test_credit_lands_on_each_rank_s_own_tokens(chat, parts):
    _, group = rolled(["".join(parts), *WORKED[1:]], chat)
    expected = dict(enumerate(zip(parts, [1.1545, -0.5773, 1.1545], strict=True)))
    assert spans(group.samples[0], chat) == expected | {4: ("", 0.1)}


def test_a_token_that_holds_a_bracket_and_a_newline_closes_its_item():
    chat = Chat(kit.build_tokenizer())
    sample = rolled(WORKED, chat)[1].samples[0]
    assert [rank for token, rank in zip(sample.ids, sample.segments, strict=True) if chat.piece(token) == ")\n"] == [
        0,
        1,
    ]


@given(st.lists(st.sampled_from([UP, HEAT, ELF, "junk", "\n", "\n", "\n\n", " ", "1. ", "é"]), max_size=14))
def test_every_item_s_tokens_are_exactly_its_segment(parts):
    chat, text = TOKENS, "".join(parts)
    found = spans(rolled([text, UP], chat, list_length=20)[1].samples[0], chat)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    assert [found[rank][0].strip() for rank in range(len(lines))] == lines


def test_length_shaping_counts_real_items(chat):
    _, group = rolled([f"{ELF}\n{BIG}\n", f"{ELF}\n{BIG}\n{AMELIE}\n{UP}\n{HEAT}", ""], chat)
    short, long, empty = (spans(sample, chat) for sample in group.samples)
    assert short[4] == empty[4] == ("", -0.1)
    assert long[3] == (f"{UP}\n{HEAT}", -0.1) and 4 not in long
    assert group.samples[1].reward == 0, "hits after item N earn nothing"


def test_a_truncated_list_has_no_end_token_to_reward():
    size = len(TOKENS.encode(WORKED[0]))
    sample = rolled(WORKED, TOKENS, max_new_tokens=size)[1].samples[0]
    assert sample.truncated and sample.segments.max() == 2


def test_repeats_and_inexact_spellings_earn_nothing():
    texts = [f"{UP}\n{UP}\nheat (1995)", "Heat (1996)\nUp\nNothing (2000)"]
    first, second = rolled(texts)[1].samples
    assert first.info["verdicts"] == ["hit", "duplicate", "inexact"]
    assert second.info["verdicts"] == ["inexact", "inexact", "unknown"]
    assert [s.info["relevance"] for s in rolled(texts, exact_rewards=False)[1].samples] == [[1, 0, 1], [1, 1, 0]]


def test_an_inexact_spelling_does_not_use_the_item_up():
    assert rolled(["Heat (1996)\nHeat (1995)", UP])[1].samples[0].info["verdicts"] == ["inexact", "hit"]


def test_equal_lists_get_no_advantage():
    for sample in rolled([WORKED[0]] * 3, variant="log-decay", stop_bonus=0)[1].samples:
        assert not sample.advantages.any()


def test_each_reward_and_whole_list_credit():
    def first(**settings):
        return [advantage for _, advantage in spans(rolled(WORKED, TOKENS, **settings)[1].samples[0], TOKENS).values()]

    assert first(variant="log-decay") == [1.0484, 0.3694, 1.1543, 0.1]
    assert first(variant="exp-decay")[1] == pytest.approx(0, abs=1e-4)
    assert first(variant="grpo") == [1.0484] * 4
    assert first(credit="list") == [1.0484] * 3 + [0.1]


def test_ranks_weigh_equally_and_the_denominator_is_g_times_n(models):
    recipe, group = rolled([WORKED[0], f"{BIG}\n{UP}", WORKED[2]], kl_weight=0)
    value, gradient = kit.recipe_gradient(recipe, policies := kit.load_policies(models()), [group])
    model, expected = kit.build("llama")[1], 0
    for sample in group.samples:
        ids = torch.tensor([*sample.prompt.ids, *sample.ids])
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-sample.length :, 0]
        for segment in np.unique(sample.segments):
            in_segment = sample.segments == segment
            ratio = (logprobs - logprobs.detach())[in_segment].mean().exp()
            expected = expected - ratio * sample.advantages[in_segment][0] / 9
    expected.backward()
    assert value == pytest.approx(expected.item(), abs=1e-6)
    kit.assert_close(gradient, torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    recipe.settings.pack_tokens = 1
    kit.assert_close(kit.recipe_gradient(recipe, policies, [group])[1], gradient)


@pytest.mark.parametrize(("variant", "level"), [("grpo", "token"), ("gspo", "sequence")])
def test_the_baselines_are_stock_trl(models, tmp_path, variant, level):
    recipe, group = rolled(WORKED, variant=variant, kl_weight=0)
    value, gradient = kit.recipe_gradient(recipe, kit.load_policies(models()), [group])
    stock = kit.stock_gradient(models(), [group], tmp_path, loss_type="grpo", importance_sampling_level=level)
    assert value == pytest.approx(stock[0], abs=1e-6)
    kit.assert_close(gradient, stock[1])
