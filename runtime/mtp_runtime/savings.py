"""The ways in which a model can save memory: a packed KV cache, and experts that stay on disk."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.kv_types import KvTypes
from mtp_kernels.ops import Array, Mixture, Moe
from mtp_kernels.weights import Stack


@dataclass
class Traffic:
    """What streaming has cost. A hit or a miss is one distinct expert of one layer in one pass."""

    hits: int = 0
    misses: int = 0
    bytes: int = 0  # with those of wrong guesses
    wait_s: float = 0.0  # with nothing to compute until a read ends
    foreseen: int = 0  # the misses whose reads began in an earlier layer

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(ours - theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


class ExpertSource(Protocol):
    """Supplies routed experts as they are chosen. `streaming` has the one that reads them from disk."""

    slots: int  # for each layer, though layers may share them

    def layer(self, stacks: Sequence[Stack], weights: Moe) -> Callable[[Array, Moe], Mixture]:
        """What stands in for `ops.moe` in the layer whose experts these are."""

    def held(self) -> NDArray[np.bool_]:
        """[layers of the trunk, experts]: which are in their slots now. It is a copy, and a dense layer has none."""

    def clear(self) -> None:
        """Empties the slots, and forgets what it has learnt of the routing."""

    def traffic(self) -> Traffic: ...

    def release_embedding(self) -> None: ...


class Savings(NamedTuple):
    kv_types: KvTypes | None = None
    stream: ExpertSource | None = None


IN_MEMORY = Savings()
