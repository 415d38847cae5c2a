"""Depth policies beyond a fixed depth: a confidence cut-off, and one that weighs measured costs."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial

from .auto_tree import AutoTree
from .contracts import DepthPolicy, ExpertView, Round
from .round_costs import RoundCosts, TimedPolicy, Yardstick

AUTO_BLOCK_SIZE = 8  # the largest block that `auto` tries
_BINS = 8
_MIDDLES = [(number + 0.5) / _BINS for number in range(_BINS)]  # of their confidences


class BatchAware(DepthPolicy):
    """A built-in policy that the engine tells of each round's batch."""

    def expect(self, sequences: int) -> None:
        """Called before a round's first `depth`, with the number that share its pass."""
        raise NotImplementedError


class Cutoff(BatchAware):
    """Another policy, but it ends at the first draft whose confidence is too low, and drops that one."""

    reads_confidence = True

    def __init__(self, policy: DepthPolicy, least: float) -> None:
        super().__init__(policy.most)
        self._policy = policy
        self._least = least
        self.reads_routing = policy.reads_routing
        self.least_extended = max(least, policy.least_extended)

    def expect(self, sequences: int) -> None:
        if isinstance(self._policy, BatchAware):
            self._policy.expect(sequences)

    def see(self, experts: ExpertView) -> None:
        self._policy.see(experts)

    def depth(self, confidences: Sequence[float]) -> int:
        wanted = self._policy.depth(confidences)
        return min(wanted, len(confidences) - 1) if confidences and confidences[-1] < self._least else wanted

    def observe(self, finished: Round) -> None:
        self._policy.observe(finished)
        self.least_extended = max(self._least, self._policy.least_extended)

    @property
    def rests_next_round(self) -> bool:
        return self._policy.rests_next_round


class _Odds:
    """How often a draft of each confidence is right, if those before it were. Old evidence fades."""

    def __init__(self) -> None:
        self._tried, self._right = [0.0] * _BINS, [0.0] * _BINS
        self._refresh()

    def _refresh(self) -> None:
        total = sum(self._tried)
        self.mean = (sum(self._right) + 1.4) / (total + 2)
        self.shares = [(n + 1 / _BINS) / (total + 1) for n in self._tried]
        # Until a bin has evidence, its odds stand to the mean's as its confidence's do to the usual confidence's.
        # With the mean in every bin, a few unlucky drafts would stop the drafting that tells the bins apart.
        usual = sum(share * middle for share, middle in zip(self.shares, _MIDDLES, strict=True))
        against = (1 - self.mean) / self.mean * usual / (1 - usual)
        priors = (middle / (middle + (1 - middle) * against) for middle in _MIDDLES)
        self.chances = [(r + 3 * prior) / (n + 3) for r, n, prior in zip(self._right, self._tried, priors, strict=True)]

    @staticmethod
    def bin(confidence: float) -> int:
        return min(int(confidence * _BINS), _BINS - 1)

    def learn(self, finished: Round, memory: float) -> None:
        """Counts a round's drafts. A dropped one is checked for free, against the target's own token."""
        for confidence, draft, token in zip(
            finished.confidences, finished.drafts + finished.dropped, finished.tokens, strict=False
        ):
            self._tried, self._right = ([memory * n for n in counts] for counts in (self._tried, self._right))
            self._tried[self.bin(confidence)] += 1
            self._right[self.bin(confidence)] += draft == token
        self._refresh()


