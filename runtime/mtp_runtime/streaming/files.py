"""Reads parts of a checkpoint's files."""

import fcntl
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError

from ..pages import Place
from ..watch import file_failure

ALIGNMENT = 4096  # of offsets, lengths and buffers, as reads past the file cache need


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    spare = np.empty(count + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:count]


class WeightFile:
    def __init__(self, place: Place, file_cache: bool) -> None:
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

    def read(self, start: int, needed: int, into: Any) -> None:
        """Fills `into`, which may reach past the end of the file; its first `needed` bytes may not."""
        done = 0
        while done < needed:
            try:
                count = os.preadv(self._descriptor, [into[done:]], start + done)
            except OSError as error:
                raise file_failure(self.path, f"could not be read ({error.strerror})") from error
            if not count:
                raise file_failure(self.path, "shrank")
            done += count
