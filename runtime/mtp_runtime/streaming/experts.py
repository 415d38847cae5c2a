"""A mixture-of-experts layer whose routed experts are read while it computes."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array, Ids, Mixture, Mlp, Moe, Ops
from mtp_kernels.readers import Readers
from mtp_kernels.weights import Stack

from ..checkpoint import Checkpoint
from ..pages import RELEASE, Place, advise, joined
from ..savings import Traffic
from .files import WeightFile
from .foresight import MOST_ROWS, Foresight, Need
from .pool import FORESEEN, IN_USE, NOWHERE, Pool
from .slots import Layout, Slot

_READERS = 16  # disks reach their rate only with several reads in flight
_SPARE_BYTES = 2**21  # in flight, above which a guess waits, so that it delays little what is needed now


def by_last_mention(chosen: NDArray[Any]) -> list[int]:
    """A pass's distinct experts, in the order in which it uses them. The last rows' come last, so that they stay."""
    return list(dict.fromkeys(chosen.ravel()[::-1].tolist()))[::-1]


class ExpertStream:
    """What a model's layers share: its files, the threads that read them, their slots, and the counts.

    If it `looks_ahead`, layers whose experts are of one form share their slots, and each reads for the next.
    If not, each has its own, and fills the least recently used next.
    """

    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, slots: int, file_cache: bool = True, looks_ahead: bool = True
    ) -> None:
        self.ops, self.slots, self.looks_ahead = ops, slots, looks_ahead
        ops.frugal = True
        self.readers = Readers(_READERS, _SPARE_BYTES)
        self._process, self._in_use = os.getpid(), threading.Lock()
        self.totals = Traffic()
        arrays = (array for _, weight in checkpoint.weights() for array in weight.arrays)
        mapped = {id(place.mapping): place for place in joined(arrays)}
        self._files = {key: WeightFile(place, file_cache) for key, place in mapped.items()}
        self._sparse = joined(checkpoint.sparse_arrays(experts=False))
        self._file_cache, config = file_cache, checkpoint.config
        self._has_experts = np.array([config.has_experts(layer) for layer in range(len(config.recurrent))])
        self._layers: list[StreamedExperts] = []  # the trunk makes its own first, and in order; then its head
        self._pools: dict[Any, Pool] = {}

    def file_of(self, place: Place) -> WeightFile:
        return self._files[id(place.mapping)]

    def _abandon(self, slot: Slot) -> None:
        self.totals.bytes -= slot.abandon(self.readers)

    def finish_reading(self, slot: Slot) -> None:
        if reading := slot.reading:
            began = time.perf_counter()
            reading.wait()
            self.totals.wait_s += time.perf_counter() - began
            if failure := reading.failure():
                raise next(file for file in self._files.values() if file.descriptor == failure[0]).failure(failure[1])
            slot.reading = None

    def layer(self, stacks: Sequence[Stack], weights: Moe) -> "StreamedExperts":
        layout = Layout(stacks, self.file_of, direct=not self._file_cache)
        in_place = all(map(self.ops.reads_in_place, layout.samples))
        alike = (layout.form, layout.slot_bytes)
        pool = self._pools.setdefault(alike if self.looks_ahead else len(self._layers), Pool(self._abandon))
        pool.grow(min(self.slots, layout.experts), layout.slot_bytes, in_place)
        layer = StreamedExperts(self, layout, pool, weights)
        if self.looks_ahead and 0 < len(self._layers) < self._has_experts.sum():
            self._layers[-1].following = layer
        self._layers.append(layer)
        return layer

    def held(self) -> NDArray[np.bool_]:
        places = np.array([layer.places for layer in self._layers[: self._has_experts.sum()]])
        held = np.zeros((len(self._has_experts), places.shape[1]), bool)
        held[self._has_experts] = places != NOWHERE
        return held

    def clear(self) -> None:
        with self.exclusive():
            for pool in self._pools.values():
                pool.clear()
            for layer in self._layers:
                layer.forget()

    def traffic(self) -> Traffic:
        return replace(self.totals)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Gives the caller the slots and the readers to itself. A forked process needs readers of its own."""
        if self._process != os.getpid():
            if self._in_use.locked():
                raise MtpError("this process was forked while another thread was using the model; load it again here")
            self._process, self.readers = os.getpid(), Readers(_READERS, _SPARE_BYTES)
            for pool in self._pools.values():
                pool.forget_reads()
        with self._in_use:
            yield

    def release_embedding(self) -> None:
        """Takes the embedding out of resident memory: a token needs one row of it, but the kernel maps far more."""
        advise(self._sparse, RELEASE)


