"""Whole runs through the command line."""

import json
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.presets import variants
from grpo_recipes.recipes.spine import SPINE

TRAIN = ("train", "spine", "--config", Path(__file__).with_name("small.yaml"))
RL_VARIANTS = [name for name in variants(Selection(SPINE)) if name not in ("lmsi", "sealong")]
ROWS = [{"question": f"{n} + {n}", "answer": str(2 * n)} for n in range(4)]


def evaluation(run, name):
    return json.loads(Path(run, "evals", f"{name}.json").read_text())


def test_resume_and_the_run_folder(cli, models):
    contract.check_resume(cli, *TRAIN, "--model", models(), *kit.sets(collapse__window=1))
    contract.check_run_folder(cli, "spine", "whole")
    logged = {"length", "entropy", "majority_share", "selected_share", "band/below", "band/above", "loss/kl"}
    assert logged <= contract.history("whole")[-1].keys()
    assert {"pass@1", "majority_vote", "parse_rate"} <= evaluation("whole", "before")["metrics"].keys()
    assert all({"answer", "vote_share"} <= row.keys() for row in kit.read_jsonl("predicted.jsonl"))
    for group in kit.read_jsonl(min(Path("whole/rollouts").iterdir())):
        for sample in group["samples"]:
            entropy, mask = sample["values"]["entropy"], sample["values"]["forking"]
            assert len(entropy) == len(mask) == len(sample["tokens"])
            assert sum(mask) == -(-len(mask) // 5) and len(sample["info"]["band"]) == 2


def test_deleting_or_scrambling_labels_changes_no_weight(cli, models):
    files = {
        "labelled": ROWS,
        "scrambled": [row | {"answer": other["answer"]} for row, other in zip(ROWS, ROWS[::-1], strict=True)],
        "deleted": [{"question": row["question"]} for row in ROWS],
    }
    for name, rows in files.items():
        data = kit.write_jsonl(f"{name}.jsonl", rows)
        cli(*TRAIN, "--model", models(), "--data", data, "--out", name, *kit.sets(eval__every=1, steps=2))
    assert not kit.same_weights("labelled/model", models())
    assert kit.same_weights("labelled/model", "scrambled/model") and kit.same_weights("labelled/model", "deleted/model")
    assert "pass@1" not in evaluation("deleted", "after")["metrics"]


@pytest.mark.parametrize("variant", ["spine", "selection-only"])
def test_the_band_alone_moves_weights(cli, models, variant):
    """No response has a box, so every reward and advantage is zero."""
    alone = kit.sets(answer_format="boxed", kl_weight=0, steps=1)
    cli(*TRAIN, "--model", models(), "--variant", variant, "--out", "run", *alone)
    assert contract.history("run")[0]["tied_groups"] == 1
    assert kit.same_weights("run/model", models()) == (variant == "selection-only")


def test_a_file_of_one_question_trains_and_gets_an_answer(cli, models):
    Path("one.csv").write_text("question\nWhat is 2 + 2, exactly?\n")
    cli(*TRAIN, "--model", models(), "--data", "one.csv", "--out", "run", *kit.sets(problems=3, steps=1))
    assert contract.history("run")[0]["grad_norm"] > 0
    cli("predict", "spine", "--run", "run", "--data", "one.csv", "--out", "answers.jsonl")
    (row,) = kit.read_jsonl("answers.jsonl")
    assert row["question"] == "What is 2 + 2, exactly?"
    assert row["vote_share"] == row["votes"].get(row["answer"], 0) / 2
    assert "majority_share" in cli("eval", "spine", "--run", "run").out


def test_visual_questions_train(cli, models):
    for n in range(2):
        kit.noise(n).load().save(f"{n}.png")
    rows = [{"question": "How many?", "image": "0.png"}, {"question": "Which?", "image": "1.png", "options": [1, 2]}]
    data = kit.write_jsonl("rows.jsonl", [*rows, {"question": "No picture"}])
    cli(*TRAIN, "--model", models("llava"), "--data", data, "--out", "run", *kit.sets(problems=3, steps=1))
    assert contract.history("run")[0]["grad_norm"] > 0
    groups = kit.read_jsonl(min(Path("run/rollouts").iterdir()))
    assert sorted(len(group["contexts"][0]["images"]) for group in groups) == [0, 1, 1]
    assert "reads text only" in cli(*TRAIN, "--model", models(), "--data", data, "--out", "text", code=2).err


@pytest.mark.parametrize(
    "variant", [name if name == "v2" else pytest.param(name, marks=pytest.mark.slow) for name in RL_VARIANTS]
)
def test_every_variant_runs(cli, models, variant):
    off_policy = [] if variant == "untrained" else kit.sets(updates_per_rollout=2, steps=2)
    config = Path("config.yaml")
    config.write_text(TRAIN[-1].read_text().replace("steps: 3\n", ""))
    cli(*TRAIN[:-1], config, "--model", models(), "--variant", variant, "--out", "run", *off_policy)
    assert kit.same_weights("run/model", models()) == (variant == "untrained")


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_large_presets_plan_offline_and_take_a_step(cli, models, preset):
    assert "samples_per_rollout" in cli("train", "spine", "--preset", preset, "--dry-run").out
    local = ("--model", models(), "--data", kit.write_jsonl("rows.jsonl", ROWS[:2]), "--steps", 1)
    cli("train", "spine", "--preset", preset, *local, "--out", "run", *kit.sets(max_new_tokens=8, problems=2))
    assert contract.history("run")[0]["grad_norm"] > 0


@pytest.mark.slow
def test_votes_are_whole_on_two_processes(models, tmp_path):
    """Three questions over two processes: an uneven split, which must not cut a vote."""
    script = Path(__file__).with_name("record_votes.py")
    small = kit.sets(problems=3, steps=2, votes=7, group_size=7)
    result = contract.launch(script, tmp_path, *TRAIN, "--model", models(), "--out", tmp_path / "run", *small)
    assert result.returncode == 0, result.stderr
    first, second = (kit.read_jsonl(tmp_path / f"votes-{rank}.jsonl") for rank in (0, 1))
    assert (len(first), len(second)) == (4, 2)
    assert len({group["problem"] for group in first + second}) == 6
    for group in first + second:
        answers = group["answers"]
        votes = max(answers.count(answer) for answer in answers if answer is not None)
        assert len(answers) == 7
        assert group["rewards"] == [answer == group["majority"] for answer in answers]
        assert sum(group["rewards"]) == votes
    for step, record in enumerate(contract.history(tmp_path / "run")):
        shares = [sum(group["rewards"]) / 7 for group in first + second if group["step"] == step]
        assert record["majority_share"] == pytest.approx(sum(shares) / 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_the_tiny_preset_ends_above_the_interval_of_its_start(cli, seed):
    result = cli("train", "spine", "--preset", "tiny", "--seed", seed, "--out", "run")
    before, after = evaluation("run", "before"), evaluation("run", "after")
    assert after["n"] >= 1000
    assert after["metrics"]["pass@1"]["low"] > before["metrics"]["pass@1"]["high"]
    assert "collapsing" not in result.err


@pytest.mark.parametrize("variant", ["lmsi", "sealong"])
def test_self_training_fine_tunes_on_its_own_responses(cli, models, variant):
    data, short = kit.write_jsonl("rows.jsonl", ROWS), kit.sets(sft__steps=2, sft__batch_size=4, sft__warmup=0)
    cli(*TRAIN, "--model", models(), "--data", data, "--variant", variant, "--out", "run", *short)
    assert [record["stage"] for record in contract.history("run")] == ["sft", "sft"]
    assert kit.read_jsonl("run/stages/self-labels/responses.jsonl") and not kit.same_weights("run/model", models())
