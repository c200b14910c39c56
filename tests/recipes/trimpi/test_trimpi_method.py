"""The three stages' losses, on random models with real image inputs."""

from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.loss import Scores
from grpo_recipes.common.samples import Group, Prompt, Sample, user
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.scoring.network import Network
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.task import Step
from grpo_recipes.common.training import update
from grpo_recipes.common.training.loop import Loop
from grpo_recipes.common.training.supervised import IGNORED, supervised_batch
from grpo_recipes.recipes.trimpi.builtin import trays
from grpo_recipes.recipes.trimpi.data import Query
from grpo_recipes.recipes.trimpi.reward import WITH, WITHOUT, boxed_answer, reply, well_formed

VISION = ["llava", "idefics3", "qwen2_5_vl"]


def pictured(**settings):
    """A recipe whose policies hold images, and two of its queries."""
    recipe = kit.make_recipe("trimpi", clevr={"pictured": 1.0, "drawn_train": 2}, **settings)
    return recipe, load(recipe, ["builtin:clevr/train"], "train")


def network_of(name, models):
    if name != "qwen2_5_vl":
        return kit.load_policies(models(name)).first
    processor, model = kit.build(name)
    return Network(model, kit.Chat(processor))


def test_the_worked_example():
    recipe = kit.make_recipe("trimpi", clip_low=0.2, clip_high=0.3, average="sequence")
    plain, guided = Prompt((1,)), Prompt((2, 1))
    halves = [
        [Sample(prompt, [5], [True], reward=r, sampler_logprobs=np.log([0.8])) for r in rewards]
        for prompt, rewards in ((plain, (0, 0)), (guided, (0, 1)))
    ]
    group = Group("1", [*halves[0], *(sample.under(plain) for sample in halves[1])])
    recipe.method.credit(group)
    assert [s.advantages[0] for s in group.samples] == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-3)
    assert group.samples[3].prompt == plain and group.samples[3].sampler_logprobs is None

    new, old = torch.tensor([0.5, 0.5, 0.5, 0.12]).log(), torch.tensor([0.5, 0.5, 0.5, 0.10]).log()
    term = recipe.method.loss(Step())[0]
    assert -term.value(Scores(group.samples, new, old)).mean().item() == pytest.approx(0.075, abs=1e-4)


def test_both_halves_form_one_group_and_the_policy_can_rescue_it(models):
    recipe, (query, _) = pictured()
    chat, step = kit.load_policies(models("llava")).first.chat, Step()
    plain = chat.prompt(recipe.conversation(query))

    def answer(prompt, policy):
        return reply("Case 9" if prompt == chat.decode(plain.ids, control=True) else query.answer, "so")

    (group,) = recipe.roll_out([query], kit.scripted(answer, chat), step)
    assert [(s.label, s.reward) for s in group.samples] == [(WITHOUT, 0.1), (WITH, 1.0)] * 4
    assert [len(s.sampled_under.pictures) for s in group.samples[1::2]] == [4] * 4
    recipe.method.observe([group], step.tally)
    logged = step.tally.result()
    assert (logged["rescued_groups"], logged["accuracy/with_policy"], logged["accuracy/without_policy"]) == (1, 1, 0)
    assert (logged["reward/with_policy"], logged["reward/without_policy"]) == pytest.approx((1, 0.1))


@pytest.mark.parametrize("opens", [True, False])
def test_the_format_reward_counts_a_think_tag_that_the_chat_template_wrote(models, monkeypatch, opens):
    recipe, (query, _) = pictured()
    chat = kit.load_policies(models("llava")).first.chat
    monkeypatch.setattr(chat, "opens_thinking", lambda: opens)
    (group,) = recipe.roll_out([query], kit.scripted(lambda *_: "so </think> \\boxed{Case 9}", chat), Step())
    assert [sample.info for sample in group.samples] == [{"format": opens, "accuracy": 0}] * 8


@pytest.mark.parametrize(("equal", "size"), [(True, 8), (False, 4)])
def test_plain_grpo_never_shows_the_policy(models, equal, size):
    recipe, (query, _) = pictured(variant="grpo", equal_samples=equal)
    sampler = kit.scripted(lambda *_: "a", kit.load_policies(models("llava")).first.chat)
    (group,) = recipe.roll_out([query], sampler, Step())
    assert len(group.samples) == recipe.samples_per_problem() == size
    assert {request.prompt for request in sampler.engine.requests} == {sampler.chat.prompt(recipe.conversation(query))}


@pytest.mark.parametrize("fast", [True, False])
def test_new_old_and_reference_scores_never_see_the_policy(models, monkeypatch, fast):
    recipe, queries = pictured(problems=2, group_size=2, updates_per_rollout=2, kl_weight=0.1, lora_rank=2, fast=fast)
    policies = kit.load_policies(models("idefics3"), recipe.settings)
    chat, scored = policies.first.chat, []

    def watching(network, pack, **options):
        scored.extend(pack.samples)
        return score(network, pack, **options)

    monkeypatch.setattr(update, "score", watching)
    monkeypatch.setattr("grpo_recipes.common.scoring.frozen.score", watching)
    loop = Loop(recipe, queries, policies, LocalEngine(policies, 16))
    loop.step(0)
    plain = {chat.prompt([user(*recipe.prompts.pictures(query), query.query)]) for query in queries}
    assert len(scored) == 3 * 8 and {sample.prompt for sample in scored} == plain
    guided = [sample for group in loop.groups for sample in group.samples if sample.label == WITH]
    assert len(guided) == 4
    with torch.no_grad():
        for sample in guided:
            old, with_policy = sample.values["logprobs"], replace(sample, prompt=sample.sampled_under)
            assert old == pytest.approx(score(policies.first, [sample]).logprobs.numpy(), abs=1e-4)
            assert old != pytest.approx(score(policies.first, [with_policy]).logprobs.numpy(), abs=1e-2)


