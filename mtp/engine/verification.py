"""A round's verifying step: one pass over the weights, for the blocks of all its sequences."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

from mtp_runtime.state import Batch

from .acceptors import score
from .decoding import Block, Decoding, Verification


def verify(blocks: Mapping[Decoding, Block]) -> dict[Decoding, Verification]:
    """Starts the pass. Each state then holds its block's rows as speculative ones."""
    if not blocks:
        return {}
    target, alone = next(iter(blocks)).target, len(blocks) == 1
    ops, tokens = target.ops, [block.tokens for block in blocks.values()]
    rows = [slice(*pair) for pair in pairwise(accumulate(map(len, tokens), initial=0))]
    batch = Batch([sequence.state for sequence in blocks], rows, [block.tree for block in blocks.values()])
    tapped, experts_before = frozenset().union(*(sequence.tapped for sequence in blocks)), ops.experts_read
    hidden = target.forward(tokens[0] if alone else ops.join(tokens), batch, True, tapped)
    scores = score(target, hidden, [sequence.acceptor for sequence in blocks])
    experts = None if experts_before is None else (ops.experts_read or 0) - experts_before
    return {
        sequence: Verification(
            block,
            hidden if alone else hidden.rows(own),
            sequence.acceptor(scores if alone else scores.rows(own), block.tokens, block.drafts),
            experts,
            sequence.state.routes,
        )
        for (sequence, block), own in zip(blocks.items(), rows, strict=True)
    }
