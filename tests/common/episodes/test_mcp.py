"""Tools from a real MCP server, over stdio and over HTTP on loopback."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import contract
import grpo_recipes
import kit
import psutil
import pytest
import stand_in
import yaml
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.episodes import mcp_client
from grpo_recipes.common.system.errors import UserError
from playing import call, in_turn, recipe_with, roll

pytest.importorskip("mcp")
SCRIPT = Path(kit.__file__).with_name("mcp_server.py")
STDIO = "mcp:" + shlex.join([sys.executable, str(SCRIPT)])


@pytest.fixture(scope="module", autouse=True)
def _closed_at_the_end():
    with mcp_client.closing_servers():
        yield


@contextmanager
def on_loopback(transport="http"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, SCRIPT, transport, str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"mcp:http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}", process
        finally:
            process.kill()


def results(sample):
    return [message["content"] for message in sample.info["messages"] if message["role"] == "tool"]


def each_calls(spec, calls, **settings):
    """One group for each call, all at once. Returns each group's first sample."""
    problems = [Question(id=str(n), question=f"Row {n}.", answer="5") for n in range(len(calls))]

    def reply(prompt, policy):
        return r"\boxed{5}" if "<tool_response>" in prompt else calls[int(prompt.split("Row ")[1].split(".")[0])]

    return [group.samples[0] for group in roll(recipe_with(tools=[spec], **settings), reply, problems)[0]]


def check_calls(spec):
    replies = [call(a=2, b=3), call("store", crate={"title": "Pears", "shelf": "upper"}), call("photograph")]
    replies += [call("misbehave", how="raise"), call(a="two", b=3), r"\boxed{5}"]
    (group,), logged, _ = roll(recipe_with(tools=[spec], group_size=8), in_turn(*replies))
    for sample in group.samples:
        assert results(sample)[:3] == ["5", "Pears\nUPPER", "The yard.\n[An image is left out.]"]
        assert all(text.startswith("{'error': ") for text in results(sample)[3:]) and sample.reward == 1
    assert (logged["tool/add/calls"], logged["tool/add/failures"], logged["tool/misbehave/failures"]) == (2, 1, 1)
    schemas = [json.loads(tool)["function"] for tool in sample.source.calls[0].conversation[0].tools]
    assert schemas[0]["description"] == "Adds two numbers."
    assert schemas[1]["parameters"]["properties"]["crate"]["properties"] == {
        "title": {"type": "string"},
        "shelf": {"enum": ["upper", "lower"], "type": "string"},
    }


def test_many_episodes_call_a_server_over_stdio():
    check_calls(STDIO)


def test_only_a_call_s_own_time_counts_against_it():
    queued = [call("misbehave", how="block", seconds=0.2)] * 4
    found = each_calls(STDIO, [*queued, call("misbehave", how="wait")], tool_seconds=0.8)
    assert [results(sample) for sample in found] == [["Done."]] * 4 + [["{'error': 'No result within 0.8 seconds.'}"]]


@pytest.mark.parametrize("how", ["block", "exit"])
def test_a_server_that_hangs_or_dies_is_replaced_and_only_the_culprit_fails(how, monkeypatch):
    monkeypatch.setattr(mcp_client, "PROBE_SECONDS", 0.5)
    tools = {tool.__name__: tool for tool in mcp_client.load_mcp_tools(STDIO, 1)}
    before = int(tools["variable"](key="pid")[0]["text"])
    culprit = mcp_client.in_thread(lambda: tools["misbehave"](how=how))
    time.sleep(0.1)
    others = [mcp_client.in_thread(lambda n=n: tools["add"](a=n, b=1)) for n in range(4)]
    assert [other.result()[0]["text"] for other in others] == ["1", "2", "3", "4"]
    with pytest.raises(TimeoutError if how == "block" else grpo_recipes.Unscorable, match=r"within 1|Out of crates"):
        culprit.result()
    assert not psutil.pid_exists(before)


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_server_on_loopback_and_its_loss(transport):
    with on_loopback(transport) as (spec, process):
        check_calls(spec)
        recipe = recipe_with(tools=[spec])
        process.kill()
        process.wait()
        with pytest.raises(grpo_recipes.RunError, match=r"(?s)2 of 2 episodes failed.*Start it"):
            roll(recipe, in_turn(call(a=2, b=3)))


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("no-such-program", "No such file"),
        ("sh -c 'echo Missing a module. >&2'", r"(?s)did not start.*Missing a module"),
        ("sh -c 'cat > /dev/null'", "no answer within 0.5"),
        ("TOKEN=$NOT_SET_HERE cat", "NOT_SET_HERE, which is not set"),
        ("'open", "write it as"),
        ("http://me:word@127.0.0.1/mcp", "holds a password"),
        ("", "write it as"),
    ],
)
def test_a_server_that_never_starts_is_refused(command, told, monkeypatch):
    monkeypatch.setattr(mcp_client, "START_SECONDS", 0.5)
    with pytest.raises(UserError, match=told):
        recipe_with(tools=[f"mcp:{command}"], tool_seconds=0.5)


