"""Finds a schema's tensors among those of Hugging Face and MLX files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import AFFINE_BITS, AFFINE_GROUPS, FLOAT_TYPES, Stack, Weight

from ..config import ModelConfig
from ..families import family_of
from ..families.base import Joined, find_joined
from ..schema import Spec, Tensors, missing_tensor, with_suffix, wrong_shape
from .config_json import refuse_foreign_tensor
from .safetensors_file import map_tensors

_WRAPPERS = ("model", "language_model")  # prefixes that layouts nest in different orders
_FOREIGN = {"qweight": "GPTQ or AWQ", "weight_scale_inv": "FP8", "weight_packed": "compressed-tensors"}


def bare_name(name: str) -> str:
    parts = name.split(".")
    while len(parts) > 1 and parts[0] in _WRAPPERS:
        del parts[0]
    return ".".join(parts)


def is_vision(name: str) -> bool:
    return bare_name(name).startswith(("visual.", "vision_tower."))


def is_head(name: str) -> bool:
    return bare_name(name).startswith("mtp.")


@dataclass
class TensorFiles:
    """The tensors of some files, by the bare names that most families use."""

    origin: Path
    config: ModelConfig
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    places: dict[str, tuple[Path, str]] = field(default_factory=dict)  # file and full name, for messages

    @classmethod
    def of(cls, origin: Path, files: list[Path], config: ModelConfig) -> "TensorFiles":
        source, family = cls(origin, config), family_of(config)
        for file in files:
            for name, array in map_tensors(file).items():
                if scheme := _FOREIGN.get(name.rpartition(".")[2]):
                    raise refuse_foreign_tensor(file, name, scheme)
                if not is_vision(name):
                    ours = family.our_name(bare_name(name))
                    source.arrays[ours], source.places[ours] = array, (file, name)
        return source

    @property
    def has_head(self) -> bool:
        return any(name.startswith("mtp.") for name in self.arrays)

    def take(self, schema: dict[str, Spec], prefix: str = "", of_head: bool = False) -> Tensors:
        """The schema's tensors. Norms come as they are stored."""
        finder = _Finder(self, of_head, family_of(self.config).joined(self.config))
        return {name: finder.find(prefix + name, spec) for name, spec in schema.items()}


@dataclass
class _Finder:
    source: TensorFiles
    of_head: bool
    joined: list[Joined]

    def find(self, module: str, spec: Spec) -> Stack:
        if spec.kind == "experts":
            return self._experts(module, spec.shape)
        if found := find_joined(self.joined, module):
            whole, group, rows = found
            return self._matrix(whole, (group.height, spec.shape[-1]))[rows]
        if spec.kind == "matrix":
            return self._matrix(module, spec.shape)
        name = with_suffix(module)
        values = self._floats(name)
        conv_forms = [(spec.shape[0], 1, spec.shape[-1]), (*spec.shape, 1)]
        self._expect(name, values.shape, *(conv_forms if spec.kind == "conv" else [spec.shape]))
        return Weight.of(values.astype(np.float32).reshape(spec.shape))

    def _array(self, name: str) -> NDArray[Any]:
        if name not in self.source.arrays:
            raise missing_tensor(self.source.origin, name)
        return self.source.arrays[name]

    def _floats(self, name: str) -> NDArray[Any]:
        array = self._array(name)
        kind = array.dtype.name
        if kind == "float64":
            return array.astype(np.float32)
        if kind not in FLOAT_TYPES:
            scheme = "FP8" if kind.startswith("float8") else "MXFP or NVFP" if kind == "uint8" else kind
            raise refuse_foreign_tensor(*self.source.places[name], scheme)
        return array

    def _expect(self, name: str, found: tuple[int, ...], *wanted: tuple[int, ...]) -> None:
        if found not in wanted:
            raise wrong_shape(*self.source.places[name], found, wanted[0], self.of_head)

    def _matrix(self, module: str, shape: tuple[int, ...]) -> Weight:
        name, columns = f"{module}.weight", shape[-1]
        data = self._array(name)
        if data.dtype != np.uint32:
            self._expect(name, self._floats(name).shape, shape)
            return Weight.of(self._floats(name))
        scales, biases = self._floats(f"{module}.scales"), self._floats(f"{module}.biases")
        packings = {(*shape[:-1], columns * bits // 32): bits for bits in (4, *AFFINE_BITS) if columns % 32 == 0}
        groupings = [(*shape[:-1], columns // group) for group in (64, *AFFINE_GROUPS) if columns % group == 0]
        self._expect(name, data.shape, *(packings or [shape]))
        self._expect(f"{module}.scales", scales.shape, *(groupings or [()]))
        self._expect(f"{module}.biases", biases.shape, scales.shape)
        if biases.dtype != scales.dtype:
            raise MtpError(
                f"{self.source.places[name][0]}: {module}'s scales and biases differ in type; convert it again"
            )
        return Weight(f"affine{packings[data.shape]}", columns, data, scales, biases)

    def _experts(self, module: str, shape: tuple[int, ...]) -> Stack:
        block, _, projection = module.rpartition(".switch_mlp.")
        experts, rows, columns = shape
        arrays = self.source.arrays
        if any(name in arrays for name in (f"{module}.weight", f"{block}.switch_mlp.down_proj.weight")):
            return self._matrix(module, shape)
        if any(f"{block}.experts.{index}.down_proj.weight" in arrays for index in (0, experts - 1)):
            return [self._matrix(f"{block}.experts.{index}.{projection}", (rows, columns)) for index in range(experts)]

        down = projection == "down_proj"
        width, inner = (rows, columns) if down else (columns, rows)
        names = [f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"]
        names = [f"{name}.weight" if f"{name}.weight" in arrays else name for name in names]
        wanted = [(experts, 2 * inner, width), (experts, width, inner)]
        # Either tensor alone can be square, so both decide whether the pair is transposed.
        transposed = [self._array(name).shape for name in names] == [(e, c, r) for e, r, c in wanted]
        fused = self._floats(names[down])
        fused = fused.swapaxes(1, 2) if transposed else fused
        self._expect(names[down], fused.shape, wanted[down])
        return Weight.of(fused if down else fused[:, :inner] if projection == "gate_proj" else fused[:, inner:])
