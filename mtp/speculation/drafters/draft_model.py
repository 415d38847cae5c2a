"""Drafting with a separate, small model, which may have a drafter of its own."""

from collections.abc import Iterable, Sequence

from ...model import Model
from ...predictors import Path
from ..contracts import Context, Draft
from .chain import ChainDrafter
from .copying import branch_with_copies
from .lookup import LookupDrafter


class ModelDrafter(ChainDrafter):
    """Drafts with a small model.

    Args:
        lookup: Copies from the text have a say, and a long one spares the model.
        head: The model's own head guesses ahead, so that one of its passes can give several drafts.
    """

    takes_draft_model = True

    def __init__(self, model: Model, draft_model: Model, *, lookup: bool = False, head: bool = False) -> None:
        super().__init__(model, draft_model.predictor(model, with_head=head))
        self._lookup = LookupDrafter(model) if lookup else None
        self.steps_by_branch = lookup or head

    def branch(self, context: Context, paths: Sequence[Path]) -> Sequence[Iterable[Draft]]:
        if self._lookup is None:
            return super().branch(context, paths)
        return branch_with_copies(context, paths, self._lookup, self.predictions)
