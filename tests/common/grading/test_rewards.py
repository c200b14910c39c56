"""The user's reward functions."""

import json
from itertools import cycle
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.system.errors import RunError
from grpo_recipes.common.task import Step

REWARDS = """
import asyncio
import numpy as np
calls = []

def seen(**given):
    calls.append(given)
    given["log_metric"]("mine", 3)
    return [0] * len(given["completions"])

def length(completions):
    return np.array([len(text) for text in completions])

async def odd(completions, Level_Two, **_):
    await asyncio.sleep(0)
    return [True if value == 1 else None for value in Level_Two]

def divides(completions, Level_Two, **_):
    return [len(text) / (value - 1) for text, value in zip(completions, Level_Two)]

def short(completions, **_):
    return [1.0]

def wordy(completions, Level_Two, **_):
    return ["high" if value else 0 for value in Level_Two]

def nan(completions, **_):
    return [float("nan")] * len(completions)

def meddles(prompts, completion_ids, tags, log_metric, **_):
    for ids, item, prompt in zip(completion_ids, tags, prompts):
        ids.clear(), item.append("more"), prompt.clear()
    log_metric("step", 77)
    return [len(item) for item in tags]

def one_row_only(completions, id, log_metric, **_):
    log_metric("size", len(completions))
    assert len(set(id)) == 1
    return [len(text) for text in completions]

async def leave():
    raise SystemExit(0)

async def exits(completions, **_):
    await asyncio.gather(leave())

def size(text):
    import helper
    return helper.size(text)

def pooled(completions, **_):
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map_async(size, completions).get(120)

def as_chat(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]

def needs_nums(completions, nums):
    return nums
"""
ROWS = [{"id": name, "prompt": f"Say {name}", "Level_Two": n} for n, name in enumerate("ab")]


def roll_out(tmp_path, names, rows=ROWS, replies=("x", "yyy"), **settings):
    (file := tmp_path / "rewards.py").write_text(REWARDS)
    data = kit.write_jsonl(tmp_path / "rows.jsonl", rows)
    reward = [name if ":" in name or name == "checker" else f"{file}:{name}" for name in names]
    recipe, step = kit.make_recipe("grpo", data=data, reward=reward, group_size=2, **settings), Step(4, 9)
    sampler = kit.scripted(cycle(replies))
    groups = recipe.roll_out(load(recipe, [data], "train"), sampler, step)
    return recipe, [sample for group in groups for sample in group.samples], step.tally.result(), sampler.chat


def test_rewards_are_weighed_summed_and_logged_by_name(tmp_path):
    recipe, samples, logged, _ = roll_out(tmp_path, ["length", "odd"], reward_weights=[1, 0.5])
    assert [sample.reward for sample in samples] == [1, 3, 1.5, 3.5]
    assert (logged["reward/length"], logged["reward/odd"], recipe.headline) == (2, 1, "mean_reward")
    assert [sample.reward for sample in roll_out(tmp_path, ["odd"])[1]] == [None, None, 1, 1]


@pytest.mark.parametrize("chat", [False, True])
def test_a_function_gets_what_trl_gives_it(tmp_path, chat):
    from grpo_recipes.common.settings import usercode

    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}] if chat else "Hi"
    row = {"prompt": prompt, "Ground Truth": "1,000 #### {", "tags": ["a"]}
    _, samples, logged, tokens = roll_out(tmp_path, ["seen"], [row])
    given = usercode.load(f"{tmp_path}/rewards.py:calls", "")[-1]
    assert given["prompts"] == [prompt] * 2 and given["completion_ids"] == [sample.ids for sample in samples]
    assert given["completions"][1] == ([{"role": "assistant", "content": "yyy"}] if chat else "yyy")
    assert (given["Ground Truth"], given["tags"]) == (["1,000 #### {"] * 2, [["a"]] * 2)
    assert (given["trainer_state"].global_step, logged["custom/mine"]) == (4, 3)
    assert tokens.decode(samples[0].prompt.ids).endswith("Hi")


