"""Where each of a layer's experts lies on disk, and the memory that one is read into."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Mlp, Ops
from mtp_kernels.weights import Stack, Weight, parts

from ..pages import Place, place_of
from .files import ALIGNMENT, WeightFile, aligned_bytes


class Read(NamedTuple):
    file: WeightFile
    start: int  # aligned
    skew: int  # from there to the first byte wanted
    needed: int  # from there to the last
    at: int  # in the slot


class Layout:
    """Where an expert's arrays lie, on disk and in a slot. It is three matrices, each of up to three arrays."""

    def __init__(self, stacks: Sequence[Stack], file_of: Callable[[Place], WeightFile]) -> None:
        def form(weight: Weight) -> Any:
            return [weight.encoding, *((a.dtype, a.shape, a.strides) for a in weight.arrays)]

        def located(array: NDArray[Any]) -> tuple[WeightFile, int]:
            if (place := place_of(array)) is None:
                raise MtpError("these experts are stored in a type that cannot be streamed; use `mtp convert` first")
            return file_of(place), place.start

        self.samples = [stack[0] for stack in stacks]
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
        *self._rooms, self.slot_bytes = accumulate((n + -n % ALIGNMENT + ALIGNMENT for n in self._spans), initial=0)
        self.expert_bytes = sum(self._spans)

    @staticmethod
    def _strided(file: WeightFile, start: int, stride: int) -> Callable[[int], tuple[WeightFile, int]]:
        return lambda expert: (file, start + expert * stride)

    def reads(self, expert: int) -> list[Read]:
        places = zip((locate(expert) for locate in self._locate), self._spans, self._rooms, strict=True)
        return [
            Read(file, start - start % ALIGNMENT, start % ALIGNMENT, start % ALIGNMENT + span, at)
            for (file, start), span, at in places
        ]

    def weights(self, buffer: NDArray[np.uint8], offsets: Sequence[int]) -> Iterator[Weight]:
        following = iter(offsets)
        for sample in self.samples:
            views = [np.ndarray(a.shape, a.dtype, buffer, next(following), a.strides) for a in sample.arrays]
            yield sample.with_arrays(views)


def fill(buffer: NDArray[np.uint8], reads: Sequence[Read]) -> None:
    for read in reads:
        read.file.read(read.start, read.needed, buffer[read.at : read.at + read.needed + -read.needed % ALIGNMENT])


class Slot:
    """Holds one expert. A back end that reads weights in place keeps the buffer; any other has its own copy."""

    def __init__(self, layout: Layout, lasting: NDArray[np.uint8] | None) -> None:
        self._layout = layout
        self._lasting = self._buffer = lasting
        self._offsets: list[int] = []
        self._mlp: Mlp | None = None

    def begin(self, reads: Sequence[Read]) -> NDArray[np.uint8]:
        """The buffer to fill."""
        offsets = [read.at + read.skew for read in reads]
        if self._lasting is None or offsets != self._offsets:
            self._mlp, self._offsets = None, offsets
        self._buffer = aligned_bytes(self._layout.slot_bytes) if self._lasting is None else self._lasting
        return self._buffer

    def mlp(self, ops: Ops) -> Mlp:
        if self._mlp is None:
            assert self._buffer is not None
            self._mlp = Mlp(*map(ops.matrix, self._layout.weights(self._buffer, self._offsets)))
            self._buffer = None
        return self._mlp
