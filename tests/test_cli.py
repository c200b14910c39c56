"""The command line's contract, and the layering of settings."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import kit
import pytest
import yaml
from grpo_recipes import recipes
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.resolving.presets import presets, variants
from grpo_recipes.common.resolving.schema import fields


def test_help_list_and_dry_runs_do_not_import_torch():
    script = (
        "import sys\nfrom grpo_recipes.cli import main\n"
        "for words in (['-h'], ['train', '-h'], ['--version'], ['list'], ['list', 'expo'],\n"
        "              ['train', 'expo', '--dry-run']):\n"
        "    try: main(words)\n"
        "    except SystemExit as stop: assert not stop.code\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Usage" in done.stdout and "ExPO" in done.stdout and f"grpo-recipes {version('grpo-recipes')}" in done.stdout


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_methods_variants_and_settings(tmp_path):
    program = tmp_path / "grpo-recipes"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m grpo_recipes.cli "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(grpo-recipes --show-completion)"
        function=$(complete -p grpo-recipes | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for line in "pred" "train sp" "train expo --variant answer-o" "train expo --set explanation_w"; do
            COMP_WORDS=(grpo-recipes $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            $function grpo-recipes; echo "${COMPREPLY[*]}"
        done
    """
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=os.environ | path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["predict", "spine", "answer-only", "explanation_weight="], done.stderr


def test_resuming_a_folder_without_a_run_says_so(cli):
    assert "tpyo holds no run" in cli("train", "expo", "--out", "tpyo", "--resume", "--dry-run").err


@pytest.mark.parametrize("name", recipes.names())
def test_every_preset_and_variant_resolves_and_every_setting_is_described(cli, name):
    method, listed = recipes.find(name), json.loads(cli("list", name, "--json").out)
    assert listed["presets"][:4] == ["tiny", "demo", "gpu", "paper"]
    assert {"grpo", *method.baselines} <= set(listed["variants"])
    assert list(listed["settings"]) == [setting for setting, info in fields(method.settings_type) if info.description]
    for preset in presets(method):
        for variant in variants(Selection(method)):
            assert resolve(method, Choice(preset, variant)).variant == variant


def dry_run(cli, *flags):
    return yaml.safe_load(cli("train", "expo", "--dry-run", *flags).out)


def test_settings_layer_from_defaults_to_flags(cli):
    Path("own.yaml").write_text("explanation_weight: 0.3\nsteps: 7\neval: {samples: 9}\n")
    assert dry_run(cli, "--preset", "tiny")["settings"]["explanation_weight"] == 1
    assert dry_run(cli, "--preset", "tiny", "--variant", "grpo")["settings"]["explanation_weight"] == 0
    found = dry_run(cli, "--preset", "tiny", "--variant", "grpo", "--config", "own.yaml", "--steps", 5)
    settings = found["settings"]
    assert (settings["explanation_weight"], settings["steps"]) == (0.3, 5)
    assert (settings["eval"]["samples"], settings["eval"]["temperature"]) == (9, 0.7)
    assert (found["plan"]["train_rows"], found["plan"]["stages"]["rl"]["samples"]) == (4000, 5 * 12 * 5)
    assert not Path("runs").exists()


def test_text_settings_stay_as_typed(cli):
    settings = dry_run(cli, *kit.sets(prompt="{question}: no", trl__run_name="007", learning_rate="1e-5"))["settings"]
    assert (settings["prompt"], settings["trl"]["run_name"], settings["learning_rate"]) == (
        "{question}: no",
        "007",
        1e-5,
    )


