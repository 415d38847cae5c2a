"""Writes a safetensors file a piece at a time. The `safetensors` package needs every tensor at once."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..read.safetensors_file import Entry


def write_safetensors(
    path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str] | None, pieces: Iterable[NDArray[Any]]
) -> str:
    """Writes `pieces`, the tensors' data in the order of `entries`. Returns the file's SHA-256."""
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name, entry in entries.items():
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)  # aligns the data to a cache line
    start = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)

    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in chain([start], pieces):
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
            file.write(data)
            digest.update(data)
        assert file.tell() == len(start) + end
    return digest.hexdigest()
