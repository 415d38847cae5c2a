"""Notes the routing of every pass that a trial makes, its drafter's included."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp import Model
from mtp.engine.generation import Generation
from mtp_runtime.checkpoint import is_routed
from mtp_runtime.routing import Routes, Routing
from mtp_runtime.schema import Tensors
from mtp_runtime.state import Batch, State
from mtp_runtime.streaming.experts import by_last_mention
from mtp_runtime.streaming.slots import expert_bytes

from ..storage.routing import Layers, RoutingRecord, Visits


class _Pass(NamedTuple):
    first_layer: int  # 0 for the trunk's
    own: slice | None  # the trial's rows, unless the pass is a drafter's or another sequence's
    routes: Any  # Routes, and then the Routing that is read from them


def _sizes(tensors: Tensors) -> list[int]:
    """An expert's bytes, in each layer that has experts."""
    routed = [(int(name.split(".")[1]), stack) for name, stack in tensors.items() if is_routed(name)]
    layers = sorted({layer for layer, _ in routed})
    return [expert_bytes([stack for layer, stack in routed if layer == wanted]) for wanted in layers]


def _layers(model: Model) -> Layers:
    config, head = model.checkpoint.config, model.checkpoint.head
    trunk, drafting = _sizes(model.checkpoint.tensors), _sizes(head.tensors) if head else []
    numbers = [layer for layer in range(len(config.recurrent)) if config.has_experts(layer)]
    experts = [model.shape.experts] * len(trunk) + [head.experts if head else 0] * len(drafting)
    return Layers(np.array(numbers), np.array(experts), np.array(trunk + drafting))


class RoutingRecorder:
    """While a trial decodes, it only holds on to arrays that the passes made anyway. It reads them afterwards."""

    def __init__(self, model: Model) -> None:
        self._model, self._passes = model, list[_Pass]()
        self._state: State | None = None  # the trial's, whose pass is the first
        self._prefill_passes = 0

    def _note(self, first_layer: int, batch: Batch, routes: Routes) -> None:
        self._state = self._state or batch.states[0]
        own = next((rows for state, rows in zip(batch.states, batch.rows, strict=True) if state is self._state), None)
        self._passes.append(_Pass(first_layer, own, routes))

    @contextmanager
    def watching(self) -> Iterator[None]:
        model = self._model
        bodies = [(model.target, 0), *([(model.head, model.checkpoint.config.expert_layers)] if model.head else [])]
        try:
            for body, first_layer in bodies:
                body.watch_routes(partial(self._note, first_layer))
            yield
        finally:
            self._state = None
            for body, _ in bodies:
                body.watch_routes(None)

    def _read(self) -> None:
        unread = self._passes[self._prefill_passes :]
        self._passes[self._prefill_passes :] = [each._replace(routes=each.routes.read()) for each in unread]

    def after_chunk(self) -> None:
        """Says that the passes so far were of prefill."""
        self._read()
        self._prefill_passes = len(self._passes)

    def _visits(self) -> Visits:
        visits: list[tuple[int, list[int], bool]] = []
        for at, (first_layer, _, routing) in enumerate(self._passes):
            chosen: NDArray[Any] = routing.experts.swapaxes(0, 1)
            visits += [(n, by_last_mention(c), at < self._prefill_passes) for n, c in enumerate(chosen, first_layer)]
        layers, wanted, prefilling = zip(*visits, strict=True)
        numbers = (layers, list(map(len, wanted)), [expert for some in wanted for expert in some])
        layers_of, counts, experts = (np.array(each, np.int16) for each in numbers)
        return Visits(layers_of, counts, experts, np.array(prefilling))

    def record(self, generation: Generation) -> RoutingRecord:
        self._read()
        prompt, rounds = (
            [each.routes[each.own] for each in some if each.own]
            for some in (self._passes[: self._prefill_passes], self._passes[self._prefill_passes :])
        )
        nothing, is_plain = prompt[0][:0], generation.request.block_size == 1
        played = rounds[: len(generation.rounds)]  # a lazy back end may have run one pass past a stop token
        whole = Routing.joined(prompt) if is_plain else nothing
        return RoutingRecord(_layers(self._model), whole, Routing.joined([nothing, *played]), self._visits())
