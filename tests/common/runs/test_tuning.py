"""Validation rows, the best checkpoint, and sweeps."""

import json
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.cli import CATALOG
from grpo_recipes.common.commands import comparing
from grpo_recipes.common.metrics import quantity
from grpo_recipes.common.resolving.precedence import Choice
from grpo_recipes.common.runs.compare.sweep import parse_sweeps
from grpo_recipes.common.runs.compare.tables import at_edge
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.training.validation import load_rows
from grpo_recipes.recipes.expo import ExPO

VALIDATION = [{"id": f"v{n}", "question": f"Say {n}.", "answer": n} for n in range(3)]


def scored_by(monkeypatch, validation, test):
    """ExPO's headline becomes an amount, which is a function of the recipe on each kind of row."""

    def score(self, problems, outputs):
        value = (validation if problems[0].id.startswith("v") else test)(self)
        return {"mean_reward": quantity([value] * len(problems))}

    monkeypatch.setattr(ExPO, "headline", "mean_reward")
    monkeypatch.setattr(ExPO, "score", score)


@pytest.fixture
def flags(cli, models):
    data = ("--validation-data", kit.write_jsonl("validation.jsonl", VALIDATION))
    return (*contract.small_flags(models()), *data, *kit.sets(trl__lr_scheduler_type="constant", lora_rank=2))


def test_validation_keeps_the_best_step_and_the_last_stays_the_default(cli, flags, monkeypatch):
    scores = iter([1, 3, 3, 2, 0, 0])  # Step 2 is scored again after the kill.
    scored_by(monkeypatch, lambda recipe: next(scores), lambda recipe: 7)
    with contract.killed_at("rl", 2):
        cli("train", "expo", *flags, "--steps", 4, "--out", "run", "--set", "trl.save_steps=1")
    kept = json.loads(cli("eval", "expo", "--run", "run", "--checkpoint", 1, "--json").out)
    assert kept["checkpoint"] == {"name": "kept", "step": 1}
    result = cli("train", "expo", "--out", "run", "--resume")
    assert "step 4 (last)" in " ".join(result.out.split()) and "validation rows: step 2" in result.out
    assert [line["validation/mean_reward"] for line in contract.history("run")] == [1, 3, 2, 0]

    for wanted, label in (
        ((), ("last", 4)),
        (("--checkpoint", "best"), ("best", 2)),
        (("--checkpoint", 2), ("best", 2)),
    ):
        found = json.loads(cli("eval", "expo", "--run", "run", *wanted, "--json").out)
        assert tuple(found["checkpoint"].values()) == label
    assert "4 (last), 2 (best)" in cli("eval", "expo", "--run", "run", "--checkpoint", 3, code=2).err

    cli("train", "expo", *flags, "--steps", 2, "--out", "two", "--set", "validation_data=[]")
    cli("export", "run", "--checkpoint", "best", "--adapter", "--out", "best")
    assert kit.same_weights("best", "two/model") and not kit.same_weights("best", "run/model")
    assert "no best checkpoint" in cli("export", "two", "--checkpoint", "best", "--out", "none", code=2).err


def test_test_rows_never_choose(cli, notices):
    rows, tests = kit.write_jsonl("rows.jsonl", contract.ROWS), kit.write_jsonl("tests.jsonl", VALIDATION[:1])
    mixed = kit.write_jsonl("mixed.jsonl", VALIDATION)
    found = load_rows(kit.make_recipe("expo", data=rows, eval_data=tests, validation_data=mixed))
    assert [problem.id for problem in found.validation] == ["v1", "v2"] and "also test rows" in notices.text
    found = load_rows(kit.make_recipe("expo", data=rows, validation_data="builtin:holdout"))
    parts = [[problem.id for problem in part] for part in (found.train, found.held_out, found.validation)]
    assert all(parts) and sorted(name for part in parts for name in part) == list("1234567")
    refused = cli("train", "spine", "--data", rows, "--validation-data", rows, "--dry-run", code=2)
    assert "test rows never choose" in refused.err


def test_each_variant_picks_its_value_on_validation_rows(cli, flags, monkeypatch):
    def liked(recipe):
        return 5 if recipe.settings.learning_rate == {"expo": 0.001, "grpo": 0.002}[recipe.variant] else 1

    scored_by(monkeypatch, liked, lambda recipe: 20 - liked(recipe) + 2 * (recipe.variant == "expo"))
    command = ("compare", "expo", *flags, "--variants", "expo,grpo", "--steps", 1, "--seeds", 2, "--out", "c")
    command += ("--sweep", "learning_rate=0.001,0.002")
    with contract.killed_at("rl", 1):
        cli(*command)
    cli("report", "c")
    assert "expo learning_rate=0.001" in Path("c/report.html").read_text()
    result = cli(*command)
    summary = json.loads(Path("c/compare.json").read_text())
    chosen = [(trial["variant"], *trial["set"]) for trial in summary["sweep"]["trials"] if trial["chosen"]]
    assert chosen == [("expo", "learning_rate=0.001"), ("grpo", "learning_rate=0.002")]
    assert summary["variants"]["grpo"]["runs"] == [f"grpo/learning_rate=0.002/seed-{seed}" for seed in (0, 1)]
    assert len(list(Path("c").rglob("run.json"))) == 6 and result.err.count("already finished") == 2
    tables = Path("c/compare.md").read_text()
    assert "| 17 / 17 |" in tables and "| +2 [+2, +2] | better |" in tables and "mean_reward in percent" not in tables
    assert tables.count("chosen, at the edge") == 2 and "at the edge of its list" in " ".join(result.err.split())
    page = Path("c/report.html").read_text()
    assert "the sweep of grpo: validation mean_reward" in page and " tokens</text>" in page
    assert ": training" not in cli(*command).err


