"""What the MLX and GGUF writers are given: tensors that are encoded a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES, Floats, Stack, Weight, matrices, round_to

from ..checkpoint import Checkpoint, HeadWeights
from ..config import ModelConfig
from ..families.base import Joined, find_joined
from ..schema import Spec, head_schema, trunk_schema
from .affine import quantize_affine
from .gguf_order import reordered
from .siblings import overflow_error


class Parameter(NamedTuple):
    """One tensor that a config calls for."""

    name: str
    of_head: bool
    spec: Spec

    @property
    def is_matrix(self) -> bool:
        return self.spec.kind in ("matrix", "experts")

    @property
    def is_gate(self) -> bool:
        """Whether it is a router. Those are tiny and sensitive, so quantizers spare them."""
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
    parameter: Parameter
    storage: Storage
    pieces: Iterable[Weight]  # consecutive runs of rows, made as they are written


def parameters(config: ModelConfig, has_head: bool, head: HeadWeights | None = None) -> list[Parameter]:
    """What a config calls for. Given the `head` itself, that includes its own count of experts and its own tables."""
    if has_head and head and head.dense_width and config.moe:
        raise MtpError(f"{head.file} has no experts, so other engines could not read it in this model; drop --head")
    schemas = {False: trunk_schema(config), True: head_schema(config, head.experts if head else 0) if has_head else {}}
    table = schemas[False]["embed_tokens"]
    schemas[True] |= {name: table for name in ("embed_tokens", "lm_head") if head and name in head.tensors}
    return [Parameter(name, of_head, spec) for of_head, schema in schemas.items() for name, spec in schema.items()]


def checked_values(stack: Stack, storage: Storage, origin: Path, name: str) -> Iterator[Floats]:
    """A tensor's runs of rows, each of which is finite and within the storage's range."""
    dtype = storage.encoding if storage.encoding in FLOAT_TYPES else storage.scale_type or "float16"
    for matrix in matrices(stack):
        for rows in matrix.row_slices():
            values = matrix[rows].decode()
            size = np.abs(values).max()
            if not np.isfinite(size):
                raise MtpError(f"{origin}: {name} holds a NaN or an infinity; download it again")
            if not np.isfinite(round_to(size[None], dtype)):
                raise overflow_error(origin, name, size)
            yield values


def _values(checkpoint: Checkpoint, parameter: Parameter, storage: Storage) -> Iterator[Floats]:
    """A tensor's rows, in Hugging Face's order."""
    tensors = checkpoint.head.tensors if parameter.of_head and checkpoint.head else checkpoint.tensors
    name, config = "mtp." * parameter.of_head + parameter.name, checkpoint.config
    pieces = checked_values(tensors[parameter.name], storage, checkpoint.path, name)
    return reordered(config, parameter.name, pieces, to_gguf=False) if config.gguf_order else pieces


def _joined_values(checkpoint: Checkpoint, whole: Parameter, group: Joined, storage: Storage) -> Iterator[Floats]:
    values = np.empty(whole.spec.shape, np.float32)
    for part, rows in group.rows.items():
        parameter = whole._replace(name=whole.name.removesuffix(group.name) + part)
        values[rows] = np.concatenate(list(_values(checkpoint, parameter, storage)))
    yield values


def reencoded(
    checkpoint: Checkpoint,
    choose: Callable[[Parameter], Storage],
    joined: list[Joined],
    arrange: Callable[[Parameter, Iterator[Floats]], Iterator[Floats]] = lambda parameter, values: values,
) -> list[Planned]:
    """A checkpoint's tensors, each in the storage that is chosen for it. Those in `joined` become one."""
    planned = {}
    for parameter in parameters(checkpoint.config, checkpoint.head is not None, checkpoint.head):
        if found := find_joined(joined, parameter.name):
            name, group, _ = found
            parameter = Parameter(name, parameter.of_head, Spec("matrix", (group.height, parameter.spec.shape[-1])))
            values = _joined_values(checkpoint, parameter, group, storage := choose(parameter))
        else:
            values = _values(checkpoint, parameter, storage := choose(parameter))
        planned[parameter] = Planned(parameter, storage, map(storage.encode, arrange(parameter, values)))
    return list(planned.values())
