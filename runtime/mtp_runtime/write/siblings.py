"""FP16 siblings: making one from a BF16 checkpoint, and checking that a published one is exact."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES

from ..checkpoint import Checkpoint
from ..files import creating, write_json
from ..read.safetensors_file import Header, read_header
from ..read.safetensors_layout import shard_names
from .safetensors_stream import write_safetensors

MANIFEST = "sibling-manifest.json"
MANIFEST_VERSION = 1
Progress = Callable[[int, int], None]  # done, total
_PIECE_BYTES = 2**22
_NOT_COPIED = (".git", ".cache")  # version control and download records, which can hold the weights again

# There are only 65,536 BF16 values, so the cast and what it does to each are tables.
with np.errstate(all="ignore"):
    _BEFORE = np.arange(2**16, dtype=np.uint16).view(FLOAT_TYPES["bfloat16"]).astype(np.float32)
    _AFTER = _BEFORE.astype(np.float16)
    _OVERFLOWS = np.isfinite(_BEFORE) & np.isinf(_AFTER)
    _UNDERFLOWS = (_BEFORE != 0) & (_AFTER == 0)
    _ROUNDED = np.isfinite(_AFTER) & (_AFTER != _BEFORE) & ~_UNDERFLOWS  # subnormal in FP16, losing bits


def overflow_error(place: Path, name: str, size: float) -> MtpError:
    return MtpError(f"{place}: {name} holds {size:.3g}, which overflows FP16 (at most 65504); keep this model in BF16")


def _files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name not in _NOT_COPIED]
        found += [Path(parent, name).relative_to(folder) for name in names]
    return sorted(name for name in found if name != Path(MANIFEST))


def _cast_shard(source: Path, target: Path, header: Header, advance: Callable[[int], None]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}

    def pieces() -> Iterator[NDArray[Any]]:
        with source.open("rb") as file:  # read, not mapped, so that resident memory stays small
            for name, entry in header.entries.items():
                file.seek(entry.start)
                counts = np.zeros(2**16, np.int64)
                for done in range(0, entry.nbytes, _PIECE_BYTES):
                    piece = np.frombuffer(file.read(min(_PIECE_BYTES, entry.nbytes - done)), np.uint8)
                    advance(piece.size)
                    if entry.dtype == "BF16":
                        bits = piece.view(np.uint16).astype(np.intp)
                        counts += np.bincount(bits, minlength=2**16)
                        if counts[_OVERFLOWS].any():
                            raise overflow_error(source, name, np.abs(_BEFORE[_OVERFLOWS & (counts > 0)]).max())
                        yield _AFTER[bits]
                    else:
                        yield piece
                tensors[name] = {
                    "shape": entry.shape,
                    "source_dtype": entry.dtype,
                    "dtype": cast[name].dtype,
                    "underflowed": int(counts[_UNDERFLOWS].sum()),
                    "rounded": int(counts[_ROUNDED].sum()),
                }

    cast = {name: replace(e, dtype="F16") if e.dtype == "BF16" else e for name, e in header.entries.items()}
    digest = write_safetensors(target, cast, header.metadata, pieces())
    with source.open("rb") as file:
        source_digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"sha256": digest, "source_sha256": source_digest, "tensors": tensors}


def write_sibling(source: Path, target: Path, progress: Progress = lambda done, total: None) -> dict[str, Any]:
    """Casts every BF16 tensor to FP16 and copies all else. Returns the manifest."""
    files = _files(source)
    listed = shard_names(source, [name.as_posix() for name in files], lambda _: True)  # so that none is missing
    shards = {name for name in files if name.suffix == ".safetensors" and not name.name.startswith("._")}
    shards |= set(map(Path, listed))
    headers = {name: read_header(source / name) for name in shards}
    entries = [entry for header in headers.values() for entry in header.entries.values()]
    if not any(entry.dtype == "BF16" for entry in entries):
        raise MtpError(f"{source} has no BF16 safetensors tensors to cast; start from the BF16 checkpoint")
    done, total = 0, sum(entry.nbytes for entry in entries)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    with creating(target) as folder:
        records = {}
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in headers:
                records[name.as_posix()] = _cast_shard(source / name, folder / name, headers[name], advance)
            else:
                shutil.copyfile(source / name, folder / name)
        tensors = [tensor for shard in records.values() for tensor in shard["tensors"].values()]
        manifest = {
            "format_version": MANIFEST_VERSION,
            "cast_tensors": sum(tensor["source_dtype"] == "BF16" for tensor in tensors),
            "underflowed": sum(tensor["underflowed"] for tensor in tensors),
            "rounded": sum(tensor["rounded"] for tensor in tensors),
            "shards": records,
        }
        write_json(folder / MANIFEST, manifest)
    return manifest


def _same_after_cast(before: NDArray[Any], after: NDArray[Any]) -> bool:
    cast = before.dtype.name == "bfloat16"
    if before.shape != after.shape or after.dtype != (np.float16 if cast else before.dtype):
        return False
    unit: Any = np.uint16 if cast else np.uint8
    old, new = before.reshape(-1).view(unit), after.reshape(-1).view(unit)
    pieces = (slice(start, start + _PIECE_BYTES) for start in range(0, old.size, _PIECE_BYTES))
    return all(np.array_equal(_AFTER.view(np.uint16)[old[at]] if cast else old[at], new[at]) for at in pieces)


def check_siblings(bfloat16: Checkpoint, float16: Checkpoint) -> None:
    """Compares every value that the models use."""

    def differ(problem: str) -> MtpError:
        return MtpError(
            f"{float16.path} is not the FP16 cast of {bfloat16.path} ({problem}); "
            "make one with `mtp convert --dtype float16`"
        )

    for checkpoint, dtype in ((bfloat16, "bfloat16"), (float16, "float16")):
        if checkpoint.dtype != dtype:
            raise differ(f"the {dtype} sibling holds {checkpoint.dtype}")
    if bfloat16.config != float16.config:
        raise differ("their configs differ")
    if lone := sorted(bfloat16.stored.keys() ^ float16.stored.keys()):
        raise differ(f"only one has {lone[0]}")
    for name, before in bfloat16.stored.items():
        if not _same_after_cast(before, float16.stored[name]):
            raise differ(f"{name} differs")
    bfloat16.release_pages()
    float16.release_pages()
