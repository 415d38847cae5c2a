"""An opened checkpoint: headers and small tensors are read, and the rest is only mapped."""

import hashlib
import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES, BlockScaledWeight, MinifloatWeight, Weight, parts

from .config import ModelConfig
from .head_kinds.base import Design
from .pages import READ_IN, RELEASE, Place, advise, joined
from .schema import Tensors
from .stable_text import stable_text
from .tokenizer import Tokenizer
from .vision.config import NoVision, Vision

DROPPED_HEAD_NOTICE = "the config declares an MTP head, but its tensors were dropped; give one with --head"
SYNTHETIC_NOTICE = (
    "this model is a synthetic stand-in: it shows cost, never language quality or a real head's acceptance"
)


def is_routed(name: str) -> bool:
    """Whether a tensor holds routed experts."""
    return ".switch_mlp." in name


@dataclass(frozen=True)
class Wiring:
    """How a head is fed. The default is Qwen's; a wrong one lowers acceptance and nothing else."""

    pre_norm: bool = False  # the hidden state is taken before the final norm
    hidden_first: bool = False  # `fc` reads the hidden state, then the embedding
    placeholders: bool = False  # for an image it embeds the placeholder token, in place of reading the tower's rows
    plain_positions: bool = False  # an image's rows are counted as text is, without M-RoPE
    taps: tuple[int, ...] = ()  # the layers whose outputs a head of another kind reads, which is all its wiring
    position: str = ""  # an assistant's, for RoPE, which is all its wiring: one of its POSITIONS

    def __str__(self) -> str:
        if self.position:
            return f"position={self.position}"
        if self.taps:
            return f"taps={'+'.join(map(str, self.taps))}"
        text = f"{'pre' if self.pre_norm else 'post'}-norm,{'hidden' if self.hidden_first else 'embedding'}-first"
        return text + ",placeholders" * self.placeholders + ",plain-positions" * self.plain_positions


@dataclass(frozen=True)
class HeadWeights:
    tensors: Tensors
    file: Path
    embedded: bool
    raw_norms: frozenset[str] = frozenset()  # those that the file stores as gamma - 1; `tensors` holds gamma
    declared_norms: str | None = None  # "raw" or "shifted", if the format or the config says so
    wiring: Wiring = field(default_factory=Wiring)
    target: dict[str, Any] = field(default_factory=dict)  # what `mtp train-head` recorded of the model it was made for
    warnings: tuple[str, ...] = ()
    design: Design | None = None  # None for an MTP head, whose shape is its target's

    @property
    def kind(self) -> str:
        return self.design.kind if self.design else "mtp"

    @property
    def experts(self) -> int:
        """How many routed experts it has, which may be more than a pruned trunk has."""
        return parts(self.tensors["layers.0.mlp.gate"])[0].shape[0] if "layers.0.mlp.gate" in self.tensors else 0

    @property
    def dense_width(self) -> int:
        """The width of its MLP, if it has no experts. It need have none even if its trunk does."""
        gate = self.tensors.get("layers.0.mlp.gate_proj")
        return 0 if gate is None else parts(gate)[0].shape[0]


