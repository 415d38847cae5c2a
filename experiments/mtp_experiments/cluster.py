"""Runs a sweep's units on a Dask cluster."""

import contextlib
import fcntl
import itertools
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mtp import MtpError

from . import hardware
from .bench import Bench, Row, identity_row
from .plan import Unit
from .trial import failure

_LOCK = Path("/tmp/mtp-bench.lock")  # not under TMPDIR, which can differ between the workers of one machine
_CONNECT_S, _IN_FLIGHT = 10, 1024
_benches: dict[str, Bench] = {}  # on a worker: the current sweep's


@contextlib.contextmanager
def _whole_machine() -> Iterator[None]:
    """Shuts out every other worker and thread here. The system lets go if this process is killed."""
    try:
        descriptor = os.open(_LOCK, os.O_RDONLY)  # another user's file may be opened, but not created again
    except FileNotFoundError:
        descriptor = os.open(_LOCK, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _close_benches() -> None:
    while _benches:
        _benches.popitem()[1].close()


def _run_unit(sweep: str, fresh_process: bool, unit: Unit) -> list[Row]:
    """Models live in child processes, where one thread owns MLX and Dask's own work takes no time from a trial."""
    from distributed import get_worker

    rows: list[Row] = []
    with _whole_machine():
        if sweep not in _benches:
            _close_benches()
            scratch = Path(tempfile.mkdtemp(dir=get_worker().local_directory))  # Dask clears it after a crash
            _benches[sweep] = Bench(scratch, "per arm" if fresh_process else "per model", {})
        _benches[sweep].run(unit, rows.append)
    return [row | {"worker": str(get_worker().name)} for row in rows]


async def _finish(sweep: str) -> None:
    import asyncio

    def close() -> None:
        with _whole_machine():
            if sweep in _benches:
                _close_benches()

    await asyncio.to_thread(close)  # the worker's heartbeat goes on meanwhile


class Cluster:
    def __init__(self, address: str, fresh_process: bool, say: Callable[[str], None]) -> None:
        try:
            import distributed
        except ImportError as error:
            raise MtpError("--scheduler needs Dask; install it with `pip install 'mtp-bench[cluster]'`") from error
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs each failure with a traceback
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, AssertionError) as error:
            raise MtpError(
                f"cannot reach a Dask scheduler at {address!r:.80} ({error!s:.80}); start one with `dask scheduler`"
            ) from error
        self._address, self._fresh_process, self._sweep = address, fresh_process, uuid.uuid4().hex
        if not self._client.nthreads():
            say(f"waiting for workers; start one on each machine with `dask worker {address} --nthreads 1`")

    def memory_for_weights(self) -> float:
        """The least that a worker has."""
        self._client.wait_for_workers(1)
        try:
            return float(min(self._client.run(hardware.memory_for_weights).values(), default=0))
        except Exception as error:  # most likely, a worker cannot import this package
            raise MtpError(f"a worker cannot run mtp-bench ({error!s:.120}); install this release on each") from error

    def run(self, units: Iterable[Unit], emit: Callable[[Row], None]) -> None:
        """If a worker dies, Dask runs its unit again on another, whole."""
        import distributed

        waiting, running = enumerate(units), dict[Any, Unit]()
        finished = distributed.as_completed(loop=self._client.loop)

        def submit(count: int) -> None:
            for place, unit in itertools.islice(waiting, count):
                task = (_run_unit, self._sweep, self._fresh_process, unit)
                running[future := self._client.submit(*task, pure=False, priority=-place)] = unit
                finished.add(future)

        submit(_IN_FLIGHT)
        for future in finished:
            unit = running.pop(future)
            try:
                rows = future.result()
            except BaseException as error:  # a cancelled future raises one that is no Exception
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    raise
                if self._client.status != "running" or future.cancelled():
                    raise MtpError(f"lost the scheduler at {self._address}; run the same command to resume") from None
                rows = [identity_row(unit, entry, turn) | failure(error) for entry, turn in unit.missing]
            future.release()
            for row in rows:
                emit(row)
            submit(1)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the scheduler may be gone
            self._client.cancel(list(self._client.futures))
            self._client.run(_finish, self._sweep, wait=False)
        self._client.close()
