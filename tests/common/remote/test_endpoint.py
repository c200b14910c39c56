"""A server on loopback as the model that a recipe evaluates."""

import json
from pathlib import Path

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.remote.endpoint import RemoteModel
from grpo_recipes.common.samples import Message, ToolCall, offering, user
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.system.errors import UserError
from stand_in import KEY, failed, said, serving


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path / "cache"))
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serving() as server:
        yield server


def solved(server, method, **settings):
    recipe = kit.make_recipe(method, **settings)
    problems = load(recipe, recipe.settings.eval_data or recipe.settings.data, "eval")[:2]
    remote = RemoteModel(recipe.settings, "big", server.url)
    outputs = remote.solve(recipe, problems)
    remote.discard()
    return problems, outputs, recipe.harness.score(problems, outputs), recipe


def draw(server, texts=("a",), n=1, api_key_env=None, **changes):
    remote = RemoteModel(Settings(sample_rows=1), "big", server.url, api_key_env)
    sampler = remote.sampler
    groups = sampler.sample([sampler.chat.prompt([user(text)]) for text in texts], n, **changes)
    remote.discard()
    return [sample for group in groups for sample in group]


SMALL = {"atgrpo": {"instances": {"train": 4, "test": 2}}, "trimpi": {"clevr": {"drawn_test": 2}}}


@pytest.mark.parametrize("method", ["atgrpo", "brrm", "convrec", "expo", "grpo", "spine", "trimpi"])
def test_every_recipe_solves_and_scores_through_a_server(server, method):
    server.reply = lambda body: said("no idea", "stop", 3)
    _, outputs, metrics, recipe = solved(server, method, **SMALL.get(method, {}))
    assert {text for output in outputs for text in output["outputs"]} == {"no idea"}
    assert metrics[recipe.headline].value == 0
    if method == "trimpi":
        assert "data:image/png;base64," in str(server.requests)


def test_right_answers_score_and_cut_off_ones_are_flagged(server):
    problems, *_, recipe = solved(server, "expo")
    answers = {recipe.conversation(problem)[-1].text: problem.answer for problem in problems}
    server.reply = lambda body: said(f"\\boxed{{{answers[body['messages'][-1]['content']]}}}", "stop")
    assert solved(server, "expo")[2]["pass@1"].value == 1
    server.reply = lambda body: said("First,", "length")
    assert solved(server, "expo")[2]["truncation_rate"].value == 1


def test_a_second_turn_is_sent_after_its_own_first(server):
    server.reply = lambda body: said(f"{len(body['messages'])}: {body['messages'][0]['content']}", "stop", 5)
    solved(server, "brrm")
    later = [request["messages"] for request in server.requests if len(request["messages"]) > 1]
    assert len(later) == 4
    for first, reply, second in later:
        assert reply == {"role": "assistant", "content": f"1: {first['content']}"}
        assert second["role"] == "user"


def test_a_stop_string_ends_the_turn_and_stays_in_it(server):
    server.script = [said("one</a> two</b> thr", "length", 9), said("one two thr", "length", 7)]
    stopped, cut = draw(server, "ab", stop=("</b>", "</a>"))
    assert (stopped.text, stopped.truncated) == ("one</a>", False)
    assert (cut.text, cut.truncated, cut.length) == ("one two thr", True, 7)


def test_greedy_draws_are_asked_once_and_random_ones_each_with_a_seed(server):
    assert len(draw(server, n=3)) == 3
    assert len(server.requests) == 1
    draw(server, n=3, temperature=0.7, top_p=0.9)
    assert len({request["seed"] for request in server.requests[1:]}) == 3
    assert server.requests[-1]["top_p"] == 0.9


def test_tools_calls_and_results_travel_as_the_protocol_has_them(server):
    calls = [{"id": "x", "type": "function", "function": {"name": "add", "arguments": f'{{"n": {n}}}'}} for n in (1, 2)]
    server.script = [said(None, "tool_calls", tool_calls=calls)]
    sampler = RemoteModel(Settings(), "big", server.url).sampler
    chat, schema = sampler.chat, {"type": "function", "function": {"name": "add"}}
    [[first]] = sampler.sample([chat.prompt(offering([user("Add.")], [schema]))])
    assert chat.message(first).calls == (ToolCall("add", '{"n": 1}'), ToolCall("add", '{"n": 2}'))
    results = [Message("tool", (text,), name="add") for text in ("2", "3")]
    [[second]] = sampler.sample([first.context(chat.next_turn(first, *results))])
    _, called, *answers = server.requests[1]["messages"]
    assert [call["id"] for call in called["tool_calls"]] == [answer["tool_call_id"] for answer in answers]
    assert answers[0]["tool_call_id"] != answers[1]["tool_call_id"]
    assert (second.text, [request["tools"] for request in server.requests]) == ("re: 3", [[schema]] * 2)


def test_no_sampling_parameter_is_left_to_the_server(server):
    draw(server)
    assert [server.requests[0][name] for name in ("top_p", "top_k", "min_p", "repetition_penalty")] == [1, -1, 0, 1]