def test_own_data_replaces_the_presets_test_set(cli):
    kit.write_jsonl("a.jsonl", [{"question": f"q{n}", "answer": n} for n in range(20)])
    plan = dry_run(cli, "--data", "a.jsonl")["plan"]
    assert (plan["train_rows"], plan["eval_rows"]) == (18, 2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train exp", "Did you mean 'expo'?"),
        ("train expo --preset huge", "no preset 'huge'"),
        ("train expo --variant gpro", "Did you mean 'grpo'?"),
        ("train expo --set lerning_rate=1", "Did you mean 'learning_rate'?"),
        ("train expo --set learning_rate=fast", "Setting learning_rate = 'fast'"),
        ("train expo --set learning_rate=.nan", "Setting learning_rate"),
        ("train expo --set group_size=1", "Setting group_size = 1"),
        ("train expo --set steps", "KEY=VALUE"),
        ("train expo --set eval=3", "Setting eval = 3"),
        ("train expo --set minibatches=99", "must not exceed problems"),
        ("train expo --set prompt=hello", "must contain {question}"),
        ("train expo --set dynamic_sampling=2", "all-wrong groups"),
        ("train expo --set columns.querry=x", "no such field"),
        ("train expo --set trl.beta=0.1", "Set kl_weight instead"),
        ("train expo --set trl.top_entropy_quantile=0.2", "not an option that this trainer acts on"),
        ("train expo --set trl.deepspeed=a.json", "Use FSDP2"),
        ("train expo --config absent.yaml", "Cannot read absent.yaml"),
        ("train expo --data absent.csv", "no such file"),
        ("train expo --steps -1", "--steps"),
        ("train expo --resume --overwrite", "Give one of them"),
        ("eval expo --run .", "not a run folder"),
        ("eval expo --run . --model m", "only one of"),
        ("predict expo --data a --out b", "exactly one of"),
        ("compare expo --variants expo", "two names"),
        ("compare expo --set explanation_weight=1", "the same settings"),
        ("compare expo --variants answer-only,expo,grpo --set explanation_weight=1", "expo and grpo come to the same"),
        ("compare expo --sweep learning_rate=1e-4", "two values or more"),
        ("compare expo --sweep seed=1,2", "share it"),
        ("compare expo --sweep lerning_rate=1,2", "Did you mean 'learning_rate'?"),
        ("compare expo --sweep group_size=4,1", "Setting group_size = 1"),
        ("compare spine --preset tiny --sweep learning_rate=1e-4,1e-3", "name them with --validation-data"),
        ("eval expo --base-url http://127.0.0.1:1/v1", "needs --model"),
        ("eval expo --model m --checkpoint best", "Give it with --run"),
        ("report .", "not a run folder"),
        ("export . --out x", "not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_the_fix(cli, words, expected):
    result = cli(*words.split(), code=2)
    assert expected in result.err and not result.out


def test_saved_predictions_are_scored_without_a_model(cli):
    kit.write_jsonl("a.jsonl", [{"question": "a", "answer": 1, "level": 2}, {"question": "b", "answer": "1/2"}])
    kit.write_jsonl("p.jsonl", [{"outputs": [r"\boxed{1}", "so 1"]}, {"outputs": ["#### 3", "no"]}])
    strict = kit.sets(answer_format="marked")
    found = json.loads(cli("eval", "expo", "--predictions", "p.jsonl", "--data", "a.jsonl", *strict, "--json").out)
    assert (found["method"], found["n"], found["headline"]) == ("expo", 2, "pass@1")
    assert {name: metric["value"] for name, metric in found["metrics"].items()} == {
        "pass@1": 0.25,
        "pass@2": 0.5,
        "parse_rate": 0.5,
        "pass@1_any_format": 0.5,
        "pass@1/level_2": 0.5,
        "pass@2/level_2": 1.0,
    }
    kit.write_jsonl("p.jsonl", [{"outputs": ["1"]}])
    assert "1 lines for 2 data rows" in cli("eval", "expo", "--predictions", "p.jsonl", "--data", "a.jsonl", code=2).err


def test_text_from_a_file_cannot_drive_the_terminal(cli):
    kit.write_jsonl("a.jsonl", [{"question": "a", "answer": "[bold]\x1b[2J{1"}])
    err = cli("prepare", "expo", "--data", "a.jsonl", "--out", "b", "--set", "checker=math", code=2).err
    assert "[bold]" in err and "\x1b[2J" not in err
