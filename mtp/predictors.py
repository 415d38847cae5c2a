"""What a drafter can predict with: a head, or a whole model, following one sequence on the model's back end."""

import copy
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.ops import Array, Ids, Ops
from mtp_kernels.trees import tree_of
from mtp_kernels.weights import Floats
from mtp_runtime.layers import Hidden
from mtp_runtime.routing import Routes, Routing, Steering
from mtp_runtime.state import State
from mtp_runtime.target import Target

from .networks.base import ChainNetwork
from .networks.dflash import DFlash, Slots
from .settings import PREFILL_CHUNK

Path = tuple[int, ...]  # the tokens of some drafts, each of which follows the one before
_GUESSES = 2  # that a draft model's head makes ahead of it


class Prediction(NamedTuple):
    """The next token's scores. Nothing is computed until one of these is called."""

    best: Callable[[], Array]  # the likeliest token, left on the device
    logits: Callable[[], tuple[Ids | None, Floats]]  # for those ids, or with None, for all
    on_device: Callable[[], tuple[Array | None, Array]] | None = None  # the same, unread, with the logits in one row


def as_tokens(ops: Ops, tokens: Sequence[Any]) -> list[Array]:
    """An array of one for each token, whether it is an id or is on the device already."""
    return [token if getattr(token, "ndim", 0) else ops.tokens([token]) for token in tokens]


def _starts(paths: Sequence[Path]) -> list[Path]:
    """Every start of those paths, each once, and after the shorter ones."""
    return list(dict.fromkeys(path[:end] for path in paths for end in range(1, len(path) + 1)))


def _joined(ops: Ops, rows: Sequence[Hidden]) -> Hidden:
    if len(rows) == 1:
        return rows[0]
    return Hidden(ops.join([each.normed for each in rows]), ops.join([each.residual for each in rows]))


def _check_rows(count: int, new_tokens: int) -> None:
    if count != new_tokens:
        raise MtpError(f"the head got {count} rows for {new_tokens} new tokens; give it every context.rows once")


class Predictor(ABC):
    layers: Sequence[int] = ()  # the target's layers that its drafter must ask for
    drafts_are_prefixes = True  # what it predicts does not depend on `expect`

    def __init__(self, ops: Ops, state: State) -> None:
        self.ops, self.state = ops, state
        self._last = Hidden(None, None)  # of the committed rows
        self._held: dict[Path, Hidden] = {}  # the paths that `branch` gave speculative rows, in their order
        self._routes: dict[Path, Routes] = {}  # of the rows that predict what follows each path, if recorded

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

    def branch(self, paths: Sequence[Path]) -> list[Prediction]:
        """As `predict`, after each of several paths of token ids. Until the next `read`, each draft runs once."""
        return [self.predict(path) for path in paths]

    def expect(self, drafts: int) -> None:  # noqa: B027
        """Says how deep the coming drafts may reach. A head that drafts in blocks makes its block that long."""

    def confidence(self, after: Sequence[Any] = ()) -> float | None:
        """Its own estimate that the draft after those is accepted, if it makes one."""
        return None

    def routing(self, after: Path = ()) -> Routing | None:
        """The routing of its row that predicted the draft after those, if it has experts and records them."""
        return self._routes[after].read() if after in self._routes else None

    def record_routing(self, wanted: bool) -> None:
        """Says whether to keep what `routing` gives."""
        self.state.steering = self.state.steering._replace(recorded=wanted)

    def _note_routes(self, paths: Sequence[Sequence[int]]) -> None:
        """Notes that the last pass had a row for each of those paths."""
        if routes := self.state.routes:
            own = {tuple(path): routes._replace(rows=slice(row, row + 1)) for row, path in enumerate(paths)}
            self._routes = own if () in own else self._routes | own

    def _forget_drafts(self) -> None:
        self.state.commit(0)
        self._held = {}

    def _hold(self, paths: Sequence[Path], run: Callable[..., Hidden]) -> None:
        """Adds a speculative row for each path's last token, in one pass."""
        rows = {path: row for row, path in enumerate([*self._held, *paths])}
        tree = tree_of([rows.get(path[:-1], -1) for path in rows])
        hidden = run(self.ops.tokens([path[-1] for path in paths]), self.state, speculative=True, tree=tree)
        self._held = self._held | {path: hidden.rows(slice(row, row + 1)) for row, path in enumerate(paths)}
        self._note_routes(paths)

    def settle(self) -> None:
        """Finishes its lazy work and frees what that held. It is worth doing after reading many tokens."""
        self.ops.settle(self.state.layers)

    def copy(self) -> Self:
        """One that can go on independently."""
        other = copy.copy(self)
        other.state = self.state.copy()
        other._forget_drafts()  # noqa: SLF001
        self.ops.finish((), other.state.layers)
        return other

    def allocations(self) -> dict[int, int]:
        return self.state.allocations()


