"""A step at which a run finished stays loadable, and a collapsed one is used only if it is named."""

import json
from pathlib import Path

import contract
import grpo_recipes
import kit
import pytest
from grpo_recipes.common.evaluation.serving import Service
from grpo_recipes.common.metrics import fraction
from grpo_recipes.common.settings import CollapseSettings
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.training.watch import watch
from grpo_recipes.recipes.expo import ExPO

EXTEND = ("train", "expo", "--out", "run", "--resume", "--steps")
PREDICT = ("predict", "expo", "--data", "rows.jsonl", "--out", "said.jsonl")


def said(result):
    return " ".join(result.err.split())


@pytest.fixture
def train(cli, models):
    return ("train", "expo", *contract.small_flags(models()), "--steps", 1, "--set", "learning_rate=0.02")


@pytest.fixture
def scores(monkeypatch):
    """The percentages that the next evaluations give. The last one stays."""
    coming = []

    def score(self, problems, outputs):
        right = coming.pop(0) if coming[1:] else coming[0]
        return {"pass@1": fraction([1] * right + [0] * (100 - right))}

    monkeypatch.setattr(ExPO, "score", score)
    return coming


@pytest.mark.parametrize("rank", [0, 2])
def test_every_step_at_which_a_run_finished_stays_loadable(cli, train, rank):
    cli(*train, "--model", "tiny", *kit.sets(lora_rank=rank, learning_rate=1e-5), "--steps", 0, "--out", "run")
    for step in (0, 1, 3):
        cli("export", "run", "--out", f"then-{step}")
        if step == 1:
            with contract.killed_at("rl", 3):
                cli(*EXTEND, 3)
        cli(*EXTEND, {0: 1, 1: 3, 3: 4}[step])
    Path("run").rename("moved")
    for step in (0, 1, 3):
        cli("export", "moved", "--checkpoint", step, "--out", f"now-{step}")
        assert kit.same_weights(f"then-{step}", f"now-{step}")
    assert not kit.same_weights("now-1", "now-3") and "test rows" in Path("now-1/README.md").read_text()
    assert not contract.not_saved("moved")


def test_a_warm_start_that_finished_alone_keeps_its_step_when_rl_is_added(cli, train):
    shown = kit.write_jsonl("shown.jsonl", [{"prompt": "Say 1.", "completion": "1"}] * 2)
    warm = ("--demonstrations", shown, *kit.sets(warm_start__steps=3, warm_start__batch_size=2))
    cli(*train, *warm, "--steps", 0, "--out", "run")
    assert "step 3" in cli("export", "run", "--out", "then").err
    cli(*EXTEND, 1)
    for step in (0, 3):
        cli("export", "run", "--checkpoint", step, "--out", f"now-{step}")
        assert kit.same_weights("then", f"now-{step}")


def test_an_extension_that_ruins_a_run_is_used_only_if_it_is_named(cli, train, scores, monkeypatch):
    monkeypatch.setattr(Service, "run", lambda *_: None)
    scores += [0, 62, 0]
    cli(*train, "--out", "run")
    cli("export", "run", "--out", "good")
    cli(*EXTEND, 2)
    assert "export run --checkpoint 1" in said(cli(*EXTEND, 3))
    assert contract.record("run")["collapse"] == {"good": 1}

    for words in (("export", "run", "--out", "ruined"), (*PREDICT, "--run", "run"), ("serve", "run")):
        refusal = said(cli(*words, code=2))
        assert "Step 1 was good" in refusal and "--checkpoint 1." in refusal and "Earlier good" not in refusal
        cli(*words, "--checkpoint", "last" if words[0] == "serve" else 3)
    assert "collapsed" in Path("ruined/README.md").read_text()
    for words in (PREDICT, (*train, "--out", "child")):
        assert "stages/finished/step-1" in said(cli(*words, "--model", "run", code=2))
        cli(*words, "--model", "run/stages/finished/step-1")
    assert json.loads(cli("eval", "expo", "--run", "run", "--json").out)["checkpoint"] == {"name": "last", "step": 3}

    run = grpo_recipes.load("run")
    assert run.evaluate()["checkpoint"]["step"] == 3
    for use in (lambda: run.export("never"), lambda: run.predict(["1 and 1?"])):
        with pytest.raises(UserError, match="Step 1 was good"):
            use()
    assert kit.same_weights("good", grpo_recipes.load("run", checkpoint=1).export("again"))

    scores[:] = [70]
    cli(*EXTEND, 4)
    cli("export", "run", "--out", "recovered")


def test_a_collapse_names_the_best_step_or_the_start(cli, train, scores):
    scores += [60, 0]
    cli(*train, "--out", "run")
    record = contract.record("run")
    del record["collapse"]  # As the first release wrote it.
    Path("run/run.json").write_text(json.dumps(record))
    assert "No good step after its start" in said(cli("export", "run", "--out", "never", code=2))
    scores[:] = [0, 80, 0]
    cli(*train, "--steps", 2, "--validation-data", "builtin:holdout", "--out", "validated")
    assert "--checkpoint 1." in said(cli("export", "validated", "--out", "never", code=2))


def test_a_warm_start_that_ruins_its_base_is_a_collapse(cli, train, scores):
    scores += [60, 0]
    shown = kit.write_jsonl("shown.jsonl", [{"prompt": "Say 1.", "completion": "1"}] * 2)
    cli(*train, "--demonstrations", shown, *kit.sets(warm_start__steps=1, warm_start__batch_size=2), "--out", "run")
    assert "has collapsed" in said(cli("export", "run", "--out", "never", code=2))


@pytest.mark.parametrize(("at_first", "collapsed"), [(0.2, True), (0.95, False)])
def test_replies_that_were_alike_from_the_start_are_no_collapse(at_first, collapsed):
    state = {}
    for alike in (at_first, *[1] * 6):
        watch({"tied_groups": 0.5, "same_answer": alike}, 1, False, False, state, CollapseSettings())
    assert state.get("collapsed", False) == collapsed
