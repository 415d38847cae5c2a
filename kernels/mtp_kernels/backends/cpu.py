"""The `cpu` back end: thin calls into the C++ engine.

Activations are float32 arrays whose values have been rounded to the back end's float type.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native  # type: ignore[attr-defined]
from ..grids import Grid
from ..ops import (
    PHASES,
    Array,
    AttentionSpec,
    Cost,
    GatedDeltaSpec,
    Handle,
    Ids,
    Mixture,
    Mlp,
    Moe,
    Ops,
    Program,
    Shortlist,
    Vantage,
)
from ..trees import Tree
from ..weights import PACKED_GGUF_TYPES, Floats, MinifloatWeight, Stack, Weight, matrices, parts

_PHASE_NUMBERS = {phase: number for number, phase in enumerate(PHASES)}
_NO_GAINS = np.empty(0, np.float32)


def simd_targets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""
    return list(_native.targets())


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    stacked = array if array.ndim == 3 else array[None]
    if not stacked[0].flags.c_contiguous:
        stacked = np.ascontiguousarray(stacked)
    return stacked.view(np.uint8)


@cache
def _codebook(encoding: str) -> NDArray[np.uint8] | None:
    """An IQ2 or IQ3 type's codebook, from the format's own library, laid out as `grid_formats.h` describes."""
    if not encoding.startswith(("IQ2", "IQ3")):
        return None
    import gguf

    (kind := getattr(gguf.quants, encoding)).init_grid()
    grid = np.asarray(kind.grid, np.uint8)[0, 0]
    magnitudes, place = np.unique(grid), np.arange(grid.shape[1])
    entries = (np.searchsorted(magnitudes, grid) << (12 - place % 4 * 4 + place // 4 * 2)).sum(1).astype("<u2")
    eight = np.resize(magnitudes, 8)
    return np.concatenate([entries.view(np.uint8), 64 + eight, 64 - eight]).reshape(1, 1, -1)


def _main_directions(sample: Floats, count: int) -> Floats:
    """Orthonormal rows that span roughly the sample's principal components, by subspace iteration."""
    basis = np.random.default_rng(0).standard_normal((sample.shape[1], count), np.float32)
    for _ in range(6):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    return np.ascontiguousarray(basis.T)


def _choosing(weights: Moe) -> Any:
    return _native.Choosing(weights.top_k, weights.normalized, weights.budgets, weights.preferred)


