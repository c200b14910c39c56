"""Votes, forking tokens, the band and the loss."""

from itertools import cycle

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.loss import Scores
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.samples import Group, Prompt, Sample
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.common.weights.loading import load_model
from grpo_recipes.recipes.spine import answers, method
from grpo_recipes.recipes.spine.self_training import chosen_texts
from hypothesis import given
from hypothesis import strategies as st

QUESTION = Question(id="q", question="How many?")
ANSWERS = ["7", "7", "3", "7", "5", None, "3", "9"]
ENTROPY = np.array([0, 0.05, 0.11, 0.15, 0.21, 0.305, 1.21, 1.61, 1.81, 2.0])


def roll_out(answers, **settings):
    recipe = kit.make_recipe("spine", **{"votes": len(answers), "group_size": len(answers)} | settings)
    step, replies = Step(), ("no idea" if a is None else f"\\boxed{{{a}}}" for a in answers)
    (group,) = recipe.roll_out([QUESTION], kit.scripted(replies), step)
    return recipe, group, step.tally.result()


def worked_example(variant, **settings):
    """The first of the eight responses alone: each term's value, and the scores that it came from."""
    shared = {"advantage_epsilon": 1e-6, "band_low_weight": 1, "band_high_weight": 1}
    recipe, group, _ = roll_out(ANSWERS, variant=variant, **shared | settings)
    for sample in group.samples:
        sample.ids, sample.mask, sample.values = [1] * 10, [True] * 10, {"entropy": ENTROPY}
    recipe.method.credit(group)
    sample = group.samples[0]
    logprobs = torch.zeros(10, dtype=torch.float64, requires_grad=True)
    extras = {"entropy": torch.tensor(ENTROPY, requires_grad=True), "divergence": torch.arange(10.0)}
    scores, losses = Scores([sample], logprobs, logprobs.detach(), extras=extras), {}
    for term in recipe.method.loss(Step()):
        weights, denominator = term.share(sample)
        losses[term.name] = term.weight * (term.value(scores) * torch.tensor(weights)).sum() / denominator
    return recipe, group, scores, losses


@pytest.mark.parametrize(
    ("variant", "selected", "band", "expected"),
    [
        ("spine", 2, (1.829, 1.905), (0.011400, -0.241522, -0.230122)),
        ("v2", 4, (1.420893, 1.71), (0.060089, -0.483045, -0.422956)),
    ],
)
def test_worked_example(variant, selected, band, expected):
    _, group, _, losses = worked_example(variant, kl_weight=0)
    assert [sample.reward for sample in group.samples] == [1, 1, 0, 1, 0, 0, 0, 0]
    assert [sample.advantages[0] for sample in group.samples[1:3]] == pytest.approx([1.207612, -0.724567], abs=1e-6)
    assert group.samples[0].values["forking"].tolist() == [False] * (10 - selected) + [True] * selected
    assert group.samples[0].info["band"] == pytest.approx(band, abs=1e-6)
    found = [loss.item() for loss in (losses["band"], losses["policy"], sum(losses.values()))]
    assert found == pytest.approx(expected, abs=1e-6)
    assert method.otsu_threshold(ENTROPY) == pytest.approx(0.31)


@pytest.mark.parametrize(("variant", "trained"), [("spine", 2), ("selection-only", 2), ("v2", 4), ("band-only", 10)])
def test_unselected_tokens_get_no_policy_gradient(variant, trained):
    _, _, scores, losses = worked_example(variant)
    losses["policy"].backward()
    assert scores.logprobs.grad.tolist() == pytest.approx([0] * (10 - trained) + [-0.1207612] * trained, abs=1e-6)


@pytest.mark.parametrize("variant", ["spine", "band-only"])
def test_the_band_pushes_forking_tokens_inwards_and_its_edges_carry_no_gradient(variant):
    _, _, scores, losses = worked_example(variant, band_high_weight=3)
    losses["band"].backward()
    assert scores.extras["entropy"].grad.tolist() == pytest.approx([0] * 8 + [-0.1, 0.3])


def test_the_anchor_is_a_mean_over_forking_tokens():
    assert worked_example("v2", kl_weight=0.5)[3]["kl"].item() == pytest.approx(0.5 * (6 + 7 + 8 + 9) / 4)


def test_what_is_logged_about_tokens():
    recipe, group, _, _ = worked_example("v2")
    recipe.method.observe([group], tally := Tally())
    expected = {"selected_share": 0.4, "forking_entropy": 1.6575, "band/below": 0.25, "band/above": 0.5}
    assert tally.result() == pytest.approx(expected)


