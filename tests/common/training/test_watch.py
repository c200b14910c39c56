"""The warnings of a run that goes wrong, and that plain GRPO, ExPO and SPINE learn."""

import json
from pathlib import Path
from statistics import fmean

import contract
import kit
import numpy as np
import pytest
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.samples import Group, Prompt, Sample
from grpo_recipes.common.settings import CollapseSettings
from grpo_recipes.common.training.loop import minibatch
from grpo_recipes.common.training.watch import track_answers, watch

HEALTHY = {"tied_groups": 0.5, "same_answer": 0.2, "truncated": 0.1, "reward": 0.4}


def test_replies_that_have_stopped_being_cut_off_get_no_warning():
    state = {}
    for share in (0.9, 0.9, 0.9, 0.3, 0):
        assert not watch(HEALTHY | {"truncated": share}, 1, False, False, state, CollapseSettings())


@pytest.mark.parametrize(
    ("change", "norm", "supervised", "expected"),
    [
        ({}, 1, False, None),
        ({"tied_groups": 1}, 1, False, "stay tied"),
        ({"tied_groups": 1}, 1, True, None),
        ({"same_answer": 0.97}, 1, False, "collapsed onto one"),
        ({"truncated": 0.8}, 1, False, "Raise max_new_tokens"),
        ({}, 0, False, "zero throughout"),
    ],
)
def test_a_lasting_symptom_is_reported_once(change, norm, supervised, expected):
    state = {}
    assert not any(watch(HEALTHY | change, norm, supervised, False, state, CollapseSettings()) for _ in range(4))
    told = [
        text for _ in range(9) for text in watch(HEALTHY | change, norm, supervised, False, state, CollapseSettings())
    ]
    assert len(told) == bool(expected) and (not expected or expected in told[0])


def test_agreement_counts_only_between_problems_with_different_answers():
    def group(name, gold, *answers):
        return Group(name, [Sample(Prompt((1,)), [2], [True], answer=a) for a in answers], answer=gold)

    track_answers([group("1", "a", "a", "a"), group("2", "a", "a", "a"), group("3", "b", "a", "b")], tally := Tally())
    assert tally.result() == {"same_answer": 0.5}


def test_a_run_that_learns_nothing_says_so_as_it_goes_and_at_its_end(cli, models):
    few = kit.sets(eval__limit=2)
    result = cli("train", "grpo", "--preset", "tiny", "--model", models(), "--steps", 2, "--out", "run", *few)
    for symptom in ("stay tied", "zero throughout", "cut off"):
        assert result.err.count(symptom) + result.out.count(symptom) == 2
        assert symptom in " ".join(json.loads(Path("run/run.json").read_text())["warnings"])


def test_a_process_with_few_problems_still_fills_every_minibatch():
    groups = [Group("a", [Sample(Prompt((1,)), [n], [True]) for n in range(4)])]
    assert [[sample.ids[0] for sample in minibatch(groups, n, 2)] for n in range(2)] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("grpo", {}),
        ("expo", {"explanation_weight": 0.04}),
        ("spine", {"votes": 96, "trust_truncated": True, "eval_votes": 0, "top_fraction": 0.75}),
    ],
)
def test_it_learns(cli, models, method, settings):
    """A random model comes to end in the right digit or, without labels, to agree with itself."""
    data = kit.write_jsonl("a.jsonl", [{"question": f"q{n}", "answer": 7} for n in range(3)])
    shared = {"prompt": "{question}", "answer_format": "any", "max_new_tokens": 4, "problems": 2, "group_size": 96}
    flags = kit.sets(**shared, **settings, learning_rate=5e-3, trl__lr_scheduler_type="constant", save_rollouts_every=0)
    cli("train", method, "--preset", "tiny", "--model", models(), "--data", data, "--steps", 20, "--out", "run", *flags)
    rewards = [record["reward"] for record in contract.history("run")]
    assert fmean(rewards[:3]) < 0.1 and fmean(rewards[-3:]) > 0.3


VOTED = HEALTHY | {"majority_share": 0.5, "length": 100, "parse_rate": 0.9, "repeated_answer": 0.25}


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"majority_share": 0.95}, None),
        ({"length": 50}, None),
        ({"majority_share": 0.95, "length": 50}, "responses shrink as they agree more (length 100.00 → 50.00"),
        ({"repeated_answer": 0.9}, "different questions get the same answer"),
        ({"parse_rate": 0.2}, "fewer responses hold an answer"),
        ({"majority_share": 0.2}, "the votes scatter"),
    ],
)
def test_the_collapse_warning(later, message):
    rest = (1, False, False, {}, CollapseSettings())
    assert not any(watch(VOTED, *rest) for _ in range(12))
    warnings = [text for _ in range(12) for text in watch(VOTED | later, *rest)]
    assert len(warnings) == (message is not None)
    assert message is None or message.partition(" → ")[0] in warnings[0]


def follow(rewards, **later):
    state = {}
    steps = [HEALTHY | {"reward": reward, "parse_rate": 0.9} for reward in rewards]
    steps += [steps[-1] | later] * 5 * bool(later)
    return [text for step in steps for text in watch(step, 1, False, False, state, CollapseSettings())], state


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (10, -20), (1, 100)])
def test_a_reward_that_falls_is_a_collapse_in_any_run_and_noise_is_not(scale, offset):
    noise = np.random.default_rng(0).normal(0, 0.08, 1000)
    assert not follow(offset + scale * (0.3 + noise))[0]
    told, state = follow(offset + scale * (np.r_[np.linspace(0.4, 0.8, 30), [0] * 10] + noise[:40]))
    assert len(told) == 1 and "the reward has fallen" in told[0] and state["collapsed"]


def test_replies_that_lose_their_answers_are_a_collapse_and_a_run_can_recover():
    assert "fewer responses hold an answer" in follow([0.5] * 10, parse_rate=0.1)[0][0]
    told, state = follow([0.8] * 10 + [0] * 10 + [0.8] * 10)
    assert told and not state["collapsed"]


def test_the_last_good_weights_outlast_a_collapse(cli, models):
    Path("fading.py").write_text(
        "def reward(completions, trainer_state, **_):\n"
        "    return [(trainer_state.global_step < 10) + n % 2 / 10 for n in range(len(completions))]\n"
    )
    small = kit.sets(problems=1, group_size=2, max_new_tokens=2, eval__limit=1, collapse__window=3, lora_rank=2)
    train = ("train", "grpo", "--preset", "tiny", "--model", models(), "--reward", "fading.py:reward", *small)
    train += ("--set", "trl.lr_scheduler_type=constant")
    result = cli(*train, "--steps", 13, "--out", "run")
    assert "the reward has fallen" in " ".join(result.err.split())
    assert contract.record("run")["collapse"] == {"good": 6} and "--checkpoint 6" in str(contract.record("run"))
    cli("export", "run", "--checkpoint", 6, "--adapter", "--out", "good")
    cli(*train, "--steps", 6, "--out", "short", "--set", "collapse.window=1")
    assert kit.same_weights("good", "short/model") and not kit.same_weights("good", "run/model")
    assert [path.name for path in Path().glob("*/stages/rl/good-*")] == ["good-6"]
