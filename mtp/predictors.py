"""What a drafter can predict with: the MTP head, or a whole model, following one sequence on the model's back end."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array, Ids, Ops
from mtp_kernels.weights import Floats
from mtp_runtime.layers import Hidden
from mtp_runtime.state import State
from mtp_runtime.target import Target

from .head import Head
from .settings import PREFILL_CHUNK


class Prediction(NamedTuple):
    """The next token's scores. Nothing is computed until one of these is called."""

    best: Callable[[], Array]  # the likeliest token, left on the device
    logits: Callable[[], tuple[Ids | None, Floats]]  # for those ids, or with None, for all


def as_tokens(ops: Ops, tokens: Sequence[Any]) -> list[Array]:
    """An array of one for each token, whether it is an id or is on the device already."""
    return [token if getattr(token, "ndim", 0) else ops.tokens([token]) for token in tokens]


class Predictor(ABC):
    def __init__(self, ops: Ops, state: State) -> None:
        self.ops, self.state = ops, state
        self._last = Hidden(None, None)  # of the committed rows

    @property
    def length(self) -> int:
        """The rows that it holds."""
        return self.state.length

    @abstractmethod
    def read(self, tokens: Sequence[int], rows: Sequence[Hidden] = ()) -> None:
        """Catches up with the sequence's tokens. A head also needs each `context.rows` since it last did."""

    @abstractmethod
    def predict(self, after: Sequence[Any] = ()) -> Prediction:
        """Scores what follows the tokens that it has read, and then those drafts' tokens."""

    def settle(self) -> None:
        """Finishes its lazy work and frees what that held. It is worth doing after reading many tokens."""
        self.ops.settle(self.state.layers)

    def copy(self) -> Self:
        """One that can go on independently."""
        other = copy.copy(self)
        other.state = self.state.copy()
        self.ops.finish((), other.state.layers)
        return other

    def allocations(self) -> dict[int, int]:
        return self.state.allocations()


class HeadPredictor(Predictor):
    """Holds a row for each committed token, made from the target's hidden state, and for a while one for each draft."""

    def __init__(self, head: Head) -> None:
        super().__init__(head.ops, head.new_state())
        self._head = head
        self._chain: tuple[tuple[Any, Hidden], ...] = ()  # the drafts that have rows, and what each gave

    def _forget_drafts(self) -> None:
        self.state.commit(0)  # their rows held the head's own guesses of the hidden state
        self._chain = ()

    def read(self, tokens: Sequence[int], rows: Sequence[Hidden] = ()) -> None:
        self._forget_drafts()
        if len(rows) > 1:
            rows = [Hidden(self.ops.join([h.normed for h in rows]), self.ops.join([h.residual for h in rows]))]
        following = tokens[self.length + 1 :]
        if len(following) != (count := len(rows[0].normed) if rows else 0):
            raise MtpError(
                f"the head got {count} rows for {len(following)} new tokens; give it every context.rows once"
            )
        if rows:
            self._last = self._head.forward(rows[0], self.ops.tokens(following), self.state)

    def predict(self, after: Sequence[Any] = ()) -> Prediction:
        continues = all(held is token for (held, _), token in zip(self._chain, after, strict=False))
        if not (continues and self.state.pending == len(self._chain) <= len(after)):
            self._forget_drafts()
        hidden = self._chain[-1][1] if self._chain else self._last
        for token in after[len(self._chain) :]:
            hidden = self._head.forward(hidden, as_tokens(self.ops, [token])[0], self.state, speculative=True)
            self._chain += ((token, hidden),)
        return Prediction(lambda: self._head.greedy(hidden), lambda: self._head.scores(hidden))


class ModelPredictor(Predictor):
    """Holds the committed tokens. It reads a token that only one of the two models has as token 0, and drafts none."""

    def __init__(self, target: Target, vocabulary: int) -> None:
        super().__init__(target.ops, target.new_state())
        self._target = target
        self._shared = min(vocabulary, target.config.vocabulary)
        self._ids = None if vocabulary == self._shared else np.arange(self._shared, dtype=np.int32)

    def _last_row(self, tokens: Array, speculative: bool) -> Hidden:
        hidden = self._target.forward(tokens, self.state, speculative)
        return Hidden(self.ops.join([hidden.normed[-1:]]), None)  # a view would keep every row alive

    def read(self, tokens: Sequence[int], rows: Sequence[Hidden] = ()) -> None:
        while self.length < len(tokens):
            chunk = tokens[self.length : self.length + PREFILL_CHUNK]
            self._last = self._last_row(self.ops.tokens([token * (token < self._shared) for token in chunk]), False)

    def predict(self, after: Sequence[Any] = ()) -> Prediction:
        hidden = self._last
        if after:  # all of them each time, as a recurrent layer can undo only one pass
            hidden = self._last_row(self.ops.join(as_tokens(self.ops, after)), True)
            self.state.commit(0)
        return Prediction(
            lambda: self._best(hidden), lambda: (self._ids, self._target.logits(hidden)[0, : self._shared])
        )

    def _best(self, hidden: Hidden) -> Array:
        best = self._target.greedy(hidden)
        return best if self._shared == self._target.config.vocabulary else best * (best < self._shared)
