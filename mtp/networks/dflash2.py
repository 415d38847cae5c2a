"""DFlash 2."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mtp_kernels.ops import Array, Ids, Ops
from mtp_kernels.weights import Floats, parts
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.config import ModelConfig
from mtp_runtime.head_kinds.dflash2 import DFlash2Design
from mtp_runtime.layer_kinds import Layer
from mtp_runtime.mixers import Attention
from mtp_runtime.savings import Savings
from mtp_runtime.schema import Tensors, floats

from .base import Trunk
from .dflash import DFlash, Slots, best_of, functions_for


class _Convolved:
    """A function of a block's rows, with a causal convolution along the block before it and another after.

    Each row's kernel is a fixed one for each channel, plus one for each group of channels that the input gives.
    """

    def __init__(self, ops: Ops, tensors: Tensors, prefix: str, inner: Callable[..., Array]) -> None:
        self._ops, self._inner = ops, inner
        base, projection = floats(tensors, f"{prefix}.base_kernel"), tensors[f"{prefix}.kernel_projection"]
        sides, size, _ = base.shape
        self._shape = (sides, size, parts(projection)[0].shape[0] // (sides * size), -1)  # the last two: groups, within
        self._base, self._projection = ops.activations(base).reshape(self._shape), ops.matrix(projection)

    def _convolve(self, x: Array, kernels: Array) -> Array:
        rows, grouped = len(x), x.reshape(len(x), *self._shape[2:])
        total = kernels[:, 0] * grouped
        for back in range(1, min(rows, self._shape[1])):  # nothing comes before the anchor
            total = self._ops.join([total[:back], total[back:] + kernels[back:, back] * grouped[:-back]])
        return self._ops.scale(total.reshape(rows, -1), 1.0)  # which rounds it to the activations' type

    def __call__(self, x: Array, *arguments: Any) -> Array:
        kernels = self._base + self._ops.linear(x, self._projection).reshape(len(x), *self._shape)
        return self._convolve(self._inner(self._convolve(x, kernels[:, 0]), *arguments), kernels[:, 1])


class _ConvolvedAttention(_Convolved):
    """The target's rows enter its cache as they are."""

    def __init__(self, ops: Ops, tensors: Tensors, prefix: str, attention: Attention) -> None:
        super().__init__(ops, tensors, prefix, attention)
        self.new_state, self.remember = attention.new_state, attention.remember


class _ConvolvedLayer(Layer):
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, index: int, savings: Savings) -> None:
        super().__init__(ops, config, tensors, index, savings)
        self.mixer = _ConvolvedAttention(ops, tensors, f"layers.{index}.attention_conv", self.mixer)
        self.feed = _Convolved(ops, tensors, f"layers.{index}.mlp_conv", self.feed)


class _SelectedSlots(Slots):
    """A draft is one of its row's best tokens, whose logits gain a score for how well they follow the one before."""

    _network: "DFlash2"

    @cached_property
    def _candidates(self) -> Array:
        """[drafts, candidates], ascending."""
        xp, count = functions_for(self._logits), self._network.candidates
        return xp.sort(xp.argpartition(self._logits, -count, axis=-1)[:, -count:], axis=-1).astype(xp.int32)

    @cached_property
    def _gates(self) -> Array:
        return self._ops.linear(self._drafting, self._network.gate)

    def _selection(self, path: Sequence[Array]) -> tuple[Array, Array]:
        ops, network, slot = self._ops, self._network, len(path) - 1
        tokens = self._candidates[slot]
        wanted = ops.embed(network.predecessors, path[-1]) * self._gates[slot]
        return tokens, self._logits[slot][tokens] + (ops.embed(network.successors, tokens) * wanted).sum(-1)

    def best(self, path: Sequence[Array]) -> Array:
        tokens, scores = self._selection(path)
        return self._ops.join([tokens, self._ops.tokens([-1])])[best_of(scores)]

    def scores(self, path: Sequence[Array]) -> tuple[Ids, Floats]:
        tokens, scores = self._selection(path)
        return np.array(self._ops.read_tokens(tokens), np.int32), self._ops.read_floats(scores)

    def device_scores(self, path: Sequence[Array]) -> tuple[Array, Array]:
        tokens, scores = self._selection(path)
        return tokens, scores[None]


class DFlash2(DFlash):
    layer_class = _ConvolvedLayer

    def __init__(self, target: Trunk, weights: HeadWeights) -> None:
        super().__init__(target, weights)
        assert isinstance(weights.design, DFlash2Design)
        self.candidates = weights.design.candidates
        self.gate, self.predecessors, self.successors = (
            self.ops.matrix(weights.tensors[f"candidate_selector.{name}"])
            for name in ("hidden_projection", "predecessor_codebook", "successor_codebook")
        )

    def slots(self, rows: Array) -> Slots:
        return _SelectedSlots(self, rows)
