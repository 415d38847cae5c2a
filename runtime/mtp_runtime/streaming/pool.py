"""Which expert is in which slot, and which slot is filled next."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .files import aligned_bytes
from .slots import Slot

# What a slot is worth, beside the finite values that layers give to the experts that they hold.
EMPTY, FORESEEN, IN_USE = -np.inf, 1e300, np.inf
NOWHERE = -1
Places = NDArray[np.intp]  # one layer's: the slot of each expert, or NOWHERE


class Pool:
    """Slots of one form, for one layer or for several. The one that is worth least is filled next."""

    def __init__(self, abandon: Callable[[Slot], None]) -> None:
        self._abandon = abandon
        self.slots: list[Slot] = []
        self.worth = np.empty(0)
        self._tenants: dict[int, tuple[Places, int]] = {}  # by slot: a layer's places, and its expert

    def grow(self, count: int, size: int, in_place: bool) -> None:
        buffers = aligned_bytes(count * size * in_place).reshape(count, -1)
        self.slots += [Slot(buffer if in_place else None) for buffer in buffers]
        self.worth = np.append(self.worth, [EMPTY] * count)

    def admit(self, places: Places, expert: int, worth: float) -> Slot | None:
        """A slot for the expert to be read into, unless all are worth as much as it is."""
        if self.worth[at := int(self.worth.argmin())] >= worth:
            return None
        self.vacate(at)
        places[expert], self.worth[at], self._tenants[at] = at, worth, (places, expert)
        return self.slots[at]

    def vacate(self, at: int) -> None:
        self._abandon(self.slots[at])
        if at in self._tenants:
            places, expert = self._tenants.pop(at)
            places[expert] = NOWHERE
        self.worth[at] = EMPTY

    def forget_reads(self) -> None:
        """Empties the slots that were being read into. In a forked process those reads never end."""
        for at, slot in enumerate(self.slots):
            was_read_into, slot.reading, slot.abandoned = bool(slot.reading), None, []
            if was_read_into:
                self.vacate(at)

    def clear(self) -> None:
        for at in range(len(self.slots)):
            self.vacate(at)