def test_trls_own_rewards_run_unchanged_beside_the_checker(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "Twice 2?"}], "solution": "\\boxed{4}"}]
    names = ["trl.rewards:think_format_reward", "trl.rewards:accuracy_reward", "checker"]
    _, samples, logged, _ = roll_out(tmp_path, names, rows, ["<think>2 + 2</think>\\boxed{4}", "\\boxed{5}"])
    assert [sample.reward for sample in samples] == [3, 0] and logged["reward/checker"] == 0.5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("divides", r"(?s)reward divides failed on the row with id b\..*rewards\.py\", line 19.*ZeroDivisionError"),
        ("short", r"reward short returned 1 values for 4 completions, the first from the row with id a"),
        ("wordy", r"reward wordy returned 'high' for the row with id b"),
        ("exits", r"(?s)reward exits failed on the row with id a.*SystemExit"),
        ("nan", r"reward nan returned nan for the row with id a"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(tmp_path, name, message):
    with pytest.raises(RunError, match=message) as caught:
        roll_out(tmp_path, [name])
    assert "reward_functions.py" not in str(caught.value)


def test_a_run_that_a_reward_stopped_resumes_as_if_unbroken(cli, models):
    Path("flaky.py").write_text(
        "import os\n"
        "def brevity(completions, trainer_state, **_):\n"
        "    assert trainer_state.global_step < 2 or not os.path.exists('down'), 'the service is down'\n"
        "    return [-len(text) for text in completions]\n"
    )
    data = kit.write_jsonl("a.jsonl", [{"prompt": f"Say {n}"} for n in range(6)])
    flags = ("--model", models(), "--data", data, "--reward", "flaky.py:brevity", "--steps", 3)
    train = ("train", "grpo", *flags, *kit.sets(max_new_tokens=4, problems=2, trl__save_steps=1))
    cli(*train, "--out", "whole")
    Path("down").touch()
    stopped = cli(*train, "--out", "broken", code=1).err
    assert "the service is down" in stopped and "--resume" in stopped
    Path("down").unlink()
    cli("train", "grpo", "--out", "broken", "--resume")
    contract.assert_same_run("whole", "broken")
    after = json.loads(Path("whole/evals/after.json").read_text())
    assert after["headline"] == "mean_reward" and "mean_reward/brevity" in after["metrics"]
    contract.check_run_folder(cli, "grpo", "whole")


def test_a_trained_judge_is_a_reward(cli, models):
    cli("train", "brrm", "--config", kit.small_config("brrm")[0], "--model", models(), "--steps", 0, "--out", "judge")
    data = kit.write_jsonl("a.jsonl", [{"prompt": f"Say {n}"} for n in range(4)])
    small = ("--model", models(), "--data", data, "--steps", 1, *kit.sets(max_new_tokens=3, problems=1, group_size=2))
    assert "order_consistency 0%" in cli("train", "grpo", *small, "--reward", "judge:judge", code=2).err
    Path("judge/evals/after.json").unlink()  # So small a judge goes by position. Unevaluated, it gets its chance.
    cli("train", "grpo", *small, "--reward", "judge:judge", "--out", "run")
    (group,) = kit.read_jsonl("run/rollouts/step-000001.jsonl")
    assert [list(sample["info"]["rewards"]) for sample in group["samples"]] == [["judge"]] * 2
    assert "Name a run of brrm" in cli("train", "grpo", *small, "--reward", "judge:run", code=2).err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("grpo --reward brevity", "FILE.py:FUNCTION"),
        ("grpo --reward absent.py:f", "there is no file"),
        ("grpo --reward r.py:lenght", "Did you mean 'length'?"),
        ("grpo --reward r.py:calls", "is not a function"),
        ("grpo --reward broken.py:f", "SyntaxError"),
        ("grpo --reward r.py:length --set reward_weights=[1,2]", "2 values for 1 rewards"),
        ("spine --reward r.py:length", "train grpo --with spine"),
        ("brrm --reward r.py:length", "does not apply to brrm"),
        ("trimpi --reward r.py:length", "does not apply to trimpi"),
        ("atgrpo --reward r.py:length", "does not apply to atgrpo"),
        ("convrec --reward r.py:length", "does not apply to convrec"),
    ],
)
def test_a_mistake_is_refused_before_any_model_loads(cli, words, expected):
    Path("r.py").write_text(REWARDS)
    Path("broken.py").write_text("def f(:\n")
    assert expected in cli("train", *words.split(), code=2).err