class _Results:
    """What experts give for a pass's pairs of a row and a rank. NumPy's go straight to their places, to save memory."""

    def __init__(self, ops: Ops, pairs: int, width: int) -> None:
        self._ops, self._whole = ops, None if ops.lazy else np.empty((pairs, width), np.float32)
        self._parts: list[Array] = []
        self._order: list[int] = []

    def add(self, pairs: list[int], result: Array) -> None:
        if self._whole is None:
            self._parts.append(result)
            self._order += pairs
        else:
            self._whole[pairs if len(pairs) > 1 else pairs[0]] = result

    def in_order(self) -> Array:
        if self._whole is None:
            return self._ops.join(self._parts)[self._ops.tokens(np.argsort(self._order).tolist())]
        return self._whole


class StreamedExperts:
    """One layer's routed experts."""

    def __init__(self, stream: ExpertStream, layout: Layout, pool: Pool, weights: Moe) -> None:
        self._stream, self._layout, self._pool = stream, layout, pool
        self.router, self._top_k = weights.router, weights.top_k
        self.places = np.full(layout.experts, NOWHERE, np.intp)
        self.following: StreamedExperts | None = None  # the layer that it reads for
        self._guessed: set[int] = set()  # the experts that have been read ahead for its next pass
        self._uses = 0
        self.forget()

    def forget(self) -> None:
        self._need, self._foresight = Need(self._layout.experts), Foresight(self._top_k)

    def _read(self, expert: int, worth: float, turn: int = 0) -> bool:
        """Starts to read it, if a slot is worth less."""
        if slot := self._pool.admit(self.places, expert, worth):
            try:
                slot.fill(self._layout, expert, self._stream.readers, turn)
            except BaseException:
                self._pool.vacate(self.places[expert])
                raise
            self._stream.totals.bytes += self._layout.expert_bytes
        return bool(slot)

    def expect(self, logits: Array) -> None:
        """Keeps or reads the experts that its router gives for the input of the layer before."""
        stream = self._stream
        for expert in self._foresight.likely(stream.ops.read_floats(logits))[: stream.slots]:
            if (at := self.places[expert]) != NOWHERE:
                self._pool.worth[at] = FORESEEN
            elif self._read(expert, FORESEEN, turn=1):
                self._guessed.add(expert)

    def _note(self, chosen: Ids) -> None:
        """Drops its wrong guesses, and gives each expert that it holds its new worth."""
        pool, places = self._pool, self.places
        for expert in self._guessed.difference(chosen.ravel().tolist()):
            if (at := places[expert]) != NOWHERE and pool.slots[at].reading:
                pool.vacate(at)
        self._guessed.clear()
        self._need.note(chosen)
        held = places != NOWHERE
        pool.worth[places[held]] = self._need.worth[held]

    def _release(self, expert: int) -> None:
        self._uses += 1
        self._pool.worth[self.places[expert]] = self._need.worth[expert] if self._stream.looks_ahead else self._uses

    def _arrivals(self, wanted: list[int]) -> Iterator[tuple[int, Mlp] | None]:
        """Yields None once the reads are under way, then each expert. Its slot may be reused after its turn."""
        stream, pool, places = self._stream, self._pool, self.places
        missing, ready, foreseen = deque[int](), list[int](), list[int]()
        for expert, at in zip(wanted, places[wanted].tolist(), strict=True):
            reading = None if at == NOWHERE else pool.slots[at].reading
            if reading and reading.failure():  # a guess, perhaps of a pass that failed too, so it is tried again
                pool.vacate(at)
            elif reading:
                stream.readers.hurry(reading)
            (missing if places[expert] == NOWHERE else foreseen if reading else ready).append(expert)
        coming = deque(present := ready + foreseen)
        stream.totals.hits += len(ready)
        stream.totals.misses += len(missing) + len(foreseen)
        stream.totals.foreseen += len(foreseen)

        def start_reads() -> None:  # so few at a time that a long pass does not empty the other layers' slots
            while missing and len(coming) < len(present) + stream.slots and self._read(missing[0], IN_USE):
                coming.append(missing.popleft())

        try:
            pool.worth[places[present]] = IN_USE
            start_reads()
            yield None
            while coming:
                stream.finish_reading(slot := pool.slots[places[coming[0]]])
                yield coming[0], slot.mlp(self._layout, stream.ops)
                self._release(coming.popleft())
                start_reads()
        finally:  # after an error, none of them can be trusted
            if coming or missing:
                for at in np.flatnonzero(pool.worth == IN_USE).tolist():
                    pool.vacate(at)

    def _guesses(self, x: Array, weights: Moe) -> tuple[list[int] | slice, Array | None]:
        """The rows that it guesses for, and their logits in the following layer. A budget binds all but a first."""
        ops, rows = self._stream.ops, [first for first, _ in weights.budgets] or slice(-MOST_ROWS, None)
        if not self.following or weights.preferred or weights.top_k != self._top_k:
            return rows, None
        some = x[rows] if isinstance(rows, slice) else x[ops.tokens(rows)]
        ops.start(logits := ops.logits(some, self.following.router))
        return rows, logits

    def __call__(self, x: Array, weights: Moe) -> Mixture:
        """What `ops.moe` gives, from the same sums in the same order."""
        stream, ops = self._stream, self._stream.ops
        # First, so that a lazy back end has them with the routing.
        guessed_rows, logits = self._guesses(weights.routed_by(x), weights)
        chosen, shares = ops.route(x, weights)
        pairs: dict[int, list[int]] = {}
        for pair, expert in enumerate(chosen.ravel().tolist()):
            pairs.setdefault(expert, []).append(pair)
        results, feed = _Results(ops, chosen.size, x.shape[1]), ops.gelu_mlp if weights.gelu else ops.mlp
        ranked = chosen
        if not stream.looks_ahead:  # as in a `Routing`, so that a replay can follow
            ranked = np.take_along_axis(chosen, np.argsort(-ops.read_floats(shares), kind="stable"), 1)
        wanted = by_last_mention(ranked)
        with stream.exclusive(), closing(self._arrivals(wanted)) as arrivals:  # type: ignore[type-var]
            if stream.looks_ahead:
                self._foresight.learn(chosen[guessed_rows].tolist())
                self._note(chosen)
            next(arrivals)
            if self.following and logits is not None:
                self.following.expect(logits)
            shared = None
            if weights.shared:
                ops.start(shared := ops.mlp(x, weights.shared))
            for expert, mlp in filter(None, arrivals):
                rows = [pair // weights.top_k for pair in pairs[expert]]
                result = feed(x if len(rows) == len(chosen) else x[ops.tokens(rows)], mlp)
                results.add(pairs[expert], result)
                # Lazy work holds on to its weights, so it must end before their slot is filled again.
                ops.finish([result]) if len(pairs) > stream.slots else ops.start(result)
        weighted = ops.weighted(weights, chosen, shares)
        return Mixture(ops.mix_experts(x, weights, shared, weighted, results.in_order()), chosen, shares)
