"""Paths through a round's drafts. A draft's parent is the index of an earlier one, or -1 for the last token."""

from collections.abc import Callable, Sequence


def chain(count: int) -> range:
    """The parents of drafts that follow each other."""
    return range(-1, count - 1)


def longest_path(parents: Sequence[int], passes: Callable[[int, int], bool]) -> tuple[int, ...]:
    """The first of the longest lineages whose drafts all pass. `passes` gets an index, and the parent's depth."""
    reached: dict[int, tuple[int, ...]] = {-1: ()}
    for index, parent in enumerate(parents):
        if parent in reached and passes(index, len(reached[parent])):
            reached[index] = (*reached[parent], index)
    return max(reached.values(), key=len)


def path_to(tokens: Sequence[int], drafts: Sequence[int], parents: Sequence[int]) -> tuple[int, ...]:
    """The indices of the drafts that spell the longest start of those tokens."""
    return longest_path(parents, lambda index, depth: depth < len(tokens) and drafts[index] == tokens[depth])
