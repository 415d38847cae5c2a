"""What a layer expects of its experts: in the pass that is on its way, and in later ones."""

import numpy as np

from mtp_kernels.ops import Ids
from mtp_kernels.weights import Floats

MOST_ROWS = 32  # of a pass, to guess from
_SURE = 0.4  # the chance at which an expert is read ahead; a wrong guess takes the disk from the right ones
_LEARNING_RATE = 0.05
# What a use still counts for one row later, in a long memory and in a short one, and what it counts for at first.
_FADING, _FRESH = np.array([[0.95], [0.3]]), np.array([[1.0], [3.0]])
_REMEMBERED = 128  # rows
_USES = _FRESH * _FADING ** np.arange(_REMEMBERED)[::-1]
_PROMPT_ROWS, _OF_PROMPT = 16, 0.3  # a longer pass is taken for a prompt's, which says less about the answer


class Need:
    """How often and how lately each expert was chosen, in a unit that holds across layers."""

    def __init__(self, experts: int) -> None:
        self.worth, self._memories = np.zeros(experts), np.zeros((2, experts))

    def note(self, chosen: Ids) -> None:
        rows = len(chosen := chosen[-_REMEMBERED:])
        used = np.zeros((rows, len(self.worth)))
        used[np.arange(rows)[:, None], chosen] = _OF_PROMPT if rows > _PROMPT_ROWS else 1
        self._memories = self._memories * _FADING**rows + np.einsum("mr,re->me", _USES[:, -rows:], used)
        self.worth = self._memories[0] + self._memories[1]


class Foresight:
    """Guesses at one layer's experts, by its router applied to the input of the layer before.

    It learns how often a guess of each rank is wrong, so it reads nothing ahead where routing cannot be foreseen.
    """

    def __init__(self, top_k: int) -> None:
        self._doubts: list[float] = np.linspace(0.1, 0.5, top_k).tolist()  # by rank
        self._guesses: list[list[int]] = []  # [rows, top_k]

    def likely(self, logits: Floats) -> list[int]:
        """The experts that are worth reading for those rows, the likeliest first."""
        self._guesses = (-logits).argsort(kind="stable")[:, : len(self._doubts)].tolist()
        doubts: dict[int, float] = {}
        for row in self._guesses:
            for expert, doubt in zip(row, self._doubts, strict=True):
                doubts[expert] = doubts.get(expert, 1) * doubt
        return [expert for expert in sorted(doubts, key=doubts.__getitem__) if doubts[expert] <= 1 - _SURE]

    def learn(self, chosen: list[list[int]]) -> None:
        """Scores its guesses against what those rows chose."""
        guesses, self._guesses = self._guesses, []
        if len(guesses) == len(chosen):  # else they were for another thread's pass, or one that failed
            for guessed, row in zip(guesses, chosen, strict=True):
                ranks = zip(self._doubts, guessed, strict=True)
                self._doubts = [doubt + _LEARNING_RATE * ((expert not in row) - doubt) for doubt, expert in ranks]
