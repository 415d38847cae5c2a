"""What the MLX and GGUF writers are given: tensors that are encoded a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES, Floats, Weight, matrices, round_to

from ..checkpoint import Checkpoint
from ..config import ModelConfig
from ..schema import Spec, head_schema, trunk_schema
from .affine import quantize_affine
from .siblings import overflow_error


class Slot(NamedTuple):
    name: str
    of_head: bool
    spec: Spec

    @property
    def is_matrix(self) -> bool:
        return self.spec.kind in ("matrix", "experts")

    @property
    def is_gate(self) -> bool:
        """Routers are tiny and sensitive, so quantizers spare them."""
        return self.name.endswith(("mlp.gate", "shared_expert_gate"))


class Storage(NamedTuple):
    encoding: str
    group: int = 0  # affine only, as is the type of its scales
    scale_type: str = ""

    def encode(self, values: Floats) -> Weight:
        if self.encoding in FLOAT_TYPES:
            return Weight.of(values.astype(FLOAT_TYPES[self.encoding]))
        if self.group:
            return quantize_affine(values, int(self.encoding[-1]), self.group, self.scale_type)
        import gguf

        return Weight(self.encoding, values.shape[-1], gguf.quantize(values, gguf.GGMLQuantizationType[self.encoding]))


@dataclass(frozen=True)
class Planned:
    slot: Slot
    storage: Storage
    pieces: Iterable[Weight]  # consecutive runs of rows, made as they are written


def slots(config: ModelConfig, has_head: bool) -> list[Slot]:
    schemas = {False: trunk_schema(config), True: head_schema(config) if has_head else {}}
    return [Slot(name, of_head, spec) for of_head, schema in schemas.items() for name, spec in schema.items()]


def _values(checkpoint: Checkpoint, slot: Slot, storage: Storage) -> Iterator[Floats]:
    tensors = checkpoint.head.tensors if slot.of_head and checkpoint.head else checkpoint.tensors
    name = "mtp." * slot.of_head + slot.name
    dtype = storage.encoding if storage.encoding in FLOAT_TYPES else storage.scale_type or "float16"
    for matrix in matrices(tensors[slot.name]):
        for rows in matrix.row_slices():
            values = matrix[rows].decode()
            size = np.abs(values).max()
            if not np.isfinite(size):
                raise MtpError(f"{checkpoint.path}: {name} holds a NaN or an infinity; download it again")
            if not np.isfinite(round_to(size[None], dtype)):
                raise overflow_error(checkpoint.path, name, size)
            yield values


def reencoded(
    checkpoint: Checkpoint,
    choose: Callable[[Slot], Storage],
    arrange: Callable[[Slot, Iterator[Floats]], Iterator[Floats]] = lambda slot, values: values,
) -> list[Planned]:
    """A checkpoint's tensors, each in the storage that is chosen for it."""
    chosen = ((slot, choose(slot)) for slot in slots(checkpoint.config, checkpoint.head is not None))
    return [
        Planned(slot, storage, map(storage.encode, arrange(slot, _values(checkpoint, slot, storage))))
        for slot, storage in chosen
    ]
