"""An OpenEnv server as the environment. Each episode is one session on its WebSocket."""

import json
import re
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from ..system.errors import RunError, UserError, first_line, require
from .environments import TextEnvironment
from .episode import Unscorable
from .schemas import tool_schema

BUSY_SECONDS = 60
"""How long to wait for a server at capacity while we hold none of its sessions."""
ACT = "act"
"""The tool that the model calls when an action is more than a single string."""
_SETS_TASK = re.compile(
    r"(\w+_)?(question|prompt|task|instruction|query|problem|objective|description|context|option|choice)s?"
    r"(_(text|statement))?"
)
_LEAKS_ANSWER = re.compile(r"answer|solution|gold|truth|secret|target|expect|label|correct|hidden|seed|(^|_)id$")
"""Keys of the first observation's `metadata` that may leak the answer, and are hidden from the model."""


class _Refused(ValueError):
    def __init__(self, data: dict[str, Any]) -> None:
        details = "; ".join(f"{error.get('loc')}: {error.get('msg')}" for error in data.get("errors") or ())
        super().__init__(f"{data.get('message')} {details}".strip())
        self.code = data.get("code")


class OpenEnvServer:
    def __init__(self, url: str, seconds: float) -> None:
        self.client = require("websockets.sync.client", "openenv", "--env openenv:URL")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname:
            raise UserError(f"--env openenv:{url}: write it as openenv:http://HOST:PORT.")
        secure = "s" if parts.scheme in ("https", "wss") else ""
        address = parts.netloc + parts.path.rstrip("/").removesuffix("/ws")
        self.url, self.socket_url = f"http{secure}://{address}", f"ws{secure}://{address}"
        self.seconds, self.open, self.freed = seconds, 0, threading.Condition()
        self.action = self._action_schema()
        self.rewards = "tool_name" not in self.action["properties"]
        """Whether it gives rewards. An MCP environment may only offer tools."""

    def _action_schema(self) -> dict[str, Any]:
        import httpx2

        try:
            schema = httpx2.get(f"{self.url}/schema", timeout=self.seconds).raise_for_status().json()["action"]
        except (httpx2.HTTPError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"No OpenEnv server answers at {self.url} ({first_line(error)}). Start it.") from error
        properties = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        return schema | {"properties": properties}


class Session(TextEnvironment):
    """If the action is a single string, the reply is the action. Other actions, and MCP tools, are tool calls."""

    def __init__(self, server: OpenEnvServer) -> None:
        self.server, self.socket = server, None
        self.schemas: list[dict[str, Any]] = []
        self.reward: float | None = None
        """The sum over the steps that tools took."""
        self.done = False
        fields = server.action["properties"]
        needed = server.action.get("required") or list(fields)
        self._mcp = "tool_name" in fields
        self.field = needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None
        self.field = None if self._mcp or "enum" in fields.get(self.field, {}) else self.field

    def _send(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        socket: Any = self.socket
        with suppress(Exception):  # A full server answers and hangs up before it reads.
            socket.send(json.dumps({"type": kind, "data": data}))
        try:
            answer = json.loads(socket.recv(self.server.seconds))
        except ConnectionClosed as error:
            raise Unscorable(f"The OpenEnv server at {self.server.url} hung up ({first_line(error)}).") from error
        if answer["type"] == "error":
            raise _Refused(answer["data"])
        return answer["data"]

    def reset(self, **row: Any) -> str:
        """Start a session, waiting for a free one if the server is at capacity."""
        server, deadline = self.server, time.monotonic() + BUSY_SECONDS
        while True:
            try:
                with server.freed:
                    self.socket = server.client.connect(
                        f"{server.socket_url}/ws", open_timeout=server.seconds, max_size=None
                    ).__enter__()
                    server.open += 1
                opening = _opening(self._send("reset", row), row)
                break
            except _Refused as error:
                self.close(free=False)
                if error.code != "CAPACITY_REACHED" or time.monotonic() > deadline:
                    raise RunError(f"The OpenEnv server at {server.url} did not start an episode: {error}") from error
                with server.freed:
                    deadline = time.monotonic() + BUSY_SECONDS if server.open else deadline
                    server.freed.wait(0.5)
        if self._mcp:
            listed = self._send("step", {"type": "list_tools"})["observation"]["tools"]
            self.schemas = [tool_schema(tool["name"], tool["description"], tool["input_schema"]) for tool in listed]
        elif not self.field:
            self.schemas = [tool_schema(ACT, server.action.get("description") or "Take an action.", server.action)]
        return opening

    def ignores_seed(self, opening: str, row: dict[str, Any]) -> bool:
        """Whether a second reset of this session with the same seed gives a different first observation."""
        with suppress(_Refused):
            return _opening(self._send("reset", row), row) != opening
        return False

    def step(self, reply: str) -> tuple[str, float, bool]:
        data = self._send("step", {str(self.field): reply})
        return _text(data["observation"]), data["reward"], bool(data["done"])

    def call(self, name: str, /, **arguments: Any) -> Any:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self._mcp else arguments
        data = self._send("step", action)
        self.done, observation = self.done or bool(data["done"]), data["observation"]
        if data["reward"] is not None:
            self.reward, self.server.rewards = (self.reward or 0.0) + data["reward"], True
        if not self._mcp:
            return _text(observation)
        if observation.get("error"):
            raise ValueError(observation["error"].get("message"))
        result = observation.get("result")
        blocks = result.get("content") if isinstance(result, dict) else None
        if not blocks:
            return _text({"result": result})
        return [b if b.get("type") == "image" else {"type": "text", "text": b.get("text", "")} for b in blocks]

    def close(self, *, free: bool = True) -> None:
        if socket := self.socket:
            self.socket = None
            with suppress(Exception):  # The server may have hung up.
                socket.send(json.dumps({"type": "close"}))
                socket.recv(self.server.seconds)  # It hangs up once the session's place is free.
            socket.close()
            with self.server.freed:
                self.server.open -= 1
                self.server.freed.notify(free)


def _opening(data: dict[str, Any], row: dict[str, Any]) -> str:
    """The first observation, plus any task description in its `metadata`. Later metadata is never shown."""
    observation = data["observation"]
    text, metadata = _text(observation), data.get("metadata") or observation.get("metadata") or {}
    safe = {name: value for name, value in metadata.items() if not _LEAKS_ANSWER.search(name.lower())}
    known = [value for value in (*observation.values(), *row.values()) if isinstance(value, str)]
    task = {
        name: value
        for name, value in safe.items()
        if _SETS_TASK.fullmatch(name.lower()) and not any(str(value) in other for other in known)
    }
    if not (text or task or row.get("prompt")):  # The model would get nothing at all.
        task = {name: value for name, value in safe.items() if isinstance(value, str)}
    return "\n\n".join(filter(None, [text, _text(task)]))


def _text(observation: dict[str, Any]) -> str:
    """The observation's text if it has a single string field, and otherwise its JSON."""
    shown = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
    if len(shown) == 1 and isinstance(only := next(iter(shown.values())), str):
        return only
    return json.dumps(shown, ensure_ascii=False) if shown else ""
