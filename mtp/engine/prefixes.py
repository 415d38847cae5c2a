"""Snapshots of earlier sequences, so that a prompt that continues one prefills only what is new."""

import sys
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

from mtp_runtime.vision.placing import Placed

from ..predictors import Predictor
from .decoding import Decoding, Snapshot


def _key(tokens: Sequence[int], images: Sequence[Placed]) -> bytes:
    """The tokens, and before each image that begins among them a mark that is no token, its shape and its digest."""
    key = array("i", tokens)
    for image in reversed(images):
        if (start := image.grid.start) < len(tokens):
            key[start:start] = array("i", [-1, *image.grid]) + array("i", image.digest)
    return key.tobytes()


def _allocations(snapshot: Snapshot) -> dict[int, int]:
    """Its memory, as bytes by an identity that is the same in the snapshots that share them."""
    saved = snapshot.of_drafter
    if isinstance(saved, Predictor):
        return snapshot.state.allocations() | saved.allocations()
    return snapshot.state.allocations() | {id(saved): getattr(saved, "nbytes", sys.getsizeof(saved))}


class Prefixes:
    """The snapshots of one model and one drafter. A recurrent state cannot be cut back, so each serves only whole.

    Memory that snapshots share counts once. The least recently used go first.
    """

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._held: OrderedDict[bytes, tuple[Snapshot, dict[int, int]]] = OrderedDict()
        self._users: Counter[int] = Counter()

    def longest(self, prompt: Sequence[int], images: Sequence[Placed] = ()) -> Snapshot | None:
        whole = _key(prompt, images)
        best = max(filter(whole.startswith, self._held), key=len, default=None)
        if best is None:
            return None
        self._held.move_to_end(best)
        return self._held[best][0]

    def touch(self, tokens: Sequence[int], images: Sequence[Placed] = ()) -> bool:
        """Counts that snapshot as used, if there is one."""
        if found := (key := _key(tokens, images)) in self._held:
            self._held.move_to_end(key)
        return found

    def keep(self, decoding: Decoding) -> None:
        images = decoding.feed.images
        if not self._limit or self.touch(decoding.tokens, images) or (snapshot := decoding.snapshot()) is None:
            return
        key = _key(decoding.tokens, images)
        sizes = _allocations(snapshot) | {id(key): len(key)}
        if sum(sizes.values()) > self._limit:
            return
        self._held[key] = snapshot, sizes
        self.bytes += sum(size for part, size in sizes.items() if part not in self._users)
        self._users.update(sizes.keys())
        while self.bytes > self._limit:
            for part, size in self._held.popitem(last=False)[1][1].items():
                self._users[part] -= 1
                if not self._users[part]:
                    del self._users[part]
                    self.bytes -= size
