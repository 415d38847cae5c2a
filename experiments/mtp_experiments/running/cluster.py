"""Runs a sweep's units on a Dask cluster."""

import contextlib
import itertools
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock

from mtp import MtpError

from ..planning.units import Unit
from . import hardware
from .failures import failure
from .local import LocalRunner, Row, identity_row

_LOCK = Path("/tmp/mtp-bench/lock")  # not under TMPDIR, which can differ between the workers of one machine
_CONNECT_S, _IN_FLIGHT = 10, 1024
_runners: dict[str, LocalRunner] = {}  # on a worker: the current sweep's


def _whole_machine() -> filelock.BaseFileLock:
    """A lock that shuts out every other worker and thread here. The system lets go if this process is killed."""
    with contextlib.suppress(FileExistsError):
        _LOCK.parent.mkdir()
        _LOCK.parent.chmod(0o777)  # other users' workers must share it
    return filelock.FileLock(_LOCK, mode=0o666)


def _close_runners() -> None:
    while _runners:
        _runners.popitem()[1].close()


def _run_unit(sweep: str, fresh_process: bool, unit: Unit) -> list[Row]:
    """Runs a unit on a worker, in child processes: there one thread owns MLX, and Dask takes no time from a trial."""
    from distributed import get_worker

    rows: list[Row] = []
    with _whole_machine():
        if sweep not in _runners:
            _close_runners()
            scratch = Path(tempfile.mkdtemp(dir=get_worker().local_directory))  # Dask clears it after a crash
            _runners[sweep] = LocalRunner(scratch, "per arm" if fresh_process else "per model", {})
        _runners[sweep].run(unit, rows.append)
    return [row | {"worker": str(get_worker().name)} for row in rows]


async def _finish(sweep: str) -> None:
    import asyncio

    def close() -> None:
        with _whole_machine():
            if sweep in _runners:
                _close_runners()

    await asyncio.to_thread(close)  # the worker's heartbeat goes on meanwhile


class Cluster:
    def __init__(self, address: str, fresh_process: bool, say: Callable[[str], None]) -> None:
        try:
            import distributed
        except ImportError as error:
            raise MtpError('--scheduler needs Dask; run pip install ".[cluster]" in the checkout') from error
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
        """Runs the units. If a worker dies, Dask runs its unit again on another, whole."""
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
