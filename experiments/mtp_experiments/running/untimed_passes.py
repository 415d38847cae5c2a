"""The untimed passes beside a trial: every position's drafts, and the cost of each number of them."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from mtp import Context, DepthPolicy, Draft, Drafter, Model, Round
from mtp.engine.generation import Generation, decode_round
from mtp.engine.proposals import Proposals
from mtp.speculation.contracts import parents_of

from . import hardware

Start = Callable[..., Generation]  # the trial's generation, with some options changed
_CALIBRATION_TOKENS, _PLAIN_RUN, _TREE_SIZES = 128, 3, 4


def run_beside(
    generation: Generation, companions: Sequence[Generation], after_chunk: Callable[[], None] = lambda: None
) -> list[float]:
    """Decodes it in a batch with its companions. Returns its policy's `least_extended` at each round.

    Streamed experts start out of their slots, or it would find those that another arm read for the same answer.
    """
    batch, bars = [generation, *companions], []
    if stream := generation.model.target.savings.stream:
        stream.clear()
    with generation.model.ops.running():
        for each in batch:
            for _ in each.prefill():
                after_chunk()
        with generation.profiled():
            while not generation.done:
                bars.append(generation.policy.least_extended)
                decode_round([each for each in batch if not each.done])
                for each in batch:
                    each.raise_failure()
    return bars


class ReadingConfidence(DepthPolicy):
    reads_confidence = True


class _Recorder(Drafter):
    """Notes all of another drafter's drafts and proposes none of them, so that every position begins a round."""

    def __init__(self, model: Model, drafter: Drafter) -> None:
        super().__init__(model)
        self._drafter, self.layers = drafter, drafter.layers
        self.blocks: dict[int, tuple[list[int], list[float], list[int]]] = {}  # by the length of the sequence

    def observe(self, context: Context) -> None:
        self._drafter.observe(context)

    def propose(self, context: Context, count: int) -> Iterable[Draft]:
        (made := Proposals(context, DepthPolicy(count), None, count)).collect(self._drafter)
        self.blocks[len(context.tokens)] = [d.token for d in made.kept], made.confidences, parents_of(made.kept)
        return ()


def trace(model: Model, start: Start, depth: int) -> dict[str, Any]:
    """Records the drafts that follow each token of the answer."""
    generation = start(block_size=depth + 1, policy=ReadingConfidence, min_confidence=0)
    assert generation.drafter
    generation.drafter = recorder = _Recorder(model, generation.drafter)
    result = generation.run()
    places = range(len(result.prompt_ids) + 1, len(result.prompt_ids) + len(result.token_ids))
    blocks = [recorder.blocks.get(place, ([], [], [])) for place in places]
    drafts, confidences, parents = ([block[part] for block in blocks] for part in range(3))
    branches = any(parent != index - 1 for block in blocks for index, parent in enumerate(block[2]))
    return {
        "trace_depth": depth,
        "trace_nodes": result.tree_nodes,
        "trace_tokens": result.token_ids,
        "trace_drafts": drafts,
        "trace_confidences": confidences,
        "trace_parents": parents if branches else None,
    }


class _EverySize(DepthPolicy):
    """Tries each number of drafts in turn, shuffled, so that drift in the machine's speed hits them alike.

    Plain steps come in runs: every prediction rests on their time, and a run's first pays for the block before it.
    """

    def __init__(self, most: int, seed: int, is_tree: bool = False) -> None:
        super().__init__(most)
        chance, steps = random.Random(seed), _TREE_SIZES if is_tree else most
        sizes = sorted({round(most * step / steps) for step in range(steps + 1)})
        order = (size for _ in itertools.count() for size in chance.sample(sizes, len(sizes)))
        self._sizes = (size for size in order for _ in range(1 if size else _PLAIN_RUN))
        self._size = next(self._sizes)

    def depth(self, confidences: Sequence[float]) -> int:
        return self._size

    def observe(self, finished: Round) -> None:
        self._size = next(self._sizes)


def _whole_batch(shared: Sequence[Round]) -> Round:
    """A batch's round, as its first sequence had it, with the phases that each sequence has alone added up."""
    alone: dict[str, Any] = {key: sum(getattr(r, key) or 0 for r in shared) for key in ("draft_s", "rollback_s")}
    return replace(shared[0], **alone)


def calibration(
    model: Model, start: Callable[..., list[Generation]], depth: int, max_tokens: int, seed: int, is_tree: bool
) -> dict[str, Any]:
    """Times rounds of every size, waiting after each phase. `start` gives the trial's whole batch."""
    options = {"max_tokens": min(max_tokens, _CALIBRATION_TOKENS), "ignore_eos": True, "min_confidence": 0}
    batch = start(block_size=depth + 1, policy=lambda most: _EverySize(most, seed, is_tree), **options)
    for generation in batch:
        generation.synchronised = True
    with hardware.other_work() as watched:
        run_beside(batch[0], batch[1:])
    played = map(_whole_batch, zip(*(generation.rounds for generation in batch), strict=False))
    pairs, layers = itertools.pairwise([None, *played]), model.checkpoint.config.expert_layers or 1
    rounds = [this for before, this in pairs if this and (this.drafts or not (before and before.drafts))]
    if model.ops.lazy:  # its plain decoding overlaps steps, which waiting would hide
        plain = start(block_size=1, tree_nodes=None, **options | {"max_tokens": min(max_tokens, 32)})
        run_beside(plain[0], plain[1:])
        unphased = [replace(r, draft_s=0, verify_s=r.seconds, rollback_s=0) for r in plain[0].rounds]
        rounds = [finished for finished in rounds if finished.drafts] + unphased
    return {
        "cost_block": [len(finished.drafts) + 1 for finished in rounds],
        "cost_s": [finished.seconds for finished in rounds],
        **{f"cost_{phase}": [getattr(r, phase) for r in rounds] for phase in ("draft_s", "verify_s", "rollback_s")},
        "cost_wait_s": [finished.wait_s or 0 for finished in rounds],
        "cost_experts": [(finished.distinct_experts or 0) / layers for finished in rounds],
        "cost_other_cores": watched["other_cores"],
    }
