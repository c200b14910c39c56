"""Whole runs, through the command line."""

import json
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes import recipes
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.presets import variants
from grpo_recipes.common.training.plan import active_stages
from grpo_recipes.recipes.convrec.builtin import tiny

SMALL = Path(__file__).with_name("small.yaml")


@pytest.fixture
def train(models):
    return ("train", "convrec", "--config", SMALL, "--model", models())


def metrics(run, name="after"):
    return json.loads(Path(run, "evals", f"{name}.json").read_text())["metrics"]


def test_resume_through_every_stage_and_the_run_folder(cli, train):
    contract.check_resume(cli, *train)
    contract.check_run_folder(cli, "convrec", "whole")
    assert "popularity_recall@5" in metrics("whole")
    assert all("recommendations" in row for row in kit.read_jsonl("predicted.jsonl"))


def test_the_second_update_of_a_rollout_is_clipped(cli, train):
    cli(*train, "--variant", "off-policy", "--out", "run", *kit.sets(learning_rate=0.03))
    first, second = [record for record in contract.history("run") if "clipped" in record]
    assert first["clipped"] == 0 < second["clipped"]
    assert first["loss/kl"] == pytest.approx(0, abs=1e-6), "the reference is the SFT model"
    assert second["loss/kl"] > 1e-4


def test_demonstrations_never_see_held_out_rows_and_can_be_reused(cli, train):
    rows = tiny.rows("shelf/validation")[:20]
    flags = ("--set", "steps=0", *kit.sets(eval__holdout=0.5, eval__limit=10, sft__steps=1))
    cli(*train, *flags, "--data", kit.write_jsonl("rows.jsonl", rows), "--out", "first")
    file = "first/stages/demonstrations/demonstrations.jsonl"
    taught, held = ({row["dialogue"] for row in kit.read_jsonl(name)} for name in (file, "first/evals/rows.jsonl"))
    assert len(taught) == len(held) == 10 and not taught & held
    again = ("--data", file, "--eval-data", "first/evals/rows.jsonl", "--set", "teacher.model=", "--out", "second")
    assert "no teacher is asked" in cli(*train, *flags, *again).err
    assert kit.same_weights("first/model", "second/model")


def test_resuming_notices_a_changed_catalog(cli, train):
    command = (*train, "--set", "steps=0", "--out", "run", *kit.sets(catalog="items.jsonl", sft__steps=0))
    kit.write_jsonl("items.jsonl", [{"title": title} for title in tiny.TITLES])
    cli(*command)
    kit.write_jsonl("items.jsonl", [{"title": title} for title in tiny.TITLES[::-1]])
    assert "data" in cli(*command, "--resume", code=2).err


def test_variants_choose_their_stages():
    def stages(variant):
        return [stage.name for stage in active_stages(kit.make_recipe("convrec", variant=variant), [])]

    special = {"sft-only": ["demonstrations", "sft"], "no-sft": ["rl"], "zero-shot": []}
    special["dpo"] = ["demonstrations", "sft", "dpo"]
    for variant in variants(Selection(recipes.find("convrec"))):
        assert stages(variant) == special.get(variant, ["demonstrations", "sft", "rl"])


@pytest.mark.parametrize("preset", ["demo", "gpu", "paper"])
def test_presets_plan_offline_and_take_a_step(cli, models, preset, whole_replies):
    cli("train", "convrec", "--preset", preset, "--dry-run")
    flags = kit.sets(
        catalog="builtin:films",
        teacher__model=models(),
        teacher__base_url="null",
        teacher__max_new_tokens=4,
        demonstrations__embedder="builtin:ngrams",
        demonstrations__limit=4,
        demonstrations__reflect=False,  # A random teacher rates nothing.
        sft__steps=1,
        sft__batch_size=2,
        problems=2,
        max_new_tokens=8,
        eval__limit=2,
    )
    local = ("--model", models(), "--data", "builtin:films/validation", "--eval-data", "builtin:films/test")
    cli("train", "convrec", "--preset", preset, *local, "--steps", 1, "--out", "run", *flags)
    assert len(contract.history("run")) == 2 and "filtered_ndcg@20" in metrics("run")


@pytest.mark.slow
def test_the_tiny_preset_ends_above_the_sft_model_s_interval(cli):
    cli("train", "convrec", "--preset", "tiny", "--out", "run")
    before, after = metrics("run", "before"), metrics("run")
    assert after["recall@5"]["low"] > before["recall@5"]["high"] > before["popularity_recall@5"]["high"]
