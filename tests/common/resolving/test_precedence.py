"""Presets on other data, stored configurations, and YAML as people type it."""

import kit
import pytest
import yaml
from grpo_recipes import recipes
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.system.errors import UserError


def settings_of(method="expo", text=None, tmp_path=None, **choice):
    if text is not None:
        (file := tmp_path / "c.yaml").write_text(text)
        choice["config"] = file
    return resolve(recipes.find(method), Choice(**choice)).settings


@pytest.mark.parametrize("choice", [{"flags": {"data": "mine.csv"}}, {"rows": ["mine.csv"]}])
def test_what_a_preset_sets_for_its_own_data_stays_there(choice):
    preset, other = settings_of(), settings_of(**choice)
    assert "in one line" in preset.prompt and preset.filter_explanations and preset.max_new_tokens == 40
    assert "one line" not in other.prompt + other.hint_prompt
    assert not other.filter_explanations and other.max_new_tokens == 96
    assert "one short sentence" not in settings_of("spine", **choice).prompt
    assert settings_of(flags={"eval_data": "mine.csv"}).prompt == preset.prompt


@pytest.mark.parametrize(
    ("method", "other", "steps"),
    [("spine", "sums", (16, 24)), ("brrm", "spoiled-answers", (48, 3)), ("trimpi", "clevr", (30, 3))],
)
def test_what_a_demo_sets_for_its_task_does_not_reach_another_built_in_one(method, other, steps):
    preset, given = settings_of(method), settings_of(method, flags={"data": f"builtin:{other}/test"})
    assert (preset.steps, given.steps) == steps
    assert settings_of(method, flags={"data": preset.data}).steps == preset.steps


def test_a_stored_configuration_takes_nothing_from_todays_preset(tmp_path):
    stored = kit.make_recipe("expo", "demo", checker="choice").settings.model_dump(mode="json")
    assert stored.pop("unexplained") == "answer"
    text = yaml.safe_dump({"method": "expo", "preset": "demo", "variant": "expo", **stored})
    assert settings_of(text=text, tmp_path=tmp_path).unexplained == "skip"
    assert settings_of(text="preset: demo\nchecker: choice", tmp_path=tmp_path).unexplained == "answer"


def test_values_and_keys_as_typed(tmp_path):
    typed = ["chat_template_kwargs.note=try #2", "chat_template_kwargs.x=a: b", "labels=[yes, no, 007]"]
    settings = settings_of(text="eval.samples: 7\neval: {limit: 3}\n", tmp_path=tmp_path, assignments=typed)
    assert settings.chat_template_kwargs == {"note": "try #2", "x": "a: b"}
    assert (settings.labels, settings.eval.samples, settings.eval.limit) == (["yes", "no", "007"], 7, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 5\nseed: 1\nsteps: 50\n", "'steps' is on line 1 and line 3"),
        ("eval: {samples: 1}\neval.samples: 2\n", "sets eval.samples twice"),
        ("steps: [1\n", "not valid YAML"),
        ("steps: 2024-13-45\n", "not valid YAML"),
        ("steps: !!bool maybe\n", "not valid YAML"),
        ("steps: !!map 3\n", "not valid YAML"),
        ("eval: &a {limit: *a}\n", "holds itself"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("[1]: 2\n", "not valid YAML"),
        ("3: 4\n", "Unknown setting '3'"),
        ("preset: [a]\n", "no preset"),
        ("variant: {a: 1}\n", "no variant"),
        ("data: {a: 1}\n", "Setting data"),
        ("checker: [a]\n", "Setting checker"),
        ("- steps\n", "`name: value` lines"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_yaml_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        settings_of(text=text, tmp_path=tmp_path)


def test_the_papers_other_runs_have_presets():
    vision, qwen = (settings_of("spine", preset=name) for name in ("paper-vision", "paper-qwen3"))
    assert "VL" in vision.model and "Qwen3" in qwen.model and vision.top_p == qwen.top_p == 0.95
    assert settings_of(preset="paper", variant="level5").step_count(2304) == 720
