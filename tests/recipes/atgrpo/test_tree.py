"""Tree sampling, its baselines, and evaluation, with scripted replies."""

import itertools
from dataclasses import replace

import kit
import pytest
import torch
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.system.errors import RunError, UserError
from grpo_recipes.common.task import Step
from grpo_recipes.common.training.update import Updater
from scripted_team import BOARD, problems, roll_out, team

PLANS = ["DRRU", "RR", "DRR", "RDRRU"]


def chosen(group):
    return [sample.text for sample in group.samples if sample.label == "chosen"]


def calls_of(sampler):
    calls, generate = [], sampler.engine.generate
    sampler.engine.generate = lambda *call: calls.append(call) or generate(*call)
    return calls


def test_the_worked_example():
    (tool, planner), _ = roll_out(team(discount=0.99), ["D"] * 4 + PLANS)
    assert [s.info["local"] for s in planner.samples] == pytest.approx([3.52, -0.16, 1.03, 2.94])
    assert [s.reward for s in planner.samples] == pytest.approx([7.04, -0.32, 2.06, 5.88])
    expected = [0.991602, -1.170825, -0.471562, 0.650785]
    assert [s.advantages[0] for s in planner.samples] == pytest.approx(expected, abs=1e-6)
    assert chosen(planner) == ["DRRU"]
    assert (tool.parent, planner.parent) == (None, tool.name)
    assert not any(s.advantages.any() for s in tool.samples)


def test_every_group_has_one_prompt_and_requests_are_batched_over_live_episodes():
    recipe, replies = team(turns=3), itertools.cycle(["R", "L", "D", "U", "?"])
    sampler = kit.scripted(replies)
    calls = calls_of(sampler)
    groups = recipe.roll_out(problems(recipe, "SG", "S....G", "S.....G", "S......G", "S.......G"), sampler, Step())
    assert [len(requests) for requests, _, _ in calls] == [20, 20, 16, 16, 16, 16]
    assert len({(group.problem, group.name) for group in groups}) == len(groups) == 2 + 4 * 6
    assert all(len(group.samples) == 4 and len({s.prompt for s in group.samples}) == 1 for group in groups)


def test_the_chosen_branch_is_what_the_next_role_and_turn_see():
    groups, prompt = roll_out(team(turns=2), ["R", "DRR", "?", "U", "R", "DRR", "D", "?", *"UUUU", *"LUDR"])
    assert "proposes: DRR" in prompt(groups[1].samples[0])
    assert len({sample.reward for sample in groups[1].samples}) == 4
    assert ".#G\n..S" in prompt(groups[2].samples[0])
    assert "proposes" not in prompt(groups[2].samples[0])
    assert groups[2].samples[0].info["team"] == groups[1].samples[1].info["local"]  # The partner's latest.
    assert [chosen(group) for group in groups] == [["DRR"], ["DRR"], ["U"], ["U"]]


def test_ties_go_to_the_first_and_the_first_variant_ignores_rewards():
    assert chosen(roll_out(team(turns=1), ["?", "L", "U", "R"] * 2)[0][1]) == ["L"]
    assert chosen(roll_out(team("first", turns=1), PLANS[::-1] * 2)[0][1]) == ["RDRRU"]


def test_alpha_and_outcome_rewards():
    (_, planner), _ = roll_out(team(team_weight=0.5), PLANS * 2)
    assert planner.samples[0].reward == pytest.approx(1.5 * 3.46)
    (tool, planner), _ = roll_out(team("outcome", shared_outcome=False), ["DRRU", "DRR", "RDRRU", "?"] * 2)
    assert [[s.reward for s in group.samples] for group in (tool, planner)] == [[0, 0, 0, -1], [1, 0, 1, -1]]


def test_trajectory_groups_count_each_episode_once():
    replies = ["R", "L", "RR", "R", "R", "R"]  # The first episode takes one turn, and the second two.
    (tool, planner), _ = roll_out(team("grpo", group_size=2, turns=2), replies, "S.G")
    assert [s.reward for s in planner.samples] == pytest.approx([6.96] * 3)
    assert [s.reward for s in tool.samples] == pytest.approx([3.48 + 0.99, *[3.48 - 0.1 + 2.49] * 2])
    assert [s.advantages[0] for s in tool.samples] == pytest.approx([-(0.5**0.5), 0.5**0.5, 0.5**0.5], abs=1e-5)
    groups, _ = roll_out(team("parallel", group_size=2, turns=2), replies, "S.G")
    assert [len({s.prompt for s in group.samples}) for group in groups] == [1, 2, 1, 1]


