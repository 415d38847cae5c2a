"""Threads that read parts of files, for every back end: compiled if they can be, so that they never take the GIL."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TOO_SHORT = -1
Failure = tuple[int, int]  # a file's descriptor, and an errno or TOO_SHORT


class Read(NamedTuple):
    """`room` bytes of a file, which may reach past its end. The first `needed` may not."""

    descriptor: int
    start: int
    needed: int
    at: int  # in the buffer
    room: int


class Reading:
    """The progress of reads that were started together."""

    def __init__(self, jobs: Sequence[Future[Failure | None]]) -> None:
        self._jobs = jobs

    def done(self) -> bool:
        return all(job.done() for job in self._jobs)

    def wait(self) -> None:
        wait(self._jobs)

    def failure(self) -> Failure | None:
        """Of any of them, once all are done."""
        return next(filter(None, (job.result() for job in self._jobs)), None) if self.done() else None


def _fill(buffer: NDArray[np.uint8], read: Read, after: Sequence[Reading]) -> Failure | None:
    for earlier in after:
        earlier.wait()
    done = 0
    while done < read.needed:
        try:
            count = os.preadv(read.descriptor, [buffer[read.at + done : read.at + read.room].data], read.start + done)
        except OSError as error:
            return read.descriptor, error.errno or TOO_SHORT
        if not count:
            return read.descriptor, TOO_SHORT
        done += count
    return None


class ReferenceReaders:
    """Threads that read. A forked process needs its own.

    These begin reads in the order in which they were given. The compiled ones go by turns, lowest first, and hold back
    any turn but 0 while `spare_bytes` are in flight.
    """

    def __init__(self, threads: int, spare_bytes: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "mtp-reader")

    def start(self, buffer: NDArray[np.uint8], reads: Sequence[Read], after: Sequence[Reading], turn: int) -> Reading:
        """None of them begins until `after`, which are of these readers and no longer wanted, have ended."""
        return Reading([self._threads.submit(_fill, buffer, read, tuple(after)) for read in reads])

    def hurry(self, reading: Reading) -> None:
        """Gives it turn 0."""

    def drop(self, reading: Reading) -> int:
        """Says that it is no longer wanted. Returns the bytes that so will not be read."""
        return 0


Readers = ReferenceReaders
with suppress(ImportError):
    from . import _native  # type: ignore[attr-defined]

    Readers = _native.Readers  # type: ignore[misc]
