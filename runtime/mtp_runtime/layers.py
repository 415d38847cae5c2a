"""The model's layers, written once over a back end's operations."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from mtp_kernels.kv_types import KvTypes
from mtp_kernels.ops import Array, AttentionSpec, GatedDeltaSpec, Mlp, Moe, Ops, Program
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Stack

from .config import ModelConfig, Sight
from .routing import PassSteering, Routes
from .savings import IN_MEMORY, Savings
from .schema import Tensors, floats
from .state import Batch, State

_MOST_RECORDED = 128  # rows; a longer pass hides Python's time, and should let Ctrl-C in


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

    def rows(self, rows: slice | Array) -> "Hidden":
        taps = {layer: Tap(*(array[rows] for array in tap)) for layer, tap in self.taps.items()}
        return Hidden(self.normed[rows], self.residual[rows], taps)


Spans = Sequence[tuple[Any, slice, Tree | None]]  # each sequence's state in one layer, its rows, and their tree


def _by_sequence(ops: Ops, mix: Callable[..., Array], spans: Spans, **inputs: Array) -> Array:
    """Mixes each sequence's tokens in turn. Nothing else is done a sequence at a time, and this reads no weights."""
    mixed = []
    for state, rows, tree in spans:
        own = inputs if len(spans) == 1 else {name: x[rows] for name, x in inputs.items()}
        mixed.append(mix(state, **own, tree=tree) if tree else mix(state, **own))
    return mixed[0] if len(spans) == 1 else ops.join(mixed)


class Attention:
    def __init__(
        self, ops: Ops, config: ModelConfig, tensors: Tensors, prefix: str, stored: KvTypes | None, sight: Sight
    ) -> None:
        self._ops = ops
        *self._inputs, self._output = (ops.matrix(tensors[f"{prefix}.{name}_proj"]) for name in "qkvo")
        self._biases = {n: ops.activations(floats(tensors, f"{prefix}.{n}_proj.bias")[None]) for n in config.biased}
        normed = config.recipe.query_key_norms
        spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.kv_heads,
            size=config.head_size,
            gated=config.recipe.gated_attention,
            interleaved=config.pairs_neighbours,
            eps=config.eps,
            query_norm=floats(tensors, f"{prefix}.q_norm") if normed else None,
            key_norm=floats(tensors, f"{prefix}.k_norm") if normed else None,
            frequencies=config.frequencies,
            stored=stored,
            score_gain=config.multipliers.scores * config.head_size**0.5 if config.multipliers.scores else 1.0,
            rotated_gain=config.yarn.attention_factor**2 if config.yarn else 1.0,
            window=sight.window,
            causal=sight.causal,
        )
        self._layer = ops.attention_layer(spec)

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
        q, k, v = ops.project(x, self._inputs)
        if biases:
            q, k, v = ops.add(q, biases["q"]), ops.add(k, biases["k"]), ops.add(v, biases["v"])
        mixed = _by_sequence(ops, ops.attention, spans, q=q[-1:] if last_only else q, k=k, v=v)
        result = ops.linear(mixed, self._output)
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


class Layer:
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, index: int, savings: Savings) -> None:
        prefix, moe = f"layers.{index}", config.moe

        def stacks(name: str) -> list[Stack]:
            return [tensors[f"{prefix}.{name}.{part}_proj"] for part in Mlp._fields]

        def mlp(name: str) -> Mlp:
            return Mlp(*map(ops.matrix, stacks(name)))

        self.input_norm = ops.gamma(floats(tensors, f"{prefix}.input_layernorm"))
        self.mlp_norm = ops.gamma(floats(tensors, f"{prefix}.post_attention_layernorm"))
        self.mixer: Any = (
            GatedDeltaNet(ops, config, tensors, f"{prefix}.linear_attn")
            if config.recurrent[index]
            else Attention(ops, config, tensors, f"{prefix}.self_attn", savings.kv_types, config.sight(index))
        )
        self.mlp: Mlp | Moe
        self.feed: Callable[[Array, Any], Any]
        if moe and config.has_experts(index):
            self.mlp = Moe(
                top_k=moe.top_k,
                router=ops.matrix(tensors[f"{prefix}.mlp.gate"]),
                experts=None if savings.stream else mlp("mlp.switch_mlp"),
                shared_gate=ops.matrix(tensors[f"{prefix}.mlp.shared_expert_gate"]) if moe.shared_width else None,
                shared=mlp("mlp.shared_expert") if moe.shared_width else None,
                normalized=moe.normalized,
            )
            self.feed = savings.stream.layer(stacks("mlp.switch_mlp"), self.mlp) if savings.stream else ops.moe
        else:
            self.mlp, self.feed = mlp("mlp"), ops.mlp


