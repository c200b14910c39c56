"""BR-RM, TriMPI and ConvRec-R1 each learn in seconds, from a model that knows their format but not what pays."""

import json
from pathlib import Path

import kit
import yaml
from grpo_recipes import recipes
from grpo_recipes.common.samples import assistant, user
from grpo_recipes.common.stages import TinyModel
from grpo_recipes.common.system.seeds import rng
from grpo_recipes.recipes.brrm.protocol import Case, demonstration
from grpo_recipes.recipes.trimpi.reward import reply

WORDS = ["Ash", "Box", "Elm", "Fig", "Fir", "Oak", "Gum", "Yew"]


def scores(cli, monkeypatch, method, conversation, rows, warm_up=80, **settings):
    """The headline before and after RL, over sampled replies, so that chance is the starting level."""
    model = TinyModel(conversation, warm_up, batch_size=8, learning_rate=1e-2, hidden=32, layers=1, vocabulary=420)
    monkeypatch.setattr(recipes.find(method), "tiny_model", lambda self: model)
    data = kit.write_jsonl("rows.jsonl", [{"id": str(n), **row} for n, row in enumerate(rows)])
    shared = {"preset": "tiny", "data": data, "eval_data": data, "steps": 20, "problems": 4, "learning_rate": 3e-3}
    Path("run.yaml").write_text(yaml.safe_dump(shared | {"eval": {"temperature": 1}, "overlap": "keep"} | settings))
    cli("train", method, "--config", "run.yaml", "--out", "run")
    results = (json.loads(Path(f"run/evals/{name}.json").read_text()) for name in ("before", "after"))
    return [result["metrics"][result["headline"]]["value"] for result in results]


def test_brrm_learns_to_pick_the_criterion_that_decides(cli, monkeypatch):
    wording = {
        "criteria": ["facts", "tone"],
        "prompts": {"rethink": "{response_1}", "branch": "{request}{response_1}{response_2}"},
    }
    settings, responses = kit.make_recipe("brrm", **wording).settings, ["good", "bad bad bad bad"]
    wording |= settings.model_dump(mode="json", include={"markers", "prompts", "max_criteria", "max_new_tokens"})

    def conversation(number):
        draw = rng(number)
        case, criterion = Case("q", *draw.sample(responses, 2)), draw.choice(settings.criteria)
        verdict = 2 if (criterion, case.response_1) == ("facts", responses[1]) else 1
        bodies = dict.fromkeys(("notes_1", "notes_2", "check_1", "check_2"), "?") | {"criteria": criterion}
        return demonstration(case, bodies | {"verdict": f"\\boxed{{{verdict}}}"}, settings, between="")

    rows = [{"prompt": "q", "chosen": responses[0], "rejected": responses[1]}] * 100
    before, after = scores(
        cli, monkeypatch, "brrm", conversation, rows, 200, **wording, learning_rate=1e-3, problems=2, steps=24
    )
    assert after > max(0.85, before + 0.08)


def test_trimpi_learns_to_answer_without_the_policy(cli, monkeypatch):
    def conversation(number):
        return [user("Rules\n\n" * (number % 2) + "Which?"), assistant(reply(rng(number).choice("1234"), "so"))]

    Path("policy.md").write_text("Rules")
    rows, stages = [{"query": "Which?", "answer": "3"}] * 50, {"pretrain": {"steps": 0}, "sft": {"steps": 0}}
    before, after = scores(cli, monkeypatch, "trimpi", conversation, rows, policy="policy.md", **stages)
    assert after > max(0.6, before + 0.2)


def test_convrec_learns_to_list_the_targets(cli, monkeypatch):
    def conversation(number):
        return [user("Any?\n"), assistant("\n".join(rng(number).sample(WORDS, 2)))]

    rows = [{"dialogue": "Any?", "targets": WORDS[:2]}] * 50
    catalog = kit.write_jsonl("items.jsonl", [{"title": word} for word in WORDS])
    settings = {"catalog": catalog, "list_length": 2, "sft": {"steps": 0}, "max_new_tokens": 4}
    settings |= {"prompt": "{dialogue}\n", "constrain": False}
    before, after = scores(cli, monkeypatch, "convrec", conversation, rows, **settings)
    assert after > max(0.5, before + 0.2)
