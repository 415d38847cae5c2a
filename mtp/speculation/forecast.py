"""A guess at the experts of a token that has not been routed yet."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.weights import Floats
from mtp_runtime.routing import Routing

_TOKENS, _VISITS = 8192, 3  # that are remembered, and of each, the latest times that it was routed


class Forecast:
    """Blends three clues: where the same token went before, where the last token went, and each expert's load.

    It learns how far to trust each, by expectation-maximization. Experts are numbered through all layers.
    """

    def __init__(self, layers: int, experts: int, top_k: int) -> None:
        self._offsets, self._size = np.arange(layers)[:, None] * experts, layers * experts
        self._visits: OrderedDict[int, list[NDArray[np.int32]]] = OrderedDict()
        self._load = np.full(self._size, top_k / experts, np.float32)
        self._last = self._load.copy()
        self._trust = {True: np.array([0.5, 0.2, 0.3], np.float32), False: np.array([0, 0.4, 0.6], np.float32)}

    def numbered(self, routing: Routing) -> NDArray[np.int32]:
        """[rows, layers * top k]."""
        return (routing.experts + self._offsets).reshape(len(routing), -1).astype(np.int32)

    def _shares(self, rows: Sequence[NDArray[np.int32]]) -> Floats:
        """The share of those rows that went to each expert."""
        return (np.bincount(np.concatenate(rows), minlength=self._size) / len(rows)).astype(np.float32)

    def _clues(self, token: int) -> Floats:
        own = self._shares(self._visits[token]) if token in self._visits else self._load
        return np.array([own, self._last, self._load])

    def chances(self, token: int) -> Floats:
        """For each expert, that the token goes to it."""
        return self._trust[token in self._visits] @ self._clues(token)

    def learn(self, tokens: Sequence[int], routing: Routing) -> None:
        """Takes in some tokens' routing. The first of them also tests the clues."""
        rows, trust = self.numbered(routing), self._trust[tokens[0] in self._visits]
        credit = trust[:, None] * self._clues(tokens[0])[:, rows[0]]
        trust += 0.05 * ((credit / (credit.sum(0) + 1e-9)).mean(1) - trust)
        for token, row in zip(tokens, rows, strict=True):
            self._visits[token] = [*self._visits.pop(token, [])[1 - _VISITS :], row.copy()]
        while len(self._visits) > _TOKENS:
            self._visits.popitem(last=False)
        self._load += (1 - 0.98 ** len(rows)) * (self._shares(list(rows)) - self._load)
        self._last = self._shares([rows[-1]])
