import json
from collections import Counter
from itertools import cycle, pairwise
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.grading.answers import final_answer
from grpo_recipes.common.grading.grader import math_grader
from grpo_recipes.common.loss import Scores
from grpo_recipes.common.metrics import pass_at_k
from grpo_recipes.common.samples import Group, Prompt, Sample
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.task import Step
from grpo_recipes.data import word_problems
from grpo_recipes.recipes.expo.builtin import lookup, totals
from grpo_recipes.recipes.expo.explanations import Reasoning, lesson_of
from grpo_recipes.recipes.expo.method import TARGET, expert_target, preference_pairs, weight_at

HARD = Question(id="hard", question="hard", answer="42", solution=r"Six sevens. So it is $\boxed{42}$.")
EASY = Question(id="easy", question="easy", answer="7", solution="Count.")
SMALL = kit.small_config("expo")[0]


def reply(prompt, policy):
    return r"It follows. I get \boxed{41}, no, \boxed{40}." if "=" in prompt else r"\boxed{7}"


def roll_out(recipe, sampler=None, step=None):
    return recipe.roll_out([HARD, EASY], sampler or kit.scripted(reply), step or Step(1, 10))


def targets(groups):
    return [sample for group in groups for sample in group.samples if sample.label == TARGET]


@pytest.mark.parametrize(
    ("average", "loss", "slope"), [("token", 0.05, -0.01), ("sequence", 0.06, None), ("sum", 0.10, -0.02)]
)
def test_worked_example(average, loss, slope):
    recipe = kit.make_recipe("expo", explanation_weight=0.04, target_average=average)
    samples = []
    for length in (3, 1):
        wrong = [Sample(Prompt((1,)), [2], [True], reward=0.0) for _ in range(4)]
        recipe.method.credit(
            group := Group(
                "q", [*wrong, Sample(Prompt((1,)), [2] * length, [True] * length, compared=False, taught=True)]
            )
        )
        samples += group.samples
    logprobs = torch.tensor([-9.0] * 4 + [-0.5, -1, -1.5] + [-9.0] * 4 + [-2], requires_grad=True)
    scores, total = Scores(samples, logprobs, logprobs.detach()), 0
    for term in (term for term in recipe.method.loss(Step()) if term.weight):
        weights, counts = zip(*map(term.share, samples), strict=True)
        total = total + term.weight * term.value(scores) @ torch.tensor(np.concatenate(weights)).float() / sum(counts)
    total.backward()
    assert total.item() == pytest.approx(loss)
    if slope:
        assert logprobs.grad.tolist() == pytest.approx([0] * 4 + [slope] * 3 + [0] * 4 + [slope])


def test_worked_example_of_pass_at_k():
    assert pass_at_k(8, 2, 4) == pytest.approx(0.7857, abs=1e-4)


