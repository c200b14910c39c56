"""Your own policy, teachers, evaluation, and whole runs."""

import json
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.presets import variants
from grpo_recipes.common.samples import Picture
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import read_jsonl
from grpo_recipes.common.training.plan import active_stages
from grpo_recipes.recipes.trimpi import RECIPE, evaluate, traces
from grpo_recipes.recipes.trimpi.prompts import read_markdown
from grpo_recipes.recipes.trimpi.reward import reply

SMALL = Path(__file__).with_name("small.yaml")


@pytest.fixture
def custom(tmp_path):
    """The settings of a text-only policy with four rows."""
    (tmp_path / "policy.md").write_text("# Refunds\nRefund orders under 30 days old.")
    rows = [{"question": f"Order of {n} days?", "answer": "refund" if n < 30 else "deny"} for n in (5, 20, 40, 90)]
    return {"policy": str(tmp_path / "policy.md"), "data": kit.write_jsonl(tmp_path / "rows.jsonl", rows)}


def stages_run(run):
    return list(dict.fromkeys(record["stage"] for record in read_jsonl(Path(run) / "metrics.jsonl")))


def test_markdown_images_take_their_place_in_the_text(tmp_path):
    for name in ("a b.png", "c(1).png", "d.png"):
        kit.noise(0).load().save(tmp_path / name)
    file = tmp_path / "policy.md"
    text = 'Café ![x](a%20b.png "title") two ![](c(1).png) `![no](no.png)` <img src="d.png"> ![y][L]\r\n\r\n[l]: d.png'
    file.write_bytes(text.encode("utf-16"))
    parts, references = read_markdown(str(file))
    assert [Path(reference).name for reference in references] == ["a b.png", "c(1).png", "d.png", "d.png"]
    assert parts[0] == "Café " and isinstance(parts[1], Picture) and "![no](no.png)" in parts[4]
    file.write_text("Rules\n\n![logo](gone.png)")
    with pytest.raises(UserError, match=r"line 3: the image 'gone\.png'"):
        read_markdown(str(file))


def test_own_rows_need_a_policy_and_a_source_of_traces(cli, custom):
    train = ("train", "trimpi", "--model", "no/model", "--data", custom["data"])
    assert "--set policy=FILE" in cli(*train, code=2).err
    assert "not a file" in cli(*train, "--set", "policy=gone.md", code=2).err
    assert "teacher.model" in cli(*train, "--set", f"policy={custom['policy']}", code=2).err


def test_the_teacher_sees_the_policy_and_wrong_traces_are_dropped(custom, tmp_path, monkeypatch, notices):
    asked = []

    def ask(conversations, settings):
        asked.extend(conversation[0].text for conversation in conversations)
        return ["<think>Under 30 days.</think> \\boxed{Refund}"] * len(conversations)

    monkeypatch.setattr(traces, "ask", ask)
    for show_answer, kept in ((None, 2), (True, 4)):
        recipe = kit.make_recipe("trimpi", **custom, teacher={"model": "a/b"}, traces={"show_answer": show_answer})
        queries = load(recipe, [custom["data"]], "train")
        writing, pretrain, sft, _ = recipe.method.stages(queries)
        writing.run(tmp_path / writing.name)
        assert all("# Refunds" in text for text in asked)
        assert ("deny" in asked[-1]) == bool(show_answer)
        assert ["# Refunds" in example[0].text for example in pretrain.examples(tmp_path)] == [True] * kept
        assert ["# Refunds" in example[0].text for example in sft.examples(tmp_path)] == [False] * kept
        assert sft.examples(tmp_path)[0][1].text == reply("refund", "Under 30 days.")
    assert "ids 3; 4" in notices.text

    recipe = kit.make_recipe("trimpi", **custom, teacher={"model": "a/b"})
    with pytest.raises(UserError, match="none of 2 rows"):
        recipe.method.stages(queries[2:])[0].run(tmp_path)


def test_a_text_only_model_learns_from_a_local_teacher(cli, custom, models, whole_replies):
    teacher = kit.sets(teacher__model=models("llama"), teacher__max_new_tokens=8, traces__show_answer=True)
    train = ("train", "trimpi", "--config", SMALL, "--model", models("llama"), "--data", custom["data"], *teacher)
    cli(*train, "--set", f"policy={custom['policy']}", "--out", "run")
    assert stages_run("run") == ["pretrain", "sft", "rl"]
    Path(custom["policy"]).write_text("Refund everything.")
    assert "data" in cli("train", "trimpi", "--out", "run", "--resume", code=2).err


