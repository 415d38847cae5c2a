"""Acceptance on held-out greedy answers, counted over the rounds that decoding would make."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..speculation.acceptance import Acceptance
from .chains import HeadRows, TorchHead
from .examples import Example


@torch.no_grad()
def rounds(head: TorchHead, example: Example, drafts: int) -> Iterator[tuple[int, int]]:
    """Each round's (drafted, accepted). As in decoding, drafts are clipped to the tokens still allowed."""
    batch, last = HeadRows([example]), len(example.tokens) - 1
    starts = np.arange(example.answer_start - 1, last)  # row i drafts token i + 2
    accepted = np.zeros(len(starts), int)
    for depth, output in enumerate(head.chains(batch, starts, drafts)):
        alive = np.flatnonzero((accepted == depth) & (starts + depth + 2 < last))
        if len(alive):
            guesses = head.ops.argmax(output[head.ops.tokens(alive if depth else starts[alive])], head.lm_head)
            accepted[alive] += guesses.cpu().numpy() == example.tokens[starts[alive] + depth + 2]
    at = 0
    while at < len(starts) - 1:
        yield min(drafts, len(starts) - at - 2), int(accepted[at])
        at += int(accepted[at]) + 1


def acceptance(head: TorchHead, examples: Sequence[Example], drafts: int) -> Acceptance:
    return Acceptance.count((pair for example in examples for pair in rounds(head, example, drafts)), drafts)
