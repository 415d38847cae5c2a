"""What mixes a sequence's tokens in a layer: attention, or Gated DeltaNet."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mtp_kernels.kv_types import KvTypes
from mtp_kernels.ops import Array, AttentionSpec, GatedDeltaSpec, Handle, Ops, Vantage
from mtp_kernels.trees import Tree

from .config import ModelConfig
from .schema import Tensors, floats

# Each sequence's state in one layer, its rows, and their tree. Shared attention may have a vantage instead.
Spans = Sequence[tuple[Any, slice, Tree | Vantage | None]]


def _by_sequence(ops: Ops, mix: Callable[..., Array], spans: Spans, **inputs: Array) -> Array:
    """Mixes each sequence's tokens in turn. Nothing else is done a sequence at a time, and this reads no weights."""
    mixed = []
    for state, rows, tree in spans:
        own = inputs if len(spans) == 1 else {name: x[rows] for name, x in inputs.items()}
        mixed.append(mix(state, **own, tree=tree) if tree else mix(state, **own))
    return mixed[0] if len(spans) == 1 else ops.join(mixed)


def _attention_layer(ops: Ops, whole: ModelConfig, own: Tensors, layer: int, stored: KvTypes | None) -> Handle:
    config, sight = whole.of_layer(layer), whole.sight(layer)
    query_norm, key_norm = (floats(own, n) if n in own else None for n in ("self_attn.q_norm", "self_attn.k_norm"))
    spec = AttentionSpec(
        heads=config.heads,
        kv_heads=config.kv_heads,
        size=config.head_size,
        gated=config.recipe.gated_attention,
        interleaved=config.pairs_neighbours,
        eps=config.eps,
        query_norm=query_norm,
        key_norm=query_norm if key_norm is None else key_norm,  # a layer that shares a cache never norms a key
        frequencies=config.frequencies,
        stored=stored,
        score_gain=config.multipliers.scores * config.head_size**0.5 if config.multipliers.scores else 1.0,
        rotated_gain=config.yarn.attention_factor**2 if config.yarn else 1.0,
        window=sight.window,
        causal=sight.causal,
    )
    return ops.attention_layer(spec)


class Attention:
    """`own` are the layer's tensors, by their names within it."""

    def __init__(self, ops: Ops, config: ModelConfig, own: Tensors, layer: int, stored: KvTypes | None) -> None:
        self._ops, self._eps = ops, config.eps
        *self._inputs, self._output = (ops.matrix(own[f"self_attn.{n}_proj"]) for n in f"{config.projections(layer)}o")
        self._biases = {n: ops.activations(floats(own, f"self_attn.{n}_proj.bias")[None]) for n in config.biased}
        self._layer = _attention_layer(ops, config, own, layer, stored)
        ones = np.ones(config.of_layer(layer).head_size, np.float32)
        self._value_norm = ops.gamma(ones) if config.recipe.value_norm else None

    def new_state(self) -> Any:
        return self._ops.kv_cache(self._layer)

    def remember(self, x: Array, cache: Any) -> None:
        """Adds the rows' keys and values to the cache, and attends to nothing."""
        ops, biases = self._ops, self._biases
        k, v = ops.project(x, self._inputs[1:])
        if biases:
            k, v = ops.add(k, biases["k"]), ops.add(v, biases["v"])
        ops.attention(cache, q=None, k=k, v=v)

    def __call__(self, x: Array, spans: Spans, speculative: bool, last_only: bool) -> Array:
        ops, biases = self._ops, self._biases
        q, k, *values = ops.project(x, self._inputs)
        v = values[0] if values else k
        if biases:
            q, k, v = ops.add(q, biases["q"]), ops.add(k, biases["k"]), ops.add(v, biases["v"])
        if self._value_norm is not None:
            v = ops.norm_runs(v, self._value_norm, self._eps)
        mixed = _by_sequence(ops, ops.attention, spans, q=q[-1:] if last_only else q, k=k, v=v)
        result = ops.linear(mixed, self._output)
        return ops.add(result, biases["o"]) if "o" in biases else result


class SharedAttention:
    """Queries alone, for the cache of another layer."""

    def __init__(self, ops: Ops, config: ModelConfig, own: Tensors, layer: int, stored: KvTypes | None) -> None:
        self._ops = ops
        self._query, self._output = (ops.matrix(own[f"self_attn.{name}_proj"]) for name in "qo")
        self._layer = _attention_layer(ops, config, own, layer, stored)

    def _recall(self, cache: Any, q: Array, tree: Tree | Vantage | None = None) -> Array:
        return self._ops.recall(self._layer, cache, q, tree)

    def __call__(self, x: Array, spans: Spans, speculative: bool, last_only: bool) -> Array:
        q = self._ops.linear(x[-1:] if last_only else x, self._query)
        return self._ops.linear(_by_sequence(self._ops, self._recall, spans, q=q), self._output)


class GatedDeltaNet:
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, prefix: str) -> None:
        assert config.gated_delta
        self._ops = ops
        self._inputs = [ops.matrix(tensors[f"{prefix}.in_proj_{name}"]) for name in ("qkv", "z", "a", "b")]
        self._output = ops.matrix(tensors[f"{prefix}.out_proj"])
        with np.errstate(over="ignore"):
            decay_rate = -np.exp(floats(tensors, f"{prefix}.A_log"))
        spec = GatedDeltaSpec(
            key_heads=config.gated_delta.key_heads,
            value_heads=config.gated_delta.value_heads,
            key_size=config.gated_delta.key_size,
            value_size=config.gated_delta.value_size,
            tiled=config.gguf_order and config.recipe.gguf_tiles_value_heads,
            eps=config.eps,
            conv=floats(tensors, f"{prefix}.conv1d"),
            decay_rate=decay_rate,
            dt_bias=floats(tensors, f"{prefix}.dt_bias"),
            norm=floats(tensors, f"{prefix}.norm"),
        )
        self._layer = ops.gated_delta_layer(spec)

    def new_state(self) -> Any:
        return self._ops.gated_delta_state(self._layer)

    def __call__(self, x: Array, spans: Spans, speculative: bool, last_only: bool) -> Array:
        qkv, z, a, b = self._ops.project(x, self._inputs)
        recur = partial(self._ops.gated_delta, speculative=speculative)
        mixed = _by_sequence(self._ops, recur, spans, qkv=qkv, z=z, a=a, b=b)
        return self._ops.linear(mixed[-1:] if last_only else mixed, self._output)
