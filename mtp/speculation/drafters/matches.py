"""Finds where the end of a text occurred before, and what followed it there."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..contracts import Draft

LONGEST = 32  # tokens of a match that are compared
_TRIED = 16  # recent places of each n-gram


class Match(NamedTuple):
    length: int
    place: int  # of the token that followed it
    text: Sequence[int]


def confidence_of(length: int) -> float:
    """That a match of so many tokens goes on. Longer ones are likelier to."""
    return length / (length + 2.5)


class Index:
    """The places in some texts that follow each n-gram of a few sizes. The texts may grow."""

    def __init__(self, *sizes: int) -> None:
        self.tokens = 0
        self._sizes = sorted(sizes, reverse=True)
        self._after: dict[tuple[int, ...], list[tuple[Sequence[int], int]]] = defaultdict(list)

    def add(self, text: Sequence[int], start: int) -> None:
        """Takes in the text's places from `start` on."""
        self.tokens += len(text) - start
        for size in self._sizes:
            for place in range(max(start, size), len(text)):
                self._after[tuple(text[place - size : place])].append((text, place))

    def matches(self, end: Sequence[int]) -> list[Match]:
        """Those of the longest n-gram that has any, latest first."""
        for size in self._sizes:
            found = []
            for text, place in reversed(self._after.get(tuple(end[-size:]), [])[-_TRIED:] if len(end) >= size else []):
                length, most = size, min(place, len(end), LONGEST)
                while length < most and text[place - length - 1] == end[-length - 1]:
                    length += 1
                found.append(Match(length, place, text))
            if found:
                return found
        return []


def continuations(matches: Iterable[Match]) -> list[Draft]:
    """The tokens that followed, most confident first. The longest match's confidence is shared out among them."""
    weights, longest = defaultdict[int, float](float), 0
    for age, (length, place, text) in enumerate(matches):
        weights[text[place]] += length**3 * 0.9**age
        longest = max(longest, length)
    total = sum(weights.values())
    drafts = [Draft(token, confidence_of(longest) * weight / total) for token, weight in weights.items()]
    return sorted(drafts, key=lambda draft: -draft.confidence)
