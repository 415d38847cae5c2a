"""Starting and stopping."""

import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import uvicorn

from mtp_kernels.errors import MtpError

from ..model import Model
from ..request import Options, tokenizer_of
from ..terminal import note
from .app import make_app
from .metrics import Metrics
from .orders import Desk
from .recording import Recorder
from .scheduler import Scheduler


@dataclass(frozen=True)
class Settings:
    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    slots: int = 4
    queue: int = 64
    context: int | None = None
    prefix_bytes: int = 10**9
    body_bytes: int = 8 * 10**6
    record: Path | None = None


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
    """Takes the port before it loads the model, so that a port in use shows at once."""

    def __init__(self, settings: Settings, load: Callable[[], tuple[Model, Options]]) -> None:
        self._listener = _listener(settings.host, settings.port)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            note("warning: anyone who can reach this port can use the model; set --api-key")
        self.scheduler = scheduler = Scheduler(settings.slots, settings.queue, settings.prefix_bytes)
        scheduler.observers += [Recorder(settings.record)] if settings.record else []
        desks = []

        def prepare() -> Model:
            model, defaults = load()
            desks.append(Desk(model, defaults, settings.context))
            return model

        model = scheduler.start(prepare)
        scheduler.observers.append(metrics := Metrics(model, scheduler))
        tokenizer = tokenizer_of(model._checkpoint)
        app = make_app(settings.name, tokenizer, desks[0], scheduler, metrics, settings.api_key, settings.body_bytes)
        super().__init__(
            uvicorn.Config(app, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=60)
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Requests end with an error after the current round. A second signal does not wait for them."""
        self.force_exit, self.should_exit = self.should_exit, True
        self.scheduler.stop()

    def serve_until_stopped(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self.scheduler.stop()
            if not self.force_exit:
                self.scheduler.join()
