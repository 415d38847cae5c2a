"""Where RoPE places the rows of a sequence that holds images: M-RoPE."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TIME, ROW, COLUMN = range(3)  # the axes that a rotated pair can follow


class Grid(NamedTuple):
    """An image's rows in a sequence, in reading order.

    If text would be at position s there, its cell (r, c) is at (s, s + r, s + c), and text resumes at s plus its
    longer side. Text has the same position on all three axes.
    """

    start: int
    height: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.height * self.width


def coordinates(indices: NDArray[np.int32], grids: Sequence[Grid]) -> NDArray[np.int32]:
    """[len(indices), 3]: the positions of those rows of a sequence on each axis."""
    found = np.repeat(indices[:, None], 3, axis=1)
    for grid in grids:
        found[indices >= grid.end] -= grid.end - grid.start - max(grid.height, grid.width)
        inside = (indices >= grid.start) & (indices < grid.end)
        cells = indices[inside] - grid.start
        found[inside] += np.stack([0 * cells, *np.divmod(cells, grid.width)], axis=1) - cells[:, None]
    return found
