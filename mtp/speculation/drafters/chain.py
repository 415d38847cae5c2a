"""What the drafters that predict one token after another have in common."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ...model import Model
from ...predictors import Path, Prediction, Predictor
from ..contracts import Context, Draft, Drafter, Routing
from ..trees import grow_chain, grow_tree


class ChainDrafter(Drafter):
    """Drafts with a predictor, each draft after its parent. That reads the committed tokens only when it must."""

    reuses_prefixes = True
    steps_by_branch = False  # a chain's drafts come from `branch`, as a tree's do

    def __init__(self, model: Model, predictor: Predictor) -> None:
        super().__init__(model)
        self.predictor = predictor

    def catch_up(self, context: Context) -> None:
        self.predictor.read(context.tokens)

    def observe(self, context: Context) -> None:
        if context.prefilling:
            self.catch_up(context)
            self.predictor.settle()

    def predictions(self, context: Context, paths: Sequence[Path]) -> Sequence[Prediction]:
        self.catch_up(context)
        return self.predictor.branch(paths)

    def routing(self, after: Path) -> Routing | None:
        return self.predictor.routing(after)

    def branch(self, context: Context, paths: Sequence[Path]) -> Sequence[Iterable[Draft]]:
        """For each path, the drafts that could follow it, most confident first."""

        def after(path: Path, prediction: Prediction) -> Iterator[Draft]:
            ids, logits = prediction.logits()
            yield from context.alternatives(logits, path, ids)

        return list(map(after, paths, self.predictions(context, paths)))

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        if context.tree_nodes:
            yield from grow_tree(context, count, partial(self.branch, context))
            return
        if self.steps_by_branch:
            yield from grow_chain(count, partial(self.branch, context))
            return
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
