"""A GGUF file's tensors under our names. Each one is used, is known to be irrelevant, or is refused."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats, Stack, Weight

from ..config import ModelConfig
from ..families import family_of
from ..families.base import find_joined
from ..schema import Spec, Tensors, idle_modules, missing_tensor, wrong_shape
from .gguf_file import GgufFile, refuse_undecodable
from .gguf_names import ROPE_FACTORS, spellings, tensor_name

# Converters can join these of ours, row after row.
_JOINED = {
    "attn_qkv_gate.weight": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "ssm_beta_alpha.weight": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "ffn_gate_up_exps.weight": ("mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj"),
    "attn_qkv.weight": tuple(f"self_attn.{name}_proj" for name in "qkv"),
    "attn_qkv.bias": tuple(f"self_attn.{name}_proj.bias" for name in "qkv"),
}
OTHER_TOWERS = ("v.", "a.", "mm.")  # for images and sound, which Ollama keeps in the model's file
# Outputs for embedding and ranking, and the scales with which other engines quantize activations and the KV cache.
_IRRELEVANT = re.compile(r"(cls|dense_[23])\..*|.*\.(input_scale|k_scale|v_scale)")


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledWeight(Weight):
    """A weight times its `.scale` tensor, such as NVFP4's second scale. No back end keeps it packed."""

    gains: NDArray[Any]  # broadcast to [..., rows, 1]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.data, self.gains]

    def with_arrays(self, arrays: Sequence[NDArray[Any]]) -> Weight:
        return replace(self, data=arrays[0], gains=arrays[1])

    def decode(self) -> Floats:
        plain = Weight(self.encoding.removeprefix("scaled "), self.columns, self.data)
        with np.errstate(all="ignore"):
            return plain.decode() * self.gains.astype(np.float32)


class GgufTensors:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._used = {ROPE_FACTORS}  # the config holds those
        self._own_scales: set[str] = set()  # those that are tensors of the schema, and so are applied by its layers

    def _scaled(self, name: str, weight: Weight) -> Weight:
        scale_name = f"{name.removesuffix('.weight')}.scale"
        if (scale := self._file.weights.get(scale_name)) is None or scale_name in self._own_scales:
            return weight
        self._used.add(scale_name)
        counts = (1, weight.shape[0]) if len(weight.shape) == 3 else (1,)
        if not scale.is_float or scale.data.size not in counts or not np.isfinite(scale.decode()).all():
            raise MtpError(
                f"{self._file.files[scale_name]}: {scale_name} is unsupported, as it is not one finite number for each "
                "matrix; use another quantization"
            )
        if (scale.data == 1).all():
            return weight
        gains = np.broadcast_to(scale.data.reshape(-1, *[1] * (len(weight.shape) - 1)), (*weight.shape[:-1], 1))
        return ScaledWeight(f"scaled {weight.encoding}", weight.columns, weight.data, gains=gains)

    def read(self, name: str, spec: Spec, of_head: bool = False) -> Weight:
        """The tensor that has this name in the file."""
        file = self._file
        if name not in file.weights:
            raise missing_tensor(file.path, name)
        self._used.add(name)
        weight = file.weights[name]
        weight = weight[None] if (1, *weight.shape) == spec.shape else weight  # the shared expert's gate is a vector
        if weight.shape != spec.shape:
            raise wrong_shape(file.files[name], name, weight.shape, spec.shape, of_head)
        refuse_undecodable(file.files[name], name, weight)
        weight = self._scaled(name, weight)
        return weight if spec.kind in ("matrix", "experts") else Weight.of(weight.decode())

    def stored_name(self, config: ModelConfig, name: str, of_head: bool) -> str | None:
        return next((each for each in spellings(config, name, of_head) if each in self._file.weights), None)

    def _part_of_joined(self, config: ModelConfig, schema: dict[str, Spec], name: str, of_head: bool) -> Weight | None:
        spec = schema[name]
        found = find_joined(family_of(config).joined(config), name)
        if found and (stored := self.stored_name(config, found[0], of_head)):
            return self.read(stored, Spec("matrix", (found[1].height, spec.shape[-1])), of_head)[found[2]]
        *_, inner = name.split(".", 2)
        for joined, members in _JOINED.items():
            stored = ".".join([*tensor_name(config, name, of_head).split(".")[:2], joined])
            whole_group = all(name.removesuffix(inner) + member in schema for member in members)
            if inner in members and whole_group and stored in self._file.weights:
                axis, at = int(spec.kind == "experts"), members.index(inner)
                heights = [schema[name.removesuffix(inner) + member].shape[axis] for member in members]
                shape = (*spec.shape[:axis], sum(heights), *spec.shape[axis + 1 :])
                whole = self.read(stored, Spec(spec.kind, shape), of_head)
                rows = slice(sum(heights[:at]), sum(heights[: at + 1]))
                return Weight.of(whole.data[rows]) if len(shape) == 1 else whole[(*[slice(None)] * axis, rows)]
        return None

    def _find(self, config: ModelConfig, schema: dict[str, Spec], name: str, of_head: bool) -> Stack:
        spec = schema[name]
        if stored := self.stored_name(config, name, of_head):
            weight = self.read(stored, spec, of_head)
            with np.errstate(all="ignore"):
                return Weight.of(np.log(-weight.data)) if name.endswith("A_log") else weight
        if part := self._part_of_joined(config, schema, name, of_head):
            return part
        each = f"mtp.{name.replace('switch_mlp', 'experts.{}')}.weight"  # Ollama leaves a head's experts apart
        if of_head and spec.kind == "experts" and each.format(0) in self._file.weights:
            return [self.read(each.format(n), Spec("matrix", spec.shape[1:]), of_head) for n in range(spec.shape[0])]
        if name.endswith("_proj.bias"):  # each is optional
            return Weight.of(np.zeros(spec.shape, np.float32))
        raise missing_tensor(self._file.path, tensor_name(config, name, of_head))

    def take(self, config: ModelConfig, schema: dict[str, Spec], of_head: bool) -> Tensors:
        self._own_scales |= {tensor_name(config, name, of_head) for name in schema if name.endswith("scale")}
        self._used |= {tensor_name(config, name, of_head) for name in idle_modules(config)}
        return {name: self._find(config, schema, name, of_head) for name in schema}

    def refuse_unused(self, concerns: Callable[[str], bool]) -> None:
        for name, weight in self._file.weights.items():
            if name in self._used or name.startswith(OTHER_TOWERS) or _IRRELEVANT.fullmatch(name) or not concerns(name):
                continue
            if not (name.endswith(".bias") and weight.is_float and not weight.data.any()):
                raise MtpError(
                    f"{self._file.files[name]}: tensor {name!r:.80} is unsupported, and leaving it out could change "
                    "the results; use a file without it"
                )
