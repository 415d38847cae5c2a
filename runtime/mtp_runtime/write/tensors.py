"""What the MLX and GGUF writers share: the list of tensors, and their values in pieces."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats, Stack, matrices, round_to

from ..checkpoint import Checkpoint
from ..schema import Spec, head_schema, trunk_schema
from .siblings import overflow_error


@dataclass(frozen=True)
class Source:
    name: str
    of_head: bool
    spec: Spec
    stack: Stack
    origin: Path

    @property
    def is_matrix(self) -> bool:
        return self.spec.kind in ("matrix", "experts")

    @property
    def is_gate(self) -> bool:
        """Routers are tiny and sensitive, so quantizers spare them."""
        return self.name.endswith(("mlp.gate", "shared_expert_gate"))

    def pieces(self, dtype: str) -> Iterator[Floats]:
        """Consecutive runs of rows, refused if `dtype` cannot hold them."""
        name = "mtp." * self.of_head + self.name
        for matrix in matrices(self.stack):
            for rows in matrix.row_slices():
                values = matrix[rows].decode()
                size = np.abs(values).max()
                if not np.isfinite(size):
                    raise MtpError(f"{self.origin}: {name} holds a NaN or an infinity; download it again")
                if not np.isfinite(round_to(size[None], dtype)):
                    raise overflow_error(self.origin, name, size)
                yield values


def sources(checkpoint: Checkpoint) -> list[Source]:
    groups = [(False, trunk_schema(checkpoint.config), checkpoint.tensors)]
    if checkpoint.head:
        groups.append((True, head_schema(checkpoint.config), checkpoint.head.tensors))
    return [
        Source(name, of_head, spec, tensors[name], checkpoint.path)
        for of_head, schema, tensors in groups
        for name, spec in schema.items()
    ]