def test_override_blank_images_and_savings(models):
    checks = {"override": True, "prefill_rows": 2}
    recipe = kit.make_recipe("trimpi", clevr={"drawn_test": 24}, checks=checks)
    queries, prompts = load(recipe, ["builtin:clevr/test"], "eval"), recipe.prompts
    chat = kit.load_policies(models("llava")).first.chat
    sampler = kit.scripted(lambda *_: reply("Case 1", "so"), chat)
    outputs = recipe.harness.solve(queries, sampler)
    plain, changed, blank = ([r.prompt for r in sampler.engine.requests[n : n + 24]] for n in (0, 24, 48))
    assert plain == [chat.prompt(prompts.context(query)) for query in queries]
    assert changed == [chat.prompt(prompts.with_policy(query, changed=True)) for query in queries]
    assert prompts.policy(queries[0], changed=True) != prompts.policy(queries[0])
    assert all(len(prompt.pictures[0].load().getcolors()) == 1 for prompt in blank)

    metrics = recipe.harness.score(queries, outputs)
    assert metrics["accuracy"].items == tuple(query.answer == "Case 1" for query in queries)
    assert metrics["override_accuracy"].items == tuple(prompts.changed_answer(q) == "Case 1" for q in queries)
    assert metrics["override_accuracy"].items != metrics["accuracy"].items
    assert metrics["blind_guess"].value >= metrics["blank_accuracy"].value
    full = chat.prompt(prompts.with_policy(queries[0]))
    assert metrics["prompt_tokens_saved"].items[0] == 1 - len(plain[0].ids) / len(full.ids)
    assert len(metrics["prefill_seconds_saved"].items) == 2


def test_an_own_policy_is_overridden_by_a_second_file(custom, tmp_path):
    (tmp_path / "new.md").write_text("Deny everything.")
    recipe = kit.make_recipe("trimpi", **custom, checks={"override_policy": str(tmp_path / "new.md")})
    with pytest.raises(UserError, match="override_answer"):
        load(recipe, [custom["data"]], "eval")
    file = kit.write_jsonl(tmp_path / "e.jsonl", [{"query": "5 days", "answer": "refund", "override_answer": "deny"}])
    queries = load(recipe, [file], "eval")
    sampler = kit.scripted(lambda prompt, _: reply("deny" if "Deny everything" in prompt else "refund"))
    metrics = recipe.harness.score(queries, recipe.harness.solve(queries, sampler))
    assert metrics["accuracy"].value == metrics["override_accuracy"].value == 1


def test_referral_is_the_judges_mean_rating(custom, monkeypatch):
    def ask(conversations, settings):
        assert all("# Refunds" in c[0].text and "by rule 1" in c[0].text for c in conversations)
        return ["Rule 1 is cited. \\boxed{8}", "6/10", "\\boxed{11}", "I cannot say."]

    monkeypatch.setattr(evaluate, "ask", ask)
    recipe = kit.make_recipe("trimpi", **custom, judge={"model": "a/b"})
    metrics = recipe.harness.score(load(recipe, [custom["data"]], "eval"), [{"outputs": ["by rule 1"]}] * 4)
    assert (metrics["referral"].value, metrics["referral_unrated"].value) == (pytest.approx(0.35), 0.5)


@pytest.mark.parametrize("source", ["mmlu/dev", "arc/ARC-Easy-test.jsonl", "medqa/test.jsonl"])
def test_forgetting_is_measured_apart_from_the_policy(samples, source):
    recipe = kit.make_recipe("trimpi", "demo", data="builtin:clevr/train", checks={"with_policy": True})
    queries = load(recipe, ["builtin:clevr/test", str(samples / source)], "eval")
    assert "\nB. " in recipe.conversation(queries[-1])[0].text and not recipe.prompts.policy(queries[-1])
    metrics = recipe.harness.score(
        queries, [{"outputs": [reply(q.answer if q.choices else "none", "so")]} for q in queries]
    )
    assert (metrics["accuracy"].value, metrics["general_accuracy"].value) == (0, 1)


def test_saved_text_is_scored_without_a_model_or_a_policy(cli, custom):
    texts = [["\\boxed{\\text{Refund}}"], ["\\boxed{refund}", "refund"], ["\\boxed{refund}"], ["\\boxed{do not deny}"]]
    kit.write_jsonl("saved.jsonl", [{"outputs": own_texts} for own_texts in texts])
    result = json.loads(cli("eval", "trimpi", "--data", custom["data"], "--predictions", "saved.jsonl", "--json").out)
    assert result["metrics"]["accuracy"]["value"] == 1.5 / 4


