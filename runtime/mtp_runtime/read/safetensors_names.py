"""The tensors of Hugging Face and MLX files, and an account of which have been used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES

from ..config import ModelConfig
from ..families import family_of
from ..keys import Keys
from ..schema import missing_tensor, wrong_shape
from .config_json import INSTEAD, fp8_block
from .safetensors_file import map_tensors

_WRAPPERS = ("model", "language_model")  # prefixes that layouts nest in different orders
_FOREIGN = {"qweight": "GPTQ or AWQ", "weight_packed": "compressed-tensors", "absmax": "bitsandbytes"}


def bare_name(name: str) -> str:
    parts = name.split(".")
    while len(parts) > 1 and parts[0] in _WRAPPERS:
        del parts[0]
    return ".".join(parts)


def is_vision(name: str) -> bool:
    return bare_name(name).startswith(("visual.", "vision_tower."))


def is_other_tower(name: str) -> bool:
    """Whether a tensor is of one of Gemma's encoders of images and sound, which are never run."""
    return bare_name(name).startswith(("audio_tower.", "embed_audio.", "embed_vision.", "vision_embedder."))


def is_head(name: str) -> bool:
    return bare_name(name).startswith("mtp.")


def same_values(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether two stored tensors have the same type, shape and bytes. It reads no further than a difference."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    first, second = (array.reshape(-1).view(np.uint8) for array in (one, other))
    return all(np.array_equal(first[at : at + 2**22], second[at : at + 2**22]) for at in range(0, first.size, 2**22))


@dataclass
class TensorFiles:
    """The tensors of some files, by the bare names that most families use."""

    origin: Path
    config: ModelConfig
    fp8_block: tuple[int, int]
    of_head: bool = False  # it is a head that is being read, which changes the advice in errors
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    places: dict[str, tuple[Path, str]] = field(default_factory=dict)  # file and full name, for messages
    used: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, origin: Path, files: list[Path], config: ModelConfig, settings: Keys) -> "TensorFiles":
        source, family = cls(origin, config, fp8_block(settings)), family_of(config)
        for file in files:
            for name, array in map_tensors(file).items():
                if is_vision(name) or is_other_tower(name):
                    continue
                ours = family.our_name(bare_name(name))
                if ours in source.arrays and not same_values(array, source.arrays[ours]):
                    other_file, other_name = source.places[ours]
                    raise MtpError(
                        f"{file}: {name:.200} differs from {other_name:.200} in {other_file.name}, which is the same "
                        "tensor; remove the one that does not belong"
                    )
                source.arrays[ours], source.places[ours] = array, (file, name)
                if scheme := _FOREIGN.get(name.rpartition(".")[2]):
                    raise source.unsupported(ours, f"{scheme} quantization")
        return source

    @property
    def has_head(self) -> bool:
        return any(name.startswith("mtp.") for name in self.arrays)

    def unsupported(self, name: str, what: str) -> MtpError:
        file, full_name = self.places[name]
        return MtpError(f"{file}: {full_name:.200} uses {what}, which is not supported; {INSTEAD}")

    def absent(self, name: str) -> MtpError:
        """The error for a tensor that is not there. Another under its module's name means an unknown encoding."""
        module = name.removesuffix(".weight")
        companions = ("weight", "bias", "scales", "biases", "scale", "scale_inv")
        for other in self.arrays:
            if other.startswith((f"{module}.", f"{module}_")) and not other.endswith(companions):
                return self.unsupported(other, "an unknown encoding")
        return missing_tensor(self.origin, name)

    def array(self, name: str) -> NDArray[Any]:
        if name not in self.arrays:
            raise self.absent(name)
        self.used.add(name)
        return self.arrays[name]

    def floats(self, name: str) -> NDArray[Any]:
        array = self.array(name)
        kind = array.dtype.name
        if kind == "float64":
            return array.astype(np.float32)
        if kind not in FLOAT_TYPES:
            raise self.unsupported(name, f"{'FP8' if kind.startswith('float8') else kind} values in this place")
        return array

    def expect(self, name: str, *shapes: tuple[int, ...]) -> None:
        if (found := self.arrays[name].shape) not in shapes:
            raise wrong_shape(*self.places[name], found, shapes[0], self.of_head)

    def refuse_unused(self, concerns_us: Callable[[str], bool], kind: str = "") -> None:
        """Refuses a tensor that nothing has read, as results would be wrong without it."""
        # Old files hold RoPE's frequencies, which every library computes from the config instead.
        unused = [
            n for n in self.arrays if n not in self.used and concerns_us(n) and not n.endswith("rotary_emb.inv_freq")
        ]
        if unused:
            file, name = self.places[unused[0]]
            others = f" (and {len(unused) - 1} more)" if unused[1:] else ""
            raise MtpError(
                f"{file}: tensor {name:.200}{others} is not supported in the {kind or self.config.architecture} "
                f"{'head' if self.of_head else 'model'} that the config describes; use the config that came with "
                "these weights, or a checkpoint without it"
            )
