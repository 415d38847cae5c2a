"""The tower's rows, on their way into a prompt's passes."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mtp_kernels.grids import Grid
from mtp_kernels.ops import Array, Ops

from .placing import Placed
from .tower import Tower


class ImageRows(NamedTuple):
    """What a pass needs to know of its sequence's images."""

    grids: tuple[Grid, ...]  # of those that have begun, so that a state says nothing of what may follow it
    axes: tuple[int, ...]
    rows: Mapping[Grid, Array]  # of those that the pass, or the token after it, is in

    @classmethod
    def joined(cls, passes: Sequence["ImageRows | None"]) -> "ImageRows | None":
        """Those of several passes that followed each other."""
        present = [each for each in passes if each]
        rows = {grid: array for each in present for grid, array in each.rows.items()}
        return present[-1]._replace(rows=rows) if present else None

    def put(self, ops: Ops, embedded: Array, start: int) -> Array:
        """The embeddings of the tokens from index `start` on, with the tower's rows in place of placeholders'."""
        pieces, done, end = [], start, start + embedded.shape[0]
        for grid, rows in self.rows.items():
            if (first := max(grid.start, start)) < (last := min(grid.end, end)):
                pieces += [embedded[done - start : first - start], rows[first - grid.start : last - grid.start]]
                done = last
        return ops.join([*pieces, embedded[done - start :]]) if pieces else embedded


class ImageFeed:
    """Encodes a prompt's images as its passes reach them, and lets go of those that they have left behind."""

    def __init__(self, tower: Tower | None = None, images: Sequence[Placed] = ()) -> None:
        self.images, self._tower = images, tower
        self._rows: dict[Grid, Array] = {}

    def encode(self, start: int, end: int) -> Iterator[None]:
        """Does the tower's work for a pass over those tokens, a block at a time."""
        self._rows = {grid: rows for grid, rows in self._rows.items() if grid.end > start}
        for image in self.images:
            if self._tower and image.grid.start <= end and image.grid.end > start and image.grid not in self._rows:
                self._rows[image.grid] = yield from self._tower.encode(image.pixels)

    def rows(self, start: int, end: int) -> ImageRows | None:
        """What that pass needs. None before the first image."""
        deque(self.encode(start, end), 0)
        grids = tuple(image.grid for image in self.images if image.grid.start <= end)
        return ImageRows(grids, self._tower.vision.axes, dict(self._rows)) if self._tower and grids else None

    def release(self) -> None:
        self._rows = {}