@dataclass
class Checkpoint:
    path: Path
    format: str  # "huggingface", "mlx" or "gguf"
    config: ModelConfig
    tensors: Tensors
    stored: dict[str, NDArray[Any]]  # every tensor under its name in the files, unconverted
    raw_norms: bool
    declared_stops: frozenset[int]
    open_tokenizer: Callable[[], Tokenizer | None]
    declares_head: bool
    synthetic: bool  # a stand-in, from `mtp synth`
    head: HeadWeights | None = None
    warnings: list[str] = field(default_factory=list)
    sampling: dict[str, float] = field(default_factory=dict)  # the defaults that it asks for, by our settings' names
    open_vision: Callable[[], Vision] | None = None

    @cached_property
    def vision(self) -> Vision:
        """Its tower, which nothing looks for until an image needs it. If it has none, this raises `NoVision`."""
        if self.open_vision is None:
            raise NoVision(f"{self.path} has no vision tower; leave out the images")
        return self.open_vision()

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.open_tokenizer()

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return self.declared_stops | (self.tokenizer.stop_ids if self.tokenizer else frozenset())

    def refuse_guessed_norms(self) -> None:
        """For what writes a head, which would pass a guess off as a fact."""
        for warning in self.warnings:
            if "--head-norms" in warning:
                raise MtpError(warning)

    def weights(self) -> Iterator[tuple[str, Weight]]:
        """Every weight of the trunk and the head, by name. The head's names start with `mtp.`."""
        for prefix, tensors in (("", self.tensors), ("mtp.", self.head.tensors if self.head else {})):
            for name, stack in tensors.items():
                for part in parts(stack):
                    yield prefix + name, part

    @cached_property
    def dtype(self) -> str:
        """The float type of most of the trunk. Configs cannot tell: an FP16 sibling's says bfloat16."""
        counts: Counter[str] = Counter()
        weights = [part for stack in self.tensors.values() for part in parts(stack)]
        if any(isinstance(part, MinifloatWeight | BlockScaledWeight) for part in weights):
            for name, array in self.stored.items():  # those have no such type, so go by what was left as floats
                if array.dtype.name in FLOAT_TYPES and not name.startswith("mtp.") and "_scale" not in name:
                    counts[array.dtype.name] += array.nbytes
            return max(FLOAT_TYPES, key=counts.__getitem__)
        for part in weights:
            typed = part.data if part.is_float else part.scales
            counts["float16" if typed is None else typed.dtype.name] += part.nbytes  # GGUF's scales are FP16
        return counts.most_common(1)[0][0]

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the shape, each tensor's type and size, and 16 evenly spaced kilobytes of each.

        It tells checkpoints apart in a moment; it cannot vouch for every byte.
        """
        digest = hashlib.sha256(f"({stable_text(self.config)}, {stable_text(self.head and self.head.wiring)})".encode())
        if self.head and self.head.design:
            digest.update(stable_text(self.head.design).encode())
        for name, weight in self.weights():
            digest.update(f"{name} {weight.encoding} {weight.shape}".encode())
            for array in weight.arrays:
                step = 1024 // array.itemsize
                for start in range(0, array.size, max(step, array.size // 16)):
                    digest.update(array.flat[start : start + step].tobytes())
        return digest.hexdigest()

    def _is_sparse(self, name: str, experts: bool) -> bool:
        is_table = name == "embed_tokens_per_layer" or (name.endswith("embed_tokens") and not self.config.tied)
        return is_table or (experts and is_routed(name))

    def sparse_arrays(self, experts: bool = True) -> list[NDArray[Any]]:
        """The arrays of which a token reads little: an embedding that is not also lm_head, and the routed experts."""
        return [array for name, weight in self.weights() if self._is_sparse(name, experts) for array in weight.arrays]

    def _places(self, streamed: bool) -> list[Place]:
        if not streamed:
            return joined(self.stored.values())
        return joined(a for name, weight in self.weights() if not self._is_sparse(name, True) for a in weight.arrays)

    def map_pages(self, streamed: bool = False) -> None:
        """Reads the weights in now, so that no timed token waits for a page fault; if streamed, the shared ones."""
        advise(self._places(streamed), READ_IN)

    def touch_pages(self, streamed: bool = False) -> None:
        """Reads a byte of each page, as in a virtual machine the first access to one is slow."""
        for place in self._places(streamed):
            np.frombuffer(place.mapping, np.uint8)[place.start : place.end : mmap.PAGESIZE].max(initial=0)

    def release_pages(self) -> None:
        """Takes the mapped weights out of resident memory. They are read again if they are used."""
        advise((place._replace(start=0, end=len(place.mapping)) for place in self._places(False)), RELEASE)

    def broken_tensor(self) -> str | None:
        """The first tensor that holds a NaN or an infinity. This reads the whole checkpoint."""
        for name, weight in self.weights():
            for rows in weight.row_slices():
                part = weight[rows]
                values = [part.decode()] if part.scales is None or part.biases is None else [part.scales, part.biases]
                if not all(np.isfinite(array).all() for array in values):
                    return name
        return None
