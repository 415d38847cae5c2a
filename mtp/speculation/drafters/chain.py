"""What the drafters that predict one token after another have in common."""

from collections.abc import Iterator

from ...model import Model
from ...predictors import Predictor
from ..contracts import Context, Draft, Drafter


class ChainDrafter(Drafter):
    """Drafts with a predictor, each draft after the last. That reads the committed tokens only when it must."""

    reuses_prefixes = True

    def __init__(self, model: Model, predictor: Predictor) -> None:
        super().__init__(model)
        self.predictor = predictor

    def catch_up(self, context: Context) -> None:
        self.predictor.read(context.tokens)

    def observe(self, context: Context) -> None:
        if context.prefilling:
            self.catch_up(context)
            self.predictor.settle()

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        self.catch_up(context)
        tokens: list[int] = []
        while len(tokens) < count:
            draft = context.choose(self.predictor.predict(tokens), tokens)
            tokens.append(draft.token)
            yield draft

    def save_prefix(self, context: Context) -> Predictor:
        self.catch_up(context)
        return self.predictor.copy()

    def restore_prefix(self, saved: Predictor) -> None:
        self.predictor = saved.copy()