def test_each_variant_runs_its_own_stages():
    found = {name: active_stages(kit.make_recipe("trimpi", variant=name), []) for name in variants(Selection(RECIPE))}
    assert {name: " ".join(stage.name for stage in stages) for name, stages in found.items()} == {
        **dict.fromkeys(("trimpi", "trimpi-dapo", "no-policy-rollout", "traced-rows"), "traces pretrain sft rl"),
        "distill": "traces pretrain sft rl",
        **dict.fromkeys(("grpo", "dapo", "no-pretrain"), "traces sft rl"),
        **dict.fromkeys(("reasoning-sft", "long-sft"), "traces sft"),
        "pretrain-sft": "traces pretrain sft",
        "traces-then-answers": "traces sft answers",
        "direct-sft": "sft",
        "in-context": "",
    }


def test_resuming_through_all_stages_and_using_the_run(cli, models):
    contract.check_resume(cli, "train", "trimpi", "--config", SMALL, "--model", models("llava"))
    assert stages_run("whole") == ["pretrain", "sft", "rl"]
    contract.check_run_folder(cli, "trimpi", "whole")


@pytest.mark.parametrize(("variant", "stages"), [("in-context", []), ("direct-sft", ["sft"])])
def test_baselines_without_rl(cli, models, variant, stages):
    few = kit.sets(clevr__drawn_train=6, clevr__drawn_test=2, max_new_tokens=15)
    cli("train", "trimpi", "--preset", "tiny", "--model", models("llava"), "--variant", variant, *few, "--out", "run")
    assert stages_run("run") == stages
    saved = json.loads(Path("run/evals/after.json").read_text())["metrics"]["prompt_tokens_saved"]["value"]
    assert (saved == 0) == (variant == "in-context")


def test_a_policy_too_long_for_the_prompt_is_named_before_training(cli, models):
    train = ("train", "trimpi", "--config", SMALL, "--model", models("llava"), "--set", "max_prompt_tokens=20")
    assert "train rows have prompts over 20 tokens" in cli(*train, code=2).err


@pytest.mark.parametrize(("preset", "data"), [("gpu", "gta"), ("paper", "clevr")])
def test_the_large_presets_plan_and_take_a_step(cli, models, preset, data):
    few = kit.sets(clevr__drawn_train=1, clevr__drawn_test=1, clevr__depth=2, eval__limit=1)
    assert "pretrain" in cli("train", "trimpi", "--preset", preset, "--dry-run", *few).out
    few += kit.sets(problems=2, minibatches=1, group_size=2, max_new_tokens=3, long_answers="keep", teacher__model="")
    few += kit.sets(pretrain__steps=1, pretrain__batch_size=1, sft__steps=1, sft__batch_size=1)
    cli("prepare", "trimpi", "--preset", preset, "--data", f"builtin:{data}/test", "--out", "all.jsonl", *few)
    rows = kit.write_jsonl("rows.jsonl", kit.read_jsonl("all.jsonl")[:3])
    train = ("train", "trimpi", "--preset", preset, "--model", models("idefics3"), "--steps", 1, *few)
    cli(*train, "--data", rows, "--eval-data", rows, "--set", "overlap=keep", "--out", "run")
    assert stages_run("run") == ["pretrain", "sft", "rl"]


@pytest.mark.slow
def test_the_tiny_preset_learns_its_policies_from_the_images(cli):
    cli("train", "trimpi", "--preset", "tiny", "--seed", 3, "--out", "run")
    before, after = (json.loads(Path(f"run/evals/{name}.json").read_text()) for name in ("before", "after"))
    metrics = after["metrics"]
    assert after["n"] >= 1000 and metrics["accuracy"]["low"] > before["metrics"]["accuracy"]["high"]
    assert metrics["blank_accuracy"]["value"] == pytest.approx(metrics["blind_guess"]["value"], abs=0.08)


def test_a_rows_own_trace_needs_no_teacher(custom, tmp_path):
    rows = [{"query": "5 days", "answer": "refund", "reasoning": "<think>Rule 1.</think>"}, {"query": "?", "answer": 7}]
    recipe = kit.make_recipe("trimpi", **custom)
    writing, _, sft, _ = recipe.method.stages(load(recipe, [kit.write_jsonl(tmp_path / "traced.jsonl", rows)], "train"))
    writing.run(tmp_path / writing.name)
    assert [example[1].text for example in sft.examples(tmp_path)] == [reply("refund", "Rule 1.")]
