"""What a checkpoint costs in memory and in bytes read, from its headers."""

import math
import re
import resource
import sys
from pathlib import Path

from mtp_kernels.backends import BACKENDS
from mtp_kernels.errors import MtpError
from mtp_kernels.kv_types import KvTypes, row_bytes
from mtp_kernels.weights import FLOAT_TYPES, Weight, parts

from .checkpoint import Checkpoint, is_routed
from .config import ModelConfig

_BEYOND_A_WINDOW = 768  # rows that a sliding cache may hold besides: a chunk of a prompt, and a page that it straddles


def size_text(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def memory_limit() -> int:
    """The machine's memory, or its container's limit."""
    import psutil

    limits = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    texts = [path.read_text().strip() for path in limits if path.exists()]
    return min([int(psutil.virtual_memory().total), *(int(text) for text in texts if text.isdigit())])


def peak_resident_bytes() -> int:
    """This process's peak memory. Linux's `ru_maxrss` would include the peak of the one that started it."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(rb"VmHWM:\s+(\d+) kB", status.read_bytes())):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_expanded(weight: Weight, backend: str) -> bool:
    """Whether the back end has no kernel for the weight, and so decodes it when loading."""
    return not (weight.is_float or weight.group or weight.encoding in BACKENDS[backend].packed_types)


def loaded_bytes(weight: Weight, backend: str, dtype: str) -> int:
    if bits := BACKENDS[backend].repacked_bits.get(weight.encoding):
        count, group = math.prod(weight.shape), BACKENDS[backend].repacked_groups.get(weight.encoding)
        return count * bits // 8 + (2 * FLOAT_TYPES[dtype].itemsize * count // group if group else 0)
    cast = weight.is_float and not BACKENDS[backend].maps_weights
    return (
        math.prod(weight.shape) * FLOAT_TYPES[dtype].itemsize if cast or is_expanded(weight, backend) else weight.nbytes
    )


def _routed(checkpoint: Checkpoint, backend: str, dtype: str) -> list[tuple[int, int]]:
    """The count and the bytes of the routed experts, for the trunk and then the head, whose counts may differ."""
    moe, head = checkpoint.config.moe, checkpoint.head
    bodies = [(moe.experts if moe else 0, checkpoint.tensors), *([(head.experts, head.tensors)] if head else [])]
    return [
        (
            count,
            sum(loaded_bytes(w, backend, dtype) for name in tensors if is_routed(name) for w in parts(tensors[name])),
        )
        for count, tensors in bodies
        if count
    ]


def slot_bytes(checkpoint: Checkpoint, backend: str, dtype: str) -> int:
    """The size of one routed expert in every layer, the head's included."""
    return sum(size // count for count, size in _routed(checkpoint, backend, dtype))


def weight_bytes(checkpoint: Checkpoint, backend: str, dtype: str, slots: int | None = None) -> int:
    """The memory that the weights take. With `slots`, only that many routed experts of each layer are held."""
    whole = sum(loaded_bytes(weight, backend, dtype) for _, weight in checkpoint.weights())
    if not slots:
        return whole
    return whole - sum(max(0, count - slots) * (size // count) for count, size in _routed(checkpoint, backend, dtype))


def _rows_held(config: ModelConfig, layer: int, context: int, is_trunk: bool) -> int:
    """The most rows in a layer's KV cache."""
    window = config.sight(layer).window * is_trunk
    return 0 if config.recurrent[layer] else min(context, window + _BEYOND_A_WINDOW) if window else context


def state_bytes(checkpoint: Checkpoint, dtype: str, context: int, stored: KvTypes | None = None) -> int:
    config, gdn = checkpoint.config, checkpoint.config.gated_delta
    bodies, head = [config], checkpoint.head
    if head:
        bodies.append(head.design.body if head.design else config.of_head())
    keys_and_values = sum(
        _rows_held(body, layer, context, body is config) * own.kv_heads * row_bytes(name, own.head_size)
        for body in bodies
        for layer, own in enumerate(map(body.of_layer, range(body.cached_layers)))
        for name in stored or (dtype, dtype)
    )
    recurrent = 4 * (gdn.value_width * gdn.key_size + gdn.channels * (gdn.taps - 1)) if gdn else 0
    return keys_and_values + recurrent * config.recurrent.count(True)


def bytes_per_token(checkpoint: Checkpoint) -> int:
    """The stored weights that one plainly decoded token reads."""
    config, total = checkpoint.config, 0.0
    for name, weight in checkpoint.weights():
        if name == "embed_tokens_per_layer" or (name == "embed_tokens" and not config.tied):
            total += weight.nbytes / config.vocabulary
        elif not name.startswith("mtp."):
            total += weight.nbytes * (config.moe.top_k / config.moe.experts if config.moe and is_routed(name) else 1)
    return round(total)


def routed_share(checkpoint: Checkpoint) -> float:
    """The part of those bytes that is in routed experts."""
    moe = checkpoint.config.moe
    routed = sum(
        weight.nbytes for name, weight in checkpoint.weights() if is_routed(name) and not name.startswith("mtp.")
    )
    return routed * moe.top_k / moe.experts / bytes_per_token(checkpoint) if moe else 0.0


def expansion_notice(checkpoint: Checkpoint, backend: str, dtype: str) -> str | None:
    expanded = [weight for _, weight in checkpoint.weights() if is_expanded(weight, backend)]
    if not expanded:
        return None
    types = ", ".join(sorted({weight.encoding for weight in expanded}))
    before, after = sum(w.nbytes for w in expanded), sum(loaded_bytes(w, backend, dtype) for w in expanded)
    able = [name for name, other in BACKENDS.items() if all(w.encoding in other.packed_types for w in expanded)]
    fix = f"--backend {able[0]} keeps them packed, and " if able else ""
    fix += f"{', '.join(('MLX affine', *BACKENDS[backend].packed_types))} stay packed on {backend}"
    return (
        f"{backend} has no kernel for {types}, so {size_text(before)} of weights are decoded to {dtype}: they need "
        f"{size_text(after)} of memory and {after / before:.1f} times the reading; {fix}"
    )


def streaming_advice(checkpoint: Checkpoint, backend: str, dtype: str, limit: int) -> str | None:
    """An expert cache with which the model would fit in that many bytes, if there is one."""
    if moe := checkpoint.config.moe:
        spare = 0.6 * limit - weight_bytes(checkpoint, backend, dtype, moe.top_k)  # the rest is for KV and the system
        slots = min(moe.experts, moe.top_k + max(0, int(spare // slot_bytes(checkpoint, backend, dtype))))
        if weight_bytes(checkpoint, backend, dtype, slots) < limit:
            return f"stream its experts from disk with --expert-cache {slots}"
    return None


def leaner_backend(checkpoint: Checkpoint, backend: str, dtype: str, slots: int | None, room: int) -> str | None:
    """If the weights take over `room` bytes on that back end, another that holds them in less, and fits in memory."""
    needed = weight_bytes(checkpoint, backend, dtype, slots)
    if needed + (state := state_bytes(checkpoint, dtype, 1)) <= room:
        return None
    sizes = {name: weight_bytes(checkpoint, name, dtype, slots) for name in BACKENDS if BACKENDS[name].maps_weights}
    return next((name for name, size in sizes.items() if size < needed and size + state <= memory_limit()), None)


def refuse_oversized(checkpoint: Checkpoint, backend: str, dtype: str, slots: int | None = None) -> None:
    needed, limit = weight_bytes(checkpoint, backend, dtype, slots) + state_bytes(checkpoint, dtype, 1), memory_limit()
    if needed > limit:
        leaner = leaner_backend(checkpoint, backend, dtype, slots, limit)
        fixes = (
            leaner and f"it fits with --backend {leaner}",
            streaming_advice(checkpoint, backend, dtype, limit),
            expansion_notice(checkpoint, backend, dtype),
        )
        fix = "; ".join(filter(None, fixes)) or "use a smaller quantization or a larger machine"
        raise MtpError(
            f"{checkpoint.path} needs {size_text(needed)} of memory on {backend}, "
            f"but there is {size_text(limit)}; {fix}"
        )
