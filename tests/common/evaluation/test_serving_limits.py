"""`serve` does no more work than a request deserves."""

import base64
import io
import json
import socket
import threading
from urllib.parse import urlsplit

import httpx2
import kit
import pytest
from grpo_recipes.common.evaluation import serving
from grpo_recipes.common.samples import user
from grpo_recipes.common.text.chat import Chat
from PIL import Image, PngImagePlugin
from playing import call, in_turn, recipe_with
from served import served


def body(content, **more):
    return {"messages": [{"role": "user", "content": content}], **more}


def post(service, request):
    return httpx2.post(f"{service.url}/chat/completions", json=request, timeout=60, trust_env=False)


def image_url(side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def with_images(*sides):
    images = [{"type": "image_url", "image_url": {"url": image_url(side)}} for side in sides]
    return body([*images, {"type": "text", "text": "What?"}])


@pytest.fixture
def decoded(monkeypatch):
    """The size of each image whose pixels are read."""
    sizes, prepare = [], PngImagePlugin.PngImageFile.load_prepare
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_prepare", lambda im: sizes.append(im.size) or prepare(im))
    return sizes


@pytest.fixture
def noting():
    def note(text: str) -> str:
        """Takes a note.

        Args:
            text: The note.
        """
        note.notes.append(text)
        return "Noted."

    note.notes = []
    return note


def test_a_long_request_is_refused_before_it_is_tokenised():
    sampler, long, lengths = kit.scripted(lambda *_: "Hi."), "word " * 100_000, []
    encode = sampler.chat.encode
    sampler.chat.encode = lambda text: lengths.append(len(text)) or encode(text)
    tool = {"type": "function", "function": {"name": "f", "description": long}}
    with served(recipe_with(prompt="{question} {extra}"), sampler) as service:
        for request in (body(long, row={"extra": "a"}), body("a", row={"extra": long}), body("a", tools=[tool])):
            assert post(service, request).json()["error"]["code"] == "context_length_exceeded"
    assert sum(lengths) < len(long) / 10


def test_a_prompt_that_just_fits_is_never_taken_to_overflow():
    chat = Chat(kit.build("llava")[0])
    for conversation in ([user("The sum. " * 5000)], [user(kit.noise(0), kit.noise(1), "Which?")]):
        tokens = len(chat.prompt(conversation).ids)
        assert not chat.overflows(conversation, tokens) and chat.overflows(conversation, tokens // 3)


def test_images_that_will_be_refused_are_not_decoded(decoded):
    with served(recipe_with(), kit.scripted(lambda *_: "Hi.")) as service:
        assert "text only" in post(service, with_images(64)).text
    with served(recipe_with(), kit.scripted(lambda *_: "Hi.", Chat(kit.build("llava")[0]))) as service:
        in_row = [body("a", row={"images": images}) for images in (image_url(6000), json.dumps([image_url(6000)]))]
        for request in (with_images(6000), with_images(3000, 3000, 3000), *in_row):
            assert post(service, request).status_code == 413
        assert not decoded
        assert post(service, with_images(64)).json()["choices"][0]["message"]["content"] == "Hi."


@pytest.mark.parametrize("method", ["grpo", "spine"])
def test_a_request_runs_its_tools_once(noting, method):
    recipe = recipe_with(method, tools=[noting], eval={"samples": 4, "temperature": 1})
    with served(recipe, kit.scripted(in_turn(call("note", text="paid"), "Done."))) as service:
        assert post(service, body("Pay.")).json()["choices"][0]["message"]["content"] == "Done."
    assert noting.notes == ["paid"]


def test_a_request_is_sampled_once_in_the_one_session_of_the_server():
    sampler, sessions = kit.scripted(lambda *_: "Hi."), []
    session = sampler.engine.session
    sampler.engine.session = lambda: sessions.append(1) or session()
    with served(recipe_with(eval={"samples": 4, "temperature": 1}), sampler) as service:
        assert [post(service, body("a")).status_code for _ in range(3)] == [200] * 3
    assert (len(sampler.engine.requests), len(sessions)) == (3, 1)


def test_a_request_whose_client_has_left_runs_no_further(noting):
    """One client leaves while the model writes its call, and another while it waits in the queue."""
    sampling, go_on, submitted = threading.Event(), threading.Event(), threading.Semaphore(0)
    prompts, cancelled = [], threading.Semaphore(0)

    def reply(prompt, policy):
        prompts.append(prompt)
        sampling.set()
        assert go_on.wait(60)
        return in_turn(call("note", text="stayed" if "Stay" in prompt else "left"), "Done.")(prompt, policy)

    def send(service, text):
        data, address = json.dumps(body(text)), urlsplit(service.url)
        client = socket.create_connection((address.hostname, address.port))
        head = f"Host: {address.netloc}\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        assert submitted.acquire(timeout=60)
        return client

    def watched(self, asked, submit=serving.Service._submit):
        answer = submit(self, asked)
        answer.add_done_callback(lambda _: cancelled.release())
        submitted.release()
        return answer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving.Service, "_submit", watched)
        with served(recipe_with(tools=[noting], eval={"samples": 1}), kit.scripted(reply)) as service:
            with send(service, "Running."):
                assert sampling.wait(60)
                send(service, "Queued.").close()
            noticed = [cancelled.acquire(timeout=5) for _ in range(2)]
            go_on.set()
            assert post(service, body("Stay.")).status_code == 200
    assert noting.notes == ["stayed"] and all(noticed) and not any("Queued" in prompt for prompt in prompts)
