"""The untimed passes beside a trial: every position's draft chain, and the cost of each block size."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from mtp import Context, DepthPolicy, Draft, Drafter, Model, Round
from mtp.engine.generation import Generation

Start = Callable[..., Generation]  # the trial's generation, with some options changed
_CALIBRATION_TOKENS, _PLAIN_RUN = 128, 3


class _ReadingConfidence(DepthPolicy):
    reads_confidence = True


class _Recorder(Drafter):
    """Notes another drafter's whole chain and proposes none of it, so that every position begins a round."""

    def __init__(self, model: Model, drafter: Drafter) -> None:
        super().__init__(model)
        self._drafter, self.layers = drafter, drafter.layers
        self.chains: dict[int, list[Draft]] = {}  # by the length of the sequence

    def observe(self, context: Context) -> None:
        self._drafter.observe(context)

    def propose(self, context: Context, count: int) -> Iterable[Draft]:
        proposed = itertools.islice(self._drafter.propose(context, count), count)
        drafts = (draft if isinstance(draft, Draft) else Draft(draft) for draft in proposed)
        self.chains[len(context.tokens)] = [Draft(int(draft.token), float(draft.confidence)) for draft in drafts]
        return ()


def trace(model: Model, start: Start, depth: int) -> dict[str, Any]:
    """Records the draft chain that follows each token of the answer."""
    generation = start(block_size=depth + 1, policy=_ReadingConfidence, min_confidence=0)
    assert generation.drafter
    generation.drafter = recorder = _Recorder(model, generation.drafter)
    result = generation.run()
    chains = [recorder.chains.get(len(result.prompt_ids) + at, []) for at in range(1, len(result.token_ids))]
    return {
        "trace_depth": depth,
        "trace_tokens": result.token_ids,
        "trace_drafts": [[draft.token for draft in chain] for chain in chains],
        "trace_confidences": [[draft.confidence for draft in chain] for chain in chains],
    }


class _EveryDepth(DepthPolicy):
    """Tries every depth in turn, shuffled, so that drift in the machine's speed hits them alike.

    Plain steps come in runs: every prediction rests on their time, and a run's first pays for the block before it.
    """

    def __init__(self, most: int, seed: int) -> None:
        super().__init__(most)
        chance = random.Random(seed)
        order = (depth for _ in itertools.count() for depth in chance.sample(range(most + 1), most + 1))
        self._depths = (depth for depth in order for _ in range(1 if depth else _PLAIN_RUN))
        self._depth = next(self._depths)

    def depth(self, confidences: Sequence[float]) -> int:
        return self._depth

    def observe(self, finished: Round) -> None:
        self._depth = next(self._depths)


def calibration(model: Model, start: Start, depth: int, max_tokens: int, seed: int) -> dict[str, Any]:
    """Times rounds of every block size, waiting after each phase."""
    options = {"max_tokens": min(max_tokens, _CALIBRATION_TOKENS), "ignore_eos": True, "min_confidence": 0}
    generation = start(block_size=depth + 1, policy=lambda most: _EveryDepth(most, seed), **options)
    generation.synchronised = True
    generation.run()
    pairs, layers = itertools.pairwise([None, *generation.rounds]), model.checkpoint.config.expert_layers or 1
    rounds = [this for before, this in pairs if this and (this.drafts or not (before and before.drafts))]
    if model.ops.lazy:  # its plain decoding overlaps steps, which waiting would hide
        (plain := start(block_size=1, **options | {"max_tokens": min(max_tokens, 32)})).run()
        unphased = [replace(r, draft_s=0, verify_s=r.seconds, rollback_s=0) for r in plain.rounds]
        rounds = [finished for finished in rounds if finished.drafts] + unphased
    return {
        "cost_block": [len(finished.drafts) + 1 for finished in rounds],
        "cost_s": [finished.seconds for finished in rounds],
        **{f"cost_{phase}": [getattr(r, phase) for r in rounds] for phase in ("draft_s", "verify_s", "rollback_s")},
        "cost_wait_s": [finished.wait_s or 0 for finished in rounds],
        "cost_experts": [(finished.distinct_experts or 0) / layers for finished in rounds],
    }
