"""Watches a real generation, and keeps a small sketch of what passed through each layer at each position."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp import Context, Draft, Drafter, Model
from mtp.engine.generation import Generation
from mtp_kernels.weights import Floats

STAGES = ("mixer_input", "mixer_output", "mlp_input", "mlp_output")
_SKETCH, _TOP = 128, 32


@dataclass(frozen=True)
class Capture:
    """What one generation computed. Position p is the row that consumed token p of prompt + answer."""

    backend: str
    dtype: str
    recurrent: tuple[bool, ...]
    prompt_length: int
    tokens: list[int]
    stages: Floats  # [position, layer, stage, sketch]
    experts: NDArray[Any]  # [position, layer, rank], ascending; -1 in a dense layer, and no ranks in a dense model
    logits: list[dict[int, float]]  # the largest, for each token of the answer


@cache
def _signs(width: int) -> Floats:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)


def _sketched(rows: Floats) -> Floats:
    """A count sketch. It keeps distances to about a tenth, and equal rows give equal bits."""
    signed = np.pad(rows * _signs(rows.shape[1]), ((0, 0), (0, -rows.shape[1] % _SKETCH)))
    return np.asarray(sum(np.split(signed, signed.shape[1] // _SKETCH, axis=1)))


class _Watcher(Drafter):
    """Stands between the loop and the arm's own drafter, if it has one."""

    def __init__(self, model: Model, drafter: Drafter | None, prompt_length: int) -> None:
        super().__init__(model)
        self._drafter, self._prompt_length = drafter, prompt_length
        self.layers = range(len(model.checkpoint.config.recurrent))
        self.stages: list[Floats] = []
        self.experts: list[NDArray[Any]] = []
        self.logits: list[dict[int, float]] = []

    def propose(self, context: Context, count: int) -> Iterable[int | Draft]:
        return self._drafter.propose(context, count) if self._drafter else ()

    def observe(self, context: Context) -> None:
        target, hidden, stages, experts = self.model.target, context.rows, [], []
        moe = target.config.moe
        for layer in self.layers:
            tap = hidden.taps[layer]
            stages.append(np.stack([_sketched(target.ops.read_floats(getattr(tap, stage))) for stage in STAGES], 1))
            scores, top_k = target.router_logits(layer, tap.mlp_input), moe.top_k if moe else 0
            chosen = np.full((len(stages[-1]), top_k), -1)
            if scores is not None:
                chosen = np.sort(np.argsort(-scores, kind="stable")[:, :top_k])
            experts.append(chosen)
        self.stages.append(np.stack(stages, 1))
        self.experts.append(np.stack(experts, 1))
        if (answering := len(context.tokens) - self._prompt_length - len(self.logits)) > 0:
            for row in target.logits(hidden.rows(slice(-answering, None))):
                top = np.argpartition(row, -min(_TOP, len(row)))[-_TOP:]
                self.logits.append(dict(zip(top.tolist(), row[top].tolist(), strict=True)))
        if self._drafter:
            self._drafter.observe(context)


def capture(model: Model, generation: Generation) -> Capture:
    length = len(generation.request.prompt_ids)
    generation.drafter = watcher = _Watcher(model, generation.drafter, length)
    tokens, recurrent = generation.run().token_ids, model.checkpoint.config.recurrent
    stages, experts = np.concatenate(watcher.stages), np.concatenate(watcher.experts)
    return Capture(model.backend, model.dtype, recurrent, length, tokens, stages, experts, watcher.logits)
