"""The ablations' rewards, the shared budget, thinking, the guided message, and the judge behind `judge:RUN`."""

import random

import kit
import pytest
from grpo_recipes.common.evaluation import solving
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.presets import variants
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.recipes.brrm import RECIPE
from grpo_recipes.recipes.brrm.builtin import rubric
from grpo_recipes.recipes.brrm.protocol import read_trace, templated_trace
from grpo_recipes.recipes.brrm.reward import BASELINE
from grpo_recipes.recipes.brrm.wording import CHECKS as ADVICE
from judging import BRANCH, CHECKS, PAIR, PREFILLED, chat_with, group_for, is_second_turn, recipe, verdict


def test_direct_differs_from_grpo_in_the_estimator_and_from_brrm_in_the_turns():
    found = {}
    for variant in ("direct", "grpo"):
        brrm = recipe(variant)
        group, sampler = group_for(brrm, [CHECKS + verdict(v) for v in (2, 2, 2, 1)], [])
        brrm.credit(group)
        found[variant] = [round(sample.advantages[0], 2) for sample in group.samples]
        assert len(sampler.engine.requests) == 8 and all(all(sample.mask) for sample in group.samples)
    assert found == {"direct": [0.71, 0.71, 0.71, -10], "grpo": [0.5, 0.5, 0.5, -1.5]}
    assert "direct" in brrm.baselines


@pytest.mark.parametrize(("strength", "distances"), [(3, [0, 2, 5, 7]), (1, [2, 0, 3, 5]), (None, [0, 0, 3, 5])])
def test_a_grade_costs_its_distance_from_the_label(monkeypatch, strength, distances):
    monkeypatch.setattr(PAIR, "strength", strength)
    group, sampler = group_for(recipe("graded"), [BRANCH], [CHECKS + verdict(v) for v in (3, "+1", -1, -3)])
    assert [sample.reward for sample in group.samples] == pytest.approx([-10 * d / 7 for d in distances])
    assert [sample.label for sample in group.samples] == ["correct", "correct", "wrong", "wrong"]
    assert sampler.chat.decode(sampler.engine.requests[-1].prompt.ids).count("The grade is") == 1


def test_grades_are_read_and_taught_on_their_scale():
    settings = recipe("graded").settings
    assert all(read_trace([BRANCH, CHECKS + verdict(v)], False, settings).failure for v in (0, 4, "-1, 2"))
    traces = [templated_trace(PAIR.case((1, 2)), random.Random(seed), settings) for seed in range(40)]
    assert {read_trace([t[1].text, t[3].text], False, settings).grade for t in traces} == {-3, -2, -1, 1, 2, 3}


def test_both_turns_draw_on_one_budget():
    brrm, padding = recipe(guided=False), [0, 40, 110, 400]
    firsts, seconds = ["x" * n + BRANCH for n in padding], [CHECKS + verdict(2)]
    whole, _ = group_for(brrm, firsts, seconds, max_new_tokens=2000)
    budget = len(whole.samples[1].prompt.ids) + len(whole.samples[1].ids)
    brrm.settings.max_trace_tokens = budget
    group, _ = group_for(brrm, firsts, seconds, max_new_tokens=2000)
    assert [sample.reward for sample in group.samples] == [0, 0, -100, -100]
    assert [sample.truncated for sample in group.samples] == [False, False, True, True]
    for sample, uncut in zip(group.samples, whole.samples, strict=True):
        assert len(sample.prompt.ids) + len(sample.ids) <= budget and sample.ids == uncut.ids[: len(sample.ids)]
        assert len(sample.sampler_logprobs) == sample.length


@pytest.mark.parametrize(("limit", "failures"), [(None, 1), (1000, 0)])
def test_an_evaluation_with_its_own_limit_has_no_shared_budget(limit, failures):
    brrm = recipe(max_prompt_tokens=10, max_trace_tokens=20, eval={"max_new_tokens": limit})
    sampler = kit.scripted(lambda prompt, _: CHECKS + verdict(2) if is_second_turn(prompt) else BRANCH)
    assert brrm.score([PAIR], brrm.solve([PAIR], sampler))["format_failure_rate"].value == failures


def test_the_paper_preset_shares_its_budget_and_a_budget_must_hold_the_prompt():
    settings = kit.make_recipe("brrm", "paper").settings
    assert settings.max_trace_tokens == settings.max_new_tokens == 16384
    with pytest.raises(UserError, match="above max_prompt_tokens"):
        recipe(max_trace_tokens=100)


