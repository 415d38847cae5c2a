"""Gated DeltaNet and attention on MLX, with their state."""

import copy
from functools import partial

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_update

from ...ops import Array, AttentionSpec, GatedDeltaSpec
from ...weights import Floats, round_to
from .kv import Store, codec

_MOST_SCORES = 2**21  # per head at a time, where MLX has no fused kernel and builds them all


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
        mx.eval(self.conv, self.a_log)


class GatedDeltaState:
    def __init__(self, layer: GatedDeltaLayer) -> None:
        spec = layer.spec
        self.layer = layer
        self.memory = mx.zeros((1, spec.value_heads, spec.value_size, spec.key_size), mx.float32)
        self.window = mx.zeros((spec.conv.shape[1] - 1, spec.conv.shape[0]), layer.conv.dtype)
        self._tape: tuple[Array, list[Array], Array] | None = None

    def arrays(self) -> list[Array]:
        return [self.memory, self.window]

    def copy(self) -> "GatedDeltaState":
        return copy.copy(self)  # its arrays are replaced, never written to

    def allocations(self) -> dict[int, int]:
        return {id(array): array.nbytes for array in self.arrays()}

    def _recur(self, inputs: list[Array]) -> tuple[Array, Array]:
        outputs, memory = gated_delta_update(*inputs, self.layer.a_log, self.layer.dt_bias, self.memory)
        return outputs, memory

    def forward(self, qkv: Array, z: Array, a: Array, b: Array, speculative: bool) -> Array:
        spec, rows = self.layer.spec, qkv.shape[0]
        conv_inputs = mx.concatenate([self.window, qkv])
        mixed = _silu(mx.conv1d(conv_inputs[None], self.layer.conv, groups=qkv.shape[1]))
        key_width = spec.key_heads * spec.key_size
        q, k, v = mx.split(mixed, [key_width, 2 * key_width], axis=-1)
        # An RMS norm is an L2 norm times the root of the size.
        q, k = (mx.fast.rms_norm(t.reshape(1, rows, -1, spec.key_size), None, 1e-6 / spec.key_size) for t in (q, k))
        q, k = q / spec.key_size, k * spec.key_size**-0.5
        if spec.tiled:
            q, k = (mx.tile(t, (1, 1, spec.value_heads // spec.key_heads, 1)) for t in (q, k))
        inputs = [q, k, v.reshape(1, rows, -1, spec.value_size), a[None], b[None]]
        outputs, memory = self._recur(inputs)
        self._tape = (conv_inputs, inputs, memory)
        if not speculative:
            self.commit(rows)
        return silu_gate(z, rms_norm(outputs, self.layer.norm, spec.eps).reshape(rows, -1))

    def commit(self, rows: int) -> None:
        assert self._tape is not None
        conv_inputs, inputs, final = self._tape
        self._tape = None
        self.window = mx.contiguous(conv_inputs[rows : rows + self.window.shape[0]])
        if rows == inputs[0].shape[1]:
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
        self.periods = mx.array(1 / spec.frequencies)  # what MLX calls `freqs`
        self.codecs = [codec(name, spec.size) for name in spec.stored or (dtype, dtype)]

    def place(self, heads: Array, gamma: Array | None, position: int) -> Array:
        """[rows, heads, size] to [1, heads, rows, size], normed and rotated."""
        heads = heads if gamma is None else rms_norm(heads, gamma, self.spec.eps)
        return mx.fast.rope(
            heads.swapaxes(0, 1)[None],
            2 * self.periods.size,
            traditional=self.spec.interleaved,
            base=None,
            scale=1.0,
            offset=position,
            freqs=self.periods,
        )


class KvCache:
    def __init__(self, layer: AttentionLayer) -> None:
        self.layer = layer
        self.length = 0
        self.keys, self.values = map(Store, layer.codecs)

    def arrays(self) -> list[Array]:
        return self.keys.arrays + self.values.arrays

    def truncate(self, length: int) -> None:
        self.length = length

    def copy(self) -> "KvCache":
        other = copy.copy(self)
        other.keys, other.values = self.keys.copy(), self.values.copy()
        return other

    def allocations(self) -> dict[int, int]:
        return {id(array): array.nbytes for array in self.arrays()}

    def forward(self, q: Array, k: Array, v: Array) -> Array:
        layer, spec = self.layer, self.layer.spec
        start, end, count = self.length, self.length + k.shape[0], q.shape[0]
        self.keys.write(start, layer.place(k.reshape(-1, spec.kv_heads, spec.size), layer.key_norm, start))
        self.values.write(start, v.reshape(-1, spec.kv_heads, spec.size).swapaxes(0, 1)[None])
        self.length = end

        q = q.reshape(count, spec.heads, -1)
        queries = self.keys.codec.rotate(layer.place(q[..., : spec.size], layer.query_norm, end - count))
        queries, keys, values = (x.astype(q.dtype) for x in (queries, self.keys.read(end), self.values.read(end)))
        step, tiles = max(16, _MOST_SCORES // end), list[Array]()
        for first in range(0, count, step):
            some, seen = queries[:, :, first : first + step], min(end, end - count + first + step)
            if tiles:
                mx.eval(tiles[-1])  # so that two tiles' scores are never held together
            tiles.append(
                mx.fast.scaled_dot_product_attention(
                    some,
                    keys[:, :, :seen],
                    values[:, :, :seen],
                    scale=spec.score_scale,
                    mask="causal" if some.shape[2] > 1 else None,
                )
            )
        mixed = self.values.codec.rotate(mx.concatenate(tiles, axis=2), back=True).astype(q.dtype)[0].swapaxes(0, 1)
        return (sigmoid_gate(q[..., spec.size :], mixed) if spec.gated else mixed).reshape(count, -1)
