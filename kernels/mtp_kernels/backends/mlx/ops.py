"""The operations' contract on MLX."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from ...errors import MtpError
from ...grids import Grid, coordinates
from ...ops import Array, AttentionSpec, GatedDeltaSpec, Handle, Ids, Mixture, Mlp, Moe, Ops, Vantage
from ...trees import Tree
from ...weights import Floats, Stack
from . import mixers
from .attention import attend_to_all
from .devices import open_device
from .memory import ALLOCATOR
from .routing import choose_experts
from .sampling import MlxSampler
from .weights import Release, device_matrix

_SORT_FROM = 64  # (row, expert) pairs; from here on, gathering in expert order repays the sort

_PROCESS = os.getpid()


def _refuse_fork() -> None:
    if os.getpid() != _PROCESS:  # MLX's own threads are gone, so it would wait for ever
        raise MtpError("MLX cannot run in a forked process; use the spawn start method, or backend='cpu'")


class MlxOps(Ops):
    name = "mlx"
    lazy = True
    sampler: MlxSampler = MlxSampler()

    def __init__(self, dtype: str, device: str | None = None) -> None:
        _refuse_fork()
        self.dtype, self._thread = dtype, threading.get_ident()
        self._device = open_device(device)
        self._release: Release | None = None
        on_gpu = self._device == mx.gpu
        self.device = "gpu" if on_gpu else "cpu"
        self.simd = ("metal" if mx.metal.is_available() else "mlx-gpu") if on_gpu else "mlx-cpu"

    @property
    def working_set(self) -> int | None:
        return self.device_info().get("max_recommended_working_set_size") or None

    def device_info(self) -> dict[str, Any]:
        return dict(mx.device_info(self._device))

    def take_peak_bytes(self) -> int:
        return ALLOCATOR.take_peak_bytes()

    @contextmanager
    def loading(self, release: Release) -> Iterator[None]:
        self._release = release
        try:
            with mx.stream(self._device):
                yield
        finally:
            self._release = None
            ALLOCATOR.clear_cache()

    def matrix(self, weight: Stack) -> Handle:
        return device_matrix(weight, self.dtype, self._release)

    def gamma(self, values: Floats) -> Handle:
        return mixers.device_gamma(values, self.dtype)

    def activations(self, values: Floats) -> Array:
        x = mx.array(values).astype(getattr(mx, self.dtype))
        mx.eval(x)
        return x

    def gated_delta_layer(self, spec: GatedDeltaSpec) -> Handle:
        return mixers.GatedDeltaLayer(spec, self.dtype)

    def attention_layer(self, spec: AttentionSpec) -> Handle:
        return mixers.AttentionLayer(spec.folded(), self.dtype)

    def gated_delta_state(self, layer: Handle) -> mixers.GatedDeltaState:
        return mixers.GatedDeltaState(layer)

    def kv_cache(self, layer: Handle) -> mixers.KvCache:
        return mixers.KvCache(layer)

    def tokens(self, ids: Sequence[int]) -> Array:
        return mx.array(list(ids), mx.int32)

    def join(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return mx.concatenate(list(arrays), axis)

    def read_floats(self, x: Array) -> Floats:
        return np.array(x.astype(mx.float32))

    def read_state(self, state: Any) -> tuple[Floats, Floats]:
        if isinstance(state, mixers.GatedDeltaState):
            return self.read_floats(state.memory[0].swapaxes(1, 2)), self.read_floats(state.window)
        keys, values = (
            s.codec.rotate(s.read(state.length - state.first), back=True)[0] for s in (state.keys, state.values)
        )
        return self.read_floats(keys), self.read_floats(values)

    def start(self, *arrays: Array) -> None:
        mx.async_eval(*arrays)

    def finish(self, arrays: Sequence[Array], states: Sequence[Any] = ()) -> None:
        mx.eval(list(arrays), [state.arrays() for state in states])

    def settle(self, states: Sequence[Any]) -> None:
        self.finish((), states)
        ALLOCATOR.clear_cache()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wires the weights into memory, without which macOS pages a large model in and out."""
        _refuse_fork()
        limit = self.working_set
        previous = None if limit is None else mx.set_wired_limit(limit)
        try:
            with mx.stream(self._device):
                yield
        except RuntimeError as error:
            if threading.get_ident() == self._thread:
                raise
            raise MtpError(f"MLX failed in this thread ({error}); use the model in the one that loaded it") from error
        finally:
            mx.synchronize(self._device)  # queued work must not run into the next timed trial, or under a changed limit
            if previous is not None:
                mx.set_wired_limit(previous)

    def embed(self, weight: Handle, tokens: Array) -> Array:
        if mx.default_device() != self._device:  # every pass starts here, and two models' generations may interleave
            mx.set_default_device(self._device)
        return weight.rows(tokens)

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def rms_norm(self, x: Array, gamma: Handle, eps: float) -> Array:
        return mixers.rms_norm(x, gamma, eps)

    def add_norm(self, x: Array, delta: Array, gamma: Handle, eps: float) -> tuple[Array, Array]:
        total = x + delta
        return total, mixers.rms_norm(total, gamma, eps)

    def layer_norm(self, x: Array, gamma: Handle, beta: Handle, eps: float) -> Array:
        return mx.fast.layer_norm(x, gamma, beta, eps).astype(x.dtype)

    def gelu(self, x: Array, exact: bool = False) -> Array:
        return mixers.exact_gelu(x) if exact else mixers.tanh_gelu(x)

    def gelu_gate(self, gate: Array, x: Array) -> Array:
        return mixers.gelu_gate(gate, x)

    def linear(self, x: Array, weight: Handle) -> Array:
        return weight.times(x)

    logits = linear

    def project(self, x: Array, weights: Sequence[Handle]) -> list[Array]:
        return [weight.times(x) for weight in weights]

    def argmax(self, x: Array, weight: Handle) -> Array:
        return self.sampler.best(self.logits(x, weight))

    def soft_cap(self, logits: Array, cap: float) -> Array:
        return mixers.soft_cap(logits, mx.array(cap))

    def best(self, logits: Array) -> Array:
        return self.sampler.best(logits)

    def mlp(self, x: Array, weights: Mlp) -> Array:
        return weights.down.times(mixers.silu_gate(weights.gate.times(x), weights.up.times(x)))

    def route(self, x: Array, weights: Moe) -> tuple[Ids, Array]:
        chosen, shares = choose_experts(weights.router.times(weights.routed_by(x)), weights)
        return np.array(chosen).astype(np.int32), shares

    def weighted(self, weights: Moe, experts: Array, shares: Array) -> Array:
        return shares if weights.gains is None else super().weighted(weights, mx.array(experts), shares)

    def mix_experts(self, x: Array, weights: Moe, shared: Array | None, shares: Array, results: Array) -> Array:
        routed = (results.reshape(*shares.shape, -1) * shares[..., None]).sum(1)
        if shared is None or weights.shared_gate is None:
            return routed
        return routed + mixers.sigmoid_gate(weights.shared_gate.times(x), shared)

    def moe(self, x: Array, weights: Moe) -> Mixture:
        assert weights.experts
        k, (chosen, shares) = weights.top_k, choose_experts(weights.router.times(weights.routed_by(x)), weights)
        is_sorted = chosen.size >= _SORT_FROM
        inputs, experts = mx.expand_dims(x, (1, 2)), chosen
        if is_sorted:
            order = mx.argsort(chosen.flatten())
            inputs, experts = x[order // k][:, None], chosen.flatten()[order]
        gate, up = (stack.gather_times(inputs, experts, is_sorted) for stack in weights.experts[:2])
        gated = (mixers.gelu_gate if weights.gelu else mixers.silu_gate)(gate, up)
        results = weights.experts.down.gather_times(gated, experts, is_sorted)
        if is_sorted:
            results = results[mx.argsort(order)]
        shared = weights.shared and self.mlp(x, weights.shared)
        return Mixture(
            self.mix_experts(x, weights, shared, self.weighted(weights, chosen, shares), results), chosen, shares
        )

    def gated_delta(
        self, state: Any, *, qkv: Array, z: Array, a: Array, b: Array, speculative: bool, tree: Tree | None = None
    ) -> Array:
        return state.forward(qkv, z, a, b, speculative, tree)

    def attention(self, cache: Any, *, q: Array | None, k: Array, v: Array, tree: Tree | None = None) -> Array:
        return cache.forward(q, k, v, tree)

    def recall(self, layer: Handle, cache: Any, q: Array, view: Tree | Vantage | None = None) -> Array:
        return cache.recall(layer, q, view)

    def grid_attention(self, layer: Handle, grid: Grid, axes: Sequence[int], *, q: Array, k: Array, v: Array) -> Array:
        positions = mx.array(coordinates(np.arange(grid.end, dtype=np.int32), [grid])[:, list(axes)])
        q, k, v = (x.reshape(grid.end, -1, layer.spec.size) for x in (q, k, v))
        queries, keys = (layer.place(x, None, positions) for x in (q, k))
        mixed = attend_to_all(queries, keys, v.swapaxes(0, 1)[None], layer.spec.score_scale)
        return mixed[0].swapaxes(0, 1).reshape(grid.end, -1)
