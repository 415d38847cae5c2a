"""Drafting with a separate, small model."""

from ...model import Model
from .chain import ChainDrafter


class ModelDrafter(ChainDrafter):
    takes_draft_model = True

    def __init__(self, model: Model, draft_model: Model) -> None:
        super().__init__(model, draft_model.predictor(model))