def test_equivalent_answers_pool_their_votes():
    _, group, logged = roll_out(["3", "3", "0.5", "1/2", "\\frac{1}{2}", "0.51", None, None])
    assert [sample.reward for sample in group.samples] == [0, 0, 1, 1, 1, 0, 0, 0]
    assert group.info["votes"] == {"0.5": 3, "3": 2, "0.51": 1}
    assert (logged["majority_share"], logged["parse_rate"]) == (3 / 8, 6 / 8)
    assert answers.pool(["X-Ray", "\\text{x-ray}", "(B)", "b", "C"]) == ["X-Ray", "X-Ray", "(B)", "(B)", "C"]


def test_different_answers_do_not_pool_through_a_third():
    assert answers.pool(["50\\%", "50", "0.5"]) == ["50\\%", "50\\%", "0.5"]


@pytest.mark.parametrize("blank", [None, "", "\\text{ }", "."])
def test_unparsed_answers_never_win(blank):
    assert [sample.reward for sample in roll_out([blank, blank, "4"])[1].samples] == [0, 0, 1]
    _, group, logged = roll_out([blank, blank])
    assert [sample.reward for sample in group.samples] == [0, 0]
    assert group.info["majority"] is None and logged["majority_share"] == 0


def test_ties_go_to_the_first_answer_and_leave_one_out_takes_a_response_s_own_vote_away():
    def rewards(answers, variant):
        return [sample.reward for sample in roll_out(answers, variant=variant)[1].samples]

    assert rewards(["1", "2", "2", "1"], "spine") == [1, 0, 0, 1]
    assert rewards(["1", "2", "3"], "spine") == [1, 0, 0]
    assert rewards(["1", "2", "3"], "leave-one-out") == [0, 0, 0]
    assert rewards(["1", "2", "1", "1"], "leave-one-out") == [1, 0, 1, 1]


@pytest.mark.parametrize(("trusted", "answers"), [(False, [None, None, "5"]), (True, ["111111111111", "4", "5"])])
def test_a_response_that_was_cut_off_does_not_vote(trusted, answers):
    recipe = kit.make_recipe("spine", votes=3, group_size=3, eval_votes=3, answer_format="any", trust_truncated=trusted)
    sampler = kit.scripted(cycle(["1" * 30, "\\boxed{4} " + "1" * 30, "5"]), max_new_tokens=12)
    (group,) = recipe.roll_out([QUESTION], sampler, Step())
    assert [sample.info["answer"] for sample in group.samples] == answers
    assert recipe.answer(QUESTION, *recipe.harness.solve([QUESTION], sampler))["votes"] == group.info["votes"]


def test_untrained_responses_still_vote():
    _, group, _ = roll_out(["1", "1", "2", "2", "2"], group_size=3)
    assert [sample.reward for sample in group.samples] == [0, 0, 1]
    with pytest.raises(UserError, match=r"votes \(2\) is below group_size"):
        kit.make_recipe("spine", votes=2, group_size=4)


def test_multiple_choice_votes_pool_letters_and_texts():
    recipe = kit.make_recipe("spine", votes=4, group_size=4)
    problem = Question(id="q", question="Grass?", choices=["red", "green"])
    sampler = kit.scripted(cycle(["A", "\\boxed{green}", "The answer is (B).", "\\boxed{F}"]))
    (group,) = recipe.roll_out([problem], sampler, Step())
    assert [sample.label for sample in group.samples] == ["minority", "majority", "majority", "no answer"]
    assert "A. red\nB. green" in sampler.chat.decode(group.samples[0].prompt.ids)


@given(st.lists(st.floats(0, 12, width=32), min_size=1, max_size=40))
def test_every_response_has_forking_tokens_and_they_are_its_most_uncertain(values):
    entropy = np.array(values, dtype=np.float32)
    top = method.top_fraction(entropy, 0.2)
    assert top.sum() == -(-len(values) // 5)
    for mask in (top, entropy >= method.otsu_threshold(entropy)):
        assert mask.any() and entropy[mask].min() >= entropy[~mask].max(initial=0)
        for low, high in (method.quantile_band(entropy[mask]), method.mad_band(entropy[mask])):
            assert 0 <= low <= high <= entropy.max()


def test_constant_entropy_selects_everything_under_otsu():
    assert method.otsu_threshold(np.full(5, 0.3)) == 0.3


def fixed_groups(rewards=((1, 0, 0, 1), (0, 1, 1, 1))):
    """Responses of unequal length, so that a denominator or a threshold taken per pack would show."""
    draw, groups = np.random.default_rng(0), []
    for number, group_rewards in enumerate(rewards):
        prompt, samples = Prompt(tuple(draw.integers(10, 200, 6).tolist())), []
        for reward in group_rewards:
            ids = [*draw.integers(10, 200, draw.integers(2, 25)).tolist(), 1]
            samples.append(Sample(prompt, ids, [True] * len(ids), reward=float(reward), prescore=True))
        groups.append(Group(str(number), samples))
    return groups


def shift(model):
    torch.manual_seed(2)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)


