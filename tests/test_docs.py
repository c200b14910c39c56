"""The manual's quick commands run, its links lead somewhere, and its worked recipe trains."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import kit
import pytest
from grpo_recipes import recipes
from grpo_recipes.common.evaluation import solving
from grpo_recipes.common.scoring.tiny_model import tiny_folder

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "data/README.md", *sorted(ROOT.glob("recipes/*/README.md"))]


def quick_commands(page):
    """Each line after `$ ` in `console` blocks, with the lines shown under it. Slow commands stand in `bash` blocks."""
    blocks = re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL)
    return [entry.splitlines() for block in blocks for entry in re.split(r"(?m)^\$ ", block)[1:]]


def shows(lines, printed):
    """Whether the shown text is in the output, in order, apart from spacing and table rules. `…` skips ahead."""

    def plain(text):
        return " ".join(re.sub(r"[─-╿]", " ", text).split())

    pieces = [plain(piece) for line in lines for piece in line.split("…")]
    return re.search(".*?".join(map(re.escape, filter(None, pieces))), plain(printed))


def test_a_page_that_shows_other_output_is_caught():
    assert shows(["a  b", "…", "│ c … 3"], "a b\nx\nc 2 3")
    assert not shows(["c", "a b"], "a b c") and not shows(["a 2"], "a 3")


@pytest.mark.parametrize("page", list(filter(quick_commands, MANUAL)), ids=lambda page: page.name)
def test_quick_commands_print_what_the_page_shows(cli, monkeypatch, request, page):
    monkeypatch.setattr(solving, "tiny_folder", lambda spec: tiny_folder(replace(spec, steps=2)))
    for name, text in re.findall(r"Save this as `(\S+)`[^`]*```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(text)
    for command, *shown in quick_commands(page):
        if command.endswith(" &"):
            server = subprocess.Popen(f"exec {Path(sys.executable).parent}/{command[:-2]}", shell=True)
            request.addfinalizer(server.wait)
            request.addfinalizer(server.terminate)
        elif command.startswith("grpo-recipes "):
            result = cli(*shlex.split(command)[1:])
            assert shown, f"show what `{command}` prints"
            assert shows(shown, result.err + result.out), result.err + result.out
        else:
            done = subprocess.run(command, shell=True, check=True, capture_output=True, text=True, timeout=120)
            assert shows(shown, done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(
        r"\]\((?!https?:)([^)#\s]+)[^)]*\)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_worked_recipe_trains(cli, models, tmp_path, monkeypatch):
    page = (ROOT / "docs/adding-a-recipe.md").read_text()
    files = dict(re.findall(r"`(recipes/shy/\S+)`\n\n```\w+\n(.*?)```", page, re.DOTALL))
    assert len(files) == 3 and sum(text.count("\n") for text in files.values()) < 100
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(recipes, "__path__", [*recipes.__path__, str(tmp_path / "recipes")])
    data = kit.write_jsonl("a.jsonl", [{"question": f"Say {n}.", "answer": n % 10} for n in range(20)])
    flags = ("--model", models(), "--data", data, "--steps", 2, "--seeds", 1, "--set", "group_size=16")
    cli("compare", "shy", *flags, "--out", "c")
    assert list(json.loads(Path("c/compare.json").read_text())["variants"]) == ["shy", "grpo"]
    assert any(record["grad_norm"] > 0 for record in kit.read_jsonl("c/shy/seed-0/metrics.jsonl"))
