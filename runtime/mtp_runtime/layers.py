"""The model's layers, written once over a back end's operations."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from mtp_kernels.ops import Array, AttentionSpec, GatedDeltaSpec, Mlp, Moe, Ops

from .config import ModelConfig
from .schema import Tensors, floats


class Tap(NamedTuple):
    """What passed through one layer."""

    mixer_input: Array
    mixer_output: Array
    mlp_input: Array
    mlp_output: Array
    residual: Array


class Hidden(NamedTuple):
    normed: Array  # what lm_head reads
    residual: Array  # before the final norm
    taps: Mapping[int, Tap] = MappingProxyType({})  # by layer, for those that were asked for

    def rows(self, rows: slice) -> "Hidden":
        taps = {layer: Tap(*(array[rows] for array in tap)) for layer, tap in self.taps.items()}
        return Hidden(self.normed[rows], self.residual[rows], taps)


class Attention:
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, prefix: str) -> None:
        self._ops = ops
        *self._inputs, self._output = (ops.matrix(tensors[f"{prefix}.{name}_proj"]) for name in "qkvo")
        self._biases = {n: ops.activations(floats(tensors, f"{prefix}.{n}_proj.bias")[None]) for n in config.biased}
        normed = config.query_key_norms
        spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.kv_heads,
            size=config.head_size,
            gated=config.hybrid,
            interleaved=config.gguf_order and config.architecture == "llama",
            eps=config.eps,
            query_norm=floats(tensors, f"{prefix}.q_norm") if normed else None,
            key_norm=floats(tensors, f"{prefix}.k_norm") if normed else None,
            frequencies=config.frequencies,
        )
        self._layer = ops.attention_layer(spec)

    def new_state(self) -> Any:
        return self._ops.kv_cache(self._layer)

    def __call__(self, x: Array, state: Any, speculative: bool, last_only: bool) -> Array:
        ops, biases = self._ops, self._biases
        q, k, v = ops.project(x, self._inputs)
        if biases:
            q, k, v = ops.add(q, biases["q"]), ops.add(k, biases["k"]), ops.add(v, biases["v"])
        result = ops.linear(ops.attention(state, q=q[-1:] if last_only else q, k=k, v=v), self._output)
        return ops.add(result, biases["o"]) if "o" in biases else result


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
            tiled=config.gguf_order,
            eps=config.eps,
            conv=floats(tensors, f"{prefix}.conv1d"),
            decay_rate=decay_rate,
            dt_bias=floats(tensors, f"{prefix}.dt_bias"),
            norm=floats(tensors, f"{prefix}.norm"),
        )
        self._layer = ops.gated_delta_layer(spec)

    def new_state(self) -> Any:
        return self._ops.gated_delta_state(self._layer)

    def __call__(self, x: Array, state: Any, speculative: bool, last_only: bool) -> Array:
        qkv, z, a, b = self._ops.project(x, self._inputs)
        mixed = self._ops.gated_delta(state, qkv=qkv, z=z, a=a, b=b, speculative=speculative)
        return self._ops.linear(mixed[-1:] if last_only else mixed, self._output)


class Layer:
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, prefix: str, recurrent: bool) -> None:
        def mlp(name: str) -> Mlp:
            return Mlp(*(ops.matrix(tensors[f"{prefix}.{name}.{part}_proj"]) for part in Mlp._fields))

        self.input_norm = ops.gamma(floats(tensors, f"{prefix}.input_layernorm"))
        self.mlp_norm = ops.gamma(floats(tensors, f"{prefix}.post_attention_layernorm"))
        self.mixer = (
            GatedDeltaNet(ops, config, tensors, f"{prefix}.linear_attn")
            if recurrent
            else Attention(ops, config, tensors, f"{prefix}.self_attn")
        )
        self.mlp: Mlp | Moe
        if config.moe:
            router, shared_gate = (
                ops.matrix(tensors[f"{prefix}.mlp.{name}"]) for name in ("gate", "shared_expert_gate")
            )
            self.mlp = Moe(config.moe.top_k, router, mlp("mlp.switch_mlp"), shared_gate, mlp("mlp.shared_expert"))
        else:
            self.mlp = mlp("mlp")


class State:
    """What one sequence has left in each layer."""

    def __init__(self, layers: list[Any], recurrent: tuple[bool, ...]) -> None:
        self.layers = layers
        self.length = 0  # committed rows
        self.pending = 0  # speculative rows that await `commit`
        self._recurrent = recurrent

    def commit(self, rows: int) -> None:
        """Keeps the first `rows` speculative rows and forgets the rest."""
        if not 0 <= rows <= self.pending:
            raise ValueError(f"cannot commit {rows} of {self.pending} speculative rows")
        if not self.pending:
            return
        self.length, self.pending = self.length + rows, 0
        for state, recurrent in zip(self.layers, self._recurrent, strict=True):
            if recurrent:
                state.commit(rows)
            else:
                state.truncate(self.length)


class Decoder:
    """Layers and a final norm: the body of a trunk, and of a head."""

    def __init__(
        self, ops: Ops, config: ModelConfig, tensors: Tensors, recurrent: tuple[bool, ...], phase: str = ""
    ) -> None:
        """A `phase` takes all of its cost, in place of the layers' own."""
        self._ops = ops
        self._eps = config.eps
        self._recurrent = recurrent
        self._layers = [Layer(ops, config, tensors, f"layers.{i}", kind) for i, kind in enumerate(recurrent)]
        self._phases = [(phase or ("gdn" if kind else "attention"), phase or "experts") for kind in recurrent]
        # A layer's last residual sum is fused with the norm that follows it.
        self._next_norms = [*(layer.input_norm for layer in self._layers[1:]), ops.gamma(floats(tensors, "norm"))]

    def new_state(self) -> State:
        return State([layer.mixer.new_state() for layer in self._layers], self._recurrent)

    def router_logits(self, layer: int, x: Array) -> Array | None:
        mlp = self._layers[layer].mlp
        return self._ops.logits(x, mlp.router) if isinstance(mlp, Moe) else None

    def __call__(
        self, x: Array, state: State, speculative: bool = False, last_only: bool = False, tapped: Collection[int] = ()
    ) -> Hidden:
        """With `last_only`, every row enters the state but only the last is finished and returned.

        Speculative passes may follow each other only where no layer is recurrent.
        """
        if state.pending and (not speculative or any(self._recurrent)):
            raise ValueError("the last speculative pass was not committed")
        ops, eps, rows = self._ops, self._eps, x.shape[0]
        normed = ops.rms_norm(x, self._layers[0].input_norm, eps)
        steps = zip(self._layers, state.layers, self._next_norms, self._phases, strict=True)
        taps = {}
        for index, (layer, layer_state, next_norm, (mixing, feeding)) in enumerate(steps):
            trim = last_only and layer is self._layers[-1]
            ops.enter(mixing)
            mixed = layer.mixer(normed, layer_state, speculative, trim)
            x, middle = ops.add_norm(x[-1:] if trim else x, mixed, layer.mlp_norm, eps)
            ops.enter(feeding)
            fed = ops.moe(middle, layer.mlp) if isinstance(layer.mlp, Moe) else ops.mlp(middle, layer.mlp)
            x, following = ops.add_norm(x, fed, next_norm, eps)
            if index in tapped:
                taps[index] = Tap(normed, mixed, middle, fed, x)
            normed = following
        if speculative:
            state.pending += rows
        else:
            state.length += rows
        return Hidden(normed, x, taps)
