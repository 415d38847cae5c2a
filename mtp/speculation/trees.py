"""Grows the tree of the drafts whose paths are the most confident."""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..predictors import Path
from .contracts import Context, Draft

Branch = Callable[[Sequence[Path]], Iterable[Iterable[Draft]]]


@dataclass(eq=False)
class _Node:
    path: Path
    chance: float  # the product of the confidences along its path
    draft: Draft
    parent: "_Node | None"
    is_open: bool  # it may have children, and they have not been asked for
    index: int = -1  # among the drafts, once it is one


def grow_tree(context: Context, count: int, branch: Branch) -> Iterator[Draft]:
    """Yields the best `count` drafts, best first, so that any first few of them are a tree too.

    Args:
        branch: From some paths of tokens, to the drafts that could follow each, most confident first. It is called
            about once for each level, with the likeliest path first, and its drafts are drawn only as far as needed.
    """
    last, waiting = _Node((), 1.0, Draft(-1), None, True), list[_Node]()
    for index in range(count):
        room = count - index
        if last.is_open:  # the next draft may be its child; the others that could be parents share the call
            parents = [last, *(node for node in waiting[: room - 1] if node.is_open)]
            for parent, drafts in zip(parents, branch([node.path for node in parents]), strict=True):
                parent.is_open = False
                for draft in drafts:
                    path, chance = (*parent.path, draft.token), parent.chance * draft.confidence
                    if len(waiting) == room and chance <= waiting[-1].chance:
                        break
                    is_open = len(path) < context.depth and chance >= context.least_extended
                    insort(waiting, _Node(path, chance, draft, parent, is_open), key=lambda node: -node.chance)
                    del waiting[room:]
        if not waiting:
            return
        last = waiting.pop(0)
        assert last.parent
        last.index = index
        yield Draft(*last.draft, parent=last.parent.index)


def grow_chain(count: int, branch: Callable[[Sequence[Path]], Sequence[Iterable[Draft]]]) -> Iterator[Draft]:
    """The chain of each step's most confident draft."""
    path: Path = ()
    while len(path) < count and (draft := next(iter(branch([path])[0]), None)):
        path += (draft.token,)
        yield draft
