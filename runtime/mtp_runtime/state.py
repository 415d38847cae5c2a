"""What sequences have left in a model's layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mtp_kernels.grids import Grid
from mtp_kernels.trees import Tree

from .routing import Routes, Steering


class State:
    """What one sequence has left in each layer."""

    def __init__(self, layers: list[Any], recurrent: tuple[bool, ...], windows: tuple[int, ...] = ()) -> None:
        self.layers = layers
        self.length = 0  # committed rows
        self.pending = 0  # speculative rows that await `commit`
        self.steering = Steering()  # a copy does not inherit it
        self.routes: Routes | None = None  # of its last pass, if they are recorded and the layers have experts
        self._recurrent, self._windows = recurrent, windows

    def forget_unseen(self) -> None:
        """Lets each sliding cache free what lies behind the last committed row's window. Rollback never needs it."""
        for cache, window in zip(self.layers, self._windows, strict=False):
            if 0 < window < self.length:
                cache.forget(self.length - window)

    def commit(self, kept: int | Sequence[int]) -> None:
        """Keeps that many of the speculative rows, or that path through their tree, and forgets the rest."""
        rows = kept if isinstance(kept, int) else len(kept)
        if not 0 <= rows <= self.pending:
            raise ValueError(f"cannot commit {rows} of {self.pending} speculative rows")
        if not self.pending:
            return
        if not isinstance(kept, int) and rows and kept[-1] != rows - 1:
            for state, recurrent in zip(self.layers, self._recurrent, strict=True):
                state.gather(kept) if recurrent else state.gather(self.length, kept)
        self.length, self.pending = self.length + rows, 0
        for state, recurrent in zip(self.layers, self._recurrent, strict=True):
            if recurrent:
                state.commit(rows)
            else:
                state.truncate(self.length)

    def lay_out(self, grids: Sequence[Grid], axes: Sequence[int]) -> None:
        """Tells each cache where the sequence's images are."""
        for state, recurrent in zip(self.layers, self._recurrent, strict=True):
            if not recurrent:
                state.lay_out(grids, axes)

    def copy(self) -> "State":
        """A copy without the speculative rows."""
        other = State([layer.copy() for layer in self.layers], self._recurrent, self._windows)
        other.length, other.pending = self.length, self.pending
        other.commit(0)
        other.forget_unseen()
        return other

    def allocations(self) -> dict[int, int]:
        """Its memory, as bytes by an identity that is the same in the copies that share them."""
        return {key: size for layer in self.layers for key, size in layer.allocations().items()}


class Batch(NamedTuple):
    """Several sequences in one pass. Their rows follow each other."""

    states: Sequence[State]
    rows: Sequence[slice]
    trees: Sequence[Tree | None]  # of all of each state's speculative rows, this pass's included; None for a chain
