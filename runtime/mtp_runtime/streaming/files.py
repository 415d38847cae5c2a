"""A checkpoint's files, opened for streaming."""

import fcntl
import os
import sys
import weakref

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.readers import TOO_SHORT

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
            self.descriptor = os.open(self.path, os.O_RDONLY | (0 if file_cache else getattr(os, "O_DIRECT", 0)))
            weakref.finalize(self, os.close, self.descriptor)
            if sys.platform == "darwin":
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, not file_cache)
            elif file_cache:
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # the next expert is not wanted
        except OSError as error:
            fix = "check the file" if file_cache else "its file system may need the file cache; drop --no-file-cache"
            raise MtpError(f"cannot open {self.path} for streaming: {error.strerror}; {fix}") from error

    def failure(self, error: int) -> MtpError:
        return file_failure(self.path, "shrank" if error == TOO_SHORT else f"could not be read ({os.strerror(error)})")
