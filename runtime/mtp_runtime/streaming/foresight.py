"""What a layer expects of its experts: in the pass that is on its way, and in later ones."""

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.ops import Ids
from mtp_kernels.weights import Floats

REACH = 2  # layers ahead
MOST_ROWS = 32  # of a pass, to guess from
_SURE = 0.7  # the chance at which an expert is read ahead; a wrong guess takes the disk from the right ones
_LEARNING_RATE = 0.05
_MEMORY = 0.95  # what a use still counts for, one row later


class Need:
    """How often each expert was chosen of late, in a unit that holds across layers."""

    def __init__(self, experts: int) -> None:
        self.worth = np.zeros(experts)

    def note(self, chosen: Ids) -> None:
        rows, top_k = chosen.shape
        self.worth *= _MEMORY**rows
        counts = np.repeat(_MEMORY ** np.arange(rows)[::-1], top_k)
        self.worth += np.bincount(chosen.ravel(), counts, len(self.worth))


class Foresight:
    """Guesses at one layer's experts, by its router applied to an earlier layer's input.

    It learns how often a guess of each rank is right, so it reads nothing ahead where routing cannot be foreseen.
    """

    def __init__(self, top_k: int) -> None:
        self._trust = np.tile(np.linspace(0.9, 0.5, top_k), (REACH, 1))  # [distance - 1, rank]
        self._guesses: dict[int, NDArray[np.intp]] = {}  # by distance: [rows, top_k]

    def likely(self, logits: Floats, distance: int) -> list[int]:
        """The experts that are worth reading for those rows, the likeliest first."""
        trust = self._trust[distance - 1]
        self._guesses[distance] = guesses = np.argsort(-logits, kind="stable")[:, : len(trust)]
        doubts, of_rank = dict[int, float](), (1 - trust).tolist()
        for row in guesses.tolist():
            for expert, doubt in zip(row, of_rank, strict=True):
                doubts[expert] = doubts.get(expert, 1) * doubt
        return sorted((expert for expert, doubt in doubts.items() if doubt <= 1 - _SURE), key=doubts.__getitem__)

    def learn(self, chosen: Ids) -> None:
        """Scores its guesses against what those rows chose."""
        while self._guesses:
            distance, guesses = self._guesses.popitem()
            if guesses.shape == chosen.shape:  # else they were for another thread's pass, or one that failed
                right = (guesses[:, :, None] == chosen[:, None]).sum((0, 2)) / len(chosen)
                trust = self._trust[distance - 1]
                trust += (1 - (1 - _LEARNING_RATE) ** len(chosen)) * (right - trust)
