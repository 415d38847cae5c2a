"""Where a mapped array lies in its file, and advice to the kernel about those pages."""

import contextlib
import mmap
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

# Linux's MADV_HUGEPAGE, MADV_POPULATE_READ and MADV_COLLAPSE, which Python does not always name. The last is for a file
# that something else has already cached in small pages, whose address translation can halve a virtual machine's speed.
READ_IN = (14, 22, 25) if sys.platform == "linux" else (mmap.MADV_WILLNEED,)
RELEASE = (mmap.MADV_DONTNEED,)
_HUGE_PAGE = 2**21


class Place(NamedTuple):
    """Bytes `start` to `end` of a file that is mapped whole."""

    mapping: mmap.mmap
    path: str
    start: int
    end: int


def place_of(array: NDArray[Any]) -> Place | None:
    """Where the array lies in a mapped file, or None if it is in none."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return None
    origin, (start, end) = byte_bounds(whole)[0], byte_bounds(array)
    return Place(whole.base, str(whole.filename), start - origin, end - origin)


def joined(arrays: Iterable[NDArray[Any]]) -> list[Place]:
    """The runs of their files that the arrays cover."""
    runs: list[Place] = []
    for place in sorted(filter(None, map(place_of, arrays)), key=lambda place: (id(place.mapping), place.start)):
        if runs and runs[-1].mapping is place.mapping and place.start <= runs[-1].end + mmap.PAGESIZE:
            runs[-1] = runs[-1]._replace(end=max(place.end, runs[-1].end))
        else:
            runs.append(place)
    return runs


def advise(places: Iterable[Place], advice: Iterable[int]) -> None:
    for place in places:
        start = place.start - place.start % mmap.PAGESIZE
        for number in advice:
            with contextlib.suppress(OSError, ValueError):  # older kernels know only some of it; a place may be empty
                place.mapping.madvise(number, start, place.end - start)


def release(array: NDArray[Any]) -> None:
    """Takes a mapped array out of resident memory, with the neighbouring pages that reading it may have mapped."""
    if place := place_of(array):
        start, end = place.start - place.start % _HUGE_PAGE, place.end + -place.end % _HUGE_PAGE
        advise([place._replace(start=start, end=min(end, len(place.mapping)))], RELEASE)
