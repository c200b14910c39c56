"""Files that commands write: never over an input, checked first, and continued after an interruption."""

import csv
import json
import os
import stat
from pathlib import Path

import contract
import kit
import pytest
from grpo_recipes.common.evaluation import solving
from grpo_recipes.common.evaluation.journal import Journal
from grpo_recipes.common.runs.outputs import OutputFile
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.expo import ExPO
from stand_in import said, serving


@pytest.mark.parametrize(
    "words",
    [
        "prepare expo --data set --out set/b.jsonl",
        "prepare expo --data set/*.jsonl --out set/b.jsonl",
        "prepare expo --data rows.jsonl --out linked.jsonl",
        "prepare expo --data rows.jsonl --config own.yaml --out own.yaml",
        "prepare convrec --data rows.jsonl --set catalog=films.csv --out films.csv",
        "prepare trimpi --data rows.jsonl --set policy=policy.md --out policy.md",
        "predict grpo --model m --data rows.jsonl --reward own.py:score --out own.py",
        "predict expo --model set --data rows.jsonl --out set/b.jsonl",
        "predict expo --model m --data rows.jsonl --out run/metrics.jsonl",
        "eval expo --predictions set/b.jsonl --data rows.jsonl --out set/b.jsonl",
        "train expo --config run/config.yaml --overwrite --out run",
    ],
)
def test_no_output_replaces_an_input(cli, words):
    for folder in ("set", "run"):
        Path(folder).mkdir()
    for name in ("rows.jsonl", "set/b.jsonl", "run/metrics.jsonl"):
        kit.write_jsonl(name, contract.ROWS)
    Path("linked.jsonl").hardlink_to("rows.jsonl")
    texts = {
        "own.yaml": "seed: 1",
        "films.csv": "title\nA",
        "policy.md": "Be brief.",
        "own.py": "",
        "run/run.json": json.dumps({"method": "expo", "status": "finished", "finished_stages": []}),
    }
    for name, text in (texts | {"run/config.yaml": "seed: 1"}).items():
        Path(name).write_text(text)
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    err = cli(*words.split(), code=2).err
    assert "would be lost" in err or "would delete" in err
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_out_is_checked_before_the_model_loads(cli, command):
    words = (command, "expo", "--model", "nobody/nothing", "--data", kit.write_jsonl("rows.jsonl", contract.ROWS))
    assert "Cannot write --out" in cli(*words, "--out", "rows.jsonl/a.jsonl", code=2).err
    assert "is a folder" in cli(*words, "--out", ".", code=2).err


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_an_interrupted_pass_goes_on_where_it_stopped(cli, models, monkeypatch, command):
    words = (command, "expo", *contract.small_flags(models()), "--set", "eval.temperature=1")
    solve, asked = ExPO.solve, []

    def stopping(self, problems, sampler):
        asked.append([problem.id for problem in problems])
        if len(asked) in (2, 4):
            raise KeyboardInterrupt
        return solve(self, problems, sampler)

    cli(*words, "--out", "whole.jsonl")
    monkeypatch.setattr(solving, "CHUNK", 3)
    monkeypatch.setattr(ExPO, "solve", stopping)
    assert "same command again" in cli(*words, "--out", "a.jsonl", "--set", "seed=1", code=130).err
    assert "Starting again" in cli(*words, "--out", "a.jsonl", code=130).err
    assert len(kit.read_jsonl("a.jsonl.partial")) == 3 and not Path("a.jsonl").exists()
    with Path("a.jsonl.partial").open("a") as file:
        file.write('{"id": "4", "outp')
    assert "after the 3 rows" in cli(*words, "--out", "a.jsonl", "--set", "sample_rows=2").err
    assert asked[4:] == [["4", "5", "6"], ["7"]]
    assert Path("a.jsonl").read_text() == Path("whole.jsonl").read_text() and not Path("a.jsonl.partial").exists()


def test_a_model_behind_a_server_is_scored_and_its_outputs_score_again(cli):
    data = ("--data", kit.write_jsonl("rows.jsonl", contract.ROWS[:4]))
    with serving() as server:
        server.reply = lambda body: said(r"\boxed{2}", "stop")
        served = ("--model", "big", "--base-url", server.url, "--api-key-env", "")
        found = json.loads(cli("eval", "grpo", *data, *served, "--out", "said.jsonl", "--json").out)
    assert (found["model"], found["metrics"]["accuracy"]["value"], len(server.requests)) == ("big", 0.25, 4)
    again = json.loads(cli("eval", "grpo", *data, "--predictions", "said.jsonl", "--json").out)
    assert again["metrics"] == found["metrics"]