class HeadPredictor(Predictor):
    """Holds a row for each committed token, made from the target's hidden state, and for a while one for each draft."""

    def __init__(self, head: ChainNetwork) -> None:
        super().__init__(head.ops, head.new_state())
        self._head, self.layers = head, head.layers
        self._chain: tuple[tuple[Any, Hidden], ...] = ()  # the drafts that have rows, and what each gave

    def _forget_drafts(self) -> None:
        super()._forget_drafts()  # their rows held the head's own guesses of the hidden state
        self._chain = ()

    def read(self, tokens: Sequence[int], rows: Sequence[Hidden] = ()) -> None:
        following = tokens[self.length + 1 :]
        _check_rows(sum(len(each.normed) for each in rows), len(following))
        if rows:
            self._forget_drafts()
            self._last = self._head.forward(self._head.inputs(rows), self.ops.tokens(following), self.state)
            self._note_routes([()])

    def predict(self, after: Sequence[Any] = ()) -> Prediction:
        continues = all(held is token for (held, _), token in zip(self._chain, after, strict=False))
        if not (continues and self.state.pending == len(self._chain) <= len(after)):
            self._forget_drafts()
        hidden = self._chain[-1][1] if self._chain else self._last
        for token in after[len(self._chain) :]:
            hidden = self._head.forward(hidden, as_tokens(self.ops, [token])[0], self.state, speculative=True)
            self._chain += ((token, hidden),)
            self._note_routes([after[: len(self._chain)]])
        return self._prediction(hidden)

    def _prediction(self, hidden: Hidden) -> Prediction:
        head = self._head
        return Prediction(lambda: head.greedy(hidden), lambda: head.scores(hidden), lambda: head.device_scores(hidden))

    def branch(self, paths: Sequence[Path]) -> list[Prediction]:
        if self._chain:
            self._forget_drafts()
        while missing := [path for path in _starts(paths) if path not in self._held]:
            ready = [path for path in missing if len(path) == 1 or path[:-1] in self._held]
            before = _joined(self.ops, [self._held.get(path[:-1], self._last) for path in ready])
            self._hold(ready, functools.partial(self._head.forward, before))
        return [self._prediction(self._held.get(path, self._last)) for path in paths]


class BlockPredictor(Predictor):
    """Holds a row for each committed token but the last. One pass from that one gives all of a round's drafts."""

    def __init__(self, head: DFlash) -> None:
        super().__init__(head.ops, head.new_state())
        self._head, self.layers, self.drafts_are_prefixes = head, head.layers, head.is_causal
        self._drafts, self._anchor = head.design.trained_drafts, 0
        self._slots: Slots | None = None

    def _forget_drafts(self) -> None:
        super()._forget_drafts()
        self._slots = None

    def read(self, tokens: Sequence[int], rows: Sequence[Hidden] = ()) -> None:
        _check_rows(sum(len(each.normed) for each in rows), len(tokens) - 1 - self.length)
        if rows or tokens[-1] != self._anchor:
            self._slots, self._anchor = None, tokens[-1]
        if rows:
            self._head.remember(rows, self.state)

    def expect(self, drafts: int) -> None:
        if drafts > (trained := self._head.design.trained_drafts) >= self._drafts:
            notice = f"the head was trained for --block-size {trained + 1}; in a longer block it may accept less"
            warnings.warn(notice, MtpWarning, stacklevel=1)
        if drafts != self._drafts:
            self._slots, self._drafts = None, drafts

    def _block_and_path(self, after: Sequence[Any]) -> tuple[Slots, list[Array]]:
        self.expect(max(self._drafts, len(after) + 1))
        if self._slots is None:
            block = self.ops.tokens(self._head.block(self._anchor, self._drafts))
            self._slots = self._head.slots(self._head.forward(block, self.state))
            self.state.commit(0)
        return self._slots, as_tokens(self.ops, [self._anchor, *after])

    def predict(self, after: Sequence[Any] = ()) -> Prediction:
        slots, path = self._block_and_path(after)
        return Prediction(lambda: slots.best(path), lambda: slots.scores(path), lambda: slots.device_scores(path))

    def confidence(self, after: Sequence[Any] = ()) -> float | None:
        slots, path = self._block_and_path(after)
        return slots.confidence(path)


def predictor_of(head: ChainNetwork | DFlash) -> Predictor:
    return BlockPredictor(head) if isinstance(head, DFlash) else HeadPredictor(head)


