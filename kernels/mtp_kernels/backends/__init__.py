"""The back ends, and what each can do. Each is imported only once it is chosen."""

import os
import platform
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..errors import MtpError, MtpWarning
from ..ops import Ops
from ..weights import MINIFLOATS, PACKED_GGUF_TYPES
from .reference import ReferenceOps


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What can be known of a back end without opening it."""

    maps_weights: bool  # it reads the checkpoint's own pages, and holds no copy
    packed_types: tuple[str, ...]  # the encodings that it has kernels for, beside floats and affine
    repacked_bits: Mapping[str, int]  # bits per weight, for those of them that it holds in a wider packed form
    batch_invariant: bool  # a row has the same bits whatever its block, batch, chunk or thread count
    has_threads: bool
    quantizes_activations: bool  # it can, for packed weights
    rounds_logits: bool  # to the activations' type
    uses_gpu: bool  # where there is one


BACKENDS = {
    "cpu": Capabilities(
        maps_weights=True,
        packed_types=(*PACKED_GGUF_TYPES, "mxfp4"),
        repacked_bits={"mxfp4": 6},
        batch_invariant=True,
        has_threads=True,
        quantizes_activations=True,
        rounds_logits=False,
        uses_gpu=False,
    ),
    "mlx": Capabilities(
        maps_weights=False,
        packed_types=tuple(MINIFLOATS),
        repacked_bits={},
        batch_invariant=False,
        has_threads=False,
        quantizes_activations=False,
        rounds_logits=True,
        uses_gpu=True,
    ),
}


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


def make_ops(backend: str, dtype: str, threads: int | None = None, quantize_activations: bool = True) -> Ops:
    threads = threads or default_threads()
    if backend == "mlx":
        try:
            from .mlx.ops import MlxOps
        except ImportError as error:
            raise MtpError(f"MLX cannot be imported here ({error}); install mlx-lm or use --backend cpu") from error
        return MlxOps(dtype)
    try:
        from .cpu import NativeOps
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
