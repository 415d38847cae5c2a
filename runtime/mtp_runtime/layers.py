"""The model's layers, written once over a back end's operations."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from mtp_kernels.ops import Array, Moe, Ops, Program, Vantage
from mtp_kernels.trees import Tree

from .config import ModelConfig
from .layer_kinds import Layer, SandwichedLayer
from .mixers import Spans
from .routing import PassSteering, Routes
from .savings import IN_MEMORY, Savings
from .schema import Tensors, floats
from .state import Batch, State
from .vision.rows import ImageRows

_MOST_RECORDED = 128  # rows; a longer pass hides Python's time, and should let Ctrl-C in


class Tap(NamedTuple):
    """What passed through one layer."""

    mixer_input: Array
    mixer_output: Array
    mlp_input: Array  # in a layer with experts, what the router reads
    mlp_output: Array
    residual: Array


class Hidden(NamedTuple):
    normed: Array  # what lm_head reads
    residual: Array  # before the final norm
    taps: Mapping[int, Tap] = MappingProxyType({})  # by layer, for those that were asked for
    state: State | None = None  # that of the rows' sequence, where a drafter is shown them
    images: ImageRows | None = None  # in a prompt, from its first image on

    def rows(self, rows: slice | Array) -> "Hidden":
        taps = {layer: Tap(*(array[rows] for array in tap)) for layer, tap in self.taps.items()}
        return Hidden(self.normed[rows], self.residual[rows], taps, self.state, self.images)


RouteWatcher = Callable[[Batch, Routes], None]  # is shown the routes of all the rows of each pass


class Decoder:
    """Layers and a final norm: the body of a trunk, and of a head. A `phase` is charged with all of its cost."""

    def __init__(
        self,
        ops: Ops,
        config: ModelConfig,
        tensors: Tensors,
        savings: Savings = IN_MEMORY,
        phase: str = "",
        layer_class: type[Layer] | None = None,
    ) -> None:
        self._ops, self._stream = ops, savings.stream
        self._eps, self._width, recurrent = config.eps, config.width, config.recurrent
        self._input_width = config.layer_input_width * len(recurrent)
        self._recurrent = recurrent[: config.cached_layers]  # of the layers that have a state
        self._windows = () if phase else tuple(sight.window for sight in config.sights[: config.cached_layers])
        kind = layer_class or (SandwichedLayer if config.recipe.sandwiched else Layer)
        self._layers = [kind(ops, config, tensors, index, savings) for index in range(len(recurrent))]
        self._phases = [(phase or ("gdn" if kind else "attention"), phase or "experts") for kind in recurrent]
        # The logits' multiplier goes into the final norm, so that nothing that reads `lm_head` need know of it.
        final_norm = ops.gamma(floats(tensors, "norm") * config.multipliers.logits)
        # A layer's last residual sum is fused with the norm that follows it.
        self._next_norms = [*(layer.input_norm for layer in self._layers[1:]), final_norm]
        self._is_recordable = not (layer_class or savings.stream)  # it does nothing but call operations
        self.watcher: RouteWatcher | None = None
        self._programs: dict[tuple[bool, tuple[int, ...], PassSteering], Program | None] = {}

    def new_state(self) -> State:
        states = [layer.mixer.new_state() for layer in self._layers[: len(self._recurrent)]]
        return State(states, self._recurrent, self._windows)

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
        ops, eps, layer_inputs = self._ops, self._eps, None
        steps = zip(self._layers, self._next_norms, self._phases, strict=True)
        ops.enter(self._phases[0][0])
        if self._input_width:
            x, layer_inputs = ops.columns(x, 0, self._width), ops.columns(x, self._width, self._input_width)
        normed = ops.rms_norm(x, self._layers[0].input_norm, eps) if mixer_input is None else mixer_input
        taps, routes = {}, list[Array]()
        for index, (layer, next_norm, (mixing, feeding)) in enumerate(steps):
            trim = last_only and layer is self._layers[-1]
            ops.enter(mixing)
            mixed = layer.mix(normed, spans(index), speculative, trim)
            x, middle = ops.add_norm(x[-1:] if trim else x, mixed, layer.mlp_norm, eps)
            ops.enter(feeding)
            read, fed, route = layer.feed_forward(x, middle, steering)
            routes += route if steering.recorded else ()
            x, following = layer.close(x, fed, next_norm, layer_inputs)
            if index in tapped:
                taps[index] = Tap(normed, mixed, read, fed, x)
            normed = following
        return Hidden(normed, x, taps), routes

    def consult(self, x: Array, caches: Sequence[Any], vantage: Vantage) -> Array:
        """The final norm of rows whose layers have no cache, and read those of another model, one each."""
        return self._run(x, lambda layer: [(caches[layer], slice(None), vantage)], True, (), PassSteering())[0].normed

    def _run_recorded(
        self, x: Array, batch: Batch, speculative: bool, tapped: tuple[int, ...], steering: PassSteering
    ) -> tuple[Hidden, list[Array]] | None:
        """As `_run`, in one call of a back end that can record it."""

        def spans(layer: int) -> Spans:
            return [(self._layers[layer].state_index, slice(None), None)]

        def forward(rows: Array) -> list[Array]:
            hidden, routes = self._run(rows, spans, speculative, tapped, steering)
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
        If each layer has an input of its own, those follow the embedding in the rows of `x`.
        """
        batch = state if isinstance(state, Batch) else Batch([state], [slice(0, x.shape[0])], [tree])
        if any(each.pending for each in batch.states) and (not speculative or any(self._recurrent)):
            raise ValueError("the last speculative pass was not committed")

        def spans(layer: int) -> Spans:
            index = self._layers[layer].state_index
            return [(each.layers[index], rows, own) for each, rows, own in zip(*batch, strict=True)]

        for each in batch.states:
            each.forget_unseen()
        asked, ran = [each.steering for each in batch.states], None
        steering = PassSteering.of(asked, batch.rows, speculative, self._stream)
        steering = steering._replace(recorded=True) if self.watcher else steering
        if self._is_recordable and mixer_input is None and x.shape[0] <= (1 if last_only else _MOST_RECORDED):
            ran = self._run_recorded(x, batch, speculative, tuple(sorted(tapped)), steering)
        hidden, routes = ran or self._run(x, spans, speculative, tapped, steering, last_only, mixer_input)
        if routes and self.watcher:
            self.watcher(batch, Routes(self._ops, routes, slice(None)))
        for each, rows in zip(batch.states, batch.rows, strict=True):
            each.routes = Routes(self._ops, routes, rows) if routes and each.steering.recorded else None
            if speculative:
                each.pending += rows.stop - rows.start
            else:
                each.length += rows.stop - rows.start
        return hidden
