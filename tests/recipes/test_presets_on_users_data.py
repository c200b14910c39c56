"""Nothing that a preset sets for a built-in task reaches a user's data."""

import json
from fnmatch import fnmatch

import kit
import pytest
from grpo_recipes import recipes
from grpo_recipes.common.resolving.presets import presets
from grpo_recipes.common.resolving.yamltext import flatten
from stand_in import said, serving

GENERAL = """
model data catalog learning_rate lora_rank steps epochs problems group_size minibatches kl_weight clip_* average
temperature top_p chat_template_kwargs.* pack_tokens sample_rows max_prompt_tokens max_new_tokens max_trace_tokens
image_size trl.* collapse.* instances.* clevr.*
eval.samples eval.temperature eval.max_new_tokens eval.holdout teacher.* train_vision equal_samples dpo.*
*.steps *.epochs *.batch_size *.micro_batch_size *.learning_rate *.lora_rank
explanation_weight truncated_explanations votes eval_votes band_* guided stop_in_thinking rewards.* list_length
demonstrations.embedder demonstrations.candidates demonstrations.describe demonstrations.reflect
demonstrations.*_penalty
env shared_outcome game.tool game.scores game.search history_bytes format_credit sandbox.seconds
""".split()  # noqa: SIM905
"""Settings that go by the model, the machine or the method. `instances` and `clevr` are read only by generated rows."""
PAPERS_PROTOCOL = """
answer_format truncation_penalty bad_rows matching exact_filter keep_instruction checks.override similarity_*
traces.show_answer constrain
""".split()  # noqa: SIM905
"""A paper's preset keeps the paper's way of reading and scoring, since its data comes as files of any name."""
EVERY_PRESET = [(method, preset) for method in recipes.names() for preset in presets(recipes.find(method))]
PAIRS = [{"prompt": f"Say {n}.", "chosen": str(n), "rejected": "No."} for n in range(86)]


@pytest.mark.parametrize(("method", "preset"), EVERY_PRESET)
def test_a_preset_gives_them_only_general_settings(method, preset):
    mine = {"data": "mine.csv"} | ({"catalog": "items.csv"} if method == "convrec" else {})
    settings = kit.make_recipe(method, preset, **mine).settings
    given, usual = flatten(settings.model_dump()), flatten(type(settings)().model_dump())
    allowed = GENERAL + PAPERS_PROTOCOL * preset.startswith("paper")
    changed = {name: value for name, value in given.items() if value != usual.get(name)}
    assert {name: v for name, v in changed.items() if not any(fnmatch(name, kind) for kind in allowed)} == {}
    assert {value for value in map(str, changed.values()) if "builtin:" in value} <= {"builtin:ngrams"}
    assert settings.max_new_tokens >= 96
    assert settings.step_count(32) * settings.problems >= 32, "it does not get through even a small file"


@pytest.mark.parametrize("preset", presets(recipes.find("brrm")))
@pytest.mark.parametrize("way", [("--data", "pairs.jsonl"), ("--set", "eval_data=pairs.jsonl")])
def test_a_judge_is_told_the_user_s_criteria_and_the_format_that_it_is_graded_on(cli, monkeypatch, preset, way):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    kit.write_jsonl("pairs.jsonl", PAIRS[:2])

    def follows_the_form(body):
        asked, first = body["messages"][-1]["content"], body["messages"][0]["content"]
        if "<criteria>" in asked and "warmth, refunds" in asked:
            return said("<criteria>refunds</criteria><notes1>a</notes1><notes2>b</notes2>", "stop")
        verdict = 2 if "<response1>\nNo." in first else 1
        form = f"<check1>a</check1><check2>b</check2><verdict>\\boxed{{{verdict}}}</verdict>"
        return said(form if "<verdict>\\boxed{N}" in asked else "The first.", "stop")

    with serving() as server:
        server.reply = follows_the_form
        remote = ("--model", "big", "--base-url", server.url, "--set", "criteria=[warmth, refunds]", "--json")
        found = json.loads(cli("eval", "brrm", "--preset", preset, *way, *remote).out)
    assert found["metrics"]["accuracy"]["value"] == 1


@pytest.mark.parametrize("preset", ["tiny", "demo", "gpu", "paper"])
def test_a_user_s_dialogues_never_train_against_a_built_in_catalog(cli, models, preset):
    rows = [{"dialogue": f"Any film like number {n}?", "targets": ["Toy Story (1995)"]} for n in range(9)]
    given = ("--data", kit.write_jsonl("rows.jsonl", rows), "--model", models(), "--dry-run")
    assert "catalog" in cli("train", "convrec", "--preset", preset, *given, code=2).err


def test_the_default_judge_trains_on_all_of_the_user_s_pairs():
    settings = kit.make_recipe("brrm", "demo", data="pairs.jsonl").settings
    assert settings.step_count(len(PAIRS)) * settings.problems == len(PAIRS)
