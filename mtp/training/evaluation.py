"""Acceptance on held-out greedy answers, counted over the rounds that decoding would make."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..speculation.acceptance import Acceptance
from .chains import HeadRows
from .examples import Example
from .student import Student


@torch.no_grad()
def rounds(head: Student, example: Example, drafts: int) -> Iterator[tuple[int, int]]:
    """Each round's (drafted, accepted). As in decoding, drafts are clipped to the tokens still allowed."""
    batch, last = HeadRows([example]), len(example.tokens) - 1
    starts = np.arange(example.answer_start - 1, last)  # row i drafts token i + 2
    accepted = np.zeros(len(starts), int)
    for depth, (origins, output) in enumerate(head.drafts(batch, starts, drafts)):
        alive = np.flatnonzero((accepted == depth) & (starts + depth + 2 < last))
        if len(alive):
            guesses = head.ops.argmax(output[head.ops.tokens(origins.searchsorted(starts[alive]))], head.lm_head)
            accepted[alive] += head.ids[guesses.cpu().numpy()] == example.tokens[starts[alive] + depth + 2]
    at = 0
    while at < len(starts) - 1:
        yield min(drafts, len(starts) - at - 2), int(accepted[at])
        at += int(accepted[at]) + 1


def acceptance(head: Student, examples: Sequence[Example], drafts: int) -> Acceptance:
    return Acceptance.count((pair for example in examples for pair in rounds(head, example, drafts)), drafts)