@pytest.mark.parametrize("prefilled", [False, True])
@pytest.mark.parametrize(("stops", "limit", "reward"), [(False, 1000, 0), (True, 1000, -100), (False, 100, -100)])
def test_a_verdict_inside_thinking_does_not_end_the_turn(prefilled, stops, limit, reward):
    thought = "<think>" * (not prefilled) + f"Maybe {verdict(1)} or {verdict(2)}. Yes.</think>"
    text = thought + CHECKS + verdict(2)

    def going_on(prompt, _):
        written = prompt.rpartition("<|assistant|>")[2].removeprefix("<think>\n" * prefilled)
        return (text + " And more.").removeprefix(written)

    sampler = kit.scripted(going_on, chat_with(PREFILLED) if prefilled else None, limit)
    groups = recipe("direct", stop_in_thinking=stops, both_orders=True).rollout([PAIR], sampler, Step())
    sample = next(group for group in groups if group.info["right verdict"] == 2).samples[0]
    assert sample.reward == reward and (sample.text == text) == (reward == 0)
    assert all(sample.mask) and len(sample.sampler_logprobs) == len(sample.ids) <= limit
    assert sample.truncated == (limit == 100)


def test_the_second_message_says_what_to_check_for_each_picked_criterion():
    def advised(brrm, first):
        group, sampler = group_for(brrm, [first], [CHECKS + verdict(2)])
        sample = group.samples[0]
        inserted = sampler.chat.decode([token for token, kept in zip(sample.ids, sample.mask, strict=True) if not kept])
        return [name for name, advice in ADVICE.items() if f"- {name}: {advice}" in inserted]

    assert advised(recipe(), BRANCH) == ["calculation", "logic"]
    assert advised(recipe(), f"<think><criteria>safety</criteria></think>{BRANCH}") == ["calculation", "logic"]
    assert advised(recipe("no-branching"), "") == list(ADVICE)
    assert advised(recipe(), "No criteria.") == advised(recipe(guided=False), BRANCH) == []
    assert sum(advice in recipe().contexts(PAIR, "train")[0][-1].text for advice in ADVICE.values()) == 3


@pytest.fixture
def judge_of(models, monkeypatch):
    """`judge_of()` is the reward of a judge that prefers the response that sorts last, and is mute about `?`."""
    loads = []

    def reply(prompt, _):
        first, second = (prompt.partition(f"<response{n}>")[2].partition("</response")[0] for n in (1, 2))
        return "" if "?" in first + second else verdict(1 if first >= second else 2)

    def load_engine(recipe, model, chat):
        loads.append(recipe.settings.engine)
        return kit.Scripted(chat, reply)

    monkeypatch.setattr(solving, "load_engine", load_engine)
    return lambda **settings: (recipe(strict=False, **settings).as_reward(models()), loads)


def test_a_run_s_judge_scores_groups_and_single_completions(judge_of):
    reward, loads = judge_of()
    assert loads == []
    batch = {"prompts": ["p"] * 3 + ["q"], "completions": ["c", "a", "x", "m"], "completion_ids": [[1]] * 4}
    assert reward(**batch, Reference=["d", "d", "d", "m"]) == pytest.approx([1 / 3, 0, 1, 0.5])
    chat = [[{"role": "user", "content": "p"}], [{"role": "user", "content": "q"}]]
    assert reward(chat, [[{"role": "assistant", "content": text}] for text in (BASELINE + "!", "A")]) == [1, 0]
    assert reward(["p"], ["5"], answer=[4]) == [1] and reward(["p"], ["5"], answer=[4], solution=["6"]) == [0]
    assert loads == ["local"]


def test_what_the_judge_cannot_judge_is_unscorable(judge_of, notices):
    reward, _ = judge_of(max_prompt_tokens=2500)
    assert reward(["p"] * 4, ["?", "b", "z" * 3000, "a"], answer=["0"] * 4) == [None, 1, None, 0.5]
    assert "not judged" in notices.text and "no valid verdict" not in notices.text
    assert reward(["p"], ["?"]) == [None] and "no valid verdict" in notices.text


def test_in_the_tiny_task_only_the_request_s_criteria_decide():
    splits = {name: rubric.rows(name) for name in rubric.SIZES}
    for row in splits["rubric/validation"]:
        good, bad = (set(row[side].split()) for side in ("chosen", "rejected"))
        deciding = {rubric.FAULTS[name] for name in rubric.MATTERS[row["prompt"]]}
        assert len(good) == len(bad) and not good & deciding and len(bad & deciding) == row["strength"]
    pairs = [{frozenset((row["chosen"], row["rejected"])) for row in rows} for rows in splits.values()]
    assert sum(map(len, pairs)) == len(set.union(*pairs))


def test_every_variant_starts_from_one_tiny_model():
    specs = (kit.make_recipe("brrm", variant=name).tiny_model() for name in variants(Selection(RECIPE)))
    assert len({repr([spec.conversation(i) for i in range(40)]) for spec in specs}) == 1


def test_the_four_criteria_rows_keep_their_own_tiny_model():
    def vocabulary(**settings):
        spec = kit.make_recipe("brrm", **settings).tiny_model()
        return {word for i in range(50) for word in spec.conversation(i)[0].text.split()}

    assert "polite" in vocabulary(data=["builtin:faults/train"]) - vocabulary()
