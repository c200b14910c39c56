"""An OpenAI-compatible server on loopback, which answers as a test tells it to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from grpo_recipes.common.teacher import TeacherSettings

KEY = "sk-made-up-for-this-test"


def said(text, finish=None, tokens=None, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": tokens and {"completion_tokens": tokens}}


def failed(status, **error):
    return status, {"error": {"message": "no", **error}}


class StandIn(ThreadingHTTPServer):
    """Answers from `script` while it lasts, and then with `reply`. An answer of None never comes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.keys, self.over = [], [], set(), threading.Event()
        self.reply = lambda body: said(f"re: {body['messages'][-1]['content']}")
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def settings(self, **changes):
        return TeacherSettings(**{"model": "big", "base_url": self.url, "api_key_env": "TEACHER_KEY"} | changes)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.requests.append(body)
        server.keys.add(self.headers["Authorization"])
        answer = server.script.pop(0) if server.script else server.reply(body)
        if answer is None:
            server.over.wait()
            return
        self.send_response(answer[0])
        self.send_header("Content-Type", "text/html" if isinstance(answer[1], str) else "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write((answer[1] if isinstance(answer[1], str) else json.dumps(answer[1])).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()
