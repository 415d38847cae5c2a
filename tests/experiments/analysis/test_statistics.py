import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mtp.speculation.acceptance import Acceptance
from mtp_experiments import summarize
from mtp_experiments.analysis.rounds import Rounds
from mtp_experiments.analysis.statistics import paired_ratio, share_band


@pytest.mark.parametrize(("prompts", "over"), [(5, "prompts"), (1, "repeats")])
def test_the_interval_is_scipys_t_interval_on_paired_log_ratios(prompts, over):
    rng = np.random.default_rng(0)
    plain, ratios = rng.uniform(5, 50, (prompts, 3)), rng.lognormal(0.3, 0.2, (prompts, 3))
    constant = {
        "model": "m",
        "dtype": "bfloat16",
        "round_drafts": [],
        "round_accepted": [],
        "all_4grams": 0,
        "synthetic": False,
        "repeated_4grams": 0,
    }
    trials = pd.DataFrame(
        constant
        | {
            "prompt_index": p,
            "repeat": r,
            "block_size": block,
            "decode_tok_s": s,
            "decode_s": 1 / s,
            "token_ids": [1, block * r],
        }
        for block, speeds in ((1, plain), (3, plain * ratios))
        for (p, r), s in np.ndenumerate(speeds)
    )
    arm = summarize(trials.sample(frac=1, random_state=0)).iloc[1]
    logs = np.log(ratios).mean(1) if over == "prompts" else np.log(ratios[0])
    assert arm.speedup_ci == pytest.approx(np.exp(stats.ttest_1samp(logs, 0).confidence_interval()))
    assert (arm.speedup, arm.speedup_ci_over, arm.identical) == (pytest.approx(np.exp(logs.mean())), over, 1 / 3)


@pytest.mark.parametrize("prompts", [5, 21])
def test_in_simulation_the_interval_covers_the_true_speedup(prompts):
    """Prompts differ in speed and in speed-up, and timing noise has a heavy tail. 93% to 97% is 4 sigma either way."""
    rng, repeats, runs, covered, naive = np.random.default_rng(prompts), 10, 2000, 0, 0
    index, repeat = np.divmod(np.arange(prompts * repeats), repeats)
    for _ in range(runs):
        speed, gain = rng.uniform(5, 50, prompts)[index], 1.4 * rng.lognormal(0, 0.15, prompts)[index]
        plain, fast = np.array([speed, speed * gain]) / (1 + rng.exponential(0.1, (2, len(index))))
        low, high = paired_ratio(fast, plain, index, repeat)[1]
        covered += low <= 1.4 <= high
        low, high = paired_ratio(fast, plain, np.arange(len(index)), repeat)[1]
        naive += low <= 1.4 <= high
    assert 0.93 <= covered / runs <= 0.97
    assert naive / runs < 0.8  # as if repeats were independent


def test_in_simulation_the_band_covers_the_true_share():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        tries = rng.integers(20, 60, (21, 1))
        low, high = share_band(rng.binomial(tries, rng.beta(7, 3, (21, 1))), tries)[1][0]
        covered += low <= 0.7 <= high
    assert 920 <= covered <= 975


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)).map(sorted)), min_size=1, max_size=5))
def test_pooled_rounds_follow_the_definitions(trials):
    rounds = [(drafted, accepted) for trial in trials for accepted, drafted in trial]
    pooled = Rounds.of(*([[pair[which] for pair in trial] for trial in trials] for which in (1, 0)), range(len(trials)))
    figures, expected = pooled.figures(4), Acceptance.count(rounds, 4)
    assert pooled.acceptance(4) == expected and figures["survival"] == expected.survival
    for place, share in enumerate(figures["conditional"]):
        judged = [accepted > place for drafted, accepted in rounds if drafted > place and accepted >= place]
        assert share == (sum(judged) / len(judged) if judged else None)
