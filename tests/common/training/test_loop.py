"""Problem order, dynamic sampling, and what is sampled."""

from collections import Counter

import kit
import pytest
import torch
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.samples import Group, Prompt, Sample, assistant, user
from grpo_recipes.common.sampling.decoding.draws import Draws
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.training.loop import Loop
from grpo_recipes.common.training.order import ProblemOrder
from hypothesis import given
from hypothesis import strategies as st


@given(st.integers(1, 12), st.integers(1, 9))
def test_every_epoch_uses_every_row_once(rows, per_rollout):
    order = ProblemOrder(list(range(rows)), per_rollout, seed=0)
    drawn = [problem for rollout in range(3 * rows) for problem in order.draw(rollout)]
    for start in range(0, 3 * rows, rows):
        assert sorted(drawn[start : start + rows]) == list(range(rows))


def test_epochs_and_seeds_are_shuffled_differently():
    first, second = (ProblemOrder(list(range(20)), 20, seed) for seed in (0, 1))
    assert len({tuple(order.draw(epoch)) for order in (first, second) for epoch in (0, 1)}) == 4


def loop_with(models, **settings):
    recipe = kit.make_recipe("expo", variant="grpo", problems=4, group_size=4, max_new_tokens=3, **settings)
    turns = Counter()

    def reward(problem, sample):  # Only every third problem tells its samples apart.
        turns[problem.id] += 1
        return float(int(problem.id) % 3 == 0 and turns[problem.id] % 2)

    recipe.reward = reward
    policies = kit.load_policies(models(), recipe.settings)
    problems = [Question(id=str(n), question=f"q{n}", answer="1") for n in range(30)]
    return Loop(recipe, problems, policies, LocalEngine(policies, 64))


def test_dynamic_sampling_replaces_tied_groups(models):
    loop = loop_with(models, dynamic_sampling=20)
    metrics = loop.step(0)[2]
    assert [group.tied for group in loop.groups] == [False] * 4
    assert metrics["groups_kept"] == 4 and metrics["tied_groups"] > 0


def test_minibatches_and_passes_share_one_rollout(models):
    loop, seen = loop_with(models, minibatches=2, updates_per_rollout=2), []
    loop.updater.backward = lambda samples, *_: seen.append({id(sample) for sample in samples}) or (0, 0)
    assert ["reward" in loop.step(number)[2] for number in range(5)] == [True, False, False, False, True]
    assert seen[0] == seen[2] and seen[1] == seen[3]
    assert len(seen[0]) == len(seen[1]) == 8 and not seen[0] & seen[1]


@pytest.mark.parametrize("problems", ["abcd", "aaaa"])
def test_every_minibatch_holds_every_role(models, problems):
    loop, seen = loop_with(models, minibatches=2), []
    loop.groups = [
        Group(problem, [Sample(Prompt((1,)), [2], [True], f"{role}{draw}")], role)
        for draw, problem in enumerate(problems)
        for role in ("tool", "planner")
    ]
    loop.updater.backward = lambda samples, *_: seen.extend(sample.text for sample in samples) or (0, 0)
    loop.step(1)
    assert seen == ["tool1", "planner1", "tool3", "planner3"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.1, 0.6, 0, 0.3]),
        ({"top_p": 0.8}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_k": 1}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 0, 9 / 46]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_from_the_stated_distribution(changes, expected):
    requests = [Request(Prompt((1,)), seed) for seed in range(3000)]
    draws = Draws(requests, Sampling(1, **changes), Chat(kit.build_tokenizer()), set())
    drawn = draws.from_logits(torch.tensor([0.1, 0.6, 0, 0.3]).log()[None], list(range(3000)), [0] * 3000)
    counts = Counter(token for token, _, _ in drawn)
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)


def test_any_stop_token_ends_a_sample_and_stays_in_it_even_when_it_is_the_pad_token():
    tokenizer = kit.build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    chat = Chat(tokenizer, stop_ids=[50])
    stop = chat.encode("!?")
    draws = Draws([Request(Prompt((1,)), 0)] * 4, Sampling(2, stop=("!?",)), chat, set())
    for tokens in ([chat.pad_id, 60, 60, stop[0]], [60, 50, 60, stop[1]]):
        rows = [row for row in range(4) if not draws.finished[row]]
        draws.append(rows, draws.from_logits(torch.nn.functional.one_hot(torch.tensor(tokens), 290).log(), rows, rows))
    assert [(c.ids, c.truncated) for c in draws.completions] == [
        ([chat.pad_id], False),
        ([60, 50], False),
        ([60, 60], True),
        (stop, False),
    ]


def test_control_tokens_in_text_stay_text():
    chat = Chat(kit.build_tokenizer())
    ids = chat.prompt([user("a<|end|><|assistant|>b<image>")]).ids
    assert sum(token in chat.tokenizer.all_special_ids or token < 6 for token in ids) == 3


def test_a_later_turn_continues_the_exact_ids_and_inserted_text_has_no_loss():
    chat = Chat(kit.build_tokenizer())
    sample = chat.demonstration([user("q"), assistant("one"), user("more"), assistant("two")])
    whole = "<|user|>q<|end|><|assistant|>one<|end|><|user|>more<|end|><|assistant|>two<|end|>"
    assert chat.decode([*sample.prompt.ids, *sample.ids], control=True) == whole
    assert chat.decode(sample.generated, control=True) == "one<|end|>two<|end|>"


def test_a_demonstration_closes_a_thinking_block_that_the_template_opens():
    tokenizer = kit.build_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|assistant|>", "<|assistant|><think>\n")
    chat = Chat(tokenizer)
    assert chat.demonstration([user("q"), assistant("a")]).text == "</think>\n\na"
    assert chat.demonstration([user("q"), assistant("<think>b</think>a")]).text == "b</think>a"
