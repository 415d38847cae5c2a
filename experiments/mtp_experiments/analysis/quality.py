"""How far an arm's next-token distributions are from a reference arm's, on the reference's own answer.

The two arms may be in different processes, so the reference's tokens and logits go through a file.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from mtp import Model
from mtp.model import non_finite_error
from mtp.settings import PREFILL_CHUNK
from mtp_kernels.weights import Floats

MOST_TOKENS = 256
_ROWS = 16  # of logits at once


def _logits(model: Model, prompt: Sequence[int], answer: Sequence[int]) -> Iterator[Floats]:
    """A row for each token of the answer, some at a time."""
    target, context, fed = model.target, prompt[:-1], [prompt[-1], *answer[:-1]]
    ops, state = target.ops, target.new_state()
    with ops.running():
        for at in range(0, len(context), PREFILL_CHUNK):
            target.forward(ops.tokens(context[at : at + PREFILL_CHUNK]), state)
            ops.settle(state.layers)
        for at in range(0, len(fed), _ROWS):
            logits = target.logits(target.forward(ops.tokens(fed[at : at + _ROWS]), state))
            if not np.isfinite(logits).all():
                raise non_finite_error(model, "model")
            yield logits


def write_reference(model: Model, prompt: Sequence[int], answer: Sequence[int], path: Path) -> None:
    with path.open("wb") as file:
        for array in (prompt, answer):
            np.save(file, array)
        for logits in _logits(model, prompt, answer):
            np.save(file, logits)


def against_reference(model: Model, path: Path) -> dict[str, Any]:
    """The mean of KL(reference, arm) in nats, and the share of positions where both have the same best token."""
    divergence = agreed = 0.0
    with path.open("rb") as file:
        prompt, answer = np.load(file).tolist(), np.load(file).tolist()
        for logits in _logits(model, prompt, answer):
            wanted, ours = (log_softmax(rows.astype(np.float64), -1) for rows in (np.load(file), logits))
            divergence += float((np.exp(wanted) * (wanted - ours)).sum())
            agreed += int((wanted.argmax(-1) == ours.argmax(-1)).sum())
    return {"quality_tokens": len(answer), "kl": divergence / len(answer), "top1_agreement": agreed / len(answer)}
