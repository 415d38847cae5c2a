"""Requests to one server, timed as they arrive. With no redirect and no proxy, a key goes nowhere else."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mtp import MtpError

Json = dict[str, Any]
_LONGEST_LINE = 2**24  # bytes
_LONGEST_STREAM, _BYTES_A_TOKEN = 2**24, 2**12  # a stream may have the first, and the second for each token


class ServerError(MtpError):
    """A request that failed. Its message has no key in it."""


class Stalled(ServerError):
    pass


class Stream(NamedTuple):
    sent: float
    events: list[tuple[float, Json]]  # each with the time at which it came


def _said(content: Any) -> str:
    """An error's message, from any of the shapes that servers give it."""
    for key in ("error", "message", "detail"):
        content = content.get(key, content) if isinstance(content, dict) else content
    return " ".join(str(content).split())


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float
    key: str | None = field(default=None, repr=False)

    def _hidden(self, text: str) -> str:
        return (text.replace(self.key, "[the key]") if self.key else text)[:200]

    def _stalled(self) -> Stalled:
        return Stalled(f"the server sent no token for {self.timeout:g} s; restart it, or raise --timeout")

    @contextlib.contextmanager
    def _response(self, route: str, body: Json | None, headers: Mapping[str, str]) -> Iterator[Any]:
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json", **headers}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            with contextlib.closing(kind(url.netloc, timeout=self.timeout)) as connection:
                method, content = ("POST", json.dumps(body)) if body else ("GET", None)
                connection.request(method, url.path + route, content, headers)
                with connection.getresponse() as response:
                    yield response
        except TimeoutError:
            raise self._stalled() from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = self._hidden(getattr(error, "strerror", None) or type(error).__name__)
            raise ServerError(f"the connection to {self.url} failed ({cause}); check that the server runs") from None

    def _whole(self, response: Any) -> str:
        content, deadline = bytearray(), time.perf_counter() + self.timeout
        while len(content) < _LONGEST_LINE and (piece := response.read1(2**16)):
            content += piece
            if time.perf_counter() > deadline:
                raise self._stalled()
        return content.decode(errors="replace")

    def get(self, route: str) -> str | None:
        """The route's text, or None if the server does not give it."""
        with self._response(route, None, {}) as response:
            return self._whole(response) if response.status == 200 else None

    def get_json(self, route: str) -> Json:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(self.get(route) or "{}"), dict):
                return content
        return {}

    def _refusal(self, response: Any) -> ServerError:
        said: Any = self._whole(response)
        with contextlib.suppress(ValueError, RecursionError):
            said = json.loads(said)
        return ServerError(f"the server answered {response.status}: {self._hidden(_said(said))}")

    def _event(self, data: bytes) -> Json:
        try:
            event = json.loads(data)
        except (ValueError, RecursionError):
            event = None
        if not isinstance(event, dict):
            raise ServerError(f"the server sent what is no JSON object: {self._hidden(data.decode(errors='replace'))}")
        if event.get("error"):
            raise ServerError(f"the server failed during its answer: {self._hidden(_said(event))}")
        return event

    def _lines(self, response: Any, room: int) -> Iterator[tuple[float, bytes]]:
        """The data lines. Comments keep a connection alive, but are no progress."""
        latest, rest = time.perf_counter(), b""
        while piece := response.read1(2**16):
            now = time.perf_counter()
            if (room := room - len(piece)) < 0:
                raise ServerError("the server sent far more than max_tokens allows; check that it is the right one")
            *lines, rest = (rest + piece).split(b"\n")
            for line in (line for line in lines if line.startswith(b"data:")):
                if (data := line[5:].strip()) == b"[DONE]":
                    return
                yield (latest := now), data
            if now - latest > self.timeout:
                raise self._stalled()

    def stream(self, route: str, body: Json, headers: Mapping[str, str]) -> Stream:
        """A streamed answer. It is parsed only once it has ended, to take little time from the server."""
        sent = time.perf_counter()
        with self._response(route, body, headers) as response:
            if response.status != 200:
                raise self._refusal(response)
            lines = list(self._lines(response, _LONGEST_STREAM + _BYTES_A_TOKEN * body["max_tokens"]))
        if not lines:
            raise ServerError("the server's answer is not a stream of events; check that it has OpenAI's routes")
        return Stream(sent, [(when, self._event(data)) for when, data in lines])
