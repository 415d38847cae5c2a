"""The machine's read bandwidth: the limit on decoding speed."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .backends import default_threads
from .errors import MtpError

if TYPE_CHECKING:
    from .backends.cpu import NativeOps

POOL_BYTES = 2**30  # well beyond any cache


def native_ops(threads: int | None, simd: str | None = None) -> "NativeOps":
    try:
        from .backends.cpu import NativeOps, simd_targets
    except ImportError as error:
        raise MtpError(
            "the native kernels are not compiled; install a C++20 compiler, then reinstall mtp-bench"
        ) from error
    if simd not in (None, *simd_targets()):
        raise MtpError(f"this CPU cannot run {simd!r}; use one of {', '.join(simd_targets())}")
    return NativeOps("bfloat16", threads or default_threads(), True, simd)


def byte_pool() -> NDArray[np.uint8]:
    """Bytes from 0x20 to 0x3f, which are ordinary numbers however they are read."""
    pool = np.empty((POOL_BYTES // 2**20, 2**20), np.uint8)
    pool[:] = np.random.default_rng(0).integers(0x20, 0x40, 2**20, np.uint8)
    return pool.reshape(-1)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def read_bandwidth(threads: int | None) -> float:
    """Bytes per second: the median of several passes that prefetch and read, and do nothing else."""
    ops, pool = native_ops(threads), byte_pool()
    return POOL_BYTES / float(np.median([seconds(lambda: ops.read_all(pool)) for _ in range(9)]))
