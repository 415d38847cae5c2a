"""A mixture-of-experts layer whose routed experts are read while it computes."""

import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array, Mixture, Mlp, Moe, Ops
from mtp_kernels.weights import Stack

from ..checkpoint import Checkpoint
from ..pages import RELEASE, Place, advise, joined
from ..savings import Traffic
from .files import WeightFile, aligned_bytes
from .slots import Layout, Slot, fill

_READERS = 16  # disks reach their rate only with several reads in flight


class ExpertStream:
    """What a model's layers share: its files, the threads that read them, and the counts."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, slots: int, file_cache: bool = True) -> None:
        self.ops, self.slots = ops, slots
        self.readers = ThreadPoolExecutor(_READERS, "mtp-experts")
        self._process, self._in_use = os.getpid(), threading.Lock()
        self.totals = Traffic()
        arrays = (array for _, weight in checkpoint.weights() for array in weight.arrays)
        mapped = {id(place.mapping): place for place in joined(arrays)}
        self._files = {key: WeightFile(place, file_cache) for key, place in mapped.items()}
        self._sparse = joined(checkpoint.sparse_arrays(experts=False))
        config = checkpoint.config
        assert config.moe
        self._held = np.zeros((len(config.recurrent), config.moe.experts), bool)
        # The trunk makes its layers first, and in order; any that follow are its head's.
        self._trunk_rows = (self._held[layer] for layer in range(len(self._held)) if config.has_experts(layer))

    def file_of(self, place: Place) -> WeightFile:
        return self._files[id(place.mapping)]

    def layer(self, stacks: Sequence[Stack]) -> "StreamedExperts":
        return StreamedExperts(self, stacks, next(self._trunk_rows, None))

    def held(self) -> NDArray[np.bool_]:
        return self._held.copy()

    def traffic(self) -> Traffic:
        return replace(self.totals)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Gives the caller the slots and the readers to itself. A forked process needs readers of its own."""
        if self._process != os.getpid():
            if self._in_use.locked():
                raise MtpError("this process was forked while another thread was using the model; load it again here")
            self._process, self.readers = os.getpid(), ThreadPoolExecutor(_READERS, "mtp-experts")
        with self._in_use:
            yield

    def release_embedding(self) -> None:
        """Takes the embedding out of resident memory: a token needs one row of it, but the kernel maps far more."""
        advise(self._sparse, RELEASE)


class StreamedExperts:
    """One layer's slots. The least recently used is filled next."""

    def __init__(self, stream: ExpertStream, stacks: Sequence[Stack], shown: NDArray[np.bool_] | None) -> None:
        self._stream, self._shown = stream, shown
        self._layout = layout = Layout(stacks, stream.file_of)
        in_place = all(map(stream.ops.reads_in_place, layout.samples))
        buffers = aligned_bytes(stream.slots * layout.slot_bytes * in_place).reshape(stream.slots, -1)
        self._free = [Slot(layout, buffer if in_place else None) for buffer in buffers]
        self._held: OrderedDict[int, Slot] = OrderedDict()

    def _arrivals(self, wanted: Sequence[int]) -> Iterator[tuple[int, Mlp] | None]:
        """Yields None once the reads are under way, then each expert. Its slot may be reused after its turn."""
        stream, held = self._stream, self._held
        missing = deque(expert for expert in wanted if expert not in held)
        # These leave `held` until they have been used, so that no read takes their slots.
        coming: deque[tuple[int, Slot, list[Future[None]]]] = deque((e, held.pop(e), []) for e in wanted if e in held)
        stream.totals.hits += len(coming)
        stream.totals.misses += len(missing)
        stream.totals.bytes += len(missing) * self._layout.expert_bytes

        def start_reads() -> None:
            while missing and (self._free or held):
                slot = self._free.pop() if self._free else held.popitem(last=False)[1]
                coming.append((expert := missing.popleft(), slot, jobs := []))
                buffer = slot.begin(reads := self._layout.reads(expert))
                jobs += [stream.readers.submit(fill, buffer, reads[part::3]) for part in range(3)]

        try:
            start_reads()
            yield None
            while coming:
                expert, slot, jobs = coming[0]
                began = time.perf_counter()
                for job in jobs:
                    job.result()
                stream.totals.wait_s += time.perf_counter() - began if jobs else 0
                yield expert, slot.mlp(stream.ops)
                held[expert] = coming.popleft()[1]
                start_reads()
        finally:  # after an error, no read may go on into a slot that is handed out again
            wait([job for _, _, jobs in coming for job in jobs])
            self._free += [slot for _, slot, _ in coming]
            if self._shown is not None:
                self._shown[:] = False
                self._shown[list(held)] = True

    def __call__(self, x: Array, weights: Moe) -> Mixture:
        """What `ops.moe` gives, from the same sums in the same order."""
        ops = self._stream.ops
        chosen, shares = ops.route(x, weights)
        pairs: dict[int, list[int]] = {}
        for pair, expert in enumerate(chosen.ravel().tolist()):
            pairs.setdefault(expert, []).append(pair)
        results, order = [], []
        # The last rows' experts come last, so that they are the ones left in the slots.
        wanted = sorted(pairs, key=lambda expert: pairs[expert][-1])
        with self._stream.exclusive(), closing(self._arrivals(wanted)) as arrivals:  # type: ignore[type-var]
            next(arrivals)
            shared = None
            if weights.shared:
                ops.start(shared := ops.mlp(x, weights.shared))
            for expert, mlp in filter(None, arrivals):
                rows = [pair // weights.top_k for pair in pairs[expert]]
                results.append(ops.mlp(x if len(rows) == len(chosen) else x[ops.tokens(rows)], mlp))
                order += pairs[expert]
                # Lazy work holds on to its weights, so it must end before their slot is filled again.
                ops.finish(results[-1:]) if len(pairs) > self._stream.slots else ops.start(results[-1])
        joined_results = ops.join(results)
        results.clear()
        ranked = joined_results[ops.tokens(np.argsort(order).tolist())]
        return Mixture(ops.mix_experts(x, weights, shared, shares, ranked), chosen, shares)
