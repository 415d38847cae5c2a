"""Gated DeltaNet and attention on MLX, with their state."""

import copy
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_update

from ...grids import Grid, coordinates
from ...ops import Array, AttentionSpec, GatedDeltaSpec, Vantage
from ...trees import Tree
from ...weights import Floats, round_to
from .attention import attend
from .kv import Store, codec, steps_within, whole_steps
from .memory import ALLOCATOR


def device_gamma(values: Floats, dtype: str) -> Array:
    """A norm's weights, in the activations' type if that loses nothing, which saves two casts at each norm."""
    exact = (round_to(values, dtype) == values).all()
    gamma = mx.array(values).astype(getattr(mx, dtype) if exact else mx.float32)
    mx.eval(gamma)
    return gamma


def rms_norm(x: Array, gamma: Array, eps: float) -> Array:
    return mx.fast.rms_norm(x, gamma, eps).astype(x.dtype)


@partial(mx.compile, shapeless=True)
def silu_gate(gate: Array, x: Array) -> Array:
    wide = gate.astype(mx.float32)
    return (wide * mx.sigmoid(wide) * x).astype(gate.dtype)


@partial(mx.compile, shapeless=True)
def tanh_gelu(x: Array) -> Array:
    wide = x.astype(mx.float32)
    return (0.5 * wide * (1 + mx.tanh(0.7978845608 * (wide + 0.044715 * wide * wide * wide)))).astype(x.dtype)


@partial(mx.compile, shapeless=True)
def exact_gelu(x: Array) -> Array:
    wide = x.astype(mx.float32)
    return (0.5 * wide * (1 + mx.erf(wide * 0.5**0.5))).astype(x.dtype)


@partial(mx.compile, shapeless=True)
def gelu_gate(gate: Array, x: Array) -> Array:
    return (tanh_gelu(gate.astype(mx.float32)) * x).astype(gate.dtype)


@partial(mx.compile, shapeless=True)
def soft_cap(logits: Array, cap: Array) -> Array:
    wide = logits.astype(mx.float32)
    return mx.where(wide.abs() < mx.inf, cap * mx.tanh(wide / cap), mx.nan)


@partial(mx.compile, shapeless=True)
def sigmoid_gate(gate: Array, x: Array) -> Array:
    return mx.sigmoid(gate) * x


@partial(mx.compile, shapeless=True)
def _silu(x: Array) -> Array:
    return x * mx.sigmoid(x)


class GatedDeltaLayer:
    def __init__(self, spec: GatedDeltaSpec, dtype: str) -> None:
        self.spec = spec
        self.conv = mx.array(spec.conv[:, :, None]).astype(getattr(mx, dtype))
        self.a_log = mx.log(-mx.array(spec.decay_rate))
        self.dt_bias = mx.array(spec.dt_bias)
        self.norm = device_gamma(spec.norm, dtype)
        # An RMS norm is an L2 norm times the root of the size. The queries also take the scores' scale.
        self.gains = [mx.full(spec.key_size, spec.key_size**power, self.conv.dtype) for power in (-1, -0.5)]
        mx.eval(self.conv, self.a_log, self.gains)


