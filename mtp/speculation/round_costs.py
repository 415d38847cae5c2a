"""What rounds cost, as a policy learns it from their times."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

import numpy as np

from .contracts import DepthPolicy, Round


class TimedPolicy(DepthPolicy):
    """A policy that learns from the clock. It costs a depth as if all the sequences of a pass took it."""

    reads_confidence = True
    outlasts_sequence = True  # costs belong to the model and the machine
    costs: "RoundCosts"
    surcharge = 0.0  # the plain steps that the latest draft should cost beyond the usual for its depth
    surcharges: Sequence[float] = (0.0,)  # a sample of those of first drafts

    def learn(self, rounds: Sequence[Round]) -> None:
        """Takes in the rounds that shared one pass."""
        raise NotImplementedError

    def observe(self, finished: Round) -> None:
        self.learn([finished])


class Yardstick:
    """When a policy must decode plainly, to time a plain step as it really runs.

    Where passes overlap, that takes three rounds, as only the middle one is steady.
    """

    _EVERY, _OVERLAPPED = 64, 3  # rounds

    def __init__(self) -> None:
        self.overlaps = False
        self.left = 0  # plain rounds, counting the one that is next to be observed
        self._rounds = 0

    def observe(self, finished: Round) -> None:
        self._rounds += 1
        if not (finished.steady or self.overlaps):
            self.overlaps, self.left = True, self._OVERLAPPED
        elif self._rounds in (1, 4) or self._rounds % self._EVERY == self._EVERY - 1:
            self.left = self._OVERLAPPED if self.overlaps else 1
        else:
            self.left = max(0, self.left - 1)


class RoundCosts:
    """What verifying k drafts costs, in plain steps, on a machine whose speed drifts.

    A Kalman filter over log times. Entry 0 of its state is a plain step's, and wanders; entry k is
    what k drafts add to that, and barely moves.
    """

    _NOISE = 0.08**2

    def __init__(self, most: int, slope: float) -> None:
        depths = np.arange(most + 1)
        self._state = np.log1p(slope * depths)
        # Unsure of the slope, so one depth's times inform the others; and of each depth, as kernels work in tiles.
        self._variance = 0.4 * np.outer(self._state, self._state) + 0.003 * np.minimum.outer(depths, depths)
        self._variance += np.diag([1e4] + [0.1**2] * most)
        self._drift = np.diag([0.05**2] + [0.005**2] * most)
        self._drafts: deque[float] = deque([0.05], maxlen=9)
        self._refresh()

    def _refresh(self) -> None:
        hopeful = self._state - 0.4 * np.sqrt(np.diag(self._variance))  # so that untried depths get tried
        hopeful[0] = 0
        self.verify: list[float] = np.exp(np.maximum.accumulate(hopeful)).tolist()
        self.draft = statistics.median(self._drafts)

    def steps(self, finished: Round) -> float:
        """What a round like that costs."""
        return self.verify[len(finished.drafts)] + len(finished.confidences) * self.draft

    def learn(self, rounds: Sequence[Round], after_pause: bool) -> None:
        """Takes in a pass's times. After a pause the drafter has rows to catch up on, so its time is only a bound."""
        if not rounds[0].steady:
            return
        drafting = sum(finished.draft_s or 0 for finished in rounds)
        self._variance += self._drift
        weights = np.bincount([len(finished.drafts) for finished in rounds], minlength=len(self._state)) / len(rounds)
        weights[0] = 1
        surprise = math.log(max(rounds[0].seconds - drafting, 1e-9)) - weights @ self._state
        shared = weights @ self._variance
        spread = weights @ shared + self._NOISE
        if (excess := (surprise / 1.5) ** 2 - spread) > 0:  # a stall or a change of speed, more likely than a cost
            self._variance[0, 0] += excess / 2
            shared[0] += excess / 2
            spread += excess
        self._state += shared * (surprise / spread)
        self._variance -= np.outer(shared, shared / spread)
        if made := statistics.fmean(len(finished.confidences) for finished in rounds):
            draft = drafting / made / math.exp(self._state[0])
            if not after_pause or draft < self.draft or len(self._drafts) < 3:
                self._drafts.append(draft)
        self._refresh()