def test_only_the_same_commands_unchanged_output_is_replaced(cli):
    rows = ("--data", kit.write_jsonl("rows.jsonl", contract.ROWS))
    saved = kit.write_jsonl("said.jsonl", [{"outputs": ["2"]}] * 7)
    prepare, score = ("prepare", "expo", *rows, "--out", "a.jsonl"), ("eval", "expo", *rows, "--predictions", saved)
    Path("a.jsonl").write_text("mine")
    assert "--overwrite" in cli(*prepare, code=2).err and Path("a.jsonl").read_text() == "mine"
    cli(*prepare, "--overwrite")
    cli(*prepare)
    assert "--overwrite" in cli(*score, "--out", "a.jsonl", code=2).err
    kit.write_jsonl("a.jsonl", kit.read_jsonl("a.jsonl")[1:])
    assert "--overwrite" in cli(*prepare, code=2).err
    assert "is the input" in cli(*prepare, "--out", "rows.jsonl", "--overwrite", code=2).err


def test_links_pipes_and_permissions_stay(cli):
    prepare = ("prepare", "expo", "--data", kit.write_jsonl("rows.jsonl", contract.ROWS), "--out")
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    cli(*prepare, "link")
    assert Path("link").is_symlink() and stat.S_IMODE(Path("private").stat().st_mode) == 0o600
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        cli(*prepare, "pipe")
        assert pipe.read() == Path("private").read_text() != "" and Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("source", "out"), [("d", "d/all.jsonl"), ("d@all", "d/new/a.csv"), ("d/*.jsonl", "d/b.jsonl")]
)
def test_no_output_is_read_back_as_data(cli, source, out):
    Path("d").mkdir()
    kit.write_jsonl("d/a.jsonl", contract.ROWS)
    assert "read back" in cli("prepare", "expo", "--data", source, "--out", out, code=2).err
    cli("prepare", "expo", "--data", "d/a*.jsonl", "--out", "d/b.jsonl")


def test_a_table_keeps_text_as_text(cli):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+49 30", "-5", 'a,"b"\nc']
    rows = [{"question": f"q{n}", "answer": 1, "=note": text} for n, text in enumerate(texts)]
    with serving() as server:
        server.reply = lambda body: said(r"\boxed{2}", "stop")
        served = ("--model", "big", "--base-url", server.url, "--api-key-env", "")
        cli("predict", "grpo", "--data", kit.write_jsonl("rows.jsonl", rows), *served, "--out", "p.csv")
    with Path("p.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["'=note"] for line in lines] == [*(f"'{text}" for text in texts[:4]), *texts[4:]]
    assert (lines[0]["answer"], json.loads(lines[0]["outputs"])) == ("2", [r"\boxed{2}"])

    prepare = ("prepare", "expo", "--data", "rows.jsonl", "--out")
    kit.write_jsonl("rows.jsonl", contract.ROWS)
    cli(*prepare, "rows.tsv")
    assert Path("rows.tsv").read_text().count("\t") > 7
    assert ".jsonl" in cli(*prepare, "rows.xlsx", code=2).err
    kit.write_jsonl("rows.jsonl", [{"question": "=x, so what is x?", "answer": "-x+1"}])
    assert "would not read back" in cli(*prepare, "rows.tsv", code=2).err


def test_one_command_at_a_time_works_towards_a_file(cli):
    words = ("predict", "expo", "--model", "m", "--data", kit.write_jsonl("rows.jsonl", contract.ROWS), "--out", "a")
    with OutputFile(Path("a"), "predict").locked():
        assert "Another command" in cli(*words, code=2).err
    assert [file.name for file in Path().iterdir()] == ["rows.jsonl"]


def test_a_journal_gives_no_row_another_rows_answer(tmp_path):
    journal = Journal(tmp_path / "a", "key")
    for ids in (["1", "2"], ["1", "2"], ["3", "4"]):
        journal.add(ids, [{"outputs": [name]} for name in ids], 2)
    assert journal.resume(list("123456")) == ([{"outputs": ["1"]}, {"outputs": ["2"]}], 2)
    journal.path.write_text("my notes")
    with pytest.raises(UserError, match="not ours"):
        journal.resume(["1"])


def test_a_mended_reward_pays_for_no_reply_twice(cli):
    Path("own.py").write_text("def score(completions):\n    return [1 / ('re: ' not in c) for c in completions]\n")
    words = ("eval", "grpo", "--data", kit.write_jsonl("rows.jsonl", contract.ROWS), "--reward", "own.py:score")
    with serving() as server:
        words += ("--model", "big", "--base-url", server.url, "--api-key-env", "")
        cli(*words, code=1)
        Path("own.py").write_text("def score(completions):\n    return [1] * len(completions)\n")
        cli(*words)
    assert len(server.requests) == 7
