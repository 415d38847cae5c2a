"""The shape of speculative rows that branch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


def lineages(parents: Sequence[int]) -> list[tuple[int, ...]]:
    """For each row, the indices of its ancestors and then its own."""
    found: list[tuple[int, ...]] = []
    for index, parent in enumerate(parents):
        found.append((*(found[parent] if parent >= 0 else ()), index))
    return found


class Tree:
    """Rows that each follow an earlier one, their parent, or with a parent of -1, what is committed."""

    def __init__(self, parents: Sequence[int]) -> None:
        self.parents = tuple(parents)

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        return lineages(self.parents)

    @cached_property
    def depths(self) -> NDArray[np.int32]:
        """Each row's position, counted from the first that is not committed."""
        return np.array([len(path) - 1 for path in self.paths], np.int32)

    @cached_property
    def sees(self) -> NDArray[np.bool_]:
        """[row, other]: whether the other is on the row's path."""
        seen = np.zeros((len(self), len(self)), bool)
        for row, path in enumerate(self.paths):
            seen[row, list(path)] = True
        return seen


def tree_of(parents: Sequence[int]) -> Tree | None:
    """Their tree, or None if they make a chain, which needs no description."""
    return None if all(parent == row - 1 for row, parent in enumerate(parents)) else Tree(parents)