class Decoder:
    """Layers and a final norm: the body of a trunk, and of a head. A `phase` is charged with all of its cost."""

    def __init__(
        self,
        ops: Ops,
        config: ModelConfig,
        tensors: Tensors,
        savings: Savings = IN_MEMORY,
        phase: str = "",
        layer_class: type[Layer] = Layer,
    ) -> None:
        self._ops, self._stream = ops, savings.stream
        self._eps, self._branch = config.eps, config.multipliers.residual
        self._recurrent = recurrent = config.recurrent
        self._layers = [layer_class(ops, config, tensors, index, savings) for index in range(len(recurrent))]
        self._phases = [(phase or ("gdn" if kind else "attention"), phase or "experts") for kind in recurrent]
        # The logits' multiplier goes into the final norm, so that nothing that reads `lm_head` need know of it.
        final_norm = ops.gamma(floats(tensors, "norm") * config.multipliers.logits)
        # A layer's last residual sum is fused with the norm that follows it.
        self._next_norms = [*(layer.input_norm for layer in self._layers[1:]), final_norm]
        self._is_recordable = layer_class is Layer and not savings.stream  # it does nothing but call operations
        self._programs: dict[tuple[bool, tuple[int, ...], PassSteering], Program | None] = {}

    def new_state(self) -> State:
        return State([layer.mixer.new_state() for layer in self._layers], self._recurrent)

    def router_logits(self, layer: int, x: Array) -> Array | None:
        mlp = self._layers[layer].mlp
        return self._ops.logits(x, mlp.router) if isinstance(mlp, Moe) else None

    def remember(self, x: Array, state: State) -> None:
        """Gives every layer, all of which attend, the keys and values of the same rows. They are committed."""
        for layer, cache in zip(self._layers, state.layers, strict=True):
            layer.mixer.remember(x, cache)
        state.length += x.shape[0]

    def _run(
        self,
        x: Array,
        spans: Callable[[int], Spans],
        speculative: bool,
        tapped: Collection[int],
        steering: PassSteering,
        last_only: bool = False,
        mixer_input: Array | None = None,
    ) -> tuple[Hidden, list[Array]]:
        """The rows, and if they are recorded, the arrays of their routes."""
        ops, eps, branch = self._ops, self._eps, self._branch
        steps = zip(self._layers, self._next_norms, self._phases, strict=True)
        ops.enter(self._phases[0][0])
        normed = ops.rms_norm(x, self._layers[0].input_norm, eps) if mixer_input is None else mixer_input
        taps, routes = {}, []
        for index, (layer, next_norm, (mixing, feeding)) in enumerate(steps):
            trim = last_only and layer is self._layers[-1]
            ops.enter(mixing)
            mixed = layer.mixer(normed, spans(index), speculative, trim)
            mixed = mixed if branch == 1 else ops.scale(mixed, branch)
            x, middle = ops.add_norm(x[-1:] if trim else x, mixed, layer.mlp_norm, eps)
            ops.enter(feeding)
            if isinstance(layer.mlp, Moe):
                fed, *route = layer.feed(middle, steering.steered(layer.mlp, index))
                routes += route if steering.recorded else ()
            else:
                fed = layer.feed(middle, layer.mlp)
            fed = fed if branch == 1 else ops.scale(fed, branch)
            x, following = ops.add_norm(x, fed, next_norm, eps)
            if index in tapped:
                taps[index] = Tap(normed, mixed, middle, fed, x)
            normed = following
        return Hidden(normed, x, taps), routes

    def _run_recorded(
        self, x: Array, batch: Batch, speculative: bool, tapped: tuple[int, ...], steering: PassSteering
    ) -> tuple[Hidden, list[Array]] | None:
        """As `_run`, in one call of a back end that can record it."""

        def forward(rows: Array) -> list[Array]:
            hidden, routes = self._run(rows, lambda layer: [(layer, slice(None), None)], speculative, tapped, steering)
            taps = (array for layer in tapped for array in hidden.taps[layer])
            return [hidden.normed, hidden.residual, *taps, *routes]

        if len(steering.budgets) > 1:  # a batch's blocks start at other rows in every pass
            return None
        if (key := (speculative, tapped, steering)) not in self._programs:
            self._programs[key] = self._ops.record(forward)
        if (program := self._programs[key]) is None:
            return None
        sequences = [(state.layers, rows.stop - rows.start, tree) for state, rows, tree in zip(*batch, strict=True)]
        normed, residual, *rest = program(x, sequences)
        size = len(Tap._fields)
        taps = {layer: Tap(*rest[at * size :][:size]) for at, layer in enumerate(tapped)}
        return Hidden(normed, residual, taps), rest[len(tapped) * size :]

    def __call__(
        self,
        x: Array,
        state: State | Batch,
        speculative: bool = False,
        last_only: bool = False,
        tapped: Collection[int] = (),
        tree: Tree | None = None,
        mixer_input: Array | None = None,
    ) -> Hidden:
        """Runs the rows through every layer.

        With `last_only`, every row of one sequence enters its state but only the last is finished and returned.
        Speculative passes may follow each other only where no layer is recurrent; a `tree` is then of all their rows.
        A `mixer_input` is what the first layer's mixer reads, in place of the norm of `x`.
        """
        batch = state if isinstance(state, Batch) else Batch([state], [slice(0, x.shape[0])], [tree])
        if any(each.pending for each in batch.states) and (not speculative or any(self._recurrent)):
            raise ValueError("the last speculative pass was not committed")

        def spans(layer: int) -> Spans:
            return [(each.layers[layer], rows, own) for each, rows, own in zip(*batch, strict=True)]

        asked, ran = [each.steering for each in batch.states], None
        steering = PassSteering.of(asked, batch.rows, speculative, self._stream)
        if self._is_recordable and mixer_input is None and x.shape[0] <= (1 if last_only else _MOST_RECORDED):
            ran = self._run_recorded(x, batch, speculative, tuple(sorted(tapped)), steering)
        hidden, routes = ran or self._run(x, spans, speculative, tapped, steering, last_only, mixer_input)
        for each, rows in zip(batch.states, batch.rows, strict=True):
            each.routes = Routes(self._ops, routes, rows) if routes and each.steering.recorded else None
            if speculative:
                each.pending += rows.stop - rows.start
            else:
                each.length += rows.stop - rows.start
        return hidden
