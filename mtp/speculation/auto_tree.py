"""The policy `auto`, for trees."""

import math
from collections.abc import Sequence

from .contracts import DepthPolicy, Round
from .round_costs import RoundCosts, Yardstick

_BINS = 10  # of path confidence, each half the one before
_FALL = 0.85  # of a draft's chance, from one to the next


class AutoTree(DepthPolicy):
    """Takes a tree's drafts, best first, while the tokens that they should add outweigh the time of their rows.

    A draft adds a token exactly when its path is accepted, so it learns how often that happens at each confidence.
    When drafting loses it rests, for longer each time.
    """

    reads_confidence = True
    outlasts_sequence = True
    _LONGEST_PAUSE, _TRIAL = 64, 8  # rounds

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._costs, self._yardstick = RoundCosts(most, slope=0.08), Yardstick()
        self._promised, self._accepted = [0.0] * _BINS, [0.0] * _BINS
        self._tokens, self._steps = 9.0, 6.0  # fading totals of the rounds with drafts, whose ratio is the speed-up
        self._resting = self._tried = 0
        self._pause = 8

    @property
    def rests_next_round(self) -> bool:
        return max(self._resting, self._yardstick.left) > 1

    @property
    def _price(self) -> float:
        """Tokens forgone by spending a plain step's time."""
        return max(1.0, self._tokens / self._steps)

    @staticmethod
    def _bin(confidence: float) -> int:
        return min(int(-math.log2(max(confidence, 2.0**-_BINS))), _BINS - 1)

    def _chance(self, confidence: float) -> float:
        at = self._bin(confidence)
        return min(1.0, confidence * (self._accepted[at] + 2) / (self._promised[at] + 2))

    def _pays(self, count: int, chance: float) -> bool:
        """Whether draft number `count` pays for its row, alone or with those after it, which may share its tile."""
        verify, price, tokens = self._costs.verify, self._price, 0.0
        for last in range(count, min(count + 8, self.most + 1)):
            tokens, chance = tokens + chance, chance * _FALL
            if tokens > price * (verify[last] - verify[count - 1]):
                return True
        return False

    def depth(self, confidences: Sequence[float]) -> int:
        if not (made := len(confidences)):
            return int(not (self._yardstick.left or self._resting))
        return made + 1 if made == 1 or self._pays(made, self._chance(confidences[-1])) else made - 1

    def observe(self, finished: Round) -> None:
        costs, count = self._costs, len(finished.drafts)
        self._yardstick.observe(finished)
        # A shared round's time is mostly the other sequences'. Of a pause, the last steady round is enough.
        if finished.batch_size == 1 and self._resting < 2 + self._yardstick.overlaps:
            costs.learn(finished, after_pause=not self._tried)
        self._resting = max(0, self._resting - 1)
        if not count:
            return
        path = set(finished.path)
        self._promised, self._accepted = ([0.995 * n for n in sums] for sums in (self._promised, self._accepted))
        for index, confidence in enumerate(finished.confidences[:count]):
            self._promised[self._bin(confidence)] += confidence
            self._accepted[self._bin(confidence)] += index in path
        self._tokens = 0.98 * self._tokens + len(finished.tokens)
        self._steps = 0.98 * self._steps + costs.verify[count] + len(finished.confidences) * costs.draft
        # A draft's children are worth about as much as it is, and cost a prediction and a row or two.
        row = (costs.verify[min(self.most, count + 4)] - 1) / min(self.most, count + 4)
        self.least_extended = min(0.9, 2 * self._price * (row + costs.draft))
        self._tried += 1
        if self._tokens > self._steps:
            self._pause = 8
        elif self._tried >= self._TRIAL:
            self._resting, self._tried, self._pause = self._pause, 0, min(2 * self._pause, self._LONGEST_PAUSE)
