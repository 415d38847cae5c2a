"""What a request may ask of its tokens beyond the sampling settings: that some are favoured, or ruled out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # for each token, whether it is permitted


class Grammar(Protocol):
    """Follows one answer through a grammar."""

    def permitted(self, after: Sequence[int]) -> Mask:
        """The tokens that may follow those drafts. The drafts leave no trace."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes in tokens that were emitted."""


@dataclass(eq=False)
class Constraints:
    """One sequence's. They bind the target and the drafter alike, so drafts change no answer's probability."""

    vocabulary: int
    stops: Collection[int] = ()
    bias: Mapping[int, float] = field(default_factory=dict)  # added to logits
    least: int = 0  # tokens before a stop token may come, unless the grammar permits nothing else
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        self.added = np.zeros(self.vocabulary, np.float32)
        self.added[list(self.bias)] = list(self.bias.values())
        self._going_on = ~np.isin(np.arange(self.vocabulary), list(self.stops))
        self._emitted = 0

    def advance(self, tokens: Sequence[int]) -> None:
        self._emitted += len(tokens)
        if self.grammar:
            self.grammar.advance([token for token in tokens if token not in self.stops])

    def permitted(self, after: Sequence[int]) -> Mask | None:
        """The tokens that may follow those drafts, of which there is at least one. None if all may."""
        if any(token in self.stops for token in after):  # nothing after a stop token is emitted
            return None
        mask = self.grammar.permitted(after) if self.grammar else None
        if self._emitted + len(after) >= self.least:
            return mask
        longer = self._going_on if mask is None else self._going_on & mask
        return longer if longer.any() else mask

    def permits(self, drafts: Sequence[int]) -> bool:
        """Whether the last draft may follow the others."""
        mask = self.permitted(drafts[:-1])
        return mask is None or bool(mask[drafts[-1]])