class GatedDeltaState:
    def __init__(self, layer: GatedDeltaLayer) -> None:
        spec = layer.spec
        self.layer = layer
        self.memory = mx.zeros((1, spec.value_heads, spec.value_size, spec.key_size), mx.float32)
        self.window = mx.zeros((spec.conv.shape[1] - 1, spec.conv.shape[0]), layer.conv.dtype)
        self._tape: tuple[Array, list[Array], Array | None] | None = None

    def arrays(self) -> list[Array]:
        return [self.memory, self.window]

    def copy(self) -> "GatedDeltaState":
        return copy.copy(self)  # its arrays are replaced, never written to

    def allocations(self) -> dict[int, int]:
        return {id(array): array.nbytes for array in self.arrays()}

    def _recur(self, inputs: list[Array]) -> tuple[Array, Array]:
        outputs, memory = gated_delta_update(*inputs, self.layer.a_log, self.layer.dt_bias, self.memory)
        return outputs, memory

    def _recur_by_branch(self, inputs: list[Array], tree: Tree) -> Array:
        """The rows' outputs, from a batch of the paths to the tree's leaves, each padded with its own leaf."""
        inner, length = set(tree.parents), int(tree.depths.max()) + 1
        paths = [path + path[-1:] * (length - len(path)) for path in tree.paths if path[-1] not in inner]
        flat, picked = [row for path in paths for row in path], mx.array(paths)
        memory = mx.broadcast_to(self.memory, (len(paths), *self.memory.shape[1:]))
        outputs, _ = gated_delta_update(*(x[0][picked] for x in inputs), self.layer.a_log, self.layer.dt_bias, memory)
        return outputs.flatten(0, 1)[mx.array([flat.index(row) for row in range(len(tree))])]

    def forward(self, qkv: Array, z: Array, a: Array, b: Array, speculative: bool, tree: Tree | None) -> Array:
        spec, rows, before = self.layer.spec, qkv.shape[0], self.window.shape[0]
        conv_inputs = mx.concatenate([self.window, qkv])
        windows = conv_inputs[None]
        if tree:
            windows = conv_inputs[
                mx.array([[*range(-before, 0), *path][-before - 1 :] for path in tree.paths]) + before
            ]
        mixed = _silu(mx.conv1d(windows, self.layer.conv, groups=qkv.shape[1]))
        key_width = spec.key_heads * spec.key_size
        q, k, v = mx.split(mixed, [key_width, 2 * key_width], axis=-1)
        q, k = (
            mx.fast.rms_norm(heads.reshape(1, rows, -1, spec.key_size), gains, 1e-6 / spec.key_size)
            for heads, gains in zip((q, k), self.layer.gains, strict=True)
        )
        if spec.tiled:
            q, k = (mx.tile(t, (1, 1, spec.value_heads // spec.key_heads, 1)) for t in (q, k))
        inputs = [q, k, v.reshape(1, rows, -1, spec.value_size), a[None], b[None]]
        outputs, memory = (self._recur_by_branch(inputs, tree), None) if tree else self._recur(inputs)
        self._tape = (conv_inputs, inputs, memory)
        if not speculative:
            self.commit(rows)
        return silu_gate(z, rms_norm(outputs, self.layer.norm, spec.eps).reshape(rows, -1))

    def gather(self, path: Sequence[int]) -> None:
        assert self._tape is not None
        conv_inputs, inputs, _ = self._tape
        before, picked = self.window.shape[0], mx.array(list(path))
        self._tape = (mx.concatenate([self.window, conv_inputs[picked + before]]), [x[:, picked] for x in inputs], None)

    def commit(self, rows: int) -> None:
        assert self._tape is not None
        conv_inputs, inputs, final = self._tape
        self._tape = None
        self.window = mx.contiguous(conv_inputs[rows : rows + self.window.shape[0]])
        if final is not None and rows == inputs[0].shape[1]:
            self.memory = final
        elif rows:
            _, self.memory = self._recur([array[:, :rows] for array in inputs])


class AttentionLayer:
    def __init__(self, spec: AttentionSpec, dtype: str) -> None:
        self.spec = spec
        self.dtype = getattr(mx, dtype)
        self.query_norm, self.key_norm = (
            None if norm is None else device_gamma(norm, dtype) for norm in (spec.query_norm, spec.key_norm)
        )
        with np.errstate(divide="ignore"):  # a pair may stand still
            self.periods = mx.array(1 / spec.frequencies)  # what MLX calls `freqs`
        self.codecs = [codec(name, spec.size) for name in spec.stored or (dtype, dtype)]

    def place(self, heads: Array, gamma: Array | None, position: int | Array) -> Array:
        """[rows, heads, size] to [1, heads, rows, size], normed and rotated.

        It takes the first row's position, or each row's, or each row's for each pair.
        """
        heads = heads if gamma is None else rms_norm(heads, gamma, self.spec.eps)
        if not isinstance(position, int) and position.ndim == 2:
            return self._turn_each_pair(heads, position).swapaxes(0, 1)[None]
        consecutive = isinstance(position, int)
        turned = mx.fast.rope(
            heads.swapaxes(0, 1)[None] if consecutive else heads[:, :, None],
            2 * self.periods.size,
            traditional=self.spec.interleaved,
            base=None,
            scale=1.0,
            offset=position,
            freqs=self.periods,
        )
        return turned if consecutive else turned.swapaxes(0, 2)

    def _turn_each_pair(self, heads: Array, positions: Array) -> Array:
        pairs, interleaved = self.periods.size, self.spec.interleaved
        angles = positions[:, None] * mx.array(self.spec.frequencies)
        cos, sin, turning = mx.cos(angles), mx.sin(angles), heads[..., : 2 * pairs]
        left, right = (turning[..., ::2], turning[..., 1::2]) if interleaved else mx.split(turning, 2, axis=-1)
        turned = mx.stack([left * cos - right * sin, right * cos + left * sin], axis=-1 if interleaved else -2)
        return mx.concatenate([turned.flatten(-2).astype(heads.dtype), heads[..., 2 * pairs :]], axis=-1)


class KvCache:
    def __init__(self, layer: AttentionLayer) -> None:
        self.layer = layer
        self.length = self.first = 0  # the stores start with the row `first`
        self.keys, self.values = map(Store, layer.codecs)
        self._grids: Sequence[Grid] = ()
        self._axes: Sequence[int] = ()

    def lay_out(self, grids: Sequence[Grid], axes: Sequence[int]) -> None:
        self._grids, self._axes = tuple(grids), list(axes)

    def _positions(self, end: int, rows: int, tree: Tree | None) -> int | Array:
        """Those of the last `rows` of `end` rows, in the simplest of the forms that `place` takes."""
        if not self._grids and not tree:
            return end - rows
        indices = end - len(tree) + tree.depths[-rows:] if tree else np.arange(end - rows, end, dtype=np.int32)
        found = coordinates(indices, self._grids)
        if (found != found[:, :1]).any():
            return mx.array(found[:, self._axes])
        return int(found[0, 0]) if not tree and (np.diff(found[:, 0]) == 1).all() else mx.array(found[:, 0])

    def arrays(self) -> list[Array]:
        return self.keys.arrays + self.values.arrays

    def truncate(self, length: int) -> None:
        self.length = length

    def gather(self, start: int, path: Sequence[int]) -> None:
        self.keys.gather(start - self.first, path)
        self.values.gather(start - self.first, path)

    def forget(self, before: int) -> None:
        if (count := steps_within(before - self.first)) > 0:
            self.keys.drop(count)
            self.values.drop(count)
            self.first += count

    def copy(self) -> "KvCache":
        other = copy.copy(self)
        other.keys, other.values = self.keys.copy(), self.values.copy()
        return other

    def allocations(self) -> dict[int, int]:
        return {id(array): array.nbytes for array in self.arrays()}

    def forward(self, q: Array | None, k: Array, v: Array, tree: Tree | None) -> Array:
        layer, spec = self.layer, self.layer.spec
        start, end = self.length, self.length + k.shape[0]
        keys = layer.place(k.reshape(-1, spec.kv_heads, spec.size), layer.key_norm, self._positions(end, len(k), tree))
        self.keys.write(start - self.first, keys)
        self.values.write(start - self.first, v.reshape(-1, spec.kv_heads, spec.size).swapaxes(0, 1)[None])
        self.length = end
        if whole_steps(start) != whole_steps(end):
            ALLOCATOR.clear_cache()  # the buffers of the last step are too small from here on
        return None if q is None else self.recall(layer, q, tree)

    def recall(self, layer: AttentionLayer, q: Array, view: Tree | Vantage | None) -> Array:
        spec, count = layer.spec, q.shape[0]
        position: int | Array
        if isinstance(view, Vantage):
            held = view.end - self.first
            position = view.position if count == 1 else mx.full(count, view.position)
            is_masked = count > 1 or 0 < spec.window < held
            mask = mx.array(spec.sight(held, 1)[1].repeat(count, 0)) if is_masked else None
        else:
            held, position = self.length - self.first, self._positions(self.length, count, view)
            is_masked = bool(view) or 0 < spec.window < held or not spec.causal
            mask = mx.array(spec.sight(held, count, view)[1]) if is_masked else None
        q = q.reshape(count, spec.heads, -1)
        queries = layer.place(q[..., : spec.size], layer.query_norm, position)
        mixed = attend(queries, self.keys, self.values, held, spec.score_scale, mask)[0].swapaxes(0, 1)
        return (sigmoid_gate(q[..., spec.size :], mixed) if spec.gated else mixed).reshape(count, -1)