class NativeOps(Ops):
    name = "cpu"

    def __init__(self, dtype: str, threads: int, quantize_activations: bool, simd: str | None = None) -> None:
        self.dtype = dtype
        self.threads = threads
        self.quantizes_activations = quantize_activations
        self.simd = simd or simd_targets()[0]
        self._engine = _native.Engine(self.simd, threads, dtype, quantize_activations)

    @property
    def experts_read(self) -> int:
        return int(self._engine.experts_read)

    def enter(self, phase: str) -> None:
        self._engine.enter(_PHASE_NUMBERS[phase])

    def costs(self) -> dict[str, Cost]:
        return {phase: Cost(*self._engine.cost(number)) for phase, number in _PHASE_NUMBERS.items()}

    def matrix(self, weight: Stack) -> Handle:
        stack = _native.Stack()
        for stored in parts(weight):
            part = stored.as_affine() if isinstance(stored, MinifloatWeight) and stored.encoding == "mxfp4" else stored
            if part.scales is not None and part.biases is not None:
                affine = (_as_bytes(part.scales), _as_bytes(part.biases), part.scales.dtype.name, part.group)
                stack.append(part.encoding, part.columns, _as_bytes(part.data), *affine)
            elif part.is_float or part.encoding in PACKED_GGUF_TYPES:
                stack.append(part.encoding, part.columns, _as_bytes(part.data), grid=_codebook(part.encoding))
            else:
                for packed in matrices(part):
                    stack.append(self.dtype, part.columns, _as_bytes(packed.expand(self.dtype)))
        return stack

    def reads_in_place(self, weight: Weight) -> bool:
        has_kernel = weight.is_float or bool(weight.group) or weight.encoding in PACKED_GGUF_TYPES
        return has_kernel and all(array.flags.c_contiguous for array in weight.arrays)

    def guard(self, mapped: NDArray[np.uint8]) -> Callable[[], bool]:
        guard = _native.BusGuard(mapped)
        return lambda: guard.tripped

    def gated_delta_layer(self, spec: GatedDeltaSpec) -> Handle:
        sizes = (spec.key_heads, spec.value_heads, spec.key_size, spec.value_size)
        arrays = map(np.ascontiguousarray, (spec.conv.T, spec.decay_rate, spec.dt_bias, spec.norm))
        return _native.GatedDelta(*sizes, spec.tiled, spec.eps, *arrays)

    def attention_layer(self, spec: AttentionSpec) -> Handle:
        spec = spec.folded()
        norms = [np.empty(0, np.float32) if norm is None else norm for norm in (spec.query_norm, spec.key_norm)]
        sizes = (spec.heads, spec.kv_heads, spec.size)
        layer = _native.Attention(
            *sizes,
            spec.gated,
            spec.interleaved,
            spec.eps,
            *norms,
            spec.frequencies,
            spec.score_gain,
            spec.window,
            spec.causal,
        )
        return layer, *(spec.stored or (self.dtype, self.dtype))

    def gated_delta_state(self, layer: Handle) -> Any:
        return _native.GatedDeltaState(layer)

    def kv_cache(self, layer: Handle) -> Any:
        return _native.KvCache(*layer)

    def read_state(self, state: Any) -> tuple[Floats, Floats]:
        first, second = state.read(self._engine)
        return first, second

    def settle(self, states: Sequence[Any]) -> None:
        if self.frugal:
            self._engine.release_memory()

    def record(self, forward: Callable[[Array], Sequence[Array]]) -> Program | None:
        program = _native.Program(self._engine)
        program.finish(forward(program.input))
        return lambda x, sequences: program.run(x, [(s, rows, t.parents if t else ()) for s, rows, t in sequences])

    def embed(self, weight: Handle, tokens: Array) -> Array:
        return self._engine.embed(weight, tokens)

    def add(self, x: Array, y: Array) -> Array:
        return self._engine.add(x, y)

    def scale(self, x: Array, factor: float) -> Array:
        return self._engine.scale(x, factor)

    def rms_norm(self, x: Array, gamma: Handle, eps: float) -> Array:
        return self._engine.rms_norm(x, gamma, eps)

    def norm_runs(self, x: Array, gamma: Handle, eps: float) -> Array:
        return self._engine.norm_runs(x, gamma, eps)

    def columns(self, x: Array, first: int, count: int) -> Array:
        return self._engine.columns(x, first, count)

    def add_norm(self, x: Array, delta: Array, gamma: Handle, eps: float) -> tuple[Array, Array]:
        total, normed = self._engine.add_norm(x, delta, gamma, eps)
        return total, normed

    def layer_norm(self, x: Array, gamma: Handle, beta: Handle, eps: float) -> Array:
        return self._engine.layer_norm(x, gamma, beta, eps)

    def gelu(self, x: Array, exact: bool = False) -> Array:
        return self._engine.gelu(x, exact)

    def gelu_gate(self, gate: Array, x: Array) -> Array:
        return self._engine.gelu_gate(gate, x)

    def linear(self, x: Array, weight: Handle) -> Array:
        return self._engine.project(x, [weight], True)[0]

    def biased_linear(self, x: Array, weight: Handle, bias: Array) -> Array:
        return self._engine.biased_linear(x, weight, bias)

    def project(self, x: Array, weights: Sequence[Handle]) -> list[Array]:
        return list(self._engine.project(x, weights, True))

    def logits(self, x: Array, weight: Handle) -> Array:
        return self._engine.project(x, [weight], False)[0]

    def argmax(self, x: Array, weight: Handle) -> Array:
        return self._engine.argmax(x, weight)

    def some_logits(self, x: Array, weight: Handle, tokens: Array) -> Array:
        return self._engine.some_logits(x, weight, tokens)

    def shortlist(self, weight: Handle, rows: int) -> Shortlist:
        engine = self._engine
        sample = self.embed(weight, np.linspace(0, rows - 1, min(rows, 2048), dtype=np.int32))
        sample[~np.isfinite(sample)] = 0
        sample -= (centre := sample.mean(0))
        directions = _main_directions(sample, 8)
        del sample
        self.settle(())
        shortlist = _native.Shortlist(engine, weight, max(1, rows // 64), centre, directions)
        return lambda x: engine.likely_scores(x, shortlist)

    def mlp(self, x: Array, weights: Mlp) -> Array:
        return self._engine.mlp(x, weights)

    def moe(self, x: Array, weights: Moe) -> Mixture:
        assert weights.experts
        shared = (weights.shared_gate, *weights.shared) if weights.shared else ()
        stacks, gains = (
            [weights.router, *weights.experts, *shared],
            _NO_GAINS if weights.gains is None else weights.gains,
        )
        return Mixture(*self._engine.moe(x, weights.routed_by(x), _choosing(weights), stacks, weights.gelu, gains))

    def route(self, x: Array, weights: Moe) -> tuple[Ids, Array]:
        chosen, shares = self._engine.route(self.logits(weights.routed_by(x), weights.router), _choosing(weights))
        return chosen, shares

    def mix_experts(self, x: Array, weights: Moe, shared: Array | None, shares: Array, results: Array) -> Array:
        gate = None if shared is None else self.linear(x, weights.shared_gate)
        return self._engine.mix_experts(shares, results, shared, gate)

    def gated_delta(
        self, state: Any, *, qkv: Array, z: Array, a: Array, b: Array, speculative: bool, tree: Tree | None = None
    ) -> Array:
        return self._engine.gated_delta(state, qkv, z, a, b, speculative, tree.parents if tree else ())

    def attention(self, cache: Any, *, q: Array | None, k: Array, v: Array, tree: Tree | None = None) -> Array:
        return self._engine.attention(cache, q, k, v, tree.parents if tree else ())

    def recall(self, layer: Handle, cache: Any, q: Array, view: Tree | Vantage | None = None) -> Array:
        if isinstance(view, Vantage):
            return self._engine.recall(layer[0], cache, q, (), view)
        return self._engine.recall(layer[0], cache, q, view.parents if view else (), None)

    def grid_attention(self, layer: Handle, grid: Grid, axes: Sequence[int], *, q: Array, k: Array, v: Array) -> Array:
        return self._engine.grid_attention(layer[0], grid.height, grid.width, axes, q, k, v)

    def read_all(self, data: NDArray[np.uint8]) -> None:
        """Reads every byte on all threads and does nothing else: the bandwidth limit."""
        self._engine.read_all(data)