class _Detours:
    """Leaves a depth that has become a habit for one round, so that a wrong cost of its neighbours is put right."""

    _HABIT, _LONGEST_GAP = 3, 32  # rounds

    def __init__(self, most: int) -> None:
        self._used_at = dict.fromkeys(range(1, most + 1), -self._LONGEST_GAP)
        self._recent: deque[int] = deque(maxlen=self._HABIT)

    def after(self, depth: int, rounds: int) -> int:
        """The next round's depth, or 0 to leave it free."""
        self._recent.append(depth)
        if not depth:
            return 0
        self._used_at[depth] = rounds
        if self._recent.count(depth) < self._HABIT:
            return 0
        due = rounds - min(self._LONGEST_GAP, 4 + rounds // 6)
        return next((near for near in (depth + 1, depth - 1) if self._used_at.get(near, rounds) <= due), 0)


class Auto(TimedPolicy):
    """Takes a draft when the tokens that it should add outweigh the time that it takes, at the current speed.

    When drafting loses it stops, and makes one draft now and then, at growing intervals, to see if that has changed.
    It can serve one sequence after another, and keeps what it has learnt.
    """

    _LONGEST_PAUSE = 32  # rounds
    _PROBING = 0.015  # the share of the time that probes may lose
    _TOLERANCE = 0.04  # tokens that a round may seem to lose; near break-even, only drafting shows which way it is

    def __init__(self, most: int, sequences: int = 1) -> None:
        super().__init__(most)
        self.costs, self._yardstick = RoundCosts(most, slope=min(0.6, 0.3 * sequences)), Yardstick()
        self._odds, self._detours = _Odds(), _Detours(most)
        self._tokens = self._steps = 8.0  # fading totals, whose ratio is the speed-up
        self._rounds = self._idle = self._detour = 0
        self._pause = 2
        self._worthwhile = True

    @property
    def _pausing(self) -> bool:
        return not self._worthwhile and self._idle + 1 < self._pause

    @property
    def rests_next_round(self) -> bool:
        return self._pausing or self._yardstick.left > 1

    @property
    def _price(self) -> float:
        """Tokens forgone by spending a plain step's time."""
        return max(1.0, self._tokens / self._steps)

    def _gain(self, depth: int, survival: float) -> float:
        """The gain of verifying draft number `depth`, already made, and as many average ones after it as pay."""
        verify, price = self.costs.verify, self._price
        best = gain = survival - price * (verify[depth] - verify[depth - 1])
        for deeper in range(depth + 1, self.most + 1):
            survival *= self._odds.mean
            gain += survival - price * (verify[deeper] - verify[deeper - 1] + self.costs.draft)
            if gain < best - 0.5:
                break
            best = max(best, gain)
        return best

    def _gain_of_drafting(self, depth: int, survival: float, surcharges: Sequence[float] = (0.0,)) -> float:
        """The gain of making draft number `depth`, which can be dropped once its confidence and price are known."""
        odds = zip(self._odds.shares, self._odds.chances, strict=True)
        gains, price = [(s, self._gain(depth, survival * chance)) for s, chance in odds if s > 0.01], self._price
        kept = sum(share * max(0, gain - price * extra) for share, gain in gains for extra in surcharges)
        return kept / len(surcharges) - price * self.costs.draft

    def depth(self, confidences: Sequence[float]) -> int:
        if self._yardstick.left:
            return 0
        if self._detour:
            return self._detour
        made = len(confidences)
        if not made:
            return int(self._worthwhile or self._idle >= self._pause)
        survival = math.prod(self._odds.chances[self._odds.bin(confidence)] for confidence in confidences)
        if self._gain(made, survival) <= self._price * self.surcharge:
            return made - 1
        return made + (made < self.most and self._gain_of_drafting(made + 1, survival) > 0)

    def learn(self, rounds: Sequence[Round]) -> None:
        self._rounds += 1
        first, costs, paused = rounds[0], self.costs, self._idle
        self._yardstick.observe(first)
        drafting = [finished for finished in rounds if finished.confidences]
        self._idle = 0 if drafting else self._idle + 1
        self._detour = self._detours.after(len(first.drafts) if first.batch_size == 1 else 0, self._rounds)
        if self._idle > 1 + self._yardstick.overlaps and self._pausing:
            return  # it has had a steady round, and nothing is decided until the next probe
        costs.learn(rounds, paused > 0)
        self._tokens = 0.98 * self._tokens + statistics.fmean(len(finished.tokens) for finished in rounds)
        self._steps = 0.98 * self._steps + statistics.fmean(map(costs.steps, rounds))
        if drafting:
            for finished in drafting:
                self._odds.learn(finished, 0.995 ** (1 + paused))  # evidence fades in a pause too
            loss = -self._gain_of_drafting(1, 1, self.surcharges)
            self._worthwhile = loss < min(self._TOLERANCE, costs.draft / 2)
            was_right = all((each.drafts + each.dropped)[:1] == each.tokens[:1] for each in drafting)
            affordable = round(loss / self._PROBING)
            wanted = max(2, affordable) if was_right else max(2 * self._pause, affordable)
            self._pause = 2 if self._worthwhile else min(wanted, self._LONGEST_PAUSE)


class AutoByBatch(BatchAware):
    """The policy `auto`: one learner for each size of batch, since a row costs more beside others."""

    reads_confidence = outlasts_sequence = True

    def __init__(self, most: int, kind: Callable[[int, int], TimedPolicy] = Auto, /) -> None:
        super().__init__(most)
        self._learner_for = cache(partial(kind, most))
        self._learner, self._pass = self._learner_for(1), list[Round]()

    def for_trees(self) -> DepthPolicy:
        return type(self)(self.most, AutoTree)

    @property
    def rests_next_round(self) -> bool:
        return self._learner.rests_next_round

    def expect(self, sequences: int) -> None:
        if self._pass:
            self._learn()
        self._learner = self._learner_for(sequences)
        self.least_extended = self._learner.least_extended

    def depth(self, confidences: Sequence[float]) -> int:
        if self._pass:  # the next round has begun, so the rest of that batch had other policies
            self._learn()
        return self._learner.depth(confidences)

    def _learn(self) -> None:
        self._learner = self._learner_for(self._pass[0].batch_size)
        self._learner.learn(self._pass)
        self._pass, self.least_extended = [], self._learner.least_extended

    def observe(self, finished: Round) -> None:
        if self._pass and finished.seconds != self._pass[0].seconds:  # a pass that ran ahead asked for no depth
            self._learn()
        self._pass.append(finished)
        if len(self._pass) == finished.batch_size:
            self._learn()
