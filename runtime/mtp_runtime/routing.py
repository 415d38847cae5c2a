"""Which experts a pass's rows go to: as a record, and where a sequence asks for other than the router's choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.ops import Array, Moe, Ops
from mtp_kernels.weights import Floats

from .savings import ExpertSource


@dataclass(frozen=True, eq=False)
class Routing:
    """Some rows' experts and router weights. Both are [rows, layers that have experts, top k], largest weight first."""

    experts: NDArray[np.int16]
    weights: Floats

    def __len__(self) -> int:
        return len(self.experts)

    def __getitem__(self, rows: slice | list[int]) -> "Routing":
        return Routing(self.experts[rows], self.weights[rows])

    def __eq__(self, other: Any) -> bool:
        same = isinstance(other, Routing) and np.array_equal(self.experts, other.experts)
        return same and np.array_equal(self.weights, other.weights)

    def __hash__(self) -> int:
        return hash(self.experts.tobytes())

    @classmethod
    def joined(cls, parts: Sequence["Routing"]) -> "Routing":
        return cls(np.concatenate([part.experts for part in parts]), np.concatenate([part.weights for part in parts]))


class Routes(NamedTuple):
    """A sequence's routing in one pass, which a lazy back end may still be computing."""

    ops: Ops
    arrays: Sequence[Array]  # for each layer, the whole pass's experts and then their shares
    rows: slice

    def read(self) -> Routing:
        shares = self.ops.read_floats(self.ops.join(self.arrays[1::2], 1))
        experts = np.stack(self.arrays[::2], 1)[self.rows].astype(np.int16)
        weights = shares[self.rows].reshape(experts.shape)
        order = np.argsort(-weights, kind="stable")
        return Routing(np.take_along_axis(experts, order, -1), np.take_along_axis(weights, order, -1))


class Steering(NamedTuple):
    """What a sequence asks of the routers. The last two are for a sequence that has its passes to itself."""

    recorded: bool = False
    budget: int = 0  # the most experts that a speculative block may have in a layer; 0 for any number
    top_k: int = 0  # in place of the model's
    cached_only: bool = False  # streamed experts that are in their slots rank first


class PassSteering(NamedTuple):
    """The same for a whole pass."""

    recorded: bool = False
    budgets: tuple[tuple[int, int], ...] = ()  # as in `Moe`
    top_k: int = 0
    preferred: tuple[tuple[int, ...], ...] = ()  # by layer

    @classmethod
    def of(
        cls, asked: Sequence[Steering], rows: Sequence[slice], speculative: bool, stream: ExpertSource | None
    ) -> "PassSteering":
        budgets = tuple((own.start, each.budget) for each, own in zip(asked, rows, strict=True))
        is_limited = speculative and any(each.budget for each in asked)
        held = stream.held() if stream and asked[0].cached_only else ()
        preferred = tuple(tuple(np.flatnonzero(layer).tolist()) for layer in held)
        return cls(any(each.recorded for each in asked), budgets if is_limited else (), asked[0].top_k, preferred)

    def steered(self, weights: Moe, layer: int) -> Moe:
        if not (self.budgets or self.top_k or self.preferred):
            return weights
        preferred = self.preferred[layer] if self.preferred else ()
        return weights._replace(top_k=self.top_k or weights.top_k, budgets=self.budgets, preferred=preferred)
