"""Chooses and makes a back end. Each is imported only once it is chosen."""

import os
import platform
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from .errors import MtpError, MtpWarning
from .ops import Ops
from .reference import ReferenceOps

BACKENDS = ("cpu", "mlx")
MAX_THREADS = 1024


def choose_backend(name: str | None) -> str:
    if name is None:
        apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
        return "mlx" if apple_silicon and find_spec("mlx") else "cpu"
    if name.lower() not in BACKENDS:
        raise MtpError(f"unknown back end {name!r}; use cpu or mlx")
    return name.lower()


def default_threads() -> int:
    """The physical cores that this process may use, within its container's CPU quota."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.cpu_count(logical=False) or 1)
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return len(cores) if quota == "max" else max(1, min(len(cores), int(quota) // int(period)))


def checked_threads(threads: int | None) -> int:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise MtpError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return threads or default_threads()


def make_ops(backend: str, dtype: str, threads: int | None = None, quantize_activations: bool = True) -> Ops:
    threads = checked_threads(threads)
    if backend == "mlx":
        try:
            from .mlx_ops import MlxOps
        except ImportError as error:
            raise MtpError(f"MLX cannot be imported here ({error}); install mlx-lm or use --backend cpu") from error
        return MlxOps(dtype)
    try:
        from .native import NativeOps
    except ImportError:
        warnings.warn(
            "the native kernels are not compiled, so this run is on the slow path (NumPy) and its speeds "
            "mean little; install a C++20 compiler and the Python headers, then reinstall mtp-bench "
            "with pip's --no-cache-dir",
            MtpWarning,
            stacklevel=2,
        )
        return ReferenceOps(dtype)
    return NativeOps(dtype, threads, quantize_activations and dtype != "float32")