@pytest.mark.parametrize("name", VISION)
def test_pretraining_trains_every_token_but_the_visual_ones(models, tmp_path, name):
    recipe, queries = pictured()
    network = network_of(name, models)
    chat, (writing, pretrain, sft, _) = network.chat, recipe.method.stages(queries)
    writing.run(tmp_path / writing.name)
    samples = [chat.demonstration(conversation) for conversation in pretrain.examples(tmp_path)]
    batch = supervised_batch(network.base, chat, samples, pretrain.whole_sequence)
    ids, trained, present = batch["input_ids"], batch["labels"] != IGNORED, batch["attention_mask"].bool()
    placeholders = ids == network.base.config.image_token_id
    assert [len(sample.prompt.pictures) for sample in samples] == [4, 4]
    assert placeholders.any() and present[placeholders].all() and not trained[placeholders].any()
    assert set(ids[present & ~trained].tolist()) <= chat.visual_ids
    assert chat.decode(ids[0, trained[0]].tolist()).count(queries[0].policy) == 2

    samples = [chat.demonstration(conversation) for conversation in sft.examples(tmp_path)]
    labels = supervised_batch(network.base, chat, samples, sft.whole_sequence)["labels"][0]
    assert samples[0].prompt == chat.prompt(recipe.conversation(queries[0]))
    target = chat.decode(labels[labels != IGNORED].tolist())
    assert well_formed(target) and boxed_answer(target) == queries[0].answer


@pytest.mark.parametrize("name", VISION)
@torch.no_grad()
def test_images_are_scored_in_their_own_rows(models, name):
    network = network_of(name, models)
    chat = network.chat
    images = [[kit.noise(0)], [kit.noise(1)], [kit.noise(2, (120, 50)), kit.noise(3, (30, 90))], []]
    samples = [chat.reply(chat.prompt([user(*shown, "Alder")]), "the sum") for shown in images]
    placeholder = [samples[0].ids[0], network.base.config.image_token_id, chat.end_id]
    samples.append(Sample(samples[0].prompt, placeholder, [True] * 3))
    singly = [score(network, [sample]).logprobs for sample in samples]
    assert not torch.allclose(singly[0], singly[1], atol=1e-5)
    assert torch.allclose(score(network, samples).logprobs, torch.cat(singly), atol=1e-4)
    assert singly[-1].isfinite().all()


def test_without_policy_rollout_the_gradient_is_stock_grpos(models, tmp_path):
    recipe = kit.make_recipe("trimpi", variant="grpo", group_size=2)
    policies = kit.load_policies(models("llama"), recipe.settings)
    sampler = Sampler(LocalEngine(policies, 16), policies.first.chat, Sampling(6))
    groups = recipe.roll_out([Query(id=word, query=word, answer="1") for word in ("sum", "step")], sampler, Step())
    for number, sample in enumerate(sample for group in groups for sample in group.samples):
        sample.reward = float(number % 3)
    loss, gradient = kit.recipe_gradient(recipe, policies, groups)
    stock_loss, stock = kit.stock_gradient(models("llama"), groups, tmp_path, epsilon_high=0.3)
    assert loss == pytest.approx(stock_loss, abs=1e-5)
    kit.assert_close(gradient, stock)


@pytest.mark.parametrize(
    ("text", "formed", "answer"),
    [
        ("<think>a</think>\n\\boxed{Case 1}", True, "Case 1"),
        ("<think>\\boxed{Case 2}?</think> So: \\boxed{\\text{Case 1}}.", True, "\\text{Case 1}"),
        ("\\boxed{Case 1}", False, "Case 1"),
        ("<think>a</think>\\boxed{Case 1}\\boxed{Case 1}", False, "Case 1"),
        ("<think>a</think>\\boxed{Case 1} or \\boxed{Case 2}", False, None),
        ("<think>\\boxed{Case 1}", False, None),
        ("<think>a</think>\\boxed{Case 1", False, None),
    ],
)
def test_format_and_answer(text, formed, answer):
    assert (well_formed(text), boxed_answer(text)) == (formed, answer)


def test_a_template_may_open_the_reasoning_block():
    assert well_formed("a</think>\\boxed{1}", opened=True) and not well_formed("a</think>\\boxed{1}")
    assert well_formed("\\boxed{1}", reasoning=False)


def test_tile_size_sets_the_pixels_and_the_tokens_of_an_image(models):
    chat = kit.load_policies(models("idefics3"), Settings(tile_size=64)).first.chat
    picture = kit.noise(0, (300, 100))
    assert chat.pixels([[picture]])["pixel_values"].shape == (1, 1, 3, 64, 64)
    assert list(chat.prompt([user(picture, "This?")]).ids).count(chat.processor.image_token_id) == (64 // 8 // 2) ** 2


def test_the_demos_warm_start_teaches_to_follow_a_rulebook_and_not_the_demos_own():
    train, test = list(trays.rows("train")), list(trays.rows("test"))
    assert not {row["images"][0] for row in train} & {row["images"][0] for row in test}
    agreed = 0
    for number, (row, shown) in enumerate(zip(train, trays.rows("shown"), strict=True)):
        asked, answer = (message["content"] for message in shown["messages"])
        colour, tray = row["trace"].split()[0], boxed_answer(answer)
        assert (f"{colour} {tray}" in asked[0].get("text", "").splitlines()) == bool(number % 2)
        agreed += tray == row["answer"]
    assert agreed / len(train) == pytest.approx(1 / 8, abs=0.04)
