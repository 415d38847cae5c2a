"""The share of a round that sampling takes.

    python scripts/sampling_cost.py MODEL

It replays one round's work on the model's own logits (three rows of the target's, two drafts), between real rounds.
"""

import statistics
import sys
import time

import numpy as np

import mtp
from mtp.engine.generation import Generation
from mtp.speculation.sampling import Sampler, Sampling, SharedNoise, all_ids

SETTINGS = [Sampling(0.8), Sampling(1, top_p=0.95), Sampling(1, top_k=20, top_p=0.95, presence_penalty=1.5)]


def main(name: str) -> None:
    model = mtp.load(name, backend="cpu")
    logits = model.logits([1, 2, 3])
    vocabulary = logits.shape[1]
    listed = all_ids(vocabulary)[::64] if vocabulary >= 2**14 else all_ids(vocabulary)  # a cheap draft's shortlist
    samplers = [Sampler(settings, SharedNoise(0), vocabulary) for settings in SETTINGS]
    generation, spent = Generation(model, [1], block_size=3, max_tokens=48, ignore_eos=True), []
    for token in generation.tokens():
        times = []
        for sampler in samplers:
            sampler.advance([token] * 3)  # no position's noise is reused
            began = time.perf_counter()
            for row in range(2):
                scores = sampler.penalized(logits[row, listed], [token] * row, listed)
                sampler.random.draw(sampler.settings.distribution(listed, scores), row)
            for row in range(3):
                sampler.random.draw(sampler.distribution(logits[row], [token] * row), row)
            times.append(time.perf_counter() - began)
        spent.append(times)
    round_s = statistics.median(finished.seconds for finished in generation.rounds)
    for settings, seconds in zip(SETTINGS, np.median(spent, axis=0), strict=True):
        print(
            f"{settings}: {1e3 * seconds:.1f} ms, {seconds / round_s:.1%} of a greedy round of {1e3 * round_s:.0f} ms"
        )


if __name__ == "__main__":
    main(sys.argv[1])
