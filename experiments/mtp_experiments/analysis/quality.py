"""How far an arm's next-token distributions are from a reference arm's, on the reference's own answer.

The two arms may be in different processes, so the reference's tokens and logits go through a file.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from mtp import Model
from mtp.model import non_finite_error
from mtp.settings import PREFILL_CHUNK
from mtp_kernels.weights import Floats
from mtp_runtime.state import State
from mtp_runtime.vision.placing import images_of

MOST_TOKENS = 256
_ROWS = 16  # of logits at once


def logits_after(model: Model, state: State, fed: Sequence[int]) -> Iterator[Floats]:
    """A row for each of the tokens that it feeds to the state, some at a time."""
    target = model.target
    for at in range(0, len(fed), _ROWS):
        logits = target.logits(target.forward(target.ops.tokens(fed[at : at + _ROWS]), state))
        if not np.isfinite(logits).all():
            raise non_finite_error(model, "model")
        yield logits


def _logits(model: Model, prompt: Sequence[int], answer: Sequence[int]) -> Iterator[Floats]:
    """A row for each token of the answer, some at a time."""
    target, context = model.target, prompt[:-1]
    ops, state, feed = target.ops, target.new_state(), model.image_feed(images_of(prompt))
    with ops.running():
        for at in range(0, len(context), PREFILL_CHUNK):
            target.prefill(ops.tokens(context[at : at + PREFILL_CHUNK]), state, feed.rows(at, at + PREFILL_CHUNK))
            ops.settle(state.layers)
        yield from logits_after(model, state, [prompt[-1], *answer[:-1]])


def distances(wanted: Floats, ours: Floats) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each row of logits, KL(wanted, ours) in nats, and whether both have the same best token."""
    p, q = (log_softmax(rows.astype(np.float64), -1) for rows in (wanted, ours))
    return (np.exp(p) * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1)


def write_reference(model: Model, prompt: Sequence[int], answer: Sequence[int], path: Path) -> None:
    with path.open("wb") as file:
        for array in (prompt, answer):
            np.save(file, array)
        for logits in _logits(model, prompt, answer):
            np.save(file, logits)


def against_reference(model: Model, path: Path, own_prompt: Sequence[int] = ()) -> dict[str, Any]:
    """The mean of KL(reference, arm) in nats, and the share of positions where both have the same best token.

    A prompt with images is taken as the arm itself has it, since it may scale them otherwise.
    """
    divergence = agreed = 0.0
    with path.open("rb") as file:
        prompt, answer = np.load(file).tolist(), np.load(file).tolist()
        for logits in _logits(model, own_prompt if images_of(own_prompt) else prompt, answer):
            kl, same = distances(np.load(file), logits)
            divergence, agreed = divergence + float(kl.sum()), agreed + int(same.sum())
    return {"quality_tokens": len(answer), "kl": divergence / len(answer), "top1_agreement": agreed / len(answer)}
