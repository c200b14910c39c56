"""User code that hangs, spins, blocks the event loop or holds the interpreter."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent import futures

import openai
import pytest
from grpo_recipes import TextEnvironment
from grpo_recipes.common.system.errors import RunError
from playing import call, in_turn, recipe_with, roll

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def results_of(group):
    return [[m["content"] for m in sample.info["messages"] if m["role"] == "tool"] for sample in group.samples]


def ends_soon(event):
    return event.wait(5)


@pytest.mark.parametrize("where", ["__init__", "reset", "close"])
def test_an_environment_that_hangs_stops_the_run_by_name(where):
    members = {"step": lambda self, reply: ("", 1.0, True), where: lambda self: time.sleep(20)}
    stuck = type("Stuck", (TextEnvironment,), members)
    name = "Making the environment" if where == "__init__" else f"Stuck.{where}"
    with pytest.raises(RunError, match=f"{name} timed out.*tool_seconds"):
        roll(recipe_with(env=stuck, tool_seconds=0.2), in_turn("a"))


@pytest.mark.parametrize("opened", ["once", "for any thread", "for each call"])
def test_a_runaway_query_is_interrupted_and_the_next_one_runs(opened):
    database, ended = sqlite3.connect(":memory:", check_same_thread=opened == "once"), threading.Event()

    def sql(query: str):
        try:
            return (sqlite3.connect(":memory:") if opened == "for each call" else database).execute(query).fetchall()
        finally:
            if query == ENDLESS:
                ended.set()

    replies = [call("sql", query=ENDLESS), "Done.", call("sql", query="select 5"), "Done."]
    (group,), _, _ = roll(recipe_with(tools=[sql], tool_seconds=0.3), iter(replies))
    assert "within 0.3 seconds" in results_of(group)[0][0] and results_of(group)[0][1] == "[(5,)]"
    assert ends_soon(ended)


def test_a_tool_that_spins_is_stopped():
    ended = threading.Event()

    def spin():
        try:
            while True:
                time.sleep(0.01)
        finally:
            ended.set()

    roll(recipe_with(tools=[spin], tool_seconds=0.2), iter([call("spin"), "Done.", "Done."]))
    assert ends_soon(ended)


def test_on_the_main_thread_a_tool_that_holds_the_interpreter_only_times_out():
    def power(n: int):
        return 9**n > 0

    recipe = recipe_with(tools=[power], tool_seconds=0.3, parallel_tools=False)
    (group,), _, _ = roll(recipe, iter([call("power", n=387420489), "Done.", "Done."]))
    assert "within 0.3 seconds" in results_of(group)[0][0]


FROZEN = """
from grpo_recipes.common.episodes import watchdog
from grpo_recipes.common.episodes.config import EpisodeSettings
from grpo_recipes.common.episodes.tools import ToolRunner

def power(n):
    return 9**n

watchdog.GRACE_SECONDS = 0.5
ToolRunner(EpisodeSettings(tool_seconds=0.3))(power, 387420489)
"""


def test_elsewhere_it_ends_the_process_with_its_name():
    done = subprocess.run([sys.executable, "-c", FROZEN], capture_output=True, text=True, timeout=60, env=os.environ)
    assert done.returncode and "The tool power ran past its time limit" in done.stderr and "--resume" in done.stderr


def test_an_agent_that_retries_every_refusal_has_run_out_of_turns():
    ended = threading.Event()

    def agent(row, base_url, api_key):
        client, deadline = openai.OpenAI(base_url=base_url, api_key=api_key), time.monotonic() + 20
        try:
            while time.monotonic() < deadline:
                try:
                    client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Again."}])
                except openai.OpenAIError:
                    time.sleep(0.01)
            return 1.0
        finally:
            ended.set()

    (group,), logged, _ = roll(recipe_with(agent=agent, turns=2), in_turn("No."))
    assert [sample.reward for sample in group.samples] == [0, 0] and logged["episode/out_of_turns"] == 1
    assert ends_soon(ended)


async def only_blocks(seconds: float):
    time.sleep(seconds)
    return "ok"


async def awaits_and_blocks(seconds: float):
    await asyncio.sleep(0)
    time.sleep(seconds)
    await asyncio.sleep(0.01)
    return "ok"


@pytest.mark.parametrize("tool", [only_blocks, awaits_and_blocks])
def test_an_async_tool_that_blocks_times_out_only_itself(tool):
    replies = [call(tool.__name__, seconds=seconds) for seconds in (1.5, 0.2, 0.2, 0.2, 0.2, 0.2)] + ["Done."] * 6
    (group,), _, _ = roll(recipe_with(tools=[tool], tool_seconds=0.5, group_size=6), iter(replies))
    assert "within 0.5" in results_of(group)[0][0] and results_of(group)[1:] == [["ok"]] * 5


def test_a_call_that_is_lost_with_a_blocked_loop_is_unscored_and_later_ones_run(monkeypatch):
    monkeypatch.setattr("grpo_recipes.common.episodes.limits.GRACE_SECONDS", 0.2)
    begun, release = threading.Event(), threading.Event()

    async def healthy():
        begun.set()
        await asyncio.sleep(0.2)
        return "ok"

    async def blocks():
        while not begun.is_set():
            await asyncio.sleep(0.01)
        release.wait(20)

    recipe = recipe_with(tools=[healthy, blocks], tool_seconds=0.5)
    (group,), _, _ = roll(recipe, iter([call("blocks"), call("healthy"), r"\boxed{5}"]))
    assert [sample.reward for sample in group.samples] == [1, None]
    assert results_of(roll(recipe, in_turn(call("healthy"), "Done."))[0][0]) == [["ok"]] * 2
    release.set()


async def cancelled():
    (task := asyncio.ensure_future(asyncio.sleep(9))).cancel()
    await task


def cancelled_future():
    raise futures.CancelledError


def cancelled_inside():
    asyncio.run(cancelled())


@pytest.mark.parametrize("tool", [cancelled, cancelled_future, cancelled_inside])
def test_a_tool_s_cancelled_error_is_only_its_own_failure(tool):
    (group,), _, _ = roll(recipe_with(tools=[tool]), in_turn(call(tool.__name__), r"\boxed{5}"))
    assert "CancelledError" in results_of(group)[0][0] and group.samples[0].reward == 1
