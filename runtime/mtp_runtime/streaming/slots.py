"""Where each of a layer's experts lies on disk, and the memory that one is read into."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Mlp, Ops
from mtp_kernels.readers import Read, Reading, ReferenceReaders
from mtp_kernels.weights import Stack, Weight, parts

from ..pages import Place, place_of
from .files import ALIGNMENT, WeightFile, aligned_bytes

_CACHE_LINE = 64
_MOST_VIEWS = 4  # that a slot keeps


def _form(weight: Weight) -> Hashable:
    return weight.encoding, weight.columns, *((a.dtype, a.shape, a.strides) for a in weight.arrays)


def _span(array: NDArray[Any]) -> int:
    return int(array.itemsize + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)))


def expert_bytes(stacks: Sequence[Stack]) -> int:
    """What is read for one of a layer's experts."""
    return sum(_span(array) for stack in stacks for array in stack[0].arrays)


def _places(stack: Stack, file_of: Callable[[Place], WeightFile]) -> Iterator[NDArray[np.int64]]:
    """For each of an expert's arrays, [experts, 2]: its file's descriptor, and where in that it starts."""

    def located(array: NDArray[Any]) -> tuple[int, int]:
        if (place := place_of(array)) is None:
            raise MtpError("these experts are stored in a type that cannot be streamed; use `mtp convert` first")
        return file_of(place).descriptor, place.start

    if isinstance(stack, Weight):
        yield from (np.outer(range(len(array)), (0, array.strides[0])) + located(array) for array in stack.arrays)
    elif len(set(map(_form, stack))) > 1:
        raise MtpError("a layer's experts are quantized differently from each other; drop --expert-cache")
    else:
        each = zip(*(expert.arrays for expert in parts(stack)), strict=True)
        yield from (np.array(list(map(located, same))) for same in each)


class Layout:
    """Where an expert's arrays lie, on disk and in a slot. It is three matrices, each of up to three arrays.

    Arrays that adjoin are one run, and one read. A `direct` read, past the file cache, is of whole blocks.
    """

    def __init__(self, stacks: Sequence[Stack], file_of: Callable[[Place], WeightFile], direct: bool) -> None:
        self.samples = [stack[0] for stack in stacks]
        self.form = tuple(map(_form, self.samples))
        self.expert_bytes = expert_bytes(stacks)
        places = [each for stack in stacks for each in _places(stack, file_of)]
        runs: list[NDArray[np.int64]] = []
        self._sizes: list[int] = []  # of the runs
        self._within: list[tuple[int, int]] = []  # each array's run, and its offset in that
        for place, array in zip(places, (array for sample in self.samples for array in sample.arrays), strict=True):
            if not (runs and (place - runs[-1] == (0, self._sizes[-1])).all()):
                runs.append(place)
                self._sizes.append(0)
            self._within.append((len(runs) - 1, self._sizes[-1]))
            self._sizes[-1] += _span(array)
        self._runs, self.experts = np.stack(runs, 1), len(runs[0])
        self._block = ALIGNMENT if direct else 1
        self._rooms = [n + -n % ALIGNMENT + ALIGNMENT if direct else n + -n % _CACHE_LINE for n in self._sizes]
        self.slot_bytes = sum(self._rooms)

    def reads(self, expert: int) -> tuple[list[Read], tuple[int, ...]]:
        """Its reads, and the offset in the slot that they give each array."""
        reads, starts, at = [], [], 0
        for (descriptor, start), size, room in zip(self._runs[expert].tolist(), self._sizes, self._rooms, strict=True):
            needed = (skew := start % self._block) + size
            reads.append(Read(descriptor, start - skew, needed, at, needed + -needed % self._block))
            starts.append(at + skew)
            at += room
        return reads, tuple(starts[run] + offset for run, offset in self._within)

    def weights(self, buffer: NDArray[np.uint8], offsets: Sequence[int]) -> Iterator[Weight]:
        following = iter(offsets)
        for sample in self.samples:
            views = [np.ndarray(a.shape, a.dtype, buffer, next(following), a.strides) for a in sample.arrays]
            yield sample.with_arrays(views)


class Slot:
    """Holds one expert, of layouts of one form. A back end that reads weights in place keeps the buffer."""

    def __init__(self, lasting: NDArray[np.uint8] | None) -> None:
        self.reading: Reading | None = None  # that fills it, until its expert is first used
        self.abandoned: list[Reading] = []  # they may still write to it, so the next must wait for them
        self._lasting = self._buffer = lasting
        self._bytes = 0  # of its expert
        self._offsets: tuple[int, ...] = ()
        self._views: dict[tuple[int, ...], Mlp] = {}  # by their offsets; or another back end's copy

    def abandon(self, readers: ReferenceReaders) -> int:
        """Gives up any reading, and returns the bytes that this saves."""
        saved = readers.drop(self.reading) if self.reading else 0
        self.abandoned = [each for each in (*self.abandoned, self.reading) if each and not each.done()]
        self.reading = None
        return min(saved, self._bytes)

    def fill(self, layout: Layout, expert: int, readers: ReferenceReaders, turn: int) -> None:
        if self._lasting is None or len(self._views) > _MOST_VIEWS:
            self._views.clear()
        self._buffer = aligned_bytes(layout.slot_bytes) if self._lasting is None else self._lasting
        (reads, self._offsets), self._bytes = layout.reads(expert), layout.expert_bytes
        self.reading = readers.start(self._buffer, reads, self.abandoned, turn)

    def mlp(self, layout: Layout, ops: Ops) -> Mlp:
        """Its expert, once that has been read."""
        if self._offsets not in self._views:
            assert self._buffer is not None
            self._views[self._offsets] = Mlp(*map(ops.matrix, layout.weights(self._buffer, self._offsets)))
            self._buffer = None
        return self._views[self._offsets]
