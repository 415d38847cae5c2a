"""The head and prompt lookup together."""

from collections.abc import Iterable, Iterator, Sequence

from ...model import Model
from ...predictors import Path
from ..contracts import Context, Draft, Routing
from .copying import branch_with_copies
from .head import HeadDrafter
from .lookup import LookupDrafter


class HeadAndLookupDrafter(HeadDrafter):
    """Copies where the match is long enough to beat the head, and costs nothing; elsewhere it asks the head.

    In a tree, both have a say at each draft.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._long, self._short = LookupDrafter(model, shortest=3), LookupDrafter(model)
        self._copied: list[Draft] = []

    def branch(self, context: Context, paths: Sequence[Path]) -> Sequence[Iterable[Draft]]:
        return branch_with_copies(context, paths, self._short, self.predictions)

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        self._copied = [] if context.tree_nodes else list(self._long.propose(context, count))
        yield from self._copied or super().propose(context, count)

    def routing(self, after: Path) -> Routing | None:
        return None if self._copied else super().routing(after)
