"""Notices when a mapped file changes under a model."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Ops

from .pages import Place, joined

_SAMPLES, _SAMPLE_BYTES = 32, 256


def file_failure(path: str, cause: str) -> MtpError:
    return MtpError(f"{path} {cause} while the model was loaded; restore it, then load the model again")


class WatchedFile:
    """Follows the file itself, not its name: one that is renamed, removed or replaced whole stays as it was mapped."""

    def __init__(self, place: Place, ops: Ops) -> None:
        self._path, self._size = place.path, len(place.mapping)
        try:
            self._descriptor = os.open(place.path, os.O_RDONLY)
        except OSError as error:
            raise file_failure(place.path, f"could not be opened ({error.strerror})") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._seen, self._sampled = os.fstat(self._descriptor), self._sample()
        self._tripped = ops.guard(np.frombuffer(place.mapping, np.uint8))

    def _sample(self) -> list[bytes]:
        return [os.pread(self._descriptor, _SAMPLE_BYTES, self._size * n // _SAMPLES) for n in range(_SAMPLES)]

    def check(self) -> None:
        """Raises if the file has changed. What was computed from its weights holds only if this then passes."""
        now = os.fstat(self._descriptor)
        if now.st_size < self._size:
            raise file_failure(self._path, "shrank")
        if now.st_ctime_ns != self._seen.st_ctime_ns or now.st_mtime_ns != self._seen.st_mtime_ns:
            # A new name or mode changes only the first. So does a copy in place that puts the old time back.
            if now.st_mtime_ns != self._seen.st_mtime_ns or self._sample() != self._sampled:
                raise file_failure(self._path, "changed")
            self._seen = now
        if self._tripped():
            raise file_failure(self._path, "could not be read")


def watch(arrays: Iterable[NDArray[Any]], ops: Ops) -> list[WatchedFile]:
    """The files that any of the arrays are mapped from."""
    return [WatchedFile(place, ops) for place in {id(place.mapping): place for place in joined(arrays)}.values()]
