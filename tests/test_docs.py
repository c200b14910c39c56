"""The manual's quick commands run, its links and tables are current, and its worked recipe trains."""

import json
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args, get_origin

import kit
import pytest
from grpo_recipes import recipes
from grpo_recipes.common.evaluation import solving
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.presets import presets, variants
from grpo_recipes.common.resolving.schema import fields
from grpo_recipes.common.scoring.tiny_model import tiny_folder

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPE_PAGES = sorted(ROOT.glob("recipes/*/README.md"))
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "data/README.md", *RECIPE_PAGES]
TABLES = runpy.run_path(str(ROOT / "scripts/settings_tables.py"))
SECTIONS = [
    *("Equations", "Quick start", "Your own data", "Variants", "Settings", "Metrics"),
    *("Departures from the paper", "Reproducing the paper", "The paper's figures"),
]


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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The headings as GitHub spells them in links."""
    headings = (re.sub(r"\]\([^)]*\)", "", heading) for heading in re.findall(r"(?m)^#+ (.*)", prose(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def exists(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)[^)]*\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not exists(*link)] == []


def test_the_tables_of_settings_are_current():
    pages = [page for page in TABLES["pages"]() if TABLES["TABLE"].search(page.read_text())]
    assert {ROOT / "docs/settings.md", *RECIPE_PAGES} <= set(pages)
    stale = [str(page) for page in pages if TABLES["regenerated"](page) != page.read_text()]
    assert stale == [], "run python scripts/settings_tables.py"


def test_a_stale_row_is_rewritten_with_the_recipes_default(tmp_path):
    page = tmp_path / "convrec/README.md"
    page.parent.mkdir()
    page.write_text(f"{TABLES['MARK']}\n| `clip_low` | `0.2` | Old. |\n| `sft.learning_rate` |\n\n| `other` |\n")
    text = TABLES["regenerated"](page)
    assert "| `clip_low` | `0.06` | The importance ratio" in text and "| `sft.learning_rate` | `5e-05` |" in text
    assert "Old." not in text and text.endswith("\n\n| `other` |\n")


@pytest.mark.parametrize("method", recipes.names())
def test_every_setting_is_described_with_its_choices(method):
    """`list METHOD` shows only the description, so that must name the values."""

    def choices(kind):
        return get_args(kind) if get_origin(kind) is Literal else [c for part in get_args(kind) for c in choices(part)]

    for name, info in fields(recipes.find(method).settings_type):
        assert info.description, name
        assert [choice for choice in choices(info.annotation) if choice not in info.description] == [], name


def test_list_prints_every_description_whole(cli):
    printed = " ".join(cli("list", "spine").out.split())
    assert "top_fraction = 0.2 The share" in printed
    for name, info in fields(recipes.find("spine").settings_type):
        assert " ".join(info.description.split()) in printed, name


@pytest.mark.parametrize("page", RECIPE_PAGES, ids=lambda page: page.parent.name)
def test_a_recipes_page_has_the_usual_sections_and_names_what_exists(page):
    method, text = page.parent.name, page.read_text()
    recipe = recipes.find(method)
    assert re.findall(r"(?m)^## (.*)", text) == SECTIONS
    functions = re.findall(r"(?m)`([\w.]+)` \|$", text.partition("## Quick start")[0])
    assert functions
    for name in functions:
        pkgutil.resolve_name(f"grpo_recipes.{'' if name.startswith('common.') else f'recipes.{method}.'}{name}")
    text += (page.parent / "presets/paper.yaml").read_text()
    assert set(",".join(re.findall(r"--variants? ([\w,-]*\w)", text)).split(",")) <= set(variants(Selection(recipe)))
    assert set(re.findall(r"--preset ([\w-]+)", text)) <= set(presets(recipe))
    assert set(re.findall(r"--set ([\w.]+)=", text)) <= set(dict(fields(recipe.settings_type)))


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
