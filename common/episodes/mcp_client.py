"""Tools from an MCP server, through the official SDK. All episodes of a process share one connection to it."""

import asyncio
import atexit
import json
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..settings.mcp_spec import McpSpec
from ..system.errors import UserError, first_line, log, require
from .batcher import in_thread
from .episode import Unscorable
from .limits import TICK_SECONDS
from .schemas import Json, inlined, tool_schema

START_SECONDS = 60.0
"""The least time that a server gets to start. `npx` and `uvx` download it first."""
PROBE_SECONDS = 2.0
"""A server that answers nothing for this long after a timeout is blocked."""
CLOSE_SECONDS = 10.0
_STDERR_BYTES = 1500


class _Lost(Exception):
    """The connection ended before a request was answered."""


def _answered(request: Future[Any]) -> bool:
    return request.done() and not request.cancelled() and request.exception() is None


def _reason(error: BaseException) -> str:
    return _reason(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else first_line(error)


class _Connection:
    """One session, and for a command its process. It has its own event loop, which no tool of the user's can block."""

    def __init__(self, spec: McpSpec) -> None:
        self._mcp = require("mcp", "mcp", "--tools mcp:")
        self._spec, self._values = spec, spec.values()
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._opened, self._closing = Future[tuple[Any, asyncio.AbstractEventLoop]](), Future[None]()
        self._pending: set[Future[Any]] = set()
        self._lock = threading.RLock()
        self._ended = in_thread(lambda: asyncio.run(self._serve()))

    @property
    def is_open(self) -> bool:
        return not (self._closing.done() or self._ended.done())

    def _transport(self, stack: AsyncExitStack) -> Any:
        from mcp.client import sse, stdio, streamable_http

        if not (url := self._spec.url):
            program, *arguments = self._spec.command  # The SDK passes on only PATH, HOME and a few like them.
            parameters = stdio.StdioServerParameters(command=program, args=arguments, env=self._values)
            return stdio.stdio_client(parameters, self._stderr)
        if urlsplit(url).path.rstrip("/").endswith("/sse"):
            return sse.sse_client(url, self._values, sse_read_timeout=24 * 3600)
        client = streamable_http.create_mcp_http_client(self._values)
        client.timeout = None  # The time limits are ours.
        stack.push_async_callback(client.aclose)
        return streamable_http.streamable_http_client(url, http_client=client)

    async def _serve(self) -> None:
        async with (
            AsyncExitStack() as stack,
            self._transport(stack) as streams,
            self._mcp.ClientSession(*streams[:2]) as session,
        ):
            self._opened.set_result((session, asyncio.get_running_loop()))
            await asyncio.shield(asyncio.wrap_future(self._closing))

    def _send(self, request: Callable[[Any], Coroutine[Any, Any, Any]]) -> Future[Any]:
        session, loop = self._opened.result()
        with self._lock:
            if not self.is_open or loop.is_closed():
                raise _Lost
            sent = asyncio.run_coroutine_threadsafe(request(session), loop)
            self._pending = {other for other in self._pending if not other.done()} | {sent}
        return sent

    def _result(self, request: Future[Any], seconds: float) -> Any:
        wait([request, self._ended], seconds, FIRST_COMPLETED)
        if request.done() and not request.cancelled():
            return request.result()
        raise TimeoutError(f"no answer within {seconds:g} seconds") if self.is_open else _Lost()

    def start(self, seconds: float) -> list[Json]:
        """Shake hands, and return the server's tools."""

        async def listed(session: Any) -> list[Json]:
            await session.initialize()
            tools, page = list[Json](), dict[str, Any](nextCursor=None)
            while not tools or page["nextCursor"]:
                asked = self._mcp.types.PaginatedRequestParams(cursor=page["nextCursor"])
                page = (await session.list_tools(params=asked)).model_dump(by_alias=True)
                if not page["tools"]:
                    break
                tools += page["tools"]
            return tools

        try:
            self._result(self._opened, seconds)
            return self._result(self._send(listed), seconds)
        except Exception as error:
            self.close()
            cause = self._ended.exception() if self._ended.done() and not isinstance(error, TimeoutError) else None
            fix = "Start it, or correct the address." if self._spec.url else "Check that it serves MCP over stdio."
            failed = f"The MCP server of --tools {self._spec} did not start ({_reason(cause or error)})."
            raise UserError(f"{failed} {fix}{self.stderr()}") from error

    def stderr(self) -> str:
        """The end of what the process wrote to standard error, as the last part of a message."""
        file = self._stderr.fileno()
        tail = os.pread(file, _STDERR_BYTES, max(0, os.fstat(file).st_size - _STDERR_BYTES)).decode(errors="replace")
        return f" It wrote:\n{tail.strip()}" if tail.strip() else ""

    def _responds(self) -> bool:
        """Whether the server still answers anything."""
        with suppress(_Lost):
            probe, deadline = self._send(lambda session: session.list_tools()), time.monotonic() + PROBE_SECONDS
            watched = [probe, *self._pending]
            while self.is_open and time.monotonic() < deadline and not (probe.done() or any(map(_answered, watched))):
                time.sleep(TICK_SECONDS)
            probe.cancel()
            return any(map(_answered, watched))
        return False

    def call(self, name: str, arguments: Json, seconds: float) -> Json:
        """A server may answer one call at a time, so the clock restarts whenever an earlier call is answered."""
        with self._lock:
            earlier, request = self._pending, self._send(lambda session: session.call_tool(name, arguments))
        deadline, responded = time.monotonic() + seconds, False
        try:
            while not wait([request, self._ended, self._closing], TICK_SECONDS, FIRST_COMPLETED).done:
                finished = {other for other in earlier if other.done()}
                if any(map(_answered, finished)):
                    deadline, responded = time.monotonic() + seconds, False
                earlier = earlier - finished
                if time.monotonic() < deadline:
                    continue
                if earlier and not responded:  # It may be queued behind a call that hangs.
                    responded = self._responds()
                    continue
                if not (responded or self._responds()):
                    self.close()
                raise TimeoutError(f"No result within {seconds:g} seconds.")
            if _answered(request):
                return request.result().model_dump(by_alias=True, mode="json")
            if request.done() and not request.cancelled() and self._responds():
                raise ValueError(first_line(request.exception() or _Lost()))
            self.close()
            raise _Lost
        finally:
            with suppress(RuntimeError):  # Its event loop has closed.
                request.cancel()

    def close(self) -> None:
        """End the session. The SDK closes a process's input, and then kills its group if it stays."""
        with self._lock:
            if not self._closing.done():
                self._closing.set_result(None)
        wait([self._ended], CLOSE_SECONDS)


class McpServer:
    """Connects on first use, and again after the server has died or hung."""

    def __init__(self, spec: McpSpec) -> None:
        self.spec = spec
        self._connection: _Connection | None = None
        self._listed: list[Json] = []
        self._failure: tuple[float, UserError] | None = None
        self._connecting, self._retrying = threading.Lock(), threading.Lock()

    def _connected(self, seconds: float) -> _Connection:
        asked = time.monotonic()
        with self._connecting:
            if self._failure and self._failure[0] > asked:  # It failed to start while this caller waited.
                raise self._failure[1]
            if not (self._connection and self._connection.is_open):
                if self._connection and not self._failure:
                    self._connection.close()
                    log.warning(f"The MCP server of --tools {self.spec} stopped answering. Connecting to it afresh.")
                self._connection = connection = _Connection(self.spec)
                try:
                    self._listed, self._failure = connection.start(max(START_SECONDS, seconds)), None
                except UserError as error:
                    self._failure = time.monotonic(), error
                    raise
                return connection
            return self._connection

    def tools(self, seconds: float) -> list["McpTool"]:
        self._connected(seconds)
        if not self._listed:
            raise UserError(f"The MCP server of --tools {self.spec} offers no tools. Name another.")
        return [McpTool(self, listed, seconds) for listed in self._listed]

    def call(self, name: str, arguments: Json, seconds: float) -> Json:
        """Calls that are lost with the server are sent once more, one at a time, so that only the culprit fails."""
        try:
            with suppress(_Lost):
                return self._connected(seconds).call(name, arguments, seconds)
            with self._retrying:
                if self._failure:
                    raise self._failure[1]
                if not self._connection:  # The run has ended.
                    raise CancelledError
                connection = self._connected(seconds)
                with suppress(_Lost):
                    return connection.call(name, arguments, seconds)
            raise Unscorable(f"The MCP server of --tools {self.spec} died in a call of {name}.{connection.stderr()}")
        except UserError as error:
            raise Unscorable(str(error)) from None

    def close(self) -> None:
        connection, self._connection, self._failure = self._connection, None, None
        if connection:
            connection.close()


class McpTool:
    """One of a server's tools. It keeps its own time limit, and returns content blocks."""

    def __init__(self, server: McpServer, listed: Json, seconds: float) -> None:
        self.__name__: str = listed["name"]
        parameters = {"type": "object", "properties": {}} | inlined(listed["inputSchema"])
        self.schema = tool_schema(self.__name__, listed["description"] or "", parameters)
        self._call = partial(server.call, self.__name__, seconds=seconds)

    def __call__(self, /, **arguments: Any) -> list[Json] | str:
        result = self._call(arguments)
        blocks = list(map(_block, result["content"]))
        for block in blocks[:-1]:  # A server gives each item of a list as a block.
            block |= {"text": block["text"] + "\n"} if block["type"] == "text" else {}
        if result["isError"]:
            raise ValueError("".join(block.get("text", "") for block in blocks) or "The tool failed.")
        structured = result["structuredContent"]
        return blocks or ("" if structured is None else json.dumps(structured, ensure_ascii=False))


def _block(block: Json) -> Json:
    """Any MCP content as a text or an image block."""
    resource = block.get("resource") or {}
    if block["type"] in ("text", "image"):
        return block
    if resource.get("blob") and str(resource.get("mimeType")).startswith("image/"):
        return {"type": "image", "data": resource["blob"]}
    text = resource.get("text") or block.get("uri") or f"[{resource.get('uri') or block['type']} left out]"
    return {"type": "text", "text": text}


_servers: dict[McpSpec, McpServer] = {}
_commands_running: list[None] = []
logging.getLogger("mcp").addHandler(logging.NullHandler())  # Its failures are reported here, without its tracebacks.


def load_mcp_tools(spec: str, seconds: float) -> list[McpTool]:
    parsed = McpSpec.parse(spec)
    return _servers.setdefault(parsed, McpServer(parsed)).tools(seconds)


@atexit.register
def close_servers() -> None:
    for server in list(_servers.values()):
        server.close()


@contextmanager
def closing_servers() -> Iterator[None]:
    """Close the servers once the last such block in this process ends."""
    _commands_running.append(None)
    try:
        yield
    finally:
        _commands_running.pop()
        if not _commands_running:
            close_servers()
