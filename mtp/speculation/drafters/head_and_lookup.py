"""The MTP head and prompt lookup together."""

from collections.abc import Iterator

from ...model import Model
from ..contracts import Context, Draft
from .head import HeadDrafter
from .lookup import LookupDrafter


class _LongLookup(LookupDrafter):
    shortest = 3


class HeadAndLookupDrafter(HeadDrafter):
    """Copies where the match is long enough to beat the head, and costs nothing; elsewhere it asks the head."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._lookup = _LongLookup(model)

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        yield from list(self._lookup.propose(context, count)) or super().propose(context, count)
