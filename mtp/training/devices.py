"""Where training runs, and what fits there."""

import math

import torch

from mtp_kernels.backends import default_threads
from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.footprint import memory_limit, size_text, state_bytes
from mtp_runtime.schema import Spec, head_schema, trunk_schema

from ..model import parse_dtype
from .torch_ops import TorchOps


def choose_ops(device: str | None, dtype: str | None, threads: int | None) -> TorchOps:
    """The operations that the target runs on. The head always trains in float32."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = [*(["cuda", *gpus] if gpus else []), *["mps"] * torch.backends.mps.is_available(), "cpu"]
    device = (device or present[0]).lower()
    if device not in present:
        raise MtpError(f"torch has no device {device!r} here; use {' or '.join(present)}")
    torch.set_num_threads(threads or default_threads())
    return TorchOps(device, parse_dtype(dtype or ("float32" if device == "cpu" else "bfloat16")))


def _memory(ops: TorchOps) -> int:
    if ops.device.type == "cuda":
        return int(torch.cuda.get_device_properties(ops.device).total_memory)
    return int(torch.mps.recommended_max_memory()) if ops.device.type == "mps" else memory_limit()


def _count(schema: dict[str, Spec]) -> int:
    return sum(math.prod(spec.shape) for spec in schema.values())


def _target_bytes(checkpoint: Checkpoint, ops: TorchOps) -> int:
    return _count(trunk_schema(checkpoint.config)) * FLOAT_TYPES[ops.dtype].itemsize


def refuse_oversized(checkpoint: Checkpoint, ops: TorchOps) -> None:
    """Raises if the target, or the head with its gradients, momenta and updates, does not fit. They take turns."""
    needed = max(_target_bytes(checkpoint, ops), 16 * _count(head_schema(checkpoint.config)))
    if needed > 0.9 * _memory(ops):
        fix = "--dtype bfloat16 or a larger device" if ops.dtype == "float32" else "a larger device"
        raise MtpError(
            f"training decodes {checkpoint.path} to {ops.dtype} and needs {size_text(needed)}, "
            f"but {ops.simd} has {size_text(_memory(ops))}; use {fix}"
        )


def sequences_that_fit(checkpoint: Checkpoint, ops: TorchOps, length: int) -> int:
    """How many sequences fit in half of the memory that the target leaves."""
    spare = _memory(ops) - _target_bytes(checkpoint, ops)
    return max(1, spare // 2 // state_bytes(checkpoint, ops.dtype, length))