def test_a_prompt_goes_before_the_question_that_it_was_built_from(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Solve: q"}]
    _, samples, _, tokens = roll_out(tmp_path, ["length"], [{"prompt": chat, "question": "q"}])
    assert tokens.decode(samples[0].prompt.ids) == "Be brief.Solve: q" and samples[1].reward == 1
    data = kit.write_jsonl(tmp_path / "a.jsonl", [{"messages": chat, "question": "q", "answer": 1}])
    assert load(kit.make_recipe("expo"), [data], "train")[0].history == chat[:1]


def test_a_plain_prompt_beside_a_system_column_still_gives_text(tmp_path):
    _, samples, _, tokens = roll_out(tmp_path, ["length"], [{"prompt": "q", "system": "Be brief."}])
    assert tokens.decode(samples[0].prompt.ids) == "Be brief.q" and samples[1].reward == 3


def test_a_function_changes_nothing_of_ours(tmp_path):
    row = {"prompt": [{"role": "user", "content": "Hi"}], "tags": ["a"]}
    _, samples, logged, _ = roll_out(tmp_path, ["meddles", "meddles"], [row])
    assert all(sample.ids and sample.info["rewards"] == {"meddles": 2, "meddles_2": 2} for sample in samples)
    assert "step" not in logged and logged["custom/step"] == 77


def test_training_goes_on_when_the_rows_succeed_one_at_a_time(tmp_path):
    _, samples, logged, _ = roll_out(tmp_path, ["one_row_only"])
    assert [sample.reward for sample in samples] == [1, 3, 1, 3]
    assert (logged["reward_retries/one_row_only"], logged["custom/size"]) == (1, 2)


def test_a_spawned_process_finds_the_file_and_its_helper(tmp_path):
    (tmp_path / "helper.py").write_text("size = len\n")
    assert [sample.reward for sample in roll_out(tmp_path, ["pooled"])[1]] == [1, 3, 1, 3]


@pytest.mark.parametrize("first", ["", "x"])
def test_a_function_for_messages_gets_plain_rows_as_messages(tmp_path, first):
    samples = roll_out(tmp_path, ["as_chat", "length"], replies=(first, "yyy"))[1]
    assert [sample.reward for sample in samples[:2]] == [2 * len(first), 6]


@pytest.mark.parametrize(("name", "named"), [("needs_nums", "takes nums"), ("divides", "ZeroDivision"), ("nan", "nan")])
def test_a_dry_run_tries_the_reward_on_the_rows(cli, name, named):
    Path("r.py").write_text(REWARDS)
    words = ("train", "grpo", "--preset", "tiny", "--data", kit.write_jsonl("a.jsonl", ROWS), "--dry-run", "--reward")
    assert named in cli(*words, f"r.py:{name}", code=2).err
    cli(*words, "r.py:as_chat")


def test_evaluation_shows_what_is_logged_and_reuses_only_the_same_codes_rewards(tmp_path):
    recipe, samples, *_ = roll_out(tmp_path, ["seen", "length"])
    problems = load(recipe, recipe.settings.data, "eval")
    carried = [{"outputs": [""]} | item for item in recipe.rewarder.rewarded(problems, [samples[:1], samples[1:2]])]
    metrics = recipe.harness.score(problems, carried)
    assert (metrics["mean_reward"].items, metrics["custom/mine"].value) == ((1, 3), 3)
    (tmp_path / "rewards.py").write_text(f"{REWARDS}# Mended.")
    mended = kit.make_recipe("grpo", reward=recipe.settings.reward)
    assert mended.score(problems, carried)["mean_reward"].items == (0, 0)
