"""Where each of a layer's experts lies on disk, and the memory that one is read into."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Mlp, Ops
from mtp_kernels.weights import Stack, Weight, parts

from ..pages import Place, place_of
from .files import ALIGNMENT, WeightFile, aligned_bytes

_CACHE_LINE = 64


class Read(NamedTuple):
    file: WeightFile
    start: int  # aligned
    skew: int  # from there to the first byte wanted
    needed: int  # from there to the last
    room: slice  # in the slot


class Layout:
    """Where an expert's arrays lie, on disk and in a slot. It is three matrices, each of up to three arrays.

    `direct` reads, past the file cache, are of whole blocks, so each array then has room for a block more.
    """

    def __init__(self, stacks: Sequence[Stack], file_of: Callable[[Place], WeightFile], direct: bool) -> None:
        def form(weight: Weight) -> Any:
            return [weight.encoding, *((a.dtype, a.shape, a.strides) for a in weight.arrays)]

        def located(array: NDArray[Any]) -> tuple[WeightFile, int]:
            if (place := place_of(array)) is None:
                raise MtpError("these experts are stored in a type that cannot be streamed; use `mtp convert` first")
            return file_of(place), place.start

        self.samples = [stack[0] for stack in stacks]
        self.experts = stacks[0].shape[0] if isinstance(stacks[0], Weight) else len(stacks[0])
        self._locate: list[Callable[[int], tuple[WeightFile, int]]] = []
        for stack, sample in zip(stacks, self.samples, strict=True):
            if isinstance(stack, Weight):
                self._locate += [self._strided(*located(array), array.strides[0]) for array in stack.arrays]
            elif any(form(expert) != form(sample) for expert in stack):
                raise MtpError("a layer's experts are quantized differently from each other; drop --expert-cache")
            else:
                each = zip(*(expert.arrays for expert in parts(stack)), strict=True)
                self._locate += [list(map(located, same)).__getitem__ for same in each]
        arrays = [array for sample in self.samples for array in sample.arrays]
        self._spans = [a.itemsize + sum((n - 1) * s for n, s in zip(a.shape, a.strides, strict=True)) for a in arrays]
        self._block = ALIGNMENT if direct else 1
        rooms = (n + -n % ALIGNMENT + ALIGNMENT if direct else n + -n % _CACHE_LINE for n in self._spans)
        *self._rooms, self.slot_bytes = accumulate(rooms, initial=0)
        self.expert_bytes = sum(self._spans)

    @staticmethod
    def _strided(file: WeightFile, start: int, stride: int) -> Callable[[int], tuple[WeightFile, int]]:
        return lambda expert: (file, start + expert * stride)

    def reads(self, expert: int) -> list[Read]:
        reads = []
        for locate, span, at in zip(self._locate, self._spans, self._rooms, strict=True):
            file, start = locate(expert)
            needed = (skew := start % self._block) + span
            reads.append(Read(file, start - skew, skew, needed, slice(at, at + needed + -needed % self._block)))
        return reads

    def weights(self, buffer: NDArray[np.uint8], offsets: Sequence[int]) -> Iterator[Weight]:
        following = iter(offsets)
        for sample in self.samples:
            views = [np.ndarray(a.shape, a.dtype, buffer, next(following), a.strides) for a in sample.arrays]
            yield sample.with_arrays(views)


def fill(buffer: NDArray[np.uint8], reads: Sequence[Read], after: Sequence[Future[None]]) -> None:
    if after:
        wait(after)
    for read in reads:
        read.file.read(read.start, read.needed, buffer[read.room])


class Slot:
    """Holds one expert. A back end that reads weights in place keeps the buffer; any other has its own copy."""

    def __init__(self, lasting: NDArray[np.uint8] | None) -> None:
        self.jobs: list[Future[None]] = []  # that fill it, until its expert is first used
        self.abandoned: list[Future[None]] = []  # they may still write to it, so the next must wait for them
        self._lasting = self._buffer = lasting
        self._contents: tuple[Layout, list[int]] | None = None  # and each array's offset
        self._mlp: Mlp | None = None

    @property
    def has_failed(self) -> bool:
        return any(job.done() and job.exception() for job in self.jobs)

    def abandon(self) -> None:
        self.jobs, self.abandoned = [], [job for job in (*self.abandoned, *self.jobs) if not job.done()]

    def begin(self, layout: Layout, reads: Sequence[Read]) -> NDArray[np.uint8]:
        """The buffer to fill."""
        contents = layout, [read.room.start + read.skew for read in reads]
        if self._lasting is None or contents != self._contents:
            self._mlp, self._contents = None, contents
        self._buffer = aligned_bytes(layout.slot_bytes) if self._lasting is None else self._lasting
        return self._buffer

    def mlp(self, ops: Ops) -> Mlp:
        """Its expert, once `jobs` are done."""
        if self._mlp is None:
            assert self._buffer is not None and self._contents
            layout, offsets = self._contents
            self._mlp = Mlp(*map(ops.matrix, layout.weights(self._buffer, offsets)))
            self._buffer = None
        return self._mlp