def gradient_of(folder, groups, moved=False, **settings):
    recipe = kit.make_recipe("spine", **settings)
    policies = kit.load_policies(folder, recipe.settings)
    policies.set_reference(load_model(folder, recipe.settings))
    if moved:
        shift(policies.first.module)
    return kit.recipe_gradient(recipe, policies, groups)


@pytest.mark.parametrize("kl_weight", [0, 0.1])
def test_with_selection_and_band_off_it_is_stock_grpo_on_vote_rewards(models, tmp_path, kl_weight):
    assert (
        kit.make_recipe("spine", selection="off", band=False).settings
        == kit.make_recipe("spine", variant="ttrl").settings
        == kit.make_recipe("spine", variant="grpo").settings
    )
    loss, gradient = gradient_of(models(), fixed_groups(), True, selection="off", band="off", kl_weight=kl_weight)
    stock_loss, stock = kit.stock_gradient(models(), fixed_groups(), tmp_path, beta=kl_weight, shift=shift)
    assert loss == pytest.approx(stock_loss, abs=1e-5)
    kit.assert_close(gradient, stock)


@pytest.mark.parametrize("variant", ["spine", "v2"])
def test_the_gradient_does_not_depend_on_packing_or_the_fast_path(models, variant):
    settings = {"variant": variant, "kl_weight": 0.5, "band_low_weight": 5, "band_high_weight": 5}
    loss, expected = gradient_of(models(), fixed_groups(), True, **settings)
    for change in ({"pack_tokens": 1}, {"fast": False}):
        other, gradient = gradient_of(models(), fixed_groups(), True, **settings | change)
        assert other == pytest.approx(loss, abs=1e-5)
        kit.assert_close(gradient, expected)


def test_in_a_unanimous_group_the_band_and_the_anchor_still_act(models):
    def norm(moved=True, **settings):
        return gradient_of(models(), fixed_groups([(1, 1, 1)]), moved, **settings)[1].norm()

    assert norm(band="off") == 0
    assert norm(band="quantile") > 1e-5 and norm(band="mad") > 1e-5
    assert norm(band="off", kl_weight=1) > 1e-3
    assert norm(band="off", kl_weight=1, moved=False) < 1e-5


def test_the_band_has_no_pull_on_a_token_that_is_its_own_edge(models):
    assert gradient_of(models(), fixed_groups([(1, 1, 1)]), top_fraction=0.01, pack_tokens=30)[1].norm() == 0


def test_a_question_that_comes_round_again_is_not_a_repeated_answer():
    recipe, sampler = kit.make_recipe("spine"), kit.scripted(cycle(["\\boxed{7}"]))
    recipe.roll_out([QUESTION] * 3, sampler, step := Step())
    assert "repeated_answer" not in step.tally.result()
    recipe.roll_out([Question(id="r", question="Another?")], sampler, step)
    assert step.tally.result()["repeated_answer"] == 1


def test_random_tokens_are_as_many_as_forking_ones_but_ignore_entropy():
    recipe, masks = kit.make_recipe("spine", variant="random-tokens"), []
    for first in range(200):
        sample = Sample(Prompt((1,)), [first] * 10, [True] * 10, reward=0.0, values={"entropy": ENTROPY})
        recipe.method.credit(Group("q", [sample]))
        masks.append(sample.values["forking"])
    assert {mask.sum() for mask in masks} == {2}
    assert np.mean(masks, axis=0) == pytest.approx([0.2] * 10, abs=0.1)


@pytest.mark.parametrize(("variant", "kept"), [("lmsi", [0, 3]), ("sealong", [1])])
def test_self_training_chooses_by_vote_or_by_likeness(variant, kept):
    texts = ["two \\boxed{2}", "add it up now \\boxed{3}", "add it now \\boxed{4}", "up \\boxed{2}", "\\boxed{3}"]
    samples = [Sample(Prompt((1,)), [2], [True], text, truncated=text == texts[-1]) for text in texts]
    assert chosen_texts(kit.make_recipe("spine", variant=variant), QUESTION, samples) == [texts[i] for i in kept]


def test_a_multiple_choice_reply_that_was_cut_off_does_not_vote():
    recipe = kit.make_recipe("spine", votes=3, group_size=3)
    problem = Question(id="q", question="Grass?", choices=["red", "green"])
    sampler = kit.scripted(iter(["A. " + "so " * 20, "A. " + "so " * 20, "B"]), max_new_tokens=8)
    assert recipe.roll_out([problem], sampler, Step())[0].info["votes"] == {"B": 1}
