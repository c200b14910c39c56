"""The loss and gradient of one step: against stock TRL, by hand, and under any packing."""

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common import credit
from grpo_recipes.common.loss import Scores, Term, by_segment, by_token, grpo_terms
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.samples import Group, Prompt, Sample, user
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.errors import RunError
from grpo_recipes.common.task import Step
from grpo_recipes.common.training.update import Updater
from grpo_recipes.common.weights.loading import load_model
from hypothesis import given
from hypothesis import strategies as st


def shift(model):
    """Moves the weights away from the reference and from those that made the rollout."""
    torch.manual_seed(2)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)


def plain_grpo(models, **settings):
    recipe = kit.make_recipe("expo", variant="grpo", trl={"max_grad_norm": 0}, **settings)
    policies = kit.load_policies(models(), recipe.settings)
    if recipe.settings.kl_weight and not recipe.settings.lora_rank:
        policies.set_reference(load_model(models(), recipe.settings))
    return recipe, policies


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ({}, {}),
        ({"fast": False}, {}),
        ({"average": "fixed", "max_new_tokens": 32}, {"loss_type": "dr_grpo", "max_completion_length": 32}),
        (
            {"objective": "cispo", "cispo_cap": 1.1, "updates_per_rollout": 2},
            {"loss_type": "cispo", "epsilon_high": 1.1, "num_iterations": 2},
        ),
        (
            {"objective": "sapo", "average": "sequence", "updates_per_rollout": 2},
            {"loss_type": "sapo", "num_iterations": 2},
        ),
        ({"kl_weight": 0.3, "temperature": 0.6}, {"beta": 0.3, "temperature": 0.6}),
        ({"average": "sequence", "advantage": "centered"}, {"loss_type": "grpo", "scale_rewards": "none"}),
        (
            {"updates_per_rollout": 2, "clip_low": 0.1, "clip_high": 0.28},
            {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": 0.28},
        ),
        (
            {"updates_per_rollout": 2, "ratio": "sequence", "average": "sequence"},
            {"num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "grpo"},
        ),
    ],
)
def test_loss_and_gradient_equal_stock_grpo(models, tmp_path, ours, stock):
    recipe, policies = plain_grpo(models, **ours)
    groups = kit.rollouts(policies.first.chat, temperature=recipe.settings.temperature)
    samples, tally = [s for group in groups for s in group.samples], Tally()
    updater = Updater(policies, recipe.settings)
    updater.prescore(samples)
    shift(policies.first.module)
    for group in groups:
        recipe.method.credit(group)
    loss, _ = updater.backward(samples, recipe.method.loss(Step()), tally)
    expected_loss, expected = kit.stock_gradient(models(), groups, tmp_path, shift=shift, **stock)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    kit.assert_close(kit.gradient(policies), expected)
    if ours.get("objective") != "sapo":  # Its gate clips nothing.
        assert (tally.result()["clipped"] > 0) == ("updates_per_rollout" in ours)


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_the_gradient_does_not_depend_on_packing(models, average):
    found = []
    for budget in (1, 30, 10_000):
        recipe, policies = plain_grpo(models, pack_tokens=budget, average=average, kl_weight=0.1, lora_rank=2)
        kit.shake_adapters(policies)
        found.append(kit.recipe_gradient(recipe, policies, kit.rollouts(policies.first.chat))[1])
    kit.assert_close(found[0], found[2])
    kit.assert_close(found[1], found[2])


def test_tied_groups_are_not_scored_but_still_step_the_optimiser(models):
    recipe, policies = plain_grpo(models)
    (group,) = kit.rollouts(policies.first.chat, rewards=[(1, 1, 1)])
    recipe.method.credit(group)
    tally = Tally()
    assert Updater(policies, recipe.settings).backward(group.samples, recipe.method.loss(Step()), tally) == (0, 0)
    assert "tokens/trained" not in tally.result()
    assert all(p.grad is not None and not p.grad.any() for p in policies.parameters("default"))


