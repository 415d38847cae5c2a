"""Writes a head that is not MTP's in the layout that its config has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.weights import Weight

from ..checkpoint import HeadWeights
from ..files import creating, read_json, write_json
from ..head_kinds.base import Design
from ..read.safetensors_file import DTYPES, Entry
from ..schema import Tensors, floats, with_suffix
from .safetensors_stream import write_safetensors
from .siblings import Progress
from .tensors import Storage, checked_values

_CODES = {dtype: code for code, dtype in DTYPES.items()}
# Other engines hold the codebooks as bare arrays, and the confidence head is a single row.
_NEVER_PACKED = ("_codebook", "confidence_head.proj")


def without_quantization(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("quantization")}


def _encoded(weight: Weight, storage: Storage, origin: Path, name: str) -> list[NDArray[Any]]:
    pieces = [storage.encode(values).arrays for values in checked_values(weight, storage, origin, name)]
    return [np.concatenate(same).reshape(*weight.shape[:-1], -1) for same in zip(*pieces, strict=True)]


def stored_arrays(
    design: Design,
    tensors: Tensors,
    origin: Path,
    dtype: str,
    bits: int = 0,
    group: int = 0,
    progress: Progress = lambda done, total: None,
) -> dict[str, NDArray[Any]]:
    """The head's tensors under their names in its layout. With `bits`, matrices are in MLX's affine encoding."""
    arrays: dict[str, NDArray[Any]] = {}
    specs = {name: spec for name, spec in (design.schema() | design.tables()).items() if name in tensors}
    for done, (name, spec) in enumerate(specs.items(), 1):
        weight, module = tensors[name], design.stored_names(name)[0]
        assert isinstance(weight, Weight)
        packs = bits and spec.kind == "matrix" and not spec.shape[-1] % group and not name.endswith(_NEVER_PACKED)
        storage = Storage(f"affine{bits}", group, dtype) if packs else Storage(dtype)
        names = (with_suffix(module), f"{module}.scales", f"{module}.biases")
        encoded = [weight.data.astype(np.int64)] if spec.kind == "ids" else _encoded(weight, storage, origin, name)
        arrays |= zip(names, encoded, strict=False)
        progress(done, len(specs))
    if "d2t" in tensors:
        arrays["d2t"] = floats(tensors, "d2t").astype(np.int64)
        arrays["t2d"] = np.isin(np.arange(design.body.vocabulary), np.arange(design.draft_vocabulary) + arrays["d2t"])
    return arrays


def write_drafter(
    head: HeadWeights,
    target: Path,
    dtype: str,
    bits: int,
    group: int,
    progress: Progress,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes it with that config, or with its own."""
    assert head.design
    settings = without_quantization(config or read_json(head.file.parent / "config.json"))
    if bits:
        settings["quantization"] = settings["quantization_config"] = {
            "group_size": group,
            "bits": bits,
            "mode": "affine",
        }
    arrays = stored_arrays(head.design, head.tensors, head.file, dtype, bits, group, progress)
    entries = {name: Entry(_CODES[array.dtype], array.shape, 0) for name, array in arrays.items()}
    with creating(target) as folder:
        folder.mkdir()
        write_safetensors(folder / "model.safetensors", entries, {"format": "mlx"}, arrays.values())
        write_json(folder / "config.json", settings)
