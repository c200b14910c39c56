"""The OpenAI-compatible endpoint, for agents in training and for `serve`."""

import asyncio
import json
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ..system.errors import UserError
from .wire import Answer, Asked, Refusal, completion, events, read_request

MAX_BYTES = 8 * 2**20
"""The maximum size of a request body."""


def application(
    answer: Callable[[Asked], Future[Answer]], admits: Callable[[str, str], bool], models: Sequence[str]
) -> Starlette:
    """`answer` is called once for each choice. `admits` gets a request's key, and the host that it was sent to."""

    def key_of(request: Request) -> str:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        if not admits(key, request.url.hostname or ""):
            raise Refusal("The API key is not known here.", 401, "invalid_api_key")
        return key

    async def chat(request: Request) -> Response:
        key, body = key_of(request), bytearray()
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            raise Refusal("Send the request as application/json.", 415)  # Blocks cross-site form posts.
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BYTES:
                raise Refusal(f"The request is over {MAX_BYTES:,} bytes.", 413, "request_too_large")
        try:
            asked = read_request(json.loads(body), key)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The request is not JSON ({error}).") from error
        coming = [asyncio.wrap_future(answer(asked)) for _ in range(int(asked.body.get("n") or 1))]
        whole = completion(asked, await _while_connected(request, coming))
        if asked.body.get("stream"):
            return StreamingResponse(events(asked, whole), media_type="text/event-stream")
        return Response(json.dumps(whole), media_type="application/json")

    async def listed(request: Request) -> Response:
        key_of(request)
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "grpo-recipes"} for name in models]
        return JSONResponse({"object": "list", "data": data})

    async def other(request: Request) -> Response:
        raise Refusal("This endpoint has /v1/chat/completions and /v1/models. Use Chat Completions.", 404, "not_found")

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, Refusal)
        told = {"message": str(error), "type": "invalid_request_error", "param": None, "code": error.code}
        return Response(json.dumps({"error": told}), error.status, media_type="application/json")

    async def gone(request: Request, error: Exception) -> Response:
        return Response(status_code=499)

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", listed),
        Route("/{rest:path}", other, methods=["GET", "POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={Refusal: refused, ClientDisconnect: gone})


async def _while_connected(request: Request, coming: Sequence[asyncio.Future[Answer]]) -> list[Answer]:
    """The answers. If the client leaves, or one of them fails, the rest are cancelled."""
    answers = asyncio.gather(*coming)
    # The body has been read, so only a disconnection can follow.
    left: asyncio.Future = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answers, left], return_when=asyncio.FIRST_COMPLETED)
        if not answers.done():
            raise ClientDisconnect
        return answers.result()
    finally:
        answers.add_done_callback(lambda done: done.cancelled() or done.exception())  # Else asyncio logs it as lost.
        for pending in (left, *coming):
            pending.cancel()


@contextmanager
def listening(app: Starlette, host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    """Serves on a thread, and yields the base URL. Port 0 takes a free one."""
    try:
        bound = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Give another --host or --port.") from error
    config = uvicorn.Config(app, log_config=None, log_level="critical", lifespan="off", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([bound],), daemon=True)
    with bound:
        url = f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}/v1"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
