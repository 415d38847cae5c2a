"""One layer: its mixer and its MLP, and how they join the residual stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mtp_kernels.ops import Array, Handle, Mlp, Moe, Ops
from mtp_kernels.weights import Stack, Weight

from .config import ModelConfig
from .mixers import Attention, GatedDeltaNet, SharedAttention, Spans
from .routing import PassSteering
from .savings import Savings
from .schema import Tensors, floats


class Fed(NamedTuple):
    """What a layer's MLP or experts made of some rows."""

    read: Array  # by the MLP, or by the router
    output: Array  # what is added to the residual stream
    route: list[Array]  # each row's experts and their shares; empty in a dense layer


class Layer:
    """The usual kind: a norm before each branch."""

    _MLP_NORM = "post_attention_layernorm"

    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, index: int, savings: Savings) -> None:
        self._ops, self._index, self._eps, self._branch = ops, index, config.eps, config.multipliers.residual
        own = _own_tensors(tensors, index)
        self.input_norm, self.mlp_norm = (ops.gamma(floats(own, name)) for name in ("input_layernorm", self._MLP_NORM))
        self.state_index = index if index < config.cached_layers else config.last_cache(config.sight(index)) or 0
        self.mixer: Any
        if config.recurrent[index]:
            self.mixer = GatedDeltaNet(ops, config, own, "linear_attn")
        else:
            self.mixer = (Attention if index < config.cached_layers else SharedAttention)(
                ops, config, own, index, savings.kv_types
            )
        self.mlp: Mlp | Moe
        self.feed: Callable[[Array, Any], Any]
        if config.has_experts(index):
            self.mlp = self._experts(config, own, None if savings.stream else _mlp(ops, own, "mlp.switch_mlp"))
            self.feed = savings.stream.layer(_stacks(own, "mlp.switch_mlp"), self.mlp) if savings.stream else ops.moe
        else:
            self.mlp, self.feed = _mlp(ops, own, "mlp"), ops.gelu_mlp if config.recipe.gelu else ops.mlp

    def _experts(self, config: ModelConfig, own: Tensors, experts: Mlp | None) -> Moe:
        ops, moe = self._ops, config.moe
        assert moe
        return Moe(
            top_k=moe.top_k,
            router=ops.matrix(own["mlp.gate"]),
            experts=experts,
            shared_gate=ops.matrix(own["mlp.shared_expert_gate"]) if moe.shared_width else None,
            shared=_mlp(ops, own, "mlp.shared_expert") if moe.shared_width else None,
            normalized=moe.normalized,
        )

    def _scaled(self, branch: Array) -> Array:
        return branch if self._branch == 1 else self._ops.scale(branch, self._branch)

    def mix(self, normed: Array, spans: Spans, speculative: bool, last_only: bool) -> Array:
        """What the mixer adds to the residual stream."""
        return self._scaled(self.mixer(normed, spans, speculative, last_only))

    def feed_forward(self, x: Array, normed: Array, steering: PassSteering) -> Fed:
        if not isinstance(self.mlp, Moe):
            return Fed(normed, self._scaled(self.feed(normed, self.mlp)), [])
        output, *route = self.feed(normed, steering.steered(self.mlp, self._index))
        return Fed(normed, self._scaled(output), route)

    def close(self, x: Array, fed: Array, next_norm: Handle, layer_inputs: Array | None) -> tuple[Array, Array]:
        """The layer's output, and its norm for what follows."""
        return self._ops.add_norm(x, fed, next_norm, self._eps)


class SandwichedLayer(Layer):
    """Gemma 4's: a norm on each side of a branch, experts beside an MLP, an input of its own, and a scaled output."""

    _MLP_NORM = "pre_feedforward_layernorm"

    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, index: int, savings: Savings) -> None:
        super().__init__(ops, config, tensors, index, savings)
        own = _own_tensors(tensors, index)
        names = (name for name in own if name.startswith("post_") or name == "pre_feedforward_layernorm_2")
        self._norms = {name: ops.gamma(floats(own, name)) for name in names}
        self._scale, self._input_width = float(floats(own, "layer_scalar")[0]), config.layer_input_width
        if config.moe:
            self._dense, self._norms["router"] = _mlp(ops, own, "mlp"), ops.gamma(np.ones(config.width, np.float32))
        if self._input_width:
            self._gate, self._projection = (ops.matrix(own[f"per_layer_{n}"]) for n in ("input_gate", "projection"))

    def _experts(self, config: ModelConfig, own: Tensors, experts: Mlp | None) -> Moe:
        """The router's scale goes into its weights, so that all layers' routers read a norm with no weight."""
        assert config.moe
        router = floats(own, "mlp.gate") * (floats(own, "router.scale") * np.float32(config.width**-0.5))
        gains = self._ops.gamma(floats(own, "router.per_expert_scale"))
        return Moe(config.moe.top_k, self._ops.matrix(Weight.of(router)), experts, gelu=True, gains=gains)

    def _normed(self, x: Array, norm: str) -> Array:
        return self._ops.rms_norm(x, self._norms[norm], self._eps)

    def mix(self, normed: Array, spans: Spans, speculative: bool, last_only: bool) -> Array:
        return self._normed(self.mixer(normed, spans, speculative, last_only), "post_attention_layernorm")

    def feed_forward(self, x: Array, normed: Array, steering: PassSteering) -> Fed:
        if not isinstance(self.mlp, Moe):
            return Fed(normed, self._normed(self.feed(normed, self.mlp), "post_feedforward_layernorm"), [])
        ops, plain = self._ops, self._normed(x, "router")
        experts = steering.steered(self.mlp, self._index)._replace(router_input=plain)
        routed, *route = self.feed(self._normed(x, "pre_feedforward_layernorm_2"), experts)
        dense = self._normed(ops.gelu_mlp(normed, self._dense), "post_feedforward_layernorm_1")
        both = ops.add(dense, self._normed(routed, "post_feedforward_layernorm_2"))
        return Fed(plain, self._normed(both, "post_feedforward_layernorm"), route)

    def close(self, x: Array, fed: Array, next_norm: Handle, layer_inputs: Array | None) -> tuple[Array, Array]:
        ops, width = self._ops, self._input_width
        x = ops.add(x, fed)
        if width:
            gated = ops.gelu_gate(ops.linear(x, self._gate), ops.columns(layer_inputs, self._index * width, width))
            x = ops.add(x, self._normed(ops.linear(gated, self._projection), "post_per_layer_input_norm"))
        x = ops.scale(x, self._scale)
        return x, ops.rms_norm(x, next_norm, self._eps)


def _own_tensors(tensors: Tensors, index: int) -> Tensors:
    """A layer's, by their names within it."""
    prefix = f"layers.{index}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _stacks(own: Tensors, name: str) -> list[Stack]:
    return [own[f"{name}.{part}_proj"] for part in Mlp._fields]


def _mlp(ops: Ops, own: Tensors, name: str) -> Mlp:
    return Mlp(*map(ops.matrix, _stacks(own, name)))
