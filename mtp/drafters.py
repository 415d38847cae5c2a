"""The built-in drafters: the MTP head, prompt lookup, both together, and a separate small model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mtp_kernels.ops import Array, Ops
from mtp_runtime.layers import Hidden
from mtp_runtime.state import State

from .loop import PREFILL_CHUNK, OnDevice
from .model import Model
from .speculation import Context, Draft, Drafter


def _on_device(ops: Ops, drafts: Sequence[Draft]) -> Array:
    return ops.join([draft.token if isinstance(draft, OnDevice) else ops.tokens([draft.token]) for draft in drafts])


class HeadDrafter(Drafter):
    """Keeps the head's cache at one row per committed token, each made from the target's hidden state.

    Rows wait until a draft is wanted, so that a round without drafts pays nothing for the head.
    """

    _skips_prefix = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model._head
        self._head = model._head
        self.state = self._head.new_state()
        self._last = Hidden(None, None)
        self._waiting: list[Hidden] = []

    def observe(self, context: Context) -> None:
        self._waiting.append(context._hidden)
        if context._prefilling or len(context.tokens) - self.state.length > PREFILL_CHUNK:
            self.catch_up(context)
            self._head.ops.settle(self.state.layers)

    def _saved(self, context: Context) -> State:
        self.catch_up(context)
        self._head.ops.finish((), self.state.layers)
        return self.state.copy()

    def _restore(self, saved: State | None) -> None:
        assert saved
        self.state = saved.copy()

    def catch_up(self, context: Context) -> None:
        ops, waiting = self._head.ops, self._waiting
        if len(waiting) > 1:
            waiting = [Hidden(ops.join([h.normed for h in waiting]), ops.join([h.residual for h in waiting]))]
        if waiting:
            self._last = self._head.forward(waiting[0], ops.tokens(context.tokens[self.state.length + 1 :]), self.state)
        self._waiting = []

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        self.catch_up(context)
        head, hidden, drafts = self._head, self._last, list[Draft]()
        try:
            while len(drafts) < count:
                if drafts:
                    hidden = head.forward(hidden, _on_device(head.ops, drafts[-1:]), self.state, speculative=True)
                if context._only_argmax:
                    drafts.append(OnDevice(head.greedy(hidden)))
                else:
                    ids, logits = head.scores(hidden)
                    drafts.append(context.sample(logits, [draft.token for draft in drafts], ids))
                yield drafts[-1]
        finally:
            self.state.commit(0)  # these rows held the head's own guesses of the hidden state


class LookupDrafter(Drafter):
    """Finds the longest earlier match of the text's end, and copies what followed it."""

    _skips_prefix = True
    shortest = 2  # tokens that must match
    _TRIED, _LONGEST = 16, 32  # recent places, and tokens of each, that are compared

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the places that follow each n-gram
        self._indexed = self.shortest

    def _match(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Its length, and the place after it. Of equal matches, the latest."""
        for place in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[place - self.shortest : place])].append(place)
        self._indexed = max(self._indexed, len(tokens))
        best = (0, 0)
        for place in self._after.get(tuple(tokens[-self.shortest :]), [])[-self._TRIED :]:
            length = self.shortest
            while length < min(place, self._LONGEST) and tokens[place - length - 1] == tokens[-length - 1]:
                length += 1
            best = max(best, (length, place))
        return best

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        tokens = context.tokens
        length, place = self._match(tokens)
        for i in range(count if length else 0):
            # A copy that reaches the end goes on with its own output. Longer matches are likelier to continue.
            yield Draft(tokens[place + i % (len(tokens) - place)], (length + i) / (length + i + 2.5))


class HeadAndLookupDrafter(HeadDrafter):
    """Copies where the match is long enough to beat the head, and costs nothing; elsewhere it asks the head."""

    class _Lookup(LookupDrafter):
        shortest = 3

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._lookup = self._Lookup(model)

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        yield from list(self._lookup.propose(context, count)) or super().propose(context, count)


class ModelDrafter(Drafter):
    """A separate model with the same tokens."""

    _skips_prefix = True

    def __init__(self, model: Model, small: Model) -> None:
        super().__init__(model)
        self._small = small._target
        self._state = self._small.new_state()
        self._last = Hidden(None, None)

    def _catch_up(self, context: Context) -> None:
        ops, state = self._small.ops, self._state
        while state.length < len(context.tokens):
            chunk = ops.tokens(context.tokens[state.length : state.length + PREFILL_CHUNK])
            self._last = self._small.forward(chunk, state).rows(slice(-1, None))

    def observe(self, context: Context) -> None:
        if context._prefilling:
            self._catch_up(context)
            self._small.ops.settle(self._state.layers)

    def _saved(self, context: Context) -> State:
        self._small.ops.finish((), self._state.layers)
        return self._state.copy()

    def _restore(self, saved: State | None) -> None:
        assert saved
        self._state = saved.copy()

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        self._catch_up(context)
        small, hidden, drafts = self._small, self._last, list[Draft]()
        while len(drafts) < count:
            if drafts:  # all of them again, as a recurrent layer can undo only one pass
                hidden = small.forward(_on_device(small.ops, drafts), self._state, True).rows(slice(-1, None))
                self._state.commit(0)
            if context._only_argmax:
                drafts.append(OnDevice(small.greedy(hidden)))
            else:
                drafts.append(context.sample(small.logits(hidden)[0], [draft.token for draft in drafts]))
            yield drafts[-1]