class ModelPredictor(Predictor):
    """Holds the committed tokens. It reads a token that only one of the two models has as token 0, and drafts none."""

    def __init__(self, target: Target, vocabulary: int) -> None:
        super().__init__(target.ops, target.new_state())
        self._target = target
        self._shared = min(vocabulary, target.config.vocabulary)
        self._ids = None if vocabulary == self._shared else np.arange(self._shared, dtype=np.int32)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token * (token < self._shared) for token in tokens]

    def take_over(self, state: State, experts: int = 0, cached: bool = False) -> None:
        """Goes on from a copy of its own model's state, with that many experts a token, and with those in slots."""
        self.state = state.copy()
        self.state.steering = Steering(top_k=experts, cached_only=cached)

    def _last_row(self, hidden: Hidden) -> Hidden:
        return Hidden(*(self.ops.join([rows[-1:]]) for rows in hidden[:2]))  # a view would keep every row alive

    def _consume(self, tokens: Sequence[int]) -> Hidden:
        """Reads the next chunk, and returns its rows."""
        self._forget_drafts()
        chunk = self._known(tokens[self.length : self.length + PREFILL_CHUNK])
        hidden = self._target.forward(self.ops.tokens(chunk), self.state)
        self._last = self._last_row(hidden)
        return hidden

    def read(self, tokens: Sequence[int], rows: Sequence[Hidden] = ()) -> None:
        while self.length < len(tokens):
            self._consume(tokens)

    def _run(self, paths: Sequence[Path]) -> None:
        """Gives those paths rows, in one pass."""
        if any(path not in self._held for path in _starts(paths)):
            if any(self._target.config.recurrent):  # such a layer can undo only one pass
                paths = [*self._held, *paths]
                self._forget_drafts()
            self._hold([path for path in _starts(paths) if path not in self._held], self._target.forward)

    def branch(self, paths: Sequence[Path]) -> list[Prediction]:
        paths = [tuple(self._known(path)) for path in paths]
        self._run(paths)
        rows = [self._held.get(path, self._last) for path in paths]
        logits = functools.cache(lambda: self._target.logits(_joined(self.ops, rows))[:, : self._shared])

        def prediction(at: int) -> Prediction:
            return Prediction(lambda: self._best(rows[at]), lambda: (self._ids, logits()[at]))

        return list(map(prediction, range(len(rows))))

    def predict(self, after: Sequence[Any] = ()) -> Prediction:
        hidden = self._last
        if after:  # all of them each time, as a recurrent layer can undo only one pass
            self._forget_drafts()
            hidden = self._last_row(self._target.forward(self.ops.join(as_tokens(self.ops, after)), self.state, True))
            self.state.commit(0)
        return Prediction(
            lambda: self._best(hidden),
            lambda: (self._ids, self._target.logits(hidden)[0, : self._shared]),
            lambda: (None, self._target.device_logits(hidden)[:, : self._shared]),
        )

    def _best(self, hidden: Hidden) -> Array:
        best = self._target.greedy(hidden)
        return best if self._shared == self._target.config.vocabulary else best * (best < self._shared)


class StagedPredictor(ModelPredictor):
    """A model whose head guesses what follows the likeliest path, so that the same pass runs those drafts too."""

    def __init__(self, target: Target, vocabulary: int, head: ChainNetwork) -> None:
        super().__init__(target, vocabulary)
        self._head = HeadPredictor(head)  # a row behind the model, as each of its rows needs the token after
        self._tokens: list[int] = []

    def _consume(self, tokens: Sequence[int]) -> Hidden:
        before = [self._last] if self.length else []
        hidden = super()._consume(tokens)
        self._tokens = self._tokens + self._known(tokens[len(self._tokens) : self.length])
        self._head.read(self._tokens, before + [hidden.rows(slice(-1))] * (len(hidden.normed) > 1))
        return hidden

    def _run(self, paths: Sequence[Path]) -> None:
        if (path := paths[0]) and path not in self._held and (len(path) == 1 or path[:-1] in self._held):
            head, guesses = self._head.copy(), list[Array]()
            head.read([*self._tokens, *path], [self._held.get(path[:end], self._last) for end in range(len(path))])
            while len(guesses) < _GUESSES:
                guesses.append(head.predict(guesses).best())
            paths = [*paths, (*path, *(max(0, token) for token in self.ops.read_tokens(self.ops.join(guesses))))]
        super()._run(paths)

    def copy(self) -> Self:
        other = super().copy()
        other._head = self._head.copy()  # noqa: SLF001
        return other

    def allocations(self) -> dict[int, int]:
        return super().allocations() | self._head.allocations()
