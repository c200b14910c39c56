"""Comparisons and the HTML report."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.metrics import quantity
from grpo_recipes.common.runs.compare.summary import paired_difference
from grpo_recipes.common.runs.compare.tables import TextTable, comparison_tables, markdown
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.runs.report.display import evaluations, interval
from grpo_recipes.common.runs.report.page import spans
from grpo_recipes.common.runs.report.rows import changed_rows

HOSTILE = '</pre><script>document.title="ran"</script><img src=x onerror=alert(1)>"><b id=injected>'
EPISODE = [
    {"role": "user", "content": HOSTILE},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": HOSTILE, "arguments": {"x": "<i>"}}}]},
    {"role": "tool", "name": HOSTILE, "content": HOSTILE},
    {"role": HOSTILE, "content": "Done.", "reward": 0.625},
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(cli, models):
    data = kit.write_jsonl("a.jsonl", [{"id": HOSTILE, "question": f"{n} {HOSTILE}", "answer": n} for n in range(5)])
    cli("train", "expo", "--config", kit.small_config("expo")[0], "--model", models(), "--data", data, "--out", "run")
    return Path("run").resolve()


def test_chromium_shows_the_report_and_model_text_stays_text(cli, run, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    saved = run / "rollouts/step-000002.jsonl"
    groups = kit.read_jsonl(saved)
    sample = groups[0]["samples"][0]
    sample["tokens"][0] = sample["label"] = HOSTILE
    sample["info"], sample["advantages"][0] = {HOSTILE: HOSTILE}, 1.5
    sample["values"] = {HOSTILE: [1] * len(sample["advantages"])}
    groups[0]["samples"][1]["info"] = {"messages": EPISODE}
    kit.write_jsonl(saved, groups)
    for name, score in (("before", 0), ("after", 1)):
        lines = kit.read_jsonl(file := run / f"evals/{name}.jsonl")
        kit.write_jsonl(file, [line | {"score": score, "messages": [EPISODE]} for line in lines])
    after = json.loads((run / "evals/after.json").read_text())
    (run / "evals/after.json").write_text(json.dumps(after | {"confusion": {HOSTILE: {HOSTILE: 1}}}))
    cli("report", run)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'browser'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    address = (run / "report.html").as_uri()
    page = Page(
        subprocess.run([browser, *flags, "--dump-dom", address], capture_output=True, text=True, timeout=120).stdout
    )
    names = {tag for tag, _ in page.tags}
    assert "polyline" in names and not names & {"script", "img", "link", "iframe"}
    assert not any("id" in attributes for _, attributes in page.tags)
    assert any(attributes.get("class") == "up marked" for _, attributes in page.tags)
    for words in (HOSTILE, "pass@1", "rl: rollout", "sampled under context 2, trained under context 1"):
        assert words in page.text
    assert page.text.count(f'→ {HOSTILE}({{"x": "<i>"}})') == 3 and page.text.count("reward: 0.625") == 3


def test_the_report_shows_rows_before_and_after_and_the_warm_start_apart(cli, run):
    rows = [{"id": str(n), "question": f"Q{n}?"} for n in range(5)]
    kit.write_jsonl(run / "evals/rows.jsonl", rows)
    for name, scores in (("before", [0, 0, 1, 0, 1]), ("after", [1, 1, 0, 0, 1])):
        lines = [{"id": str(n), "outputs": [f"{name}-{n}"], "score": score} for n, score in enumerate(scores)]
        kit.write_jsonl(run / f"evals/{name}.jsonl", lines)
    found = [(kind.title, [item["row"]["id"] for item in kind.shown]) for kind in changed_rows(RunFolder(run), 10**6)]
    assert found == [("Mended", ["0", "1"]), ("Broke", ["2"]), ("Still wrong", ["3"])]

    shutil.copy(run / "evals/before.json", run / "evals/base.json")
    calls = {"episode/calls": 2, "tool/add/calls": 2, "tool/add/failures": 0.5}
    kit.write_jsonl(run / "metrics.jsonl", [line | calls for line in kit.read_jsonl(run / "metrics.jsonl")])
    cli("report", run)
    text = " ".join(Page((run / "report.html").read_text()).text.split())
    assert text.index("Broke: 1") < text.index("Q2?") < text.index("before-2") < text.index("after-2")
    assert "Q4?" not in text.partition("What the optimiser saw")[0] and "add2 → 20.5 → 0.5" in text
    assert "base modelwarm startafter RL" in text
    assert list(evaluations(RunFolder(run))) == ["base model", "warm start", "after RL"]


def test_a_10000_step_run_stays_under_10_mb(cli, run):
    record, group = kit.read_jsonl(run / "metrics.jsonl")[0], kit.read_jsonl(run / "rollouts/step-000001.jsonl")[0]
    kit.write_jsonl(run / "metrics.jsonl", [record | {"step": n, "reward": n % 7} for n in range(1, 10_001)])
    long = {"tokens": ["word "] * 1000, "generated": [1] * 1000, "advantages": [n / 999 for n in range(1000)]}
    group["samples"] = [group["samples"][0] | long] * 4
    kit.write_jsonl(saved := run / "rollouts/step-000001.jsonl", [group] * 4)
    for step in range(10, 10_001, 10):
        os.link(saved, run / f"rollouts/step-{step:06d}.jsonl")
    cli("report", run)
    page = (run / "report.html").read_text()
    assert 1e6 < len(page.encode()) < 10e6
    assert all(words in page for words in ("step 10000", "Step 1<", "Step 10000<", "more groups are in"))


def test_spans_show_masks_segments_and_inserted_text():
    sample = {
        "tokens": list("abcde"),
        "generated": [1, 1, 0, 1, 1],
        "advantages": [1, 1, -1, 0],
        "segments": [0, 0, 1, 1],
        "values": {"selected": [0, 0, 1, 0]},
    }
    assert [(span.text, span.kind, span.marked, span.first) for span in spans(sample)] == [
        ("ab", "up", False, True),
        ("c", "inserted", False, False),
        ("d", "down", True, True),
        ("e", "none", False, False),
    ]


def test_paired_differences_by_hand():
    clear = paired_difference([0.6, 0.8, 0.7], [0.3, 0.4, 0.2], [])
    assert (clear["mean"], clear["low"]) == pytest.approx((0.4, 0.4 - 4.3027 * 0.1 / 3**0.5), abs=1e-4)
    assert clear["verdict"] == "better"
    assert paired_difference([0.3, 0.4, 0.2], [0.6, 0.8, 0.7], [])["verdict"] == "worse"
    assert paired_difference([0.6, 0.4, 0.7], [0.5, 0.5, 0.5], [])["verdict"] == "no clear difference"
    assert paired_difference([0.9], [0.1], [1, 0.6])["verdict"] == "no clear difference"
    # Every seed agrees, but on one problem in ten: another draw of problems could differ.
    assert paired_difference([0.6] * 3, [0.5] * 3, [1] + [0] * 9)["verdict"] == "no clear difference"


def test_compare_trains_pairs_of_runs_once(cli, models):
    command = ("compare", "expo", "--config", kit.small_config("expo")[0], "--model", models(), "--out", "c")
    command += ("--variants", "expo,grpo")
    with contract.killed_at("rl", 2):
        cli(*command, "--seeds", 1)
    cli("report", "c")
    assert "not finished" in Path("c/report.html").read_text()
    cli(*command, "--seeds", 1)
    first = Path("c/grpo/seed-0/metrics.jsonl").read_text()
    result = cli(*command, "--seeds", 2)
    assert result.err.count("already finished") == 2 and "no clear difference" in result.out
    assert Path("c/grpo/seed-0/metrics.jsonl").read_text() == first
    summary = json.loads(Path("c/compare.json").read_text())
    assert (list(summary["variants"]), summary["seeds"]) == (["expo", "grpo"], [0, 1])
    assert summary["variants"]["expo"]["tokens_sampled"] > summary["variants"]["grpo"]["tokens_sampled"] > 0
    for name in ("evals/before.jsonl", "evals/rows.jsonl"):
        assert Path("c/expo/seed-1", name).read_text() == Path("c/grpo/seed-1", name).read_text()
    drawn = [
        {g["problem"] for g in kit.read_jsonl(f"c/{v}/seed-1/rollouts/step-000002.jsonl")} for v in ("expo", "grpo")
    ]
    assert drawn[0] == drawn[1]
    assert "no clear difference" in Path("c/compare.md").read_text()
    assert "expo − grpo" in Path("c/report.html").read_text()
    assert "steps (2 → 3)" in cli(*command, "--steps", 3, code=2).err

    summary["published"] = {"about": "x", "variants": {"expo": {"pass@1": 54.3}, "other": {"pass@1": 1}}}
    assert comparison_tables(summary)[-1].rows == [
        ["expo", "pass@1", "0.0 ± 0.0", "54.3"],
        ["other", "pass@1", "–", "1"],
    ]


def test_markdown_cells_stay_text():
    assert r"| \<b\>\|[a\](x) |" in markdown([TextTable("", ["name"], [["<b>|[a](x)"]])])


@pytest.mark.parametrize(("rewards", "shown"), [([2.5], "2.5"), ([2, 3], "2.5 [1.52, 3.48]")])
def test_one_row_s_reward_is_shown_without_an_interval(rewards, shown):
    assert interval("reward", {"metrics": {"reward": quantity(rewards).as_dict()}, "amounts": ["reward"]}) == shown
