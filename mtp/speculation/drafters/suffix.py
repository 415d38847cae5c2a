"""Lookup that also remembers earlier answers."""

from collections import deque
from collections.abc import Iterator

from ...model import Model
from ...predictors import Path
from ..contracts import Context, Draft
from ..trees import grow_chain
from .lookup import LookupDrafter
from .matches import LONGEST, Index, Match

_SIZES = (2, 5)  # of n-grams; the longer finds a long match among many short ones
_GENERATION = 50_000  # tokens; two generations are remembered


class SuffixDrafter(LookupDrafter):
    """Follows the commonest continuation of the longest matches, in its own sequence and in earlier answers."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._memory: deque[Index] = model.lasting.setdefault(SuffixDrafter, deque([Index(*_SIZES)], maxlen=2))
        self._answer: list[int] = []  # after the prompt's end, which led to it
        self._seen = 0

    def observe(self, context: Context) -> None:
        if context.prefilling:
            self._answer, self._seen = context.tokens[-LONGEST - 1 : -1], len(context.tokens) - 1
            return
        if self._memory[0].tokens >= _GENERATION:
            self._memory.appendleft(Index(*_SIZES))
        known = len(self._answer)
        self._answer += context.tokens[self._seen :]
        self._seen = len(context.tokens)
        self._memory[0].add(self._answer, known)

    def matches(self, context: Context, path: Path = ()) -> list[Match]:
        end = [*context.tokens[-LONGEST:], *path]
        earlier = (match for index in self._memory for match in index.matches(end) if match.text is not self._answer)
        return [*super().matches(context, path), *earlier]

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        if context.tree_nodes:
            return super().propose(context, count)
        return grow_chain(count, lambda paths: self.branch(context, paths))
