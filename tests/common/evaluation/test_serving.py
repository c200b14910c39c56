"""`serve`, through the real `openai` client."""

import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import contract
import httpx2
import kit
import openai
import pytest
from grpo_recipes.common.evaluation import serving
from playing import add, call, in_turn, recipe_with
from transformers.utils import get_json_schema


def ask(url, text, key="none", **options):
    client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)


@contextmanager
def served(recipe, reply):
    sampler, urls = kit.scripted(reply), queue.SimpleQueue()
    service = serving.Service(recipe, sampler.engine, sampler.chat)
    thread = threading.Thread(target=service.run, args=("run", "127.0.0.1", 0, urls.put))
    thread.start()
    try:
        yield urls.get(timeout=60), service
    finally:
        service.stop()
        thread.join()


def test_the_command_answers_as_predict_does(cli, models):
    cli("train", "expo", *contract.small_flags(models()), "--steps", 1, "--set", "eval.temperature=0", "--out", "run")
    cli("predict", "expo", "--run", "run", "--data", "rows.jsonl", "--out", "said.jsonl")
    command = [sys.executable, "-m", "grpo_recipes.cli", "serve", "run", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            said = [ask(url, row["question"]).choices[0].message.content for row in contract.ROWS]
        finally:
            server.terminate()
    assert url.startswith("http://127.0.0.1:") and server.returncode == 143
    assert said == [row["outputs"][0] for row in kit.read_jsonl("said.jsonl")] and any(said)
    assert "needs a key" in cli("serve", "run", "--host", "0.0.0.0", code=2).err


def test_the_run_s_tools_are_run_and_a_client_s_are_handed_back():
    recipe = recipe_with(tools=[add], prompt="{question} Box it.", max_new_tokens=200)
    with served(recipe, in_turn(call(a=2, b=3), r"\boxed{5}")) as (url, service):
        assert "".join(part.choices[0].delta.content or "" for part in ask(url, "Add.", stream=True)) == r"\boxed{5}"
        (asked,) = ask(url, "Add.", tools=[get_json_schema(add)]).choices[0].message.tool_calls
    assert asked.function.arguments == '{"a": 2, "b": 3}'
    assert all("Add. Box it." in service.chat.decode(request.prompt.ids) for request in service.engine.requests)


def test_requests_that_arrive_together_are_one_batch_and_a_bad_one_spoils_none():
    recipe, sizes = recipe_with(prompt="{question}", max_prompt_tokens=50, sample_rows=4, eval={"samples": 1}), []
    busy, arrived = threading.Event(), threading.Semaphore(0)

    def reply(prompt, policy):
        if prompt[8] == "z":
            busy.set()
            assert all(arrived.acquire(timeout=60) for _ in range(5))
        if prompt[8] == "x":
            raise RuntimeError("The model cannot read this.")
        return prompt[8]

    with served(recipe, reply) as (url, service), ThreadPoolExecutor(6) as pool:
        generate, submit = service.engine.generate, service.scheduler.submit
        service.engine.generate = lambda requests, *rest: sizes.append(len(requests)) or generate(requests, *rest)
        service.scheduler.submit = lambda entries: submit(entries) or arrived.release()
        pool.submit(ask, url, "z")
        assert busy.wait(60)
        *good, failing, long = [pool.submit(ask, url, text) for text in ("a", "b", "c", "x", "long " * 99)]
        assert [future.result().choices[0].message.content for future in good] == ["a", "b", "c"]
        assert sizes[:2] == [1, 4]
        with pytest.raises(openai.InternalServerError):
            failing.result()
        with pytest.raises(openai.BadRequestError, match="this server takes 50"):
            long.result()


def test_who_may_ask_and_for_what(monkeypatch, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi."}]}
    kit.noise(0).load().save(tmp_path / "private.png")
    with served(recipe_with(), lambda *_: "Hello.") as (url, _):
        assert httpx2.post(f"{url}/chat/completions", json=body, headers={"Host": "a.example"}).status_code == 401
        assert httpx2.post(f"{url}/chat/completions", content="{}").status_code == 415
        with pytest.raises(openai.BadRequestError, match="data: URLs"):
            ask(url, "Hi.", extra_body={"row": {"image": str(tmp_path / "private.png")}})
    monkeypatch.setenv(serving.KEY_VARIABLE, "made-up")
    with served(recipe_with(), lambda *_: "Hello.") as (url, _):
        assert ask(url, "Hi.", "made-up").choices[0].message.content == "Hello."
        with pytest.raises(openai.AuthenticationError):
            ask(url, "Hi.")
