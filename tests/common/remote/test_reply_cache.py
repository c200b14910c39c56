"""The cache of paid replies, including the files that earlier releases wrote."""

import hashlib
import json

import pytest
from grpo_recipes.common.remote.endpoint import RemoteModel
from grpo_recipes.common.remote.reply_cache import ReplyCache
from grpo_recipes.common.remote.wire import ChatReply
from grpo_recipes.common.samples import ToolCall, user
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.teacher import Teacher, TeacherSettings
from stand_in import serving


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path


@pytest.fixture
def server():
    with serving() as server:
        yield server


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def write(file, stored):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(stored))


def test_a_teacher_reads_the_released_layout(cache, server):
    shape = {"model": "m", "base_url": server.url, "max_new_tokens": 512, "temperature": 0.0, "image_size": None}
    folder = cache / "teacher" / sha(json.dumps([shape, []]))[:32]
    for question, stored in (("a", "paid"), ("b", {"cut_off": "half"})):
        key = sha(json.dumps([["user", question]]))[:32]
        write(folder / key[:2] / f"{key}.json", stored)
    teacher = Teacher(TeacherSettings(model="m", base_url=server.url))
    assert teacher.replies([[user("a")], [user("b")]]) == [ChatReply("paid"), ChatReply("half", truncated=True)]
    assert not server.requests


@pytest.mark.parametrize("newer_fields", [{}, {"ignored": []}])
def test_an_endpoint_reads_the_released_layout(cache, server, newer_fields):
    sent = {"max_tokens": 256, "temperature": 0.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
    key = sha(repr((sha(json.dumps([["user", "a"]]))[:32], sent, None)))[:32]
    stored = {"text": "paid", "truncated": False, "tokens": 1, "calls": [], "failure": None, "reason": ""}
    write(cache / "replies" / sha(repr(("m", server.url, None)))[:32] / f"{key}.json", stored | newer_fields)
    sampler = RemoteModel(Settings(), "m", server.url).sampler
    ((sample,),) = sampler.sample([sampler.chat.prompt([user("a")])], 1)
    assert sample.text == "paid" and not server.requests


def test_a_reply_comes_back_whole_and_a_failure_is_not_cached(cache):
    reply = ChatReply("text", True, 3, (ToolCall("add", "{}"),), ignored=("top_p",))
    ReplyCache(cache).add("good", reply)
    ReplyCache(cache).add("bad", ChatReply(failure="refused"))
    assert (ReplyCache(cache).get("good"), ReplyCache(cache).get("bad")) == (reply, None)
