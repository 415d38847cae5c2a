"""Drafting with the target itself, on fewer experts."""

from typing import Annotated

from ...model import Model
from ...predictors import ModelPredictor
from ...settings import Setting
from ..contracts import Context, MtpError
from .chain import ChainDrafter


class SelfDrafter(ChainDrafter):
    """Runs a MoE on a copy of the sequence's own state, so it needs no head, no second model and no prefill.

    Args:
        experts: For each token, in each layer. By default a quarter of the model's, or with `cached`, all of them.
        cached: Chooses among the streamed experts that are in slots. It reads only for a layer that holds too few.
    """

    predictor: ModelPredictor
    needs_experts = True
    steps_by_branch = True  # which runs each draft once, where the layers allow

    def __init__(
        self, model: Model, *, experts: Annotated[int, Setting(0, "For each token.", 0, 4096)] = 0, cached: bool = False
    ) -> None:
        if experts > (own := model.shape.experts_per_token):
            raise MtpError(f"the model itself gives a token {own} experts; give self:experts={own} or fewer")
        if cached and not model.streams_experts:
            raise MtpError("self:cached=true drafts with the experts that are in slots; give --expert-cache")
        super().__init__(model, model.predictor())
        self._experts, self._cached = experts or (own if cached else max(1, own // 4)), cached

    def catch_up(self, context: Context) -> None:
        if not context.prefilling and self.predictor.length < len(context.tokens):
            self.predictor.take_over(context.state, self._experts, self._cached)
            super().catch_up(context)

    def save_prefix(self, context: Context) -> None:  # type: ignore[override]
        return None

    def restore_prefix(self, saved: object) -> None:
        pass
