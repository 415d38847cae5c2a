"""The checkpoints that a sweep runs: one model, or a pair of siblings."""

import shutil
from collections.abc import Callable
from pathlib import Path

import psutil

from mtp import MtpError
from mtp.model import resolve
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.footprint import memory_limit, size_text, weight_bytes
from mtp_runtime.read.opening import Source, open_checkpoint
from mtp_runtime.write.siblings import check_siblings, write_sibling

from .config import SweepConfig

_HEADROOM = 0.8  # of the available memory, leaving room for state and activations


def _open(config: SweepConfig, source: Source) -> Checkpoint:
    return open_checkpoint(resolve(source), config.head and resolve(config.head), config.head_norms, config.head_wiring)


def open_first(config: SweepConfig) -> Checkpoint:
    return _open(
        config, config.siblings.bfloat16 if config.siblings else "demo" if config.model is None else config.model
    )


def open_second(config: SweepConfig, first: Checkpoint, scratch: Path, say: Callable[[str], None]) -> Checkpoint | None:
    """The FP16 sibling, if the sweep has one. A derived one is written under `scratch`."""
    if config.siblings and config.siblings.float16:
        second = _open(config, config.siblings.float16)
        say("checking that the FP16 sibling is the cast of the BF16 one")
        check_siblings(first, second)
        return second
    is_demo = config.siblings is None and config.model in (None, "demo")
    if not (config.derive_sibling or (is_demo and config.dtype is None)):
        return None
    if first.format == "gguf" or first.dtype != "bfloat16":
        raise MtpError(
            f"{first.path} is not a BF16 safetensors model, so it has no FP16 sibling; drop --derive-sibling"
        )
    needed, free = sum(array.nbytes for array in first.stored.values()), shutil.disk_usage(scratch).free
    if needed > free:
        raise MtpError(
            f"the FP16 sibling needs {size_text(needed)} in {scratch.parent}, which has {size_text(free)}; "
            "use another --out"
        )
    if not is_demo:
        say("deriving the FP16 sibling for this run; `mtp convert --dtype float16` makes one to keep")
    write_sibling(first.path, scratch / "float16")
    return _open(config, scratch / "float16")


def fit_together(checkpoints: list[Checkpoint], backend: str) -> bool:
    needed = sum(weight_bytes(checkpoint, backend, checkpoint.dtype) for checkpoint in checkpoints)
    return bool(needed <= _HEADROOM * min(memory_limit(), psutil.virtual_memory().available))
