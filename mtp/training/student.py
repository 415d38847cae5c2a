"""The head that is being trained: the engine's own network for its kind, over torch's operations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mtp_kernels.ops import Ops
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.head_kinds.dflash import DFlashDesign
from mtp_runtime.layers import Hidden, Tap
from mtp_runtime.savings import IN_MEMORY
from mtp_runtime.schema import Tensors

from ..head import make_head
from ..networks.base import ChainNetwork
from ..networks.dflash import DFlash
from .chains import DraftCache, HeadRows, Indices
from .plan import Plan
from .torch_ops import Live, TorchOps

LEVELS = "fc_levels"  # what scales each input of `fc` while it is trained, as the target's layers differ in size


def _live(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: Live("float32", tensor.shape[-1], tensor) for name, tensor in tensors.items()}  # type: ignore[arg-type]


class _Tables:
    """All that a head needs of its target. Query and key rows are in Hugging Face's order here."""

    savings = IN_MEMORY

    def __init__(self, ops: Ops, plan: Plan) -> None:
        self.ops, self.config, tensors = ops, replace(plan.target.config, gguf_order=False), plan.target.tensors
        self.embedding = ops.matrix(tensors["embed_tokens"])
        self.lm_head = self.embedding if self.config.tied else ops.matrix(tensors["lm_head"])

    def embed(self, weight: Tensor, tokens: Tensor) -> Tensor:
        return weight[tokens]


class Student:
    """A head to train. Its `weights` follow the plan's schema."""

    def __init__(self, ops: TorchOps, plan: Plan, weights: Mapping[str, Tensor]) -> None:
        self.ops, self.design = ops, plan.design
        self.weights = {name: weight.to(ops.device).requires_grad_(name != LEVELS) for name, weight in weights.items()}
        self._tables = _Tables(ops, plan)
        own = plan.frozen if plan.start else {}  # a new head's are its target's
        self._frozen = own | _live({name: ops.matrix(weight) for name, weight in own.items() if name != "d2t"})
        network = self.network()
        self.config, self.lm_head = network.config, network.lm_head
        self.ids = np.arange(self.config.vocabulary) if network.ids is None else network.ids  # of `lm_head`'s rows
        self.drafts_blocks = isinstance(network, DFlash)
        self.guesses_hidden = not (plan.start and plan.design)  # others' heads learnt only to match the logits

    def floats(self, values: NDArray[Any]) -> Tensor:
        return self.ops.activations(values)

    def folded(self) -> dict[str, Tensor]:
        """The weights as the engine uses them."""
        weights = dict(self.weights)
        if LEVELS in weights:
            weights["fc"] = weights["fc"] * weights.pop(LEVELS)
        return weights

    def network(self) -> ChainNetwork | DFlash:
        weights = HeadWeights(self._frozen | _live(self.folded()), Path(), False, design=self.design)
        return make_head(self._tables, weights)

    def logits(self, products: Tensor) -> Tensor:
        """The logits, from products with `lm_head`."""
        if not isinstance(self.design, DFlashDesign):
            return products
        scaled, cap = products * self.design.logit_scale, self.design.logit_cap
        return (scaled / cap).tanh() * cap if cap else scaled

    def drafts(self, batch: HeadRows, starts: Indices, count: int) -> Iterator[tuple[Indices, Tensor]]:
        """For each depth, the rows that were drafted from and what `lm_head` should read for them.

        Those rows are the ascending `starts`, but a chain's first draft is made at every row. Draft d from row i stands
        in for row i + d. In a chain it is fed the token that the example has there: a draft counts only if those before
        it were right. Drafts beyond `batch.room` mean nothing.
        """
        ops, network = self.ops, self.network()
        state = network.new_state()
        state.layers = [DraftCache(spec, batch, starts) for spec in state.layers]
        normed, taps = self.floats(batch.hidden), self.floats(batch.taps).unbind(1)
        rows = Hidden(
            normed, normed, {n: Tap(None, None, None, None, tap) for n, tap in zip(network.layers, taps, strict=True)}
        )
        if isinstance(network, DFlash):
            if len(starts):
                network.remember([rows], state)
                blocks = ops.tokens([network.block(anchor, count) for anchor in batch.following[starts]])
                outputs = network.forward(blocks.flatten(), state).unflatten(0, blocks.shape)[:, -count:]
                yield from ((starts, output) for output in outputs.unbind(1))
            return
        hidden, origins = network.inputs([rows]), np.arange(len(batch.room))
        for depth in range(count if len(starts) else 1):
            following = ops.tokens(batch.following.take(origins + depth, mode="clip"))
            hidden = network.forward(hidden, following, state, speculative=True)
            yield origins, hidden.normed
            if not depth:
                hidden, origins = Hidden(*(each[ops.tokens(starts)] for each in hidden[:2])), starts
