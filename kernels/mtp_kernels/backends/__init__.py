"""The back ends, and what each can do. Each is imported only once it is chosen."""

import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from ..errors import MtpError, MtpWarning
from ..ops import Ops
from ..weights import MINIFLOATS, PACKED_GGUF_TYPES
from .mlx import CARRIED
from .reference import ReferenceOps


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What can be known of a back end without opening it."""

    maps_weights: bool  # it reads the checkpoint's own pages, and holds no copy
    packed_types: tuple[str, ...]  # the encodings that it has kernels for, beside floats and affine
    repacked_bits: Mapping[str, int]  # bits per weight, for those of them that it holds in a wider packed form
    repacked_groups: Mapping[str, int] = field(default_factory=dict)  # weights to a further two floats of the dtype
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
        packed_types=(*CARRIED, "MXFP4", *MINIFLOATS),
        repacked_bits={name: layout.bits for name, layout in CARRIED.items()},
        repacked_groups={name: layout.group for name, layout in CARRIED.items()},
        batch_invariant=False,
        has_threads=False,
        quantizes_activations=False,
        rounds_logits=True,
        uses_gpu=True,
    ),
}


def parse_device(name: str) -> str:
    if name.lower() not in ("cpu", "gpu"):
        raise MtpError(f"unknown device {name!r:.40}; use cpu or gpu")
    return name.lower()


def choose_backend(name: str | None, device: str | None = None) -> str:
    """The back end of that name, or else the default, which for a GPU is the one that can use it."""
    if name is None:
        apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
        return "mlx" if device == "gpu" or (apple_silicon and find_spec("mlx")) else "cpu"
    if name.lower() not in BACKENDS:
        raise MtpError(f"unknown back end {name!r}; use cpu or mlx")
    if device == "gpu" and not BACKENDS[name.lower()].uses_gpu:
        raise MtpError(f"the {name.lower()} back end cannot use a GPU; use --backend mlx, or drop --device gpu")
    return name.lower()


def _performance_cores() -> int:
    """A Mac's cores that are not efficiency cores, or 0 if it does not say. Some chips have two faster kinds."""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, timeout=10).stdout
        slow = re.findall(r"hw\.perflevel(\d+)\.name: Efficiency", listed)
        counts = re.findall(r"hw\.perflevel(\d+)\.physicalcpu: (\d+)", listed)
        return sum(int(count) for level, count in counts if level not in slow)
    return 0


def default_threads() -> int:
    """The physical cores that this process may use, within its container's CPU quota. On a Mac, the fast ones."""
    if sys.platform != "linux":
        import psutil

        return _performance_cores() or int(psutil.cpu_count(logical=False) or 1)
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return len(cores) if quota == "max" else max(1, min(len(cores), int(quota) // int(period)))


def make_ops(
    backend: str, dtype: str, threads: int | None = None, quantize_activations: bool = True, device: str | None = None
) -> Ops:
    if backend == "mlx":
        try:
            from .mlx.ops import MlxOps
        except ImportError as error:
            raise MtpError(f"MLX cannot be imported here ({error}); install mlx-lm or use --backend cpu") from error
        return MlxOps(dtype, device)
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
    return NativeOps(dtype, threads or default_threads(), quantize_activations and dtype != "float32")