def test_gradients_are_clipped(models):
    recipe, policies = plain_grpo(models)
    recipe.settings.trl.max_grad_norm = 0.01
    group = kit.rollouts(policies.first.chat)[0]
    recipe.method.credit(group)
    _, norm = Updater(policies, recipe.settings).backward(group.samples, recipe.method.loss(Step()), Tally())
    assert norm > 0.1
    assert kit.gradient(policies).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_the_sampler_and_the_scorer_agree_whatever_the_checkpoint_defaults(models):
    for fast in (True, False):
        _, policies = plain_grpo(models, fast=fast)
        policies.first.base.generation_config.update(repetition_penalty=5.0, top_k=1, do_sample=True)
        chat = policies.first.chat
        sampler = Sampler(LocalEngine(policies, 8), chat, Sampling(8, temperature=0.6))
        (samples,) = sampler.sample([chat.prompt([user("The sum")])], 4)
        Updater(policies, Settings()).prescore(samples)
        assert len({tuple(sample.ids) for sample in samples}) == 4
        for sample in samples:
            assert sample.values["logprobs"] == pytest.approx(sample.sampler_logprobs, abs=1e-4)


def test_the_sampler_correction_is_per_token_so_long_samples_keep_their_gradient(models):
    recipe, policies = plain_grpo(models)
    ids = np.random.default_rng(0).integers(10, 280, 400).tolist()
    sample = Sample(Prompt((5, 6)), ids, [True] * 400, advantages=np.ones(400))
    updater, tally = Updater(policies, recipe.settings, correct_sampler=True), Tally()
    updater.backward([sample], recipe.method.loss(Step()), Tally())
    uncorrected = kit.gradient(policies)
    updater.prescore([sample])
    sample.sampler_logprobs = sample.values["logprobs"] + 0.02  # A sequence-level weight would be e^−8.
    updater.backward([sample], recipe.method.loss(Step()), tally)
    kit.assert_close(kit.gradient(policies), uncorrected * np.exp(-0.02))
    assert tally.result()["sampler_gap"] == pytest.approx(0.02, abs=1e-4)
    assert tally.result()["sampler_capped"] == 0


def test_non_finite_values_are_harmless_when_masked_and_fatal_when_not(models):
    recipe, policies = plain_grpo(models, updates_per_rollout=2)
    sample = Sample(Prompt((5, 6)), [20, 21], [True, True], advantages=np.array([1.0, 0.0]))
    sample.values["logprobs"] = np.array([-5.0, -1e30])
    updater = Updater(policies, recipe.settings)
    updater.backward([sample], recipe.method.loss(Step()), Tally())
    assert kit.gradient(policies).isfinite().all()
    with pytest.raises(RunError, match="not finite"):
        updater.backward([sample], [Term("bad", lambda scores: scores.logprobs / 0, by_token)], Tally())


def test_segment_ratios_are_geometric_means_and_segments_weigh_equally():
    sample = Sample(Prompt((1,)), [2] * 3, [True] * 3, advantages=np.ones(3), segments=np.array([0, 0, 1]))
    scores = Scores([sample, sample], torch.tensor([0.3, -0.1, -0.2] * 2), torch.zeros(6))
    term = grpo_terms(Settings(ratio="segment", average="segment", clip_high=0.08))[0]
    assert term.value(scores).tolist() == pytest.approx([-1.08, -1.08, -np.exp(-0.2)] * 2)
    weights, count = by_segment(sample)
    assert (weights.tolist(), count) == ([0.5, 0.5, 1], 2)


@given(st.floats(-1e6, 1e6), st.integers(2, 16), st.sampled_from(["standard", "centered", "leave_one_out", "by_mean"]))
def test_constant_rewards_give_exactly_zero(reward, size, kind):
    rewards = np.full(size, reward)
    rewards[0] = np.nextafter(reward, np.inf)
    assert not credit.estimate(rewards, kind).any()


def test_dividing_by_the_mean_gives_a_group_s_successes_the_same_weight_however_rare():
    assert credit.by_mean(np.array([1.0, 0, 0, 0])).tolist() == [3, -1, -1, -1]
    assert credit.by_mean(np.array([-1.0, -1, -3, -3])).tolist() == [1, 1, -1, -1]


def test_an_unscorable_sample_leaves_the_baseline():
    group = Group("p", [Sample(Prompt((1,)), [2], [True], reward=reward) for reward in (1.0, None, 3.0)])
    credit.assign(group, "centered")
    assert [sample.advantages[0] for sample in group.samples] == [-1, 0, 1]
