"""Drafting with the MTP head."""

from typing import Any

from ...model import Model
from ..contracts import Context
from .chain import ChainDrafter

_MOST_WAITING = 512  # rows


class HeadDrafter(ChainDrafter):
    """Keeps the target's rows until a draft is wanted, so that a round without drafts pays nothing for the head."""

    needs_head = True

    def __init__(self, model: Model) -> None:
        super().__init__(model, model.head_predictor())
        self._waiting: list[Any] = []

    def catch_up(self, context: Context) -> None:
        self.predictor.read(context.tokens, self._waiting)
        self._waiting = []

    def observe(self, context: Context) -> None:
        self._waiting.append(context.rows)
        if context.prefilling or len(context.tokens) - self.predictor.length > _MOST_WAITING:
            self.catch_up(context)
            self.predictor.settle()
