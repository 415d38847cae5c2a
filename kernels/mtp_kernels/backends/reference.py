"""Every operation in plain NumPy, one row at a time.

In float32 it is the reference for the other back ends. It is also `cpu`'s slow path, when the
extension could not be compiled; working by rows keeps that path batch-invariant too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..grids import Grid, coordinates
from ..kv_types import as_stored
from ..ops import Array, AttentionSpec, GatedDeltaSpec, Handle, Ids, Mixture, Mlp, Moe, Ops, Vantage
from ..trees import Tree
from ..weights import Floats, Stack, Weight, matrices, round_to

_DECODED_BYTES = 2**30  # weights are kept decoded up to this total, and decoded at each use beyond it


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _tanh_gelu(x: Any) -> Any:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _rms(x: Any, eps: float) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@dataclass
class _GatedDeltaState:
    spec: GatedDeltaSpec
    history: list[tuple[Floats, Floats]]  # (S, conv window) after 0, 1, 2... uncommitted rows

    def gather(self, path: Sequence[int]) -> None:
        self.history = [self.history[row + 1] for row in (-1, *path)]

    def commit(self, rows: int) -> None:
        self.history = [self.history[rows]]

    def copy(self) -> "_GatedDeltaState":
        return _GatedDeltaState(self.spec, list(self.history))

    def allocations(self) -> dict[int, int]:
        return {id(array): array.nbytes for pair in self.history for array in pair}


@dataclass
class _KvCache:
    spec: AttentionSpec
    keys: list[Floats] = field(default_factory=list)
    values: list[Floats] = field(default_factory=list)
    grids: Sequence[Grid] = ()
    axes: Sequence[int] = (0,)
    first: int = 0  # the row that the lists start with

    @property
    def length(self) -> int:
        return self.first + len(self.keys)

    def gather(self, start: int, path: Sequence[int]) -> None:
        start -= self.first
        for held in (self.keys, self.values):
            held[start : start + len(path)] = [held[start + row] for row in path]

    def truncate(self, length: int) -> None:
        del self.keys[length - self.first :], self.values[length - self.first :]

    def forget(self, before: int) -> None:
        count = max(0, before - self.first)
        del self.keys[:count], self.values[:count]
        self.first += count

    def lay_out(self, grids: Sequence[Grid], axes: Sequence[int]) -> None:
        self.grids, self.axes = tuple(grids), tuple(axes) or (0,)

    def copy(self) -> "_KvCache":
        return replace(self, keys=list(self.keys), values=list(self.values))

    def allocations(self) -> dict[int, int]:
        return {id(array): array.nbytes for array in self.keys + self.values}


class ReferenceOps(Ops):
    name = "cpu"
    simd = "numpy"

    def __init__(self, dtype: str = "float32") -> None:
        self.dtype = dtype
        self._decoded_bytes = 0

    def _round(self, x: Any) -> Floats:
        return round_to(np.asarray(x), self.dtype)

    def running(self) -> Any:
        return np.errstate(all="ignore")  # the loop reports non-finite logits itself

    def matrix(self, weight: Stack) -> list[Weight]:
        stack = matrices(weight)
        self._decoded_bytes += sum(4 * part.shape[0] * part.columns for part in stack)
        return [Weight.of(part.decode()) for part in stack] if self._decoded_bytes <= _DECODED_BYTES else stack

    def gated_delta_state(self, layer: GatedDeltaSpec) -> _GatedDeltaState:
        state = np.zeros((layer.value_heads, layer.key_size, layer.value_size), np.float32)
        return _GatedDeltaState(layer, [(state, np.zeros_like(layer.conv.T[1:]))])

    def kv_cache(self, layer: AttentionSpec) -> _KvCache:
        return _KvCache(layer)

    def read_state(self, state: Any) -> tuple[Floats, Floats]:
        if isinstance(state, _GatedDeltaState):
            return state.history[0]
        return np.stack(state.keys, 1), np.stack(state.values, 1)

    def embed(self, weight: Handle, tokens: Array) -> Array:
        return self._round(weight[0][tokens].decode())

    def add(self, x: Array, y: Array) -> Array:
        return self._round(x + y)

    def scale(self, x: Array, factor: float) -> Array:
        return self._round(x * np.float32(factor))

    def rms_norm(self, x: Array, gamma: Handle, eps: float) -> Array:
        return self._round(_rms(x, eps) * gamma)

    def layer_norm(self, x: Array, gamma: Handle, beta: Handle, eps: float) -> Array:
        return self._round(_rms(x - x.mean(-1, keepdims=True), eps) * gamma + beta)

    def gelu(self, x: Array, exact: bool = False) -> Array:
        return self._round(x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2 if exact else _tanh_gelu(x))

    def gelu_gate(self, gate: Array, x: Array) -> Array:
        return self._round(_tanh_gelu(gate) * x)

    def logits(self, x: Array, weight: Handle) -> Array:
        panels = (weight[0][rows] for rows in weight[0].row_slices())
        decoded = (panel.data if panel.encoding == "float32" else panel.decode() for panel in panels)
        return np.concatenate([[panel @ row for row in x] for panel in decoded], axis=1)

    def linear(self, x: Array, weight: Handle) -> Array:
        return self._round(self.logits(x, weight))

    def argmax(self, x: Array, weight: Handle) -> Array:
        return self.best(self.logits(x, weight))

    def mlp(self, x: Array, weights: Mlp) -> Array:
        gate, up = self.linear(x, weights.gate), self.linear(x, weights.up)
        return self.linear(self._round(gate * _sigmoid(gate) * up), weights.down)

    def route(self, x: Array, weights: Moe) -> tuple[Ids, Array]:
        def choose(logits: Floats, preferred: Any) -> tuple[Ids, Floats]:
            behind = np.broadcast_to(~np.isin(np.arange(logits.shape[1]), preferred), logits.shape)
            chosen = np.lexsort((-logits, behind))[:, : weights.top_k].astype(np.int32)
            if not weights.normalized:
                return chosen, np.take_along_axis(_softmax(logits), chosen, -1)
            return chosen, _softmax(np.take_along_axis(logits, chosen, -1))

        logits = self.logits(weights.routed_by(x), weights.router)
        chosen, shares = choose(logits, weights.preferred)
        for rows, budget in weights.blocks(len(x)):
            if 0 < budget < len(np.unique(chosen[rows])):
                wanted = np.bincount(chosen[rows].ravel(), shares[rows].ravel() + 1e-6)
                wanted[chosen[rows.start]] = np.inf
                chosen[rows], shares[rows] = choose(logits[rows], np.argsort(-wanted, kind="stable")[:budget])
        return chosen, shares

    def mix_experts(self, x: Array, weights: Moe, shared: Array | None, shares: Array, results: Array) -> Array:
        routed = (results.reshape(*shares.shape, -1) * shares[..., None]).sum(1)
        return self._round(
            routed if shared is None else routed + _sigmoid(self.linear(x, weights.shared_gate)) * shared
        )

    def moe(self, x: Array, weights: Moe) -> Mixture:
        assert weights.experts
        chosen, shares = self.route(x, weights)
        results = np.empty((*chosen.shape, x.shape[1]), np.float32)
        mlp = self.gelu_mlp if weights.gelu else self.mlp
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            results[rows, ranks] = mlp(x[rows], Mlp(*([stack[expert]] for stack in weights.experts)))
        shared = weights.shared and self.mlp(x, weights.shared)
        return Mixture(
            self.mix_experts(x, weights, shared, self.weighted(weights, chosen, shares), results), chosen, shares
        )

    def gated_delta(
        self, state: Any, *, qkv: Array, z: Array, a: Array, b: Array, speculative: bool, tree: Tree | None = None
    ) -> Array:
        spec: GatedDeltaSpec = state.spec
        key_width = spec.key_heads * spec.key_size
        outputs = []
        for row in range(len(qkv)):
            memory, window = state.history[tree.parents[row] + 1 if tree else -1]
            window = np.concatenate([window, qkv[row : row + 1]])
            mixed = (window * spec.conv.T).sum(0)
            q, k, v = np.split(self._round(mixed * _sigmoid(mixed)), [key_width, 2 * key_width])
            q, k = (t.reshape(spec.key_heads, -1)[spec.key_head_of] for t in (q, k))
            q, k = (t / np.sqrt((t * t).sum(-1, keepdims=True) + 1e-6) for t in (q, k))
            memory = memory * np.exp(spec.decay_rate * np.logaddexp(0, a[row] + spec.dt_bias))[:, None, None]
            error = v.reshape(spec.value_heads, -1) - (k[:, None] @ memory)[:, 0]
            memory = memory + k[:, :, None] * (_sigmoid(b[row])[:, None] * error)[:, None]
            read = (q[:, None] @ memory)[:, 0] * spec.key_size**-0.5
            outputs.append((_rms(read, spec.eps) * spec.norm).ravel() * z[row] * _sigmoid(z[row]))
            state.history = [*(state.history if speculative else []), (memory, window[1:])]
        return self._round(outputs)

    def _place(self, spec: AttentionSpec, heads: Floats, gamma: Floats | None, position: Floats) -> Floats:
        heads = heads.copy() if gamma is None else self.rms_norm(heads, gamma, spec.eps)
        pair = np.arange(len(spec.frequencies))
        left, right = (2 * pair, 2 * pair + 1) if spec.interleaved else (pair, pair + len(pair))
        turned = (heads[:, left] + 1j * heads[:, right]) * np.exp(1j * (position * spec.frequencies))
        heads[:, left], heads[:, right] = turned.real, turned.imag
        return self._round(heads)

    def attention(self, cache: Any, *, q: Array | None, k: Array, v: Array, tree: Tree | None = None) -> Array:
        spec: AttentionSpec = cache.spec
        key_type, value_type = spec.stored or (self.dtype, self.dtype)
        indices, _ = spec.sight(cache.length + len(k), len(k), tree)
        positions = coordinates(indices, cache.grids)[:, cache.axes].astype(np.float32)
        for key, value, position in zip(k, v, positions, strict=True):
            placed = self._place(spec, key.reshape(-1, spec.size), spec.key_norm, position)
            cache.keys.append(as_stored(placed, key_type))
            cache.values.append(as_stored(value.reshape(-1, spec.size), value_type))
        return None if q is None else self.recall(spec, cache, q, tree)

    def recall(self, layer: Handle, cache: Any, q: Array, view: Tree | Vantage | None = None) -> Array:
        spec: AttentionSpec = layer
        if isinstance(view, Vantage):
            indices, seen = np.full(len(q), view.position, np.int32), spec.sight(view.end, 1)[1].repeat(len(q), 0)
        else:
            indices, seen = spec.sight(cache.length, len(q), view)
        if seen[:, : cache.first].any():
            raise ValueError("a query would see rows that the cache has forgotten")
        positions, seen = coordinates(indices, cache.grids)[:, cache.axes].astype(np.float32), seen[:, cache.first :]
        keys, values = self.read_state(cache)
        outputs = []
        for at, row in enumerate(q.reshape(len(q), spec.heads, -1)):
            query = self._place(spec, row[:, : spec.size], spec.query_norm, positions[at])
            query[:, : 2 * len(spec.frequencies)] *= spec.rotated_gain
            scores = query.reshape(spec.kv_heads, -1, spec.size) @ keys.compress(seen[at], 1).mT * spec.score_scale
            mixed = (_softmax(scores) @ values.compress(seen[at], 1)).reshape(spec.heads, -1)
            outputs.append((mixed * _sigmoid(row[:, spec.size :]) if spec.gated else mixed).ravel())
        return self._round(outputs)
