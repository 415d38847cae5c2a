"""GGUF files, split or whole, through the `gguf` package."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES, Weight

from ..files import refuse_lfs_pointer
from .gguf_names import FLOAT_NAMES, split_parts

_FLOATS = {theirs: ours for ours, theirs in FLOAT_NAMES.items()}
_MAX_ENTRIES = 2**16  # of keys, or of tensors
_MAX_ARRAY = 2**24
_FORKS_TYPES = range(97, 1024)  # ik_llama.cpp numbers its own from here; anything beyond is damage


def _unsupported_type(file: Path, name: str, kind: str) -> MtpError:
    return MtpError(
        f"{file}: tensor {name!r:.80} has the unsupported type {kind}; use another quantization, such as Q4_K_M"
    )


class _Reader(gguf.GGUFReader):
    """Refuses counts that the file cannot hold, and reads each array in one go.

    The base class trusts every count, and makes NumPy views for each element of an array, which
    takes many seconds for a real vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.arrays: dict[int, list[Any]] = {}  # by the offset of the value
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        view = self.data.data
        kind, count = struct.unpack_from("<IQ", view, orig_offs)
        at, values = orig_offs + 12, []
        if count > min(_MAX_ARRAY, len(view) - at):
            raise EOFError
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end = at + 8 + int.from_bytes(view[at : at + 8], "little")
                if end > len(view):
                    raise EOFError
                values.append(str(view[at + 8 : end], "utf-8", "replace"))
                at = end
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            at, values = at + numbers.nbytes, numbers.tolist()
        self.arrays[orig_offs] = values
        return at - orig_offs, [self._get(orig_offs, np.uint8, at - orig_offs)], [], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            if (kind := int(field.parts[4][0])) < _FORKS_TYPES.stop and kind not in gguf.GGML_QUANT_SIZES:
                whose = "ik_llama.cpp's own, or another fork's" if kind in _FORKS_TYPES else "one that `gguf` lacks"
                raise _unsupported_type(self.path, field.name, f"{kind} ({whose})")
        super()._build_tensors(start_offs, fields)

    def value(self, field: gguf.ReaderField) -> Any:
        if field.types == [GGUFValueType.ARRAY]:
            return self.arrays[field.offset + sum(part.nbytes for part in field.parts[:3])]
        return field.contents()


@dataclass
class GgufFile:
    path: Path
    values: dict[str, Any]
    weights: dict[str, Weight]
    files: dict[str, Path]  # where each tensor is


def _weight(tensor: gguf.ReaderTensor) -> Weight:
    kind = GGMLQuantizationType(tensor.tensor_type).name
    if kind in _FLOATS:
        return Weight.of(tensor.data.view(FLOAT_TYPES[_FLOATS[kind]]))
    return Weight(kind, int(tensor.shape[0]), tensor.data)


def _read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        refuse_lfs_pointer(path, start)
        magic, version, tensors, keys = struct.unpack_from("<4sIQQ", start)
        if magic != b"GGUF" or version not in (2, 3):
            raise MtpError(f"{path} is unsupported: it is not a little-endian GGUF file of version 2 or 3; use one")
        if max(tensors, keys) > _MAX_ENTRIES:
            raise EOFError
        with np.errstate(all="raise"):
            reader = _Reader(path)
        values = {name: reader.value(field) for name, field in reader.fields.items()}
        weights = {tensor.name: _weight(tensor) for tensor in reader.tensors}
    except OSError as error:
        raise MtpError(f"cannot read {path}: {error.strerror}; download it again") from error
    except (EOFError, struct.error) as error:
        raise MtpError(f"{path} is truncated, or its header claims more than it holds; download it again") from error
    except (ValueError, LookupError, ArithmeticError) as error:
        raise MtpError(f"{path} is damaged or too new ({error!s:.80}); download it again or update `gguf`") from error
    return GgufFile(path, values, weights, dict.fromkeys(weights, path))


def read_gguf(path: Path) -> GgufFile:
    """A file's metadata and tensors. `path` may be any part of a split file."""
    first, *others = (_read_part(path.with_name(name)) for name in split_parts(path.name))
    count = first.values.get("split.count") or 1
    if count != 1 + len(others):
        raise MtpError(
            f"{path} is one of {count!s:.10} parts; name them NAME-00001-of-0000N.gguf and keep them together"
        )
    for part in others:
        if twice := first.weights.keys() & part.weights.keys():
            raise MtpError(f"{part.path} holds {min(twice)!r:.80}, as another part does; use the parts of one file")
        first.weights |= part.weights
        first.files |= part.files
    return first


def refuse_undecodable(file: Path, name: str, weight: Weight) -> None:
    try:
        weight[(slice(0, 1),) * (len(weight.shape) - 1)].decode()
    except NotImplementedError as error:
        raise _unsupported_type(file, name, weight.encoding) from error
