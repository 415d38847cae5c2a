"""Prompt lookup."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...model import Model
from ..contracts import Context, Draft, Drafter


class LookupDrafter(Drafter):
    """Finds the longest earlier match of the text's end, and copies what followed it."""

    reuses_prefixes = True
    shortest = 2  # tokens that must match
    _TRIED, _LONGEST = 16, 32  # recent places, and tokens of each, that are compared

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the places that follow each n-gram
        self._indexed = self.shortest

    def _match(self, tokens: Sequence[int]) -> tuple[int, int]:
        """The best match's length, and the place after it. Of equal matches, the latest."""
        for place in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[place - self.shortest : place])].append(place)
        self._indexed = max(self._indexed, len(tokens))
        best = (0, 0)
        for place in self._after.get(tuple(tokens[-self.shortest :]), [])[-self._TRIED :]:
            length = self.shortest
            while length < min(place, self._LONGEST) and tokens[place - length - 1] == tokens[-length - 1]:
                length += 1
            best = max(best, (length, place))
        return best

    def propose(self, context: Context, count: int) -> Iterator[Draft]:
        tokens = context.tokens
        length, place = self._match(tokens)
        for i in range(count if length else 0):
            # A copy that reaches the end goes on with its own output. Longer matches are likelier to continue.
            yield Draft(tokens[place + i % (len(tokens) - place)], (length + i) / (length + i + 2.5))
