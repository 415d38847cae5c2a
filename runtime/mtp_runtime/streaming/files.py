"""Reads parts of a checkpoint's files, and notices when they change."""

import fcntl
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Ops

from ..pages import Place

ALIGNMENT = 4096  # of offsets, lengths and buffers, as reads past the file cache need


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    spare = np.empty(count + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:count]


class WeightFile:
    def __init__(self, place: Place, ops: Ops, file_cache: bool) -> None:
        self.path = place.path
        try:
            self._descriptor = os.open(self.path, os.O_RDONLY | (0 if file_cache else getattr(os, "O_DIRECT", 0)))
            weakref.finalize(self, os.close, self._descriptor)
            if sys.platform == "darwin":
                fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, not file_cache)
            elif file_cache:
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # the next expert is not wanted
        except OSError as error:
            fix = "check the file" if file_cache else "its file system may need the file cache; drop --no-file-cache"
            raise MtpError(f"cannot open {self.path} for streaming: {error.strerror}; {fix}") from error
        self._stamp = (len(place.mapping), os.fstat(self._descriptor).st_mtime_ns)
        self._tripped: Callable[[], bool] = ops.guard(np.frombuffer(place.mapping, np.uint8))

    def _failure(self, cause: str) -> MtpError:
        return MtpError(f"{self.path} {cause} while its experts were streamed; restore it, then load the model again")

    def check(self) -> None:
        """Raises if the file has changed. What was computed from its mapped weights holds only if this then passes."""
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != self._stamp:
            raise self._failure("shrank" if now.st_size < self._stamp[0] else "changed")
        if self._tripped():
            raise self._failure("could not be read")

    def read(self, start: int, needed: int, into: Any) -> None:
        """Fills `into`, which may reach past the end of the file; its first `needed` bytes may not."""
        done = 0
        while done < needed:
            try:
                count = os.preadv(self._descriptor, [into[done:]], start + done)
            except OSError as error:
                raise self._failure(f"could not be read ({error.strerror})") from error
            if not count:
                raise self._failure("shrank")
            done += count