def test_swept_values_are_parted_by_commas_outside_lists():
    assert parse_sweeps(["a=1e-4, 2", "b=[1,0.2],[1,1]"]) == {"a": ["1e-4", "2"], "b": ["[1,0.2]", "[1,1]"]}


def test_a_baseline_keeps_what_makes_it_one():
    sweeps = {"explanation_weight": ["0.1", "1"], "learning_rate": ["1e-4", "1e-3"]}
    contest = comparing.contest(CATALOG, "expo", Choice("tiny"), ["expo", "grpo"], 1, None, sweeps)
    weights = [(trial.variant, trial.recipe.settings.explanation_weight) for trial in contest.sweep_trials()]
    assert weights == [("expo", 0.1)] * 2 + [("expo", 1)] * 2 + [("grpo", 0)] * 2
    plain = comparing.contest(CATALOG, "grpo", Choice("tiny", flags={"steps": 5}), None, 1, None)
    assert [trial.recipe.settings.steps for trial in plain.final_trials([])] == [5, 0]


def points(method, variants, **sweeps):
    sweeps = {key: values.split(",") for key, values in sweeps.items()}
    return comparing.contest(CATALOG, method, Choice("tiny"), variants.split(","), 1, None, sweeps).points


@pytest.mark.parametrize(
    ("method", "variant", "name"),
    [
        ("spine", "lmsi", "sft.learning_rate"),
        ("spine", "sealong", "sft.learning_rate"),
        ("expo", "dpo-online", "dpo.learning_rate"),
        ("trimpi", "long-sft", "sft.learning_rate"),
        ("convrec", "dpo", "learning_rate"),
    ],
)
def test_a_swept_rate_reaches_the_last_stage_of_a_variant_without_rl(method, variant, name):
    found = points(method, f"{method},{variant}", learning_rate="1e-4,1e-3")
    assert found[variant] == [(f"{name}=1e-4",), (f"{name}=1e-3",)]
    assert found[method] == [("learning_rate=1e-4",), ("learning_rate=1e-3",)]


@pytest.mark.parametrize(("key", "variant"), [("kl_weight", "lmsi"), ("sft.learning_rate", "spine")])
def test_a_swept_setting_that_no_stage_reads_is_refused_before_training(key, variant):
    with pytest.raises(UserError, match=f"{variant} does not read it"):
        points("spine", "spine,lmsi", **{key: "0.1,0.2"})


def test_a_sweep_can_be_for_one_variant_and_passes_over_an_untrained_one():
    found = points("spine", "spine,lmsi,untrained", **{"spine:kl_weight": "0,1", "lmsi:learning_rate": "1,2"})
    assert [len(entry) for entry in found.values()] == [2, 2, 1]
    assert points("spine", "spine,untrained", learning_rate="1,2")["untrained"] == [()]


def test_values_that_train_alike_are_refused(cli, flags):
    command = ("compare", "expo", *flags, "--variants", "expo,grpo", "--steps", 1, "--seeds", 1)
    refusal = cli(*command, "--sweep", "dpo.beta=0.1,0.5", code=2).err
    assert "expo does not read it (every value trained alike)" in " ".join(refusal.split())


def test_a_choice_at_the_edge_of_its_list_is_flagged():
    def flagged(chosen, *values):
        trials = [{"variant": "a", "set": [f"x={value}"], "chosen": value == chosen} for value in values]
        trials.append({"variant": "b", "set": ["x=99"], "chosen": False})
        return [found for trial in trials for found in at_edge(trial, trials)]

    assert flagged("1e-3", "1e-4", "1e-3", "3e-4") == ["x=1e-3"] and flagged("1", "1", "2") == ["x=1"]
    assert not flagged("3e-4", "1e-4", "1e-3", "3e-4") + flagged("0", "0", "1") + flagged("mad", "mad", "off")


def test_matching_by_tokens_gives_a_cheaper_baseline_more_steps(cli, models):
    command = ("compare", "expo", *contract.small_flags(models()), "--steps", 1, "--seeds", 1, "--match", "tokens")
    command += (*kit.sets(prompt="{question}"), "--out", "c")
    cli(*command, "--variants", "expo,grpo")
    method, baseline = json.loads(Path("c/compare.json").read_text())["variants"].values()
    wanted, spent = (entry["tokens_sampled"] + entry["tokens_trained"] for entry in (method, baseline))
    assert baseline["steps"] > method["steps"] == 1 and spent == pytest.approx(wanted, rel=0.15)
    assert "matched by tokens" in Path("c/compare.md").read_text()
    assert ": training" not in cli(*command, "--variants", "expo,grpo").err
    assert "has no RL stage" in cli(*command, "--variants", "expo,dpo-offline", code=2).err