@pytest.mark.parametrize("fault", [failed(400, param="top_k"), failed(422, message="top_k: extra"), failed(400)])
def test_a_server_that_knows_only_the_standard_parameters_gets_those(server, fault):
    server.reply = lambda body: fault if "top_k" in body else said("yes")
    assert [sample.text for sample in draw(server, "ab")] == ["yes", "yes"]
    assert len(server.requests) == 3 and server.requests[-1]["temperature"] == 0


def test_content_in_parts_is_its_text(server):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    server.script = [said(parts, "stop")]
    assert draw(server)[0].text == "ab"


@pytest.mark.parametrize(
    ("variable", "sent"), [(None, "none"), ("OPENAI_API_KEY", KEY), ("OTHER_KEY", "other"), ("", "none")]
)
def test_only_the_named_key_is_sent(server, monkeypatch, variable, sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OTHER_KEY", "other")
    draw(server, api_key_env=variable)
    assert server.keys == {f"Bearer {sent}"}


def test_mistakes_name_the_flag_and_never_the_key(server):
    for url, variable, flag in [
        (server.url.removeprefix("http://"), None, "--base-url"),
        (f"{server.url}?key={KEY}", None, "--base-url"),
        (server.url, KEY, "--api-key-env"),
        (server.url, "NOT_EXPORTED", "NOT_EXPORTED is not set"),
    ]:
        with pytest.raises(UserError, match=flag) as caught:
            RemoteModel(Settings(), "big", url, variable)
        assert KEY not in str(caught.value)
    assert not server.requests
    server.reply = lambda body: failed(401)
    with pytest.raises(UserError, match="--api-key-env"):
        draw(server)


@pytest.fixture
def score(server, cli):
    """Runs `eval` on four rows, whose answer is always 1."""
    data = kit.write_jsonl("a.jsonl", [{"id": name, "question": f"Row {name}", "answer": 1} for name in "abcd"])
    words = ("eval", "grpo", "--data", data, "--model", "big", "--base-url", server.url, "--set", "sample_rows=1")
    return lambda *more, code=0: cli(*words, "--json", *more, code=code)


def failing(fault, row="b"):
    return lambda body: fault if f"Row {row}" in str(body) else said("\\boxed{1}", "stop")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ((200, {"error": {"message": "overloaded"}}), "server_error"),
        (said("\\boxed{", "content_filter"), "filtered"),
        (said(None, "stop"), "no_content"),
        (said(None, "stop", refusal="No."), "refused"),
        (failed(400, code="context_length_exceeded"), "rejected"),
    ],
)
def test_a_row_that_the_server_fails_is_counted_and_not_scored(server, score, monkeypatch, fault, kind):
    monkeypatch.setattr("grpo_recipes.common.remote.client.time.sleep", lambda seconds: None)
    server.reply = failing(fault)
    found = json.loads(score("--out", "o.jsonl", *kit.sets(eval__samples=2, eval__temperature=1)).out)
    values = {name: metric["value"] for name, metric in found["metrics"].items()}
    assert (found["n"], values["accuracy"], values[f"unanswered_rate/{kind}"]) == (3, 1, 0.25)
    assert [line.get("unanswered") for line in kit.read_jsonl("o.jsonl")] == [None, kind, None, None]
    assert sum("Row a" in str(request) for request in server.requests) == 2


@pytest.mark.parametrize("fault", [(200, {"choices": []}), (200, {"choices": [{}]}), (200, "{"), said("1", "error")])
def test_an_answer_without_a_reply_is_asked_again(server, fault):
    server.script = [fault]
    assert draw(server)[0].text == "re: a"


@pytest.mark.parametrize("fault", [(200, "<html>"), said(None, "content_filter")])
def test_a_server_that_fails_every_row_gives_no_score(server, score, monkeypatch, fault):
    monkeypatch.setattr("grpo_recipes.common.remote.client.time.sleep", lambda seconds: None)
    server.reply = lambda body: fault
    assert "--model" in score(code=2).err


def test_replies_are_paid_for_once_through_an_outage_and_a_mended_reward(server, score):
    Path("r.py").write_text("def own(completions, **_):\n    raise KeyError\n")
    server.reply = failing(failed(503), "c")
    assert "same command" in score("--reward", "r.py:own", code=1).err
    server.reply, paid = failing(None, "none"), len(server.requests)
    assert "KeyError" in score("--reward", "r.py:own", code=1).err
    Path("r.py").write_text("def own(completions, **_):\n    return [2] * len(completions)\n")
    assert json.loads(score("--reward", "r.py:own").out)["metrics"]["mean_reward"]["value"] == 2
    assert len(server.requests) == paid + 2
    score("--reward", "r.py:own")
    assert len(server.requests) == paid + 6


def test_the_time_limit_is_a_setting(server, score):
    server.script, server.reply = [None], failing(None, "none")
    assert json.loads(score("--set", "eval.timeout=0.5").out)["n"] == 4