def test_worked_example_of_dpo_through_the_trainer_that_we_use(models, tmp_path):
    from types import SimpleNamespace

    from datasets import Dataset
    from grpo_recipes.common.training.trainer import TokenisedDPOTrainer
    from trl import DPOConfig

    pair = {"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8]}
    arguments = DPOConfig(str(tmp_path), beta=0.1, use_cpu=True, bf16=False, report_to="none")
    trainer = TokenisedDPOTrainer(models(), args=arguments, train_dataset=Dataset.from_list([pair]))

    def force(model, chosen, rejected):
        def hook(module, inputs, output):
            values = torch.tensor([[0.0, chosen], [0.0, rejected]])
            return SimpleNamespace(**{**output, "log_probs": values})

        model.register_forward_hook(hook)

    force(trainer.model, -10, -9)
    force(trainer.ref_model, -12, -8)
    assert trainer.compute_loss(trainer.model, trainer.data_collator([pair])).item() == pytest.approx(0.5544, abs=1e-4)


def test_the_explanation_is_sampled_with_the_hint_and_scored_without_it(models):
    recipe = kit.make_recipe("expo", explanation_weight=0.04)
    policies = kit.load_policies(models())
    chat = policies.first.chat
    group = roll_out(recipe, kit.scripted(reply, chat))[0]
    (target,) = targets([group])
    assert "42" in chat.decode(target.sampled_under.ids) and "42" not in chat.decode(target.prompt.ids)
    assert target.prompt == group.samples[0].prompt and target.sampler_logprobs is None
    assert chat.decode(target.ids, control=True) == "It follows.\n\\boxed{42}<|end|>"
    assert target.ids[: len(chat.encode("It follows."))] == chat.encode("It follows.")
    assert group.tied and target not in group.members

    loss, gradient = kit.recipe_gradient(recipe, policies, [group])
    expected = -0.04 * score(policies.first, [target]).logprobs.mean()
    expected.backward()
    assert loss == pytest.approx(expected.item())
    kit.assert_close(gradient, kit.gradient(policies))
    assert -0.04 * score(policies.first, [target.under(target.sampled_under)]).logprobs.mean() != expected


def test_variants_choose_the_targets():
    assert len(targets(roll_out(kit.make_recipe("expo")))) == 2
    sampler = kit.scripted(reply)
    assert not targets(roll_out(kit.make_recipe("expo", variant="grpo"), sampler))
    assert len(sampler.engine.requests) == 2 * 4
    (only,) = targets(roll_out(kit.make_recipe("expo", variant="all-wrong")))
    assert only.text.endswith("{42}")
    experts = targets(roll_out(kit.make_recipe("expo", variant="expert")))
    assert [target.text for target in experts] == ["Six sevens. So it is ${42}$.\n\\boxed{42}", "Count.\n\\boxed{7}"]
    assert {p.level for p in load(kit.make_recipe("expo", variant="level5"), ["builtin:lookup/test"], "train")} == {5}
    annealed = kit.make_recipe("expo", variant="annealed", explanation_weight=0.04).settings
    assert [weight_at(annealed, step, 4) for step in range(4)] == pytest.approx([0.04, 0.03, 0.02, 0.01])


@pytest.mark.parametrize(("every", "expected"), [(1, [0, 1, 2, 3, 4]), (2, [0, 0, 2, 2, 4]), (0, [0] * 5)])
def test_explanations_are_as_fresh_as_asked(every, expected):
    recipe, written = kit.make_recipe("expo", refresh_every=every), []
    for number in range(5):
        step = Step(number, 5, upcoming=lambda count: [HARD, EASY] * count)
        sampler = kit.scripted(lambda *_, number=number: f"{number}")
        written.append(int(targets(roll_out(recipe, sampler, step))[0].text[0]))
    assert written == expected


def test_an_explanation_in_a_released_checkpoint_keeps_its_prompt_and_its_mask():
    stored = [~5, ~6, 7, ~0, 8]
    recipe = kit.make_recipe("expo", refresh_every=0)
    recipe.restore({"explanations": {"hard\n42": stored, "easy\n7": None}})
    (target,) = targets(roll_out(recipe, step=Step(1, 10, upcoming=lambda count: [HARD, EASY])))
    assert (target.prompt.ids, target.ids[:3], target.mask[:3]) == ((5, 6), [7, 0, 8], [True, False, True])
    assert Reasoning.from_json(stored).to_json() == stored


def test_hint_mentions_truncation_and_filters():
    def used(text, limit=99, **settings):
        step = Step(1, 10)
        sampler = kit.scripted(lambda *_: text, max_new_tokens=limit)
        found = targets(kit.make_recipe("expo", **settings).rollout([HARD], sampler, step))
        logged = step.tally.result()
        return [t.text for t in found], logged["explanation/mentions_hint"], logged["explanation/truncated"]

    assert used("The hint says 42.") == (["The hint says 42.\n\\boxed{42}"], 1, 0)
    assert used("The hint says 42.", filter_explanations=True)[0] == []
    for empty in ("6 * 7 = 41.", "6 * 7 = 420.", "There are 42."):
        assert used(empty, filter_explanations=True)[0] == []
    assert used("6 * 7 = 42.", filter_explanations=True)[0] == ["6 * 7 = 42.\n\\boxed{42}"]
    assert used("Go. And on and on and on", limit=8) == ([], 0, 1)
    assert used("Go. And on and on and on", limit=8, truncated_explanations="trim")[0] == ["Go.\n\\boxed{42}"]


def test_dpo_pairs_set_an_explanation_against_a_wrong_solution():
    ((chosen, rejected),) = preference_pairs([HARD, EASY], kit.scripted(reply), kit.make_recipe("expo"))
    assert (chosen.text, rejected.text) == ("It follows.\n\\boxed{42}", r"\boxed{7}")
    assert chosen.prompt == rejected.prompt


@pytest.mark.parametrize("variant", ["dpo-offline", "dpo-online", "dpo-offline-expert", "dpo-online-expert"])
def test_dpo_trains_against_the_first_model(cli, models, variant):
    flags = kit.sets(dpo__learning_rate=0.01, dpo__rounds=2)
    cli("train", "expo", "--config", SMALL, "--variant", variant, "--model", models(), "--out", "run", *flags)
    first, second = kit.read_jsonl("run/metrics.jsonl")
    assert [first["stage"], second["stage"]] == (["dpo-1", "dpo-2"] if "online" in variant else ["dpo", "dpo"])
    assert first["loss"] == pytest.approx(np.log(2)) and second["loss"] != pytest.approx(np.log(2))
    assert not kit.same_weights("run/model", models())
    assert Path("run/evals/before.json").exists() and Path("run/evals/after.json").exists()


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_large_presets_plan_offline_and_take_a_step(cli, models, preset):
    assert "Qwen" in cli("train", "expo", "--preset", preset, "--dry-run").out
    data = kit.write_jsonl("a.jsonl", word_problems.rows("word-problems/test")[:8])
    flags = kit.sets(max_new_tokens=4, problems=2, truncated_explanations="trim", trl__warmup_steps=0)
    cli("train", "expo", "--preset", preset, "--model", models(), "--data", data, "--steps", 1, "--out", "run", *flags)
    (record,) = kit.read_jsonl("run/metrics.jsonl")
    assert record["grad_norm"] > 0 and record["explanation/nll"] > 0 and record["expert/nll"] > 0


def test_built_in_splits_share_no_question():
    for task in (lookup, word_problems):
        splits = [task.rows(name) for name in task.SIZES]
        assert list(map(len, splits)) == list(task.SIZES.values())
        assert max(Counter(q for split in splits for q in {row["question"] for row in split}).values()) == 1


@pytest.mark.parametrize(
    ("file", "count", "first"),
    [
        ("gsm8k/test.jsonl", 300, "260"),
        ("math/train.jsonl", 489, "10"),
        ("math500/test.jsonl", 300, r"\frac{14}{3}"),
        ("svamp/SVAMP.json", 300, "51"),
        ("mawps/test.jsonl", 400, "43"),
        ("asdiv/test.jsonl", 300, "6"),
    ],
)
def test_public_schemas(samples, file, count, first):
    recipe, chat = kit.make_recipe("expo", "paper"), kit.scripted(cycle("")).chat
    problems = load(recipe, [str(samples / file)], "train")
    assert (len(problems), problems[0].answer) == (count, first)
    assert "svamp" not in file or "each pack. How much" in problems[0].question
    for problem in (problem for problem in problems[:60] if problem.solution):
        text = expert_target(lesson_of(problem, recipe), chat).text
        assert text.count("\\boxed") == 1 and "<<" not in text
        assert math_grader().equal(problem.answer, final_answer(text))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["tiny", "demo"])
