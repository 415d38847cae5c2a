"""One safetensors file, mapped. The `safetensors` package would copy each tensor."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError

from ..files import refuse_lfs_pointer

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]  # in the order of their data
    metadata: dict[str, str] | None


def parse_header(file: BinaryIO, size: int, path: Path) -> Header:
    def damaged(problem: str) -> MtpError:
        return MtpError(f"{path} is {problem}; download it again")

    start = file.read(64)
    refuse_lfs_pointer(path, start)
    length = int.from_bytes(start[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise damaged(f"not a safetensors file (its header claims {length} bytes)")
    if 8 + length > size:
        raise damaged(f"truncated (it ends inside its header, after {size} bytes)")
    file.seek(8)
    try:
        content = json.loads(file.read(length))
        metadata = content.pop("__metadata__", None)
        listed: list[Any] = [
            (*item["data_offsets"], name, item["dtype"], tuple(item["shape"])) for name, item in content.items()
        ]
        entries, position = {}, 0
        for begin, end, name, dtype, shape in sorted(listed):
            if dtype not in DTYPES:
                raise MtpError(
                    f"{path}: {name} has the unsupported type {dtype!s:.20}; use a BF16, FP8, MLX or GGUF copy"
                )
            if len(shape) > 8 or any(type(n) is not int or not 0 <= n < 2**62 for n in (*shape, begin, end)):
                raise damaged(f"damaged ({name} has an impossible shape or offset)")
            entries[name] = Entry(dtype, shape, 8 + length + begin)
            if begin < position or end - begin != entries[name].nbytes or math.prod(n or 1 for n in shape) > 2**56:
                raise damaged(f"damaged (the size of {name} does not match its place in the file)")
            position = end
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged("damaged (its header cannot be read)") from error
    if 8 + length + position > size:
        raise damaged(f"truncated (it has {size} bytes of the {8 + length + position} that its header lists)")
    return Header(entries, metadata)


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(file, path.stat().st_size, path)
    except OSError as error:
        raise MtpError(f"cannot read {path}: {error.strerror}; download it again") from error


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    entries = read_header(path).entries
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    return {
        name: mapped[e.start : e.start + e.nbytes].view(DTYPES[e.dtype]).reshape(e.shape) for name, e in entries.items()
    }
