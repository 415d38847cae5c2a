"""What every head has: a body, an embedding and an `lm_head`, which may be its target's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.kv_types import resolve_kv_types
from mtp_kernels.ops import Array, Handle, Ids, Ops, Shortlist
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Floats
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.config import ModelConfig
from mtp_runtime.layer_kinds import Layer
from mtp_runtime.layers import Decoder, Hidden, RouteWatcher
from mtp_runtime.savings import Savings
from mtp_runtime.schema import floats
from mtp_runtime.state import State

_LARGE_VOCABULARY = 2**14  # below it, lm_head is too little of a draft to be worth approximating


class Trunk(Protocol):
    """What a head takes from its target."""

    ops: Ops
    config: ModelConfig
    savings: Savings
    embedding: Handle
    lm_head: Handle

    def embed(self, weight: Handle, tokens: Array) -> Array: ...


class Network:
    """A head on its target's back end."""

    layer_class: type[Layer] | None = None  # in place of its recipe's
    is_cheap = False  # its drafts come from a shortlist

    def __init__(self, target: Trunk, weights: HeadWeights) -> None:
        self.ops = ops = target.ops
        tensors, design = weights.tensors, weights.design
        self.config = design.body if design else target.config.of_head(dense_width=weights.dense_width)
        self.layers = design.taps if design else ()  # the target's, whose outputs it reads
        if target.savings.kv_types:  # its heads may have another size than its target's
            resolve_kv_types(str(target.savings.kv_types), ops.dtype, 1, self.config.head_size)
        self._target = target
        self._embedding = ops.matrix(tensors["embed_tokens"]) if "embed_tokens" in tensors else target.embedding
        self.lm_head = ops.matrix(tensors["lm_head"]) if "lm_head" in tensors else target.lm_head
        self._fc = ops.matrix(tensors["fc"])
        self._decoder = Decoder(ops, self.config, tensors, target.savings, "drafting", self.layer_class)
        self.ids: Ids | None = None  # the tokens that the rows of `lm_head` stand for, if not all
        if "d2t" in tensors:
            offsets = floats(tensors, "d2t").astype(np.int32)
            self.ids = np.arange(len(offsets), dtype=np.int32) + offsets
            self._device_ids = ops.tokens([*self.ids.tolist(), -1])  # so that -1, for broken logits, stays -1
            ops.finish([self._device_ids])

    def prepare(self) -> None:
        """Does the part of loading that only drafting needs."""

    def new_state(self) -> State:
        return self._decoder.new_state()

    def watch_routes(self, watcher: RouteWatcher | None) -> None:
        self._decoder.watcher = watcher

    def embed(self, tokens: Array) -> Array:
        return self._target.embed(self._embedding, tokens)

    def tokens_of(self, rows: Array) -> Array:
        """The tokens for some rows of `lm_head`, on the device."""
        return rows if self.ids is None else self._device_ids[rows]

    def with_tokens(self, logits: Array) -> tuple[Array | None, Array]:
        """The tokens that a row of its logits is for, or None for all, and that row. Both stay on the device."""
        return None if self.ids is None else self._device_ids[:-1], logits

    def tapped(self, rows: Sequence[Hidden]) -> list[Array]:
        """The outputs of each of its `layers`, for all those rows of the target."""
        if any(layer not in each.taps for each in rows for layer in self.layers):
            raise MtpError("this head reads some of the target's layers; set the drafter's `layers` to its predictor's")
        return [self.ops.join([each.taps[layer].residual for each in rows]) for layer in self.layers]


class ChainNetwork(Network, ABC):
    """A head whose row i reads a state at token i and the embedding of token i + 1, and predicts token i + 2.

    For a committed token that state is the target's, and for a draft it is the head's own last output.
    """

    def __init__(self, target: Trunk, weights: HeadWeights, cheap: bool = False) -> None:
        super().__init__(target, weights)
        self._rows = self.config.vocabulary if self.ids is None else len(self.ids)
        self._wants_cheap = cheap and self.ops.dtype != "float32" and self._rows >= _LARGE_VOCABULARY
        self._shortlist: Shortlist | None = None

    def prepare(self) -> None:
        """Builds the cheap `lm_head`, once. Plain decoding and a first token need not wait for it."""
        if self._wants_cheap and self._shortlist is None:
            self._shortlist = self.ops.shortlist(self.lm_head, self._rows)
            self.is_cheap = self._shortlist is not None

    @abstractmethod
    def inputs(self, rows: Sequence[Hidden]) -> Hidden:
        """The states that `forward` reads, for those rows of the target."""

    @abstractmethod
    def forward(
        self, hidden: Hidden, following: Array, state: State, speculative: bool = False, tree: Tree | None = None
    ) -> Hidden:
        """Caches every row. Of committed ones, it returns only the last."""

    def greedy(self, hidden: Hidden) -> Array:
        self.ops.enter("drafting")
        if self._shortlist is None:
            return self.tokens_of(self.ops.argmax(hidden.normed, self.lm_head))
        rows, logits = self._shortlist(hidden.normed)
        return self.tokens_of(self.ops.tokens([rows[logits.argmax()] if np.isfinite(logits).all() else -1]))

    def device_scores(self, hidden: Hidden) -> tuple[Array | None, Array]:
        self.ops.enter("drafting")
        return self.with_tokens(self.ops.logits(hidden.normed, self.lm_head))

    def scores(self, hidden: Hidden) -> tuple[Ids | None, Floats]:
        """One row's logits: for the listed tokens, or for all."""
        self.ops.enter("drafting")
        if self._shortlist is None:
            return self.ids, self.ops.read_floats(self.ops.logits(hidden.normed, self.lm_head))[0]
        rows, logits = self._shortlist(hidden.normed)
        return rows if self.ids is None else self.ids[rows], logits
