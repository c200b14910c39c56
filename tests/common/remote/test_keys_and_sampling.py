"""Where a key goes, and what a score says of how its replies were drawn. Every server is on loopback."""

import itertools
import json
from pathlib import Path

import kit
import pytest
import stand_in
import yaml
from grpo_recipes.common.resolving import upgrades
from grpo_recipes.common.samples import user
from grpo_recipes.common.settings import teacher
from grpo_recipes.common.teacher import TeacherSettings, ask
from stand_in import KEY, failed, said, serving


@pytest.fixture
def server(monkeypatch, tmp_path):
    pytest.importorskip("openai")
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with serving() as server:
        yield server


@pytest.fixture
def score(server, cli):
    data = kit.write_jsonl("a.jsonl", [{"question": f"Row {name}", "answer": 1} for name in "ab"])
    words = ("eval", "grpo", "--data", data, "--model", "big", "--base-url", server.url, "--json")
    return lambda *more, code=0: cli(*words, *more, code=code)


def test_no_server_gets_openai_s_key_unasked(server, score, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "made-up-organisation")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: made-up\nauthorization: Bearer made-up")
    headers, post = [], stand_in.Handler.do_POST
    monkeypatch.setattr(stand_in.Handler, "do_POST", lambda self: headers.append(str(self.headers)) or post(self))
    Path("rubric.md").write_text("Be brief.")
    score("--reward", "rubric:rubric.md", *kit.sets(judge__model="judge", judge__base_url=server.url))
    ask([[user("a")]], TeacherSettings(model="teacher", base_url=server.url))
    assert {request["model"] for request in server.requests} == {"big", "judge", "teacher"}
    assert server.keys == {"Bearer none"} and "made-up" not in "".join(headers)
    server.reply = lambda body: failed(401)
    assert "goes only to OpenAI or to OPENAI_BASE_URL" in score(code=2).err


def test_the_key_goes_to_the_address_that_stands_for_openai(server, score, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/")
    score()
    ask([[user("a")]], TeacherSettings(model="teacher", base_url=server.url))
    assert server.keys == {f"Bearer {KEY}"}


def test_only_openai_s_own_address_counts_as_it(monkeypatch):
    """Only the addresses' text is read."""
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for url in ("https://api.openai.com/v1", "https://eu.api.openai.com:443/v1"):
        assert teacher.key_variable(url, "auto") == "OPENAI_API_KEY"
    for url in ("http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://a.example/.api.openai.com"):
        assert teacher.key_variable(url, "auto") is None


def test_a_stored_default_is_not_the_user_s_naming_of_the_key():
    stored = {"method": "convrec", "teacher": {"api_key_env": "OPENAI_API_KEY"}, "judge": {"api_key_env": "MINE"}}
    old, new = (upgrades.config(stored | {"format_version": version}, "config.yaml") for version in (2, 3))
    assert (old["teacher"]["api_key_env"], old["judge"]["api_key_env"]) == ("auto", "MINE")
    assert new["teacher"] == stored["teacher"]


def test_a_copied_run_cannot_name_the_key_for_the_user(server, cli):
    Path("theirs").mkdir()
    Path("theirs/run.json").write_text(json.dumps({"method": "grpo", "status": "finished", "finished_stages": []}))
    judge = {"model": "m", "base_url": server.url, "api_key_env": "OPENAI_API_KEY"}
    Path("theirs/config.yaml").write_text(yaml.safe_dump({"preset": "tiny", "judge": judge}))
    refused = cli("eval", "grpo", "--run", "theirs", *kit.sets(judge__base_url=server.url), code=2)
    assert "judge.api_key_env=OPENAI_API_KEY" in refused.err


def test_a_server_that_rejects_the_temperature_is_scored_as_one_that_samples(server, score, cli):
    answers = itertools.cycle("12")
    server.reply = lambda body: (
        failed(400, param="temperature") if "temperature" in body else said(f"\\boxed{{{next(answers)}}}", "stop")
    )
    options = kit.sets(eval__samples=4, sample_rows=1)
    Path("r.py").write_text("def own(completions, **_):\n    raise KeyError\n")
    score(*options, "--out", "o.jsonl", "--reward", "r.py:own", "--reward", "checker", code=1)
    paid = len(server.requests)
    found = json.loads(score(*options, "--out", "o.jsonl").out)
    assert (found["settings"]["eval"]["temperature"], found["ignored_by_server"]) == (None, ["temperature"])
    assert len(server.requests) == paid == 1 + 2 * 4
    assert all(len(set(line["outputs"])) == 2 for line in kit.read_jsonl("o.jsonl"))
    again = cli("eval", "grpo", "--data", "a.jsonl", "--predictions", "o.jsonl", "--json")
    assert json.loads(again.out)["ignored_by_server"] == ["temperature"]


def test_only_a_rejected_parameter_that_mattered_is_named(server, score):
    server.reply = lambda body: failed(400, param="top_p") if "top_p" in body else said("1", "stop")
    assert "ignored_by_server" not in json.loads(score().out)
    found = json.loads(score(*kit.sets(eval__top_p=0.5, eval__temperature=1)).out)
    assert (found["settings"]["eval"]["top_p"], found["settings"]["eval"]["temperature"]) == (None, 1)
