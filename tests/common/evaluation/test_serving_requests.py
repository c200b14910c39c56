"""What a request to `serve` may ask for, and that requests do not wait for each other."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import kit
import openai
import pytest
import torch
from grpo_recipes.common.samples import assistant, user
from grpo_recipes.common.sampling.decoding import eager
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from playing import add, call, in_turn, qwen_chat, recipe_with
from pydantic import BaseModel
from served import served
from transformers.utils import get_json_schema

ASKING = [{"role": "user", "content": "The sum"}]


class Result(BaseModel):
    reason: str
    total: int


class Spelling(kit.Scripted):
    """Reports its reply token by token."""

    def advance(self, streams, policy, should_pause):
        for stream in streams:
            (whole,) = self.generate([stream.request], stream.sampling, policy)
            for token in whole.ids:
                stream.completion.ids.append(token)
                stream.finished = stream.completion.ids == whole.ids
                stream.on_token(stream)


def spelling(text, chat=None):
    chat = chat or kit.scripted(None).chat
    return Sampler(Spelling(chat, lambda *_: text), chat, Sampling(1000))


def ask(service, messages=ASKING, **options):
    return service.client.chat.completions.create(model="any", messages=messages, **options)


def said(service, **options):
    return ask(service, **options).choices[0].message.content


def deltas(chunks):
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]


def plain_recipe(**settings):
    return recipe_with(**{"prompt": "{question}", "eval": {"max_new_tokens": 40}} | settings)


@pytest.fixture(scope="module")
def policies(models):
    return kit.load_policies(models())


@pytest.fixture
def local(policies):
    return Sampler(LocalEngine(policies, 16), policies.first.chat, Sampling(40))


def test_the_run_s_grammar_holds_unless_the_request_brings_a_format(local):
    with served(plain_recipe(checker="choice", labels=["red", "blue"], constrain=True), local) as service:
        assert {choice.message.content for choice in ask(service, n=12, temperature=2).choices} == {"red", "blue"}
        parse = service.client.chat.completions.parse
        assert isinstance(parse(model="any", messages=ASKING, response_format=Result).choices[0].message.parsed, Result)
        assert service.client.responses.parse(model="any", input="The sum", text_format=Result).output_parsed
        with pytest.raises(openai.LengthFinishReasonError, match="completion_tokens=15"):
            parse(model="any", messages=ASKING, response_format=Result, max_tokens=15)


def test_seed_stop_and_usage(local):
    with served(plain_recipe(), local) as service:
        whole, again, other = (ask(service, temperature=1, seed=seed) for seed in (1, 1, 2))
        text = whole.choices[0].message.content
        assert text == again.choices[0].message.content != other.choices[0].message.content
        assert said(service, temperature=1) != said(service, temperature=1)
        stop = next(letter for letter in text[3:] if letter.isalnum())
        stopped = ask(service, temperature=1, seed=1, stop=[stop])
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (text.split(stop)[0], "stop")
    assert stopped.usage.completion_tokens < whole.usage.completion_tokens == 40
    assert whole.usage.prompt_tokens == len(local.chat.prompt([user("The sum")]).ids)


def test_a_final_assistant_message_is_continued_and_logprobs_are_the_model_s(local, policies):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 6, "temperature": 0}
    with served(plain_recipe(), local) as service:
        messages = [*ASKING, {"role": "assistant", "content": "It is"}]
        listed = ask(service, messages, **options).choices[0].logprobs.content
        chunks = [chunk.choices[0] for chunk in ask(service, messages, stream=True, **options)]
    prompt = local.chat.prompt([user("The sum"), assistant("It is")])
    ((greedy,),) = local.sample([prompt], temperature=0, max_new_tokens=6)
    with torch.no_grad():
        logits = policies.first.module(torch.tensor([[*prompt.ids, *greedy.ids]])).logits[0, -7:-1]
    top = torch.tensor([[likely.logprob for likely in token.top_logprobs] for token in listed])
    assert top == pytest.approx(logits.log_softmax(-1).topk(3).values, abs=1e-3)
    assert [token.logprob for token in listed] == pytest.approx(top[:, 0].tolist())
    assert b"".join(bytes(token.bytes) for token in listed).decode(errors="replace") == greedy.text
    assert [token.bytes for c in chunks if c.logprobs for token in c.logprobs.content] == [t.bytes for t in listed]


def test_a_request_joins_the_running_batch_and_changes_no_reply(local, monkeypatch):
    sizes, step, seen, joined = [], eager._Batch.step, threading.Event(), threading.Event()

    def slow_step(batch, rows):
        sizes.append(len(rows))
        assert len(sizes) != 10 or (seen.wait(30) and joined.wait(30))
        return step(batch, rows)

    with served(plain_recipe(), local) as service:
        short = {"temperature": 1, "seed": 2, "max_tokens": 5}
        alone = said(service, temperature=1, seed=1), said(service, **short)
        monkeypatch.setattr(eager._Batch, "step", slow_step)
        chunks = ask(service, temperature=1, seed=1, stream=True)
        first = next(text for chunk in chunks for text in deltas([chunk]))
        assert len(sizes) <= 10  # It came while the model was still writing.
        submit = service.scheduler.submit
        monkeypatch.setattr(service.scheduler, "submit", lambda entries: submit(entries) or joined.set())
        seen.set()
        second = said(service, **short)
        assert (first + "".join(deltas(chunks)), second) == alone
    assert sizes.count(2) == 5 and len(sizes) == 40


def test_a_stream_holds_back_half_characters_stop_strings_and_calls():
    with served(plain_recipe(), spelling("né €5 ENd END more")) as service:
        pieces = deltas(ask(service, stream=True, stop=["END"]))
        with service.client.responses.stream(model="any", input="Hi.") as events:
            others = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(others) == events.get_final_response().output_text == "né €5 ENd END more"
    assert "".join(pieces) == "né €5 ENd " and min(len(pieces), len(others)) > 5
    with served(plain_recipe(eval={"max_new_tokens": 200}), spelling(f"I add. {call(a=2, b=3)}")) as service:
        chunks = list(ask(service, stream=True, tools=[get_json_schema(add)]))
    assert "".join(deltas(chunks)) == "I add." and len(deltas(chunks)) > 1
    assert chunks[-2].choices[0].delta.tool_calls[0].function.name == "add"


def test_typed_content_leaves_the_thinking_out():
    with served(plain_recipe(), spelling('<think>Hm.</think>\n\n{"a": 1}', qwen_chat())) as service:
        typed = {"response_format": {"type": "json_object"}}
        assert said(service, **typed) == "".join(deltas(ask(service, stream=True, **typed))) == '{"a": 1}'


def test_other_fields_are_refused_by_name():
    with served(plain_recipe(tools=[add]), kit.scripted(lambda *_: "Hi " * 99)) as service:
        for name, value in {"presence_penalty": 1, "logprobs": True, "top_logprobs": 2, "seed": "x"}.items():
            with pytest.raises(openai.BadRequestError, match=name):
                ask(service, extra_body={name: value}, stream=True)
        for name, value in {"previous_response_id": "a", "reasoning": {"effort": "high"}}.items():
            with pytest.raises(openai.BadRequestError, match=name):
                service.client.responses.create(model="any", input="Hi.", **{name: value})
        cut = service.client.responses.create(model="any", input="Hi.", max_output_tokens=4)
    assert (cut.status, cut.usage.output_tokens) == ("incomplete", 4)


def test_a_slow_tool_holds_up_only_its_request():
    began, go_on = threading.Event(), threading.Event()

    def linger() -> bool:
        """Waits."""
        began.set()
        return go_on.wait(20)

    def reply(prompt, policy):
        return in_turn(call("linger") if "Slow" in prompt else call(a=2, b=3), "Done.")(prompt, policy)

    recipe = plain_recipe(tools=[linger, add], eval={"max_new_tokens": 200})
    with served(recipe, kit.scripted(reply)) as service, ThreadPoolExecutor() as pool:
        slow = pool.submit(said, service, messages=[{"role": "user", "content": "Slow."}])
        assert began.wait(20) and said(service) == "Done." and not slow.done()
        go_on.set()
        assert slow.result() == "Done."


def test_a_tool_that_is_bound_to_the_serving_thread_runs_there():
    connections, results = [], []

    def query() -> None:
        """Asks the database."""
        results.append(connections[0].execute("select 7").fetchone())

    sampler = kit.scripted(in_turn(call("query"), "Done."))
    session = sampler.engine.session
    sampler.engine.session = lambda: connections.append(sqlite3.connect(":memory:")) or session()
    with served(plain_recipe(tools=[query], eval={"max_new_tokens": 200}), sampler) as service:
        assert said(service) == "Done." and results == [(7,)]


def test_environments_are_served_side_by_side_and_each_is_closed():
    meeting, closed = threading.Barrier(3), []

    class Room:
        def reset(self, **row):
            return " Knock."

        def knock(self) -> int:
            """Knocks."""
            return meeting.wait(20)

        def close(self):
            closed.append(self)

    recipe = plain_recipe(env=Room, eval={"max_new_tokens": 200})
    with served(recipe, kit.scripted(in_turn(call("knock"), "Done."))) as service, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: said(service), range(3))) == ["Done."] * 3
    assert len(closed) == 3 and not meeting.broken
