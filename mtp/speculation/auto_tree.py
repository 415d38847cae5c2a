"""The policy `auto`, for trees."""

import math
import statistics
from collections.abc import Sequence

from .contracts import Round
from .round_costs import RoundCosts, TimedPolicy, Yardstick

_BINS = 10  # of path confidence, each half the one before
_FALL = 0.85  # of a draft's chance, from one to the next


class AutoTree(TimedPolicy):
    """Takes a tree's drafts, best first, while the tokens that they should add outweigh the time of their rows.

    A draft adds a token exactly when its path is accepted, so it learns how often that happens at each confidence.
    When drafting loses it rests, for longer each time.
    """

    _LONGEST_PAUSE, _TRIAL = 64, 8  # rounds

    def __init__(self, most: int, sequences: int = 1) -> None:
        super().__init__(most)
        self.costs, self._yardstick = RoundCosts(most, slope=min(0.6, 0.1 * sequences)), Yardstick()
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
        verify, price, tokens = self.costs.verify, self._price, 0.0
        for last in range(count, min(count + 8, self.most + 1)):
            tokens, chance = tokens + chance, chance * _FALL
            if tokens > price * (verify[last] - verify[count - 1] + self.surcharge):
                return True
        return False

    def depth(self, confidences: Sequence[float]) -> int:
        if not (made := len(confidences)):
            return int(not (self._yardstick.left or self._resting))
        return made + 1 if self._pays(made, self._chance(confidences[-1])) else made - 1

    def _count(self, finished: Round) -> None:
        path = set(finished.path)
        self._promised, self._accepted = ([0.995 * n for n in sums] for sums in (self._promised, self._accepted))
        if not finished.drafts and finished.dropped[:1] == finished.tokens:  # a dropped first draft is checked for free
            path = {0}
        for index, confidence in enumerate(finished.confidences[: len(finished.drafts) or 1]):
            self._promised[self._bin(confidence)] += confidence
            self._accepted[self._bin(confidence)] += index in path

    def learn(self, rounds: Sequence[Round]) -> None:
        costs, count = self.costs, math.ceil(statistics.fmean(len(finished.drafts) for finished in rounds))
        self._yardstick.observe(rounds[0])
        if self._resting < 2 + self._yardstick.overlaps:  # of a pause, the last steady round is enough
            costs.learn(rounds, after_pause=not self._tried)
        self._resting = max(0, self._resting - 1)
        if not any(finished.confidences for finished in rounds):
            return
        for finished in rounds:
            self._count(finished)
        self._tokens = 0.98 * self._tokens + statistics.fmean(len(finished.tokens) for finished in rounds)
        self._steps = 0.98 * self._steps + statistics.fmean(map(costs.steps, rounds))
        # A draft's children are worth about as much as it is, and cost a prediction and a row or two.
        row = (costs.verify[min(self.most, count + 4)] - 1) / min(self.most, count + 4)
        self.least_extended = min(0.9, 2 * self._price * (row + costs.draft))
        self._tried += 1
        if self._tokens > self._steps:
            self._pause = 8
        elif self._tried >= self._TRIAL:
            self._resting, self._tried, self._pause = self._pause, 0, min(2 * self._pause, self._LONGEST_PAUSE)
