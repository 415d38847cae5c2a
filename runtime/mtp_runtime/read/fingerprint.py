"""Tells a trained head's target from another model of the same shape, by a few of its weights."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats, Weight

from ..checkpoint import Checkpoint
from ..schema import Tensors

_ROWS, _COLUMNS = 8, 16
_ROUNDING = 0.01  # the relative distance that a change of float type stays within
_RELATED = 0.5  # a cosine that two-bit quantization stays above, and unrelated weights below


def samples_of(tensors: Tensors, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """An even grid of values from each matrix."""
    samples = {}
    for name in names:
        weight = tensors[name]
        assert isinstance(weight, Weight)
        rows, columns = (
            np.arange(1, 2 * n, 2) * size // (2 * n) for n, size in zip((_ROWS, _COLUMNS), weight.shape, strict=True)
        )
        values = weight[rows].decode()[:, columns].astype("<f4")
        samples[name] = {"quantized": not weight.is_float, "float32": base64.b64encode(values.tobytes()).decode()}
    return samples


def fingerprint(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Samples of a few matrices whose rows and columns every layout keeps in the same order."""
    last = len(checkpoint.config.recurrent) - 1
    modules = ("mlp.shared_expert.down_proj", "mlp.down_proj", "self_attn.o_proj")
    choices = ([f"layers.{layer}.{module}" for module in modules] for layer in (0, last // 2, last))
    names = [next(name for name in some if name in checkpoint.tensors) for some in choices]
    return samples_of(checkpoint.tensors, ["embed_tokens", *names])


def _values(sample: Mapping[str, Any]) -> Floats:
    return np.frombuffer(base64.b64decode(sample["float32"]), "<f4").reshape(_ROWS * _COLUMNS)


def _alike(recorded: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
    one, other = (_values(sample).astype(np.float64) for sample in (recorded, found))
    if recorded["quantized"] or found["quantized"]:  # the noise hides a fine-tune's changes
        return bool(one @ other >= _RELATED * np.linalg.norm(one) * np.linalg.norm(other))
    return bool(np.linalg.norm(one - other) <= _ROUNDING * np.linalg.norm(one))


def refuse_other_target(record: Mapping[str, Any], checkpoint: Checkpoint, head: Path) -> None:
    try:
        recorded, found = record["samples"], fingerprint(checkpoint)
        alike = recorded.keys() == found.keys() and all(_alike(recorded[name], found[name]) for name in found)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MtpError(
            f"{head}: mtp_bench.target in its config.json is damaged; restore it, or set it to {{}}"
        ) from error
    if not alike:
        raise MtpError(
            f"{head} is the head of another model (it was trained for {record.get('name')!s:.100}, whose weights "
            "differ); use the head that belongs to this model, or train one with `mtp train-head`"
        )