def test_a_single_agent_with_one_turn_is_stock_grpo(models, tmp_path):
    recipe, policies = team("single-grpo", turns=1, advantage_epsilon=1e-4), kit.load_policies(models())
    groups, _ = roll_out(recipe, [*PLANS, "R", "L", "RR", "?"], BOARD, "S.G", chat=policies.first.chat)
    loss, gradient = kit.recipe_gradient(recipe, policies, groups)
    stock_loss, stock = kit.stock_gradient(models(), groups, tmp_path)
    assert loss == pytest.approx(stock_loss, abs=1e-5)
    kit.assert_close(gradient, stock)


@pytest.mark.parametrize("variant", ["adapters", "models"])
def test_an_update_from_one_role_leaves_the_other_bit_identical(variant, models):
    recipe = team(variant)
    policies = kit.load_policies(models(), recipe.settings, recipe.policies())
    groups, _ = roll_out(recipe, PLANS * 2, chat=policies.first.chat)
    weights = {role: policies.parameters(role) for role in ("tool", "planner")}
    optimizer = torch.optim.AdamW([*weights["tool"], *weights["planner"]], 1e-2, weight_decay=0.1)
    for group, (moved, kept) in zip(groups, itertools.permutations(weights), strict=True):
        before = {role: [parameter.clone() for parameter in weights[role]] for role in weights}
        Updater(policies, recipe.settings).backward(group.samples, recipe.method.loss(Step()), Tally())
        optimizer.step()
        optimizer.zero_grad()
        assert all(map(torch.equal, weights[kept], before[kept]))
        assert not all(map(torch.equal, weights[moved], before[moved]))


def test_roles_have_their_own_sampling_and_can_skip_or_be_frozen():
    tool = {"stop": "R", "temperature": 1.5, "eval_temperature": 0.3, "max_new_tokens": 7, "skip_turns": [2]}
    recipe = team("adapters", turns=2, roles={"tool": tool | {"frozen": True, "system": "Scout."}})
    sampler = kit.scripted(lambda prompt, policy: "DRL")
    calls, plain = calls_of(sampler), sampler.sampling
    groups = recipe.roll_out(problems(recipe), sampler, Step())
    tool_sampling = replace(plain, stop=("R",), temperature=1.5, max_new_tokens=7)
    assert [(len(r), s, p) for r, s, p in calls] == [
        (1, tool_sampling, "tool"),
        (4, plain, "planner"),
        (4, plain, "planner"),
    ]
    assert (groups[0].samples[0].text, groups[0].members) == ("DR", [])
    assert sampler.chat.decode(groups[0].samples[0].prompt.ids).startswith("Scout.")
    assert recipe.policies() == {"tool": False, "planner": True}
    recipe.harness.solve(problems(recipe), sampler)
    assert calls[3][1] == replace(tool_sampling, temperature=0.3)


def test_swapping_applies_to_evaluation_only():
    recipe, sampler = team("models", swap=True, turns=1), kit.scripted(lambda prompt, policy: "D")
    calls = calls_of(sampler)
    recipe.roll_out(problems(recipe), sampler, Step())
    recipe.harness.solve(problems(recipe), sampler)
    assert [policy for _, _, policy in calls] == ["tool", "planner", "planner", "tool"]


def test_evaluation_never_branches_or_asks_for_a_reward():
    recipe, sampler = team(turns=2), kit.scripted(iter(["?", "R", "R", "L", "?", "?"]))
    recipe.env.reward = None
    boards = problems(recipe, "SG", "S.G")
    outputs = recipe.harness.solve(boards, sampler)
    assert [output["outputs"] for output in outputs] == [["R"], ["L", "?"]]
    values = {name: metric.value for name, metric in recipe.harness.score(boards, outputs).items()}
    expected = {"success": 0.5, "mean_turns": 1.5, "tool_invalid_rate": 0.75, "planner_invalid_rate": 0.25}
    assert values == expected | {"random_legal_success": 1, "truncation_rate": 0}


def test_later_prompts_stay_within_the_length_that_was_checked():
    recipe = team(turns=1, history_bytes=100, max_prompt_tokens=400)
    assert len(recipe.env.history(["é" * 500] * 9).encode()) <= 100
    roll_out(recipe, ["D" * 900] * 8)
    recipe.env.history = lambda notes, least: "".join(notes)
    with pytest.raises(RunError, match="raise history_bytes"):
        roll_out(recipe, ["D" * 900] * 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "sudoko"}, "Did you mean 'sudoku'"),
        ({"roles": {"planer": {}}}, "Did you mean 'planner'"),
        ({"swap": True}, "needs a policy for each"),
        ({"roles": {"tool": {"frozen": True}}}, "needs a policy for each"),
        ({"policies": "per-role", "roles": {r: {"frozen": True} for r in ("tool", "planner")}}, "Every role"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        team(**settings).check_all("train")
