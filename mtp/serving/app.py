"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mtp_runtime.tokenizer import Tokenizer

from .errors import ApiError, logged
from .metrics import Metrics
from .requests import ChoiceRequest, RequestReader
from .responses import ChatWriter, Writer
from .scheduler import Job, Scheduler, Update
from .schemas import ChatBody, CompletionBody, parse_body

_KEEP_ALIVE_S = 10  # a long prompt or tool call gives nothing to send, and clients time out on silence
_MOST_DROPPED = 10**8  # bytes
_LARGE = 10**5  # bytes; larger bodies are read one at a time, so that their memory does not add up
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


class _Exchange:
    """One request's jobs. They are cancelled as soon as the client is gone, whether or not anything is being sent."""

    def __init__(
        self, request: Request, scheduler: Scheduler, choices: Sequence[ChoiceRequest], writer: Writer
    ) -> None:
        loop, self._writer = asyncio.get_running_loop(), writer
        self._events: asyncio.Queue[Update | ApiError] = asyncio.Queue()

        def send(event: Update | ApiError) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        events = self._events
        self._jobs = [Job(writer.name, choice, each, send) for choice, each in enumerate(choices)]
        scheduler.submit(self._jobs)
        self._watcher = asyncio.create_task(self._watch(request))

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(ApiError(499, "the client has gone"))
        self._close()

    def _close(self) -> None:
        for job in self._jobs:
            job.cancelled = True
        self._watcher.cancel()

    async def _next(self) -> Update:
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        self._writer.note(event)
        return event

    async def whole(self) -> Response:
        updates = []
        try:
            while not self._writer.is_complete:
                updates.append(await self._next())
        finally:
            self._close()
        # In pieces, as `json.dumps` would hold up every thread for as long as a large response takes.
        text = await run_in_threadpool(lambda: "".join(_ENCODER.iterencode(self._writer.whole(updates))))
        return Response(text, media_type="application/json")

    async def stream(self, with_usage: bool, metrics: Metrics) -> AsyncIterator[str]:
        def event(content: Any) -> str:
            return f"data: {json.dumps(content)}\n\n"

        try:
            for chunk in self._writer.opening():
                yield event(chunk)
            while not self._writer.is_complete:
                try:
                    async with asyncio.timeout(_KEEP_ALIVE_S):
                        text = event(self._writer.chunk(await self._next()))
                except TimeoutError:
                    text = ": working\n\n"
                yield text
                await asyncio.sleep(0)  # many updates may be waiting, and so may other clients
            if with_usage:
                yield event(self._writer.usage_chunk())
            yield "data: [DONE]\n\n"
        except Exception as error:
            failure = error if isinstance(error, ApiError) else logged(error)
            metrics.errors.labels(failure.status).inc()
            yield event(failure.body)
        finally:
            self._close()


async def _read_body(request: Request, limit: int) -> bytes:
    """The whole body. One over the limit is read and dropped: most clients read no answer until they have sent it."""
    body, size = bytearray(), 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= limit:
                body += chunk
            elif size > limit + _MOST_DROPPED:
                break
    except ClientDisconnect:
        raise ApiError(499, "the client has gone") from None
    if size > limit:
        raise ApiError(413, f"the body is over {limit} bytes; shorten it, or raise --max-body-mb")
    return bytes(body)


def make_app(
    name: str,
    tokenizer: Tokenizer,
    reader: RequestReader,
    scheduler: Scheduler,
    metrics: Metrics,
    key: str | None,
    limit: int,
) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())):
            raise ApiError(401, "the API key is missing or wrong; send it as a bearer token", code="invalid_api_key")

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(check_key)])
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "mtp-bench"}
    card |= {"max_model_len": reader.context}

    one_large = asyncio.Lock()

    def read(
        kind: type[ChatBody | CompletionBody], raw: bytes
    ) -> tuple[ChatBody | CompletionBody, list[ChoiceRequest]]:
        body = parse_body(kind, raw, limit)
        scheduler.check_room(body.per_prompt * (len(body.prompt) if isinstance(body, CompletionBody) else 1))
        return body, reader.choices(body)

    async def answer(request: Request, kind: type[ChatBody | CompletionBody], writer_kind: type[Writer]) -> Response:
        raw = await _read_body(request, limit)
        async with one_large if len(raw) > _LARGE else nullcontext():
            body, choices = await run_in_threadpool(read, kind, raw)
        exchange = _Exchange(request, scheduler, choices, writer_kind(name, tokenizer, body, len(choices)))
        if not body.stream:
            return await exchange.whole()
        events = exchange.stream(bool(body.stream_options.include_usage), metrics)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, ChatWriter)

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionBody, Writer)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Response:
        if wanted != name:
            raise ApiError(404, f"the only model here is {name}", "model", "model_not_found")
        return JSONResponse(card)

    @guarded.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        scheduler.check_health()
        return JSONResponse({"status": "ok"})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        metrics.errors.labels(error.status).inc()
        return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}; this server has POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        return await refuse(request, ApiError(error.status_code, message))

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return await refuse(request, ApiError(500, str(error) or type(error).__name__))  # uvicorn logs it

    app.include_router(guarded)
    return app
