"""Prompt lookup."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from ...model import Model
from ...predictors import Path
from ...settings import Setting
from ..contracts import Context, Draft, Drafter
from ..trees import grow_tree
from .matches import LONGEST, Index, Match, confidence_of, continuations


class LookupDrafter(Drafter):
    """Finds the longest earlier match of the text's end, and copies what followed it. A tree follows several."""

    reuses_prefixes = True

    def __init__(
        self, model: Model, *, shortest: Annotated[int, Setting(2, "Tokens that must match.", 1, LONGEST)] = 2
    ) -> None:
        super().__init__(model)
        self._index = Index(shortest)

    def matches(self, context: Context, path: Path = ()) -> list[Match]:
        """Those of the sequence's end, with some drafts after it."""
        self._index.add(context.tokens, self._index.tokens)
        return self._index.matches([*context.tokens[-LONGEST:], *path])

    def branch(self, context: Context, paths: Sequence[Path]) -> list[list[Draft]]:
        """For each path, the drafts that could follow it, most confident first."""
        return [continuations(self.matches(context, path)) for path in paths]

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        if context.tree_nodes:
            yield from grow_tree(context, count, lambda paths: self.branch(context, paths))
        elif found := self.matches(context):
            (length, place, _), text = max(found, key=lambda match: match.length), context.tokens
            for i in range(count):  # a copy that reaches the end goes on with its own output
                yield Draft(text[place + i % (len(text) - place)], confidence_of(length + i))
