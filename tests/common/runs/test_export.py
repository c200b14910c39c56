"""What leaves a run folder: its card, its adapter's base, and nothing that is broken."""

import json
import re
import shutil
from pathlib import Path

import kit
import pytest
import torch
import yaml
from grpo_recipes.common.training.update import Updater
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

PROMPT = "Sort it | ``` <b>\n```\nLabels: {labels}\n{question}"
SMALL = kit.sets(problems=2, group_size=4, max_new_tokens=6, learning_rate=0.02, lora_rank=2, kl_weight=0.1)


def change(file, value):
    held = {name: tensor.clone() for name, tensor in load_file(file).items()}
    next(tensor for name, tensor in held.items() if "up_proj" in name)[0, 0] = value
    save_file(held, file, {"format": "pt"})


def said(result):
    return " ".join(result.err.split())


@pytest.fixture
def train(cli, models):
    shutil.copytree(models(), "start")
    kit.write_jsonl("rows.jsonl", [{"question": f"secret {n}", "answer": "ab"[n % 2]} for n in range(12)])
    Path("c.yaml").write_text(yaml.safe_dump({"prompt": PROMPT, "checker": "choice", "reward": "r.py:length"}))
    Path("r.py").write_text("def length(completions, **_):\n    return [len(str(reply)) for reply in completions]\n")
    return ("train", "grpo", "--config", "c.yaml", "--model", "start", "--data", "rows.jsonl", "--steps", 2, *SMALL)


def reply_of(cli, *model):
    kit.write_jsonl("asked.jsonl", [{"question": "The sum"}])
    Path("told.jsonl").unlink(missing_ok=True)
    cli("predict", "grpo", *model, "--data", "asked.jsonl", "--out", "told.jsonl")
    (row,) = kit.read_jsonl("told.jsonl")
    return row["outputs"][0]


def snippets_reply(folder, monkeypatch):
    (code,) = re.findall(r"^(`{3,})python\n(.*?)\n\1$", Path(folder, "README.md").read_text(), re.M | re.S)
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code[1], names := {})
    return names["ask"]({"question": "The sum"})


def test_the_card_tells_of_the_run_and_its_snippet_answers_as_predict_does(cli, train, monkeypatch, tmp_path):
    cli(*train, "--out", "run")
    cli("export", "run", "--out", "merged")
    cli("export", "run", "--out", "adapter", "--adapter")
    reply = reply_of(cli, "--run", "run")
    assert reply and snippets_reply("merged", monkeypatch) == snippets_reply("adapter", monkeypatch) == reply
    card, after = Path("merged/README.md").read_text(), json.loads(Path("run/evals/after.json").read_text())
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "Base: `start`" in card and "`rows.jsonl`" in card and "`r.py:length`" in card
    assert f"````text\n{PROMPT.replace('{labels}', 'a, b')}\n````" in card
    assert f"On {after['n']} test rows" in card and f"| `{after['headline']}` |" in card
    assert "secret" not in card and str(tmp_path) not in card

    change("start/model.safetensors", 1.0)
    refusal = cli("eval", "grpo", "--config", "c.yaml", "--model", "adapter", "--data", "rows.jsonl", code=2)
    assert "other weights" in said(refusal) and "changed: model.safetensors" in said(refusal)


def test_an_adapter_moves_with_its_base_and_is_refused_on_another(cli, train, monkeypatch):
    cli(*train, "--out", "first")
    cli(*train, "--model", "first", "--out", "run")
    cli("export", "run", "--out", "adapter", "--adapter")
    reply, settings = reply_of(cli, "--run", "run"), shutil.copy("run/config.yaml", "kept.yaml")
    shutil.move("adapter", "moved")
    for folder in ("first", "run", "start"):
        shutil.rmtree(folder)
    assert reply_of(cli, "--config", settings, "--model", "moved") == snippets_reply("moved", monkeypatch) == reply
    change("moved/base/model.safetensors", 1.0)
    assert "other weights" in said(cli(*train, "--model", "moved", "--dry-run", code=2))


def test_a_base_from_the_hub_is_named_with_its_revision(cli, train, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, first, second = tmp_path / "models--some--base", "a" * 40, "b" * 40
    for commit in (first, second):
        shutil.copytree("start", repository / "snapshots" / commit)
    change(repository / "snapshots" / second / "model.safetensors", 1e4)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first)
    cli(*train, "--model", "some/base", "--out", "run")
    reply = reply_of(cli, "--run", "run")
    (repository / "refs" / "main").write_text(second)
    cli("export", "run", "--out", "adapter", "--adapter")
    assert reply_of(cli, "--run", "run") == snippets_reply("adapter", monkeypatch) == reply
    card = Path("adapter/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "some/base" and f"at `{first}`" in card
    cli("train", "grpo", "--out", "run", "--resume", "--steps", 3)
    assert json.loads(Path("run/model/adapter_config.json").read_text())["revision"] == first


def test_a_run_with_tools_leaves_with_the_format_that_it_learned(cli, train):
    Path("t.py").write_text('def double(n: int) -> int:\n    """Doubles.\n\n    Args:\n        n: A number.\n    """\n')
    cli(*train, "--steps", 1, "--set", "tools=t.py:double", "--out", "run")
    for kind in ((), ("--adapter",)):
        cli("export", "run", "--out", out := f"out{len(kind)}", *kind)
        schema = {"type": "function", "function": {"name": "double"}}
        shown = AutoTokenizer.from_pretrained(out).apply_chat_template(
            [{"role": "user", "content": "a"}], tools=[schema], tokenize=False
        )
        card = Path(out, "README.md").read_text()
        assert "double" in shown and "Tools: `t.py:double`" in card and "hermes" in card


def test_nothing_that_is_not_finite_is_exported_or_resumed_from(cli, train):
    cli(*train, "--out", "run")
    change("run/model/adapter_model.safetensors", 1e9)
    for kind in ((), ("--adapter",)):
        assert "--dtype float32" in said(cli("export", "run", "--out", "half", "--dtype", "float16", *kind, code=2))
    change("run/model/adapter_model.safetensors", float("nan"))
    for command in (("export", "run", "--out", "half"), (*train, "--out", "run", "--resume", "--steps", 3)):
        assert "not finite, in" in said(cli(*command, code=2))
    assert not list(Path().glob("*half*"))


def test_a_step_that_overflows_a_weight_is_not_saved(cli, train, monkeypatch):
    backward = Updater.backward

    def overflowing(updater, *given):
        result = backward(updater, *given)
        updater.policies.parameters("default")[0].data[0, 0] = torch.inf
        return result

    monkeypatch.setattr(Updater, "backward", overflowing)
    assert "Step 1 left weights that are not finite" in said(cli(*train, "--steps", 1, "--out", "run", code=1))
    assert not list(Path("run").rglob("adapter_model.safetensors"))
