"""The OpenAI-compatible endpoint, for agents in training and for `serve`."""

import asyncio
import json
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ..endpoint.completions import ChatCompletion
from ..endpoint.fields import Refusal
from ..endpoint.requests import Answer, Asked, Piece
from ..endpoint.responses import ModelResponse
from ..system.errors import UserError

MAX_BYTES = 8 * 2**20
"""The maximum size of a request body."""
Exchange = ChatCompletion | ModelResponse
Update = tuple[int, Piece | Answer]
"""A choice's number, with more of its text or with its whole answer."""


def application(
    answer: Callable[[Asked], Future[Answer]], admits: Callable[[str, str], bool], models: Sequence[str]
) -> Starlette:
    """`answer` is called once for each choice. `admits` gets a request's key, and the host that it was sent to."""

    def key_of(request: Request) -> str:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        if not admits(key, request.url.hostname or ""):
            raise Refusal("The API key is not known here.", 401, "invalid_api_key")
        return key

    async def generate(api: type[Exchange], request: Request) -> Response:
        key, body = key_of(request), bytearray()
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            raise Refusal("Send the request as application/json.", 415)  # Blocks cross-site form posts.
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BYTES:
                raise Refusal(f"The request is over {MAX_BYTES:,} bytes.", 413, "request_too_large")
        try:
            exchange = api(json.loads(body), key)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The request is not JSON ({error}).") from error
        updates = _updates(request, exchange.asked, answer)
        if exchange.asked.body.get("stream"):  # Until the first update, a refusal can still have its status.
            return StreamingResponse(_events(exchange, await anext(updates), updates), media_type="text/event-stream")
        answers = {choice: update async for choice, update in updates if isinstance(update, Answer)}
        whole = exchange.whole([answers[choice] for choice in sorted(answers)])
        return Response(json.dumps(whole), media_type="application/json")

    async def listed(request: Request) -> Response:
        key_of(request)
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "grpo-recipes"} for name in models]
        return JSONResponse({"object": "list", "data": data})

    async def other(request: Request) -> Response:
        raise Refusal("This endpoint has /v1/chat/completions, /v1/responses and /v1/models.", 404, "not_found")

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, Refusal)
        return Response(json.dumps({"error": error.as_json()}), error.status, media_type="application/json")

    async def gone(request: Request, error: Exception) -> Response:
        return Response(status_code=499)

    routes = [
        Route("/v1/chat/completions", partial(generate, ChatCompletion), methods=["POST"]),
        Route("/v1/responses", partial(generate, ModelResponse), methods=["POST"]),
        Route("/v1/models", listed),
        Route("/{rest:path}", other, methods=["GET", "POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={Refusal: refused, ClientDisconnect: gone})


async def _updates(request: Request, asked: Asked, answer: Callable[[Asked], Future[Answer]]) -> AsyncIterator[Update]:
    """Until every choice is answered. If the client leaves, or one of them fails, the rest are cancelled."""
    loop, coming = asyncio.get_running_loop(), list[Future[Answer]]()
    arrived: asyncio.Queue[tuple[int, Piece | Future[Answer]] | None] = asyncio.Queue()

    def put(choice: int, item: Piece | Future[Answer]) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            loop.call_soon_threadsafe(arrived.put_nowait, (choice, item))

    def cancel(_: object) -> None:
        arrived.put_nowait(None)
        for pending in coming:
            pending.cancel()

    # The body has been read, so only a disconnection can follow.
    left = asyncio.ensure_future(request.receive())
    left.add_done_callback(cancel)
    try:
        for choice in range(unanswered := asked.choices):
            send = partial(put, choice)
            coming.append(answer(replace(asked, choice=choice, send=send if asked.body.get("stream") else None)))
            coming[-1].add_done_callback(send)
        while unanswered:
            if (item := await arrived.get()) is None:
                raise ClientDisconnect
            choice, update = item
            unanswered -= isinstance(update, Future)
            yield choice, update.result() if isinstance(update, Future) else update
    finally:
        left.cancel()


async def _events(exchange: Exchange, first: Update, later: AsyncIterator[Update]) -> AsyncIterator[str]:
    sent, answers = [Piece("", [])] * exchange.asked.choices, {}
    yield "".join(exchange.opening())
    coming: Update | None = first
    try:
        while coming:
            choice, update = coming
            before = sent[choice]
            if isinstance(update, Answer):
                answers[choice], update = update, _rest(update, before)
            sent[choice] = Piece(before.text + update.text, [*(before.logprobs or ()), *(update.logprobs or ())])
            if update.text or update.logprobs:
                yield "".join(exchange.piece(choice, update))
            coming = await anext(later, None)
        yield "".join(exchange.ending([answers[choice] for choice in sorted(answers)]))
    except Refusal as error:
        yield "".join(exchange.failure(error))
    except ClientDisconnect:
        return


def _rest(answer: Answer, sent: Piece) -> Piece:
    """What has not been streamed. The parser of calls may have changed the white space in what has."""
    text, start = answer.message.text, len(sent.text)
    if not text.startswith(sent.text):
        ends = [0, *(place + 1 for place, letter in enumerate(text) if not letter.isspace())]
        start = ends[min(len("".join(sent.text.split())), len(ends) - 1)]
    return Piece(text[start:], answer.logprobs and answer.logprobs[len(sent.logprobs or ()) :])


@contextmanager
def listening(app: Starlette, host: str = "127.0.0.1", port: int = 0, keep_alive: bool = False) -> Iterator[str]:
    """Serves on a thread, and yields the base URL. Port 0 takes a free one.

    Each episode of an agent has its own event loop, while frameworks share one connection pool in the process. So by
    default no connection is kept open, which another loop might then take.
    """
    try:
        bound = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Give another --host or --port.") from error
    headers = [] if keep_alive else [("connection", "close")]
    config = uvicorn.Config(
        app, headers=headers, log_config=None, log_level="critical", lifespan="off", timeout_graceful_shutdown=1
    )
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
