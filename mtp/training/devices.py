"""Where training runs, and what fits there."""

import math
from collections.abc import Mapping

import torch

from mtp_kernels.backends import default_threads
from mtp_kernels.errors import MtpError
from mtp_runtime.config import ModelConfig
from mtp_runtime.footprint import memory_limit, size_text, state_bytes, weight_bytes
from mtp_runtime.schema import Spec

from ..model import Model
from .torch_ops import TorchOps


def choose_ops(device: str | None, threads: int | None) -> TorchOps:
    """The operations that the head trains on."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = [*(["cuda", *gpus] if gpus else []), *["mps"] * torch.backends.mps.is_available(), "cpu"]
    device = (device or present[0]).lower()
    if device not in present:
        raise MtpError(f"torch has no device {device!r} here; use {' or '.join(present)}")
    torch.set_num_threads(threads or default_threads())
    abilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch does not tell
    has_bf16 = device == "cpu" and (abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
    return TorchOps(device, torch.bfloat16 if has_bf16 else torch.float32)


def _memory(ops: TorchOps) -> int:
    if ops.device.startswith("cuda"):
        return int(torch.cuda.get_device_properties(ops.device).total_memory)
    return int(torch.mps.recommended_max_memory()) if ops.device == "mps" else memory_limit()


def refuse_oversized(config: ModelConfig, schema: Mapping[str, Spec], ops: TorchOps) -> None:
    """Raises if the head, with its gradients, momenta and updates and the target's two tables, does not fit."""
    tables = config.vocabulary * config.width * (1 if config.tied else 2)
    needed = 4 * tables + 16 * sum(math.prod(spec.shape) for spec in schema.values())
    if needed > 0.9 * _memory(ops):
        raise MtpError(
            f"training this head needs {size_text(needed)}, but {ops.simd} has {size_text(_memory(ops))}; "
            "use a larger device"
        )


def sequences_that_fit(model: Model, length: int, taps: int) -> int:
    """How many sequences, and what is kept of them, fit in half of the memory that the target leaves."""
    checkpoint, stream = model.checkpoint, model.target.savings.stream
    held = weight_bytes(checkpoint, model.backend, model.dtype, stream.slots if stream else None)
    kept = 4 * length * checkpoint.config.width * (1 + taps)  # two bytes each, and a copy while they are saved
    spare = (model.ops.working_set or memory_limit()) - held
    return max(1, spare // 2 // (state_bytes(checkpoint, model.dtype, length) + kept))
