"""Drafts that a grammar rules out leave the target's distribution as it is."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import mtp
from mtp.engine.generation import Generation
from mtp.speculation.constraints import Constraints

PROMPT, FIRST, PERMITTED = [5, 6], 7, [300, 301, 302]


class TwoSteps:
    """Permits FIRST, and then PERMITTED."""

    length = 0

    def permitted(self, after):
        return np.isin(np.arange(2048), PERMITTED if self.length + len(after) else [FIRST])

    def advance(self, tokens):
        self.length += len(tokens)


class Heedless(mtp.Drafter):
    """Draws from a distribution of its own, half of which is ruled out."""

    def propose(self, context, count):
        own = mtp.Distribution(np.array([9, 300]), np.array([0.5, 0.5]))
        return [mtp.Draft(int(self.chance.choice(own.ids)), 0.5, own)]


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_a_drafter_that_ignores_the_grammar_biases_nothing(verifier):
    model, counts = mtp.load(backend="cpu", threads=1), Counter()
    Heedless.chance = np.random.default_rng(0)
    logits = model.logits([*PROMPT, FIRST])[-1, PERMITTED]
    wanted = softmax([0.5, 0, 0])  # dropping the ruled-out drafts would give the first about 0.68, not 0.45
    bias = dict(zip(PERMITTED, np.log(wanted) - logits, strict=True))
    for seed in range(100):
        options = {"drafter": Heedless, "verifier": verifier, "temperature": 1, "seed": seed, "max_tokens": 3}
        generation = Generation(model, PROMPT, **options)
        generation.constrain(Constraints(2048, bias=bias, grammar=TwoSteps()))
        counts[generation.run().token_ids[1]] += 1
    assert chisquare([counts[token] for token in PERMITTED], 100 * wanted).pvalue > 0.01