def test_a_missing_sdk_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    checkout = Path(grpo_recipes.__file__).resolve().parent
    with pytest.raises(UserError) as error:
        recipe_with(tools=["mcp:any"])
    assert f"{checkout}[mcp]" in str(error.value) and "pip install" in str(error.value)


def test_a_server_gets_only_the_variables_that_its_command_names(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", stand_in.KEY)
    monkeypatch.setenv("YARD_KEY", "yard-secret")
    spec = STDIO.replace("mcp:", "mcp:TOKEN=$YARD_KEY ", 1)
    found = each_calls(spec, [call("variable", key=name) for name in ("OPENAI_API_KEY", "YARD_KEY", "TOKEN")])
    assert [results(sample) for sample in found] == [["unset"], ["unset"], ["yard-secret"]]
    assert "yard-secret" not in str(recipe_with(tools=[spec]).settings.model_dump())


def test_a_url_gets_only_the_headers_that_it_names(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", stand_in.KEY)
    monkeypatch.setenv("YARD_KEY", "yard-secret")
    monkeypatch.setattr(mcp_client, "START_SECONDS", 2)
    with stand_in.serving() as server:
        server.reply = lambda body: stand_in.failed(401)
        for header in ("", 'Authorization="Bearer $YARD_KEY"'):
            with pytest.raises(UserError, match="did not start"):
                recipe_with(tools=[f"mcp:{server.url} {header}"], tool_seconds=1)
    assert server.keys == {None, "Bearer yard-secret"}


def test_an_evaluation_calls_the_server_and_ends_it(monkeypatch):
    monkeypatch.setattr(mcp_client, "_commands_running", [])
    asked = {"id": "c", "type": "function", "function": {"name": "variable", "arguments": '{"key": "pid"}'}}
    with stand_in.serving() as model:
        model.script = [stand_in.said(None, "tool_calls", tool_calls=[asked]), stand_in.said(r"\boxed{5}", "stop")]
        rows = [{"question": "Add 2 and 3.", "answer": "5"}]
        result = grpo_recipes.evaluate("grpo", data=rows, model="m", base_url=model.url, api_key_env="", tools=STDIO)
    assert result["metrics"]["accuracy"]["value"] == 1
    assert not psutil.pid_exists(int(model.requests[1]["messages"][-1]["content"]))


def test_a_run_resumes_and_a_stranger_s_command_is_not_run(cli, models, monkeypatch, tmp_path):
    shutil.copy(SCRIPT, "server.py")
    spec, rows = f"mcp:{shlex.quote(sys.executable)} server.py", kit.write_jsonl("rows.jsonl", contract.ROWS)
    small = kit.sets(problems=1, group_size=2, max_new_tokens=4, turns=2, eval__limit=1)
    train = ("train", "grpo", "--preset", "tiny", "--model", models(), "--data", rows, "--out", "run", *small)
    cli(*train, "--tools", spec, "--steps", 1)
    config = Path("run/config.yaml")
    assert str(tmp_path / "server.py") in config.read_text()
    resume = ("train", "grpo", "--out", "run", "--resume", "--steps", 2)
    assert "tools" in cli(*resume, "--tools", spec.replace("mcp:", "mcp:A=b "), code=2).err
    cli(*resume)
    assert len(contract.history("run")) == 2

    evaluate = ("eval", "grpo", "--run", "run")
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path / "another machine"))
    words = shlex.split(cli(*evaluate, code=2).err.partition("ask once: add")[2])
    cli(*evaluate, *words)
    cli(*evaluate)
    approved = config.read_text()
    for other in ("mcp:touch ran", "mcp:touch ran gone.py:name", "mcp:http://127.0.0.1:1/mcp", f"mcp:A=b {spec[4:]}"):
        config.write_text(yaml.safe_dump(yaml.safe_load(approved) | {"tools": [other]}))
        assert "have not asked for" in cli(*evaluate, code=2).err and not Path("ran").exists()
