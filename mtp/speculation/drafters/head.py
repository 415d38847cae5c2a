"""Drafting with the model's head: MTP, EAGLE-3, DFlash, DFlash 2, DSpark or Gemma 4's assistant."""

from collections.abc import Iterator
from typing import Any

from ...model import Model
from ..contracts import Context, DeviceDraft, Draft
from .chain import ChainDrafter

_MOST_WAITING = 512  # rows


class HeadDrafter(ChainDrafter):
    """Keeps the target's rows until a draft is wanted, so that a round without drafts pays nothing for the head."""

    needs_head = True

    def __init__(self, model: Model) -> None:
        super().__init__(model, model.head_predictor())
        self.layers, self.drafts_are_prefixes = self.predictor.layers, self.predictor.drafts_are_prefixes
        self._waiting: list[Any] = []

    def catch_up(self, context: Context) -> None:
        self.predictor.record_routing(context.reads_routing)
        self.predictor.read(context.tokens, self._waiting)
        self._waiting = []
        if context.depth:
            self.predictor.expect(context.depth)

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        """In a chain, a head that judges its own drafts gives their confidence."""
        tokens: list[int] = []
        for draft in super().propose(context, count):
            is_judged = not (context.tree_nodes or isinstance(draft, DeviceDraft))
            own = self.predictor.confidence(tokens) if is_judged else None
            tokens.append(draft.token)
            yield draft if own is None else draft._replace(confidence=own)

    def observe(self, context: Context) -> None:
        self._waiting.append(context.rows)
        if context.prefilling or len(context.tokens) - self.predictor.length > _MOST_WAITING:
            self.catch_up(context)
            self.predictor.settle()