def test_training_ends_above_the_starts_interval(cli, preset):
    cli("train", "expo", "--preset", preset, "--seed", 7, "--out", "run")
    before, after = (json.loads(Path(f"run/evals/{name}.json").read_text()) for name in ("before", "after"))
    assert after["metrics"]["pass@1"]["value"] > before["metrics"]["pass@1"]["high"]


@pytest.mark.parametrize(("filtered", "kept"), [(False, 2), (True, 0)])
def test_an_explanation_without_working_is_counted(filtered, kept):
    recipe, step = kit.make_recipe("expo", filter_explanations=filtered), Step(1, 10)
    assert len(targets(roll_out(recipe, kit.scripted(lambda *_: r"It is \boxed{42}."), step))) == kept
    assert step.tally.result()["explanation/no_working"] == 1


def test_each_level_has_every_k():
    problem = Question(id="1", question="q", answer="4", level=5)
    metrics = kit.make_recipe("expo").score([problem], [{"outputs": [r"\boxed{4}"] + [r"\boxed{3}"] * 7}])
    assert [metrics[f"pass@{k}/level_5"].value for k in (1, 2, 4, 8)] == pytest.approx([1 / 8, 1 / 4, 1 / 2, 1])


def test_the_tiny_answer_gives_the_working_away_and_the_warm_up_sees_no_test_row():
    train, validation, test = ({row["question"]: row for row in totals.rows(name)} for name in totals.SIZES)
    for question, row in test.items():
        running = [0, *map(int, reversed(row["answer"]))]
        assert [(b - a) % 3 or 3 for a, b in pairwise(running)] == [totals.TABLE[letter] for letter in question]
    warm_up = kit.make_recipe("expo").tiny_model().conversation
    seen = train.keys() | {warm_up(number)[0].text[:3] for number in range(2000)}
    assert not (seen & test.keys() or seen & validation.keys() or validation.keys() & test.keys())
