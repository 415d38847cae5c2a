"""Starting and stopping."""

import ipaddress
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import uvicorn

from mtp_kernels.errors import MtpError
from mtp_runtime.vision.images import Image

from ..engine.prompts import tokenizer_of
from ..engine.request import Options
from ..model import Model
from ..terminal import note
from .app import make_app
from .metrics import Metrics
from .recording import Recorder
from .requests import RequestReader
from .scheduler import Scheduler


@dataclass(frozen=True)
class ServerSettings:
    """The flags of `mtp serve`, which hold the defaults."""

    name: str
    host: str
    port: int
    api_key: str | None
    batch_size: int
    queue: int
    context: int | None
    prefix_bytes: int
    body_bytes: int
    record: Path | None
    images: Sequence[Image] = ()  # that go before every chat's first question


def _listener(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise MtpError(
            f"cannot listen on {host!r:.80}, port {port}: {cause}; choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
    return listener


class Server(uvicorn.Server):
    """The HTTP server. It takes the port before it loads the model, so that a port in use shows at once."""

    def __init__(self, settings: ServerSettings, load: Callable[[], tuple[Model, Options]]) -> None:
        self._listener = _listener(settings.host, settings.port)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            note("warning: anyone who can reach this port can use the model; set --api-key")
        self.scheduler = scheduler = Scheduler(settings.batch_size, settings.queue, settings.prefix_bytes)
        scheduler.observers += [Recorder(settings.record)] if settings.record else []
        readers = []

        def prepare() -> Model:
            model, defaults = load()
            readers.append(RequestReader(model, defaults, settings.context, settings.images))
            return model

        model = scheduler.start(prepare)
        scheduler.observers.append(metrics := Metrics(model, scheduler))
        tokenizer = tokenizer_of(model.checkpoint)
        app = make_app(settings.name, tokenizer, readers[0], scheduler, metrics, settings.api_key, settings.body_bytes)
        super().__init__(
            uvicorn.Config(app, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=60)
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stops on a signal: requests end with an error after this round. A second signal does not wait."""
        self.force_exit, self.should_exit = self.should_exit, True
        self.scheduler.stop()

    def serve_until_stopped(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self.scheduler.stop()
            if not self.force_exit:
                self.scheduler.join()
