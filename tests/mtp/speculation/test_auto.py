"""Automatic depth on simulated machines."""

import math
import random

import pytest

import mtp
from mtp.speculation.policies import Auto, AutoByBatch
from mtp_experiments.analysis.replay import play

pytestmark = pytest.mark.slow


class Simulated:
    """A made-up machine, whose speed wanders and whose timer is noisy. Nothing here is really timed."""

    def __init__(self, per_row, per_draft, verifying=None, busy_rounds=0):
        self.verifying = verifying or [1 + per_row * depth for depth in range(8)]
        self.per_draft, self.busy_rounds = per_draft, busy_rounds

    def speedup(self, policy, agreements, seed=0):
        chance, observe, steps, level = random.Random(seed), policy.observe, [], 0
        chains = [
            ([0 if chance.random() < p else 1 for _ in range(7)], [chance.random() for _ in range(7)], [])
            for p in agreements
        ]

        def timed(finished):
            nonlocal level
            level = 0.98 * level + chance.gauss(0, 0.04)
            drafting, verifying = self.per_draft * len(finished.confidences), self.verifying[len(finished.drafts)]
            steps.append(drafting + verifying)
            speed = 0.02 * math.exp(level + chance.gauss(0, 0.08))
            speed *= 1.3 * math.exp(chance.expovariate(4)) if len(steps) < self.busy_rounds else 1
            observe(mtp.Round(**vars(finished) | {"seconds": steps[-1] * speed, "draft_s": drafting * speed}))

        policy.observe = timed
        return sum(len(finished.tokens) for finished in play(([0] * (len(chains) + 1), chains), policy)) / sum(steps)


@pytest.mark.parametrize(
    "machine", [Simulated(0.5, 0.07), Simulated(0.1, 0.05), Simulated(0.15, 0.25)], ids=["moe", "gpu", "small"]
)
@pytest.mark.parametrize("agreement", [0, 0.6, 0.82, 0.93])
def test_in_simulation_auto_is_near_the_best_fixed_depth(machine, agreement):
    text = [agreement] * 4000
    best = max(machine.speedup(mtp.DepthPolicy(depth), text) for depth in range(8))
    assert machine.speedup(Auto(7), text) >= 0.96 * best


def test_in_simulation_auto_starts_again_when_drafts_become_good():
    machine, text = Simulated(0.2, 0.05), [0] * 1000 + [0.9] * 2000
    ideal = 3000 / (1000 + 2000 / machine.speedup(mtp.DepthPolicy(4), text[1000:]))
    assert machine.speedup(Auto(7), text) >= 0.92 * ideal


@pytest.mark.parametrize("seed", range(8))
def test_in_simulation_auto_recovers_from_costs_learnt_on_a_busy_machine(seed):
    """Rows are verified in tiles of three here, so two drafts beat one and three by a tenth."""
    machine, text = Simulated(None, 0.2, [1, 1.42, 1.6, 2.1, 2.6, 2.95, 3.4, 3.65], 6 + 3 * seed), [0.85] * 1500
    best = machine.speedup(mtp.DepthPolicy(2), text, seed)
    assert machine.speedup(Auto(7), text, seed) >= 0.95 * best


@pytest.mark.parametrize("trees", [False, True])
@pytest.mark.parametrize(("per_row", "least"), [(1, 0.93), (0.03, 1.8)])
def test_in_simulation_auto_drafts_in_a_batch_only_if_that_pays(per_row, least, trees):
    """Four rows cost what one does on this machine, so a sequence alone has taught it to draft."""
    policy, chance = AutoByBatch(7).for_trees() if trees else AutoByBatch(7), random.Random(0)

    def sequence():
        confidences = []
        while (wanted := min(7, policy.depth(confidences))) > len(confidences):
            confidences.append(0.75 ** (1 + trees * len(confidences)))
        accepted = next((i for i in range(wanted) if chance.random() > 0.75), wanted)
        drafts = (0,) * accepted + (1,) * (wanted - accepted)
        return drafts, (0,) * (accepted + 1), (0,) * (len(confidences) - wanted), tuple(confidences)

    def speed(size, count):
        tokens = steps = 0
        for _ in range(count):
            batch = [sequence() for _ in range(size)]
            drafting = [0.02 * len(each[3]) for each in batch]
            seconds = 1 + per_row * max(0, sum(len(each[0]) + 1 for each in batch) - 4) / 4 + sum(drafting)
            tokens, steps = tokens + sum(len(each[1]) for each in batch), steps + seconds
            seconds *= math.exp(chance.gauss(0, 0.05))
            for (drafts, emitted, *rest), own in zip(batch, drafting, strict=True):
                policy.observe(mtp.Round(drafts, emitted, seconds, *rest, draft_s=own, batch_size=size))
        return tokens / steps / size

    assert speed(1, 100) > 2 and speed(4, 400) > least


def test_in_simulation_auto_soon_finds_the_confident_drafts_of_a_head_that_only_breaks_even():
    """Its drafts are right about as often as it says, which is 0.38 of the time, and a round with one costs 1.42."""

    def speed(seed):
        policy, chance, tokens, steps = Auto(1), random.Random(seed), 0, 0
        for _ in range(200):
            confidences = (chance.betavariate(1, 1.5),) if policy.depth([]) else ()
            kept = min(1, policy.depth(confidences)) if confidences else 0
            emitted = (1, 0)[: 1 + kept] if chance.random() < 0.95 * sum(confidences) else (0,)
            drafting, noise = 0.06 * len(confidences), math.exp(chance.gauss(0, 0.15))
            cost, dropped = 1 + 0.36 * kept + drafting, (1,) * (len(confidences) - kept)
            policy.observe(
                mtp.Round((1,) * kept, emitted, cost * noise, dropped, confidences, draft_s=drafting * noise)
            )
            tokens, steps = tokens + len(emitted), steps + cost
        return tokens / steps

    assert sum(map(speed, range(60))) / 60 > 1.02
