"""DFlash."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mtp_kernels.ops import Array, Ids
from mtp_kernels.weights import Floats
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.head_kinds.dflash import DFlashDesign
from mtp_runtime.layers import Hidden
from mtp_runtime.schema import floats
from mtp_runtime.state import State

from .base import Network, Trunk


def functions_for(x: Array) -> Any:
    """NumPy or MLX, whichever holds the array. What is used of them here has the same names in both."""
    return x.__array_namespace__()


def best_of(scores: Array) -> Array:
    """The place of the highest of some scores, as an array of one; -1 if any is not finite."""
    xp = functions_for(scores)
    return xp.where(xp.isfinite(scores).all(), scores.argmax().astype(xp.int32), -1).reshape(1)


class Slots:
    """What one pass made of a block. Here no draft depends on another.

    A `path` is the anchor, which is the last committed token, and some drafts: an array of one for each.
    """

    def __init__(self, network: "DFlash", rows: Array) -> None:
        self._network, self._ops, self._design = network, network.ops, network.design
        self._rows = rows  # after the final norm
        self._drafting = rows if self._design.from_anchor else rows[1:]  # one for each draft

    @cached_property
    def _logits(self) -> Array:
        """Every draft's, from one read of `lm_head`."""
        logits, design = self._ops.logits(self._drafting, self._network.lm_head), self._design
        logits = logits if design.logit_scale == 1 else logits * design.logit_scale
        return functions_for(logits).tanh(logits / design.logit_cap) * design.logit_cap if design.logit_cap else logits

    @cached_property
    def _host_logits(self) -> Floats:
        return self._ops.read_floats(self._logits)

    @cached_property
    def _best(self) -> Array:
        return self._network.tokens_of(self._ops.argmax(self._drafting, self._network.lm_head))

    def best(self, path: Sequence[Array]) -> Array:
        """The likeliest token to follow the path, on the device."""
        return self._best[len(path) - 1 : len(path)]

    def scores(self, path: Sequence[Array]) -> tuple[Ids | None, Floats]:
        """The logits of what follows the path: for the listed tokens, or for all."""
        return self._network.ids, self._host_logits[len(path) - 1]

    def device_scores(self, path: Sequence[Array]) -> tuple[Array | None, Array]:
        """The same, unread, with the logits in one row."""
        return self._network.with_tokens(self._logits[len(path) - 1 : len(path)])

    def confidence(self, path: Sequence[Array]) -> float | None:
        """The head's own estimate that its draft after the path is accepted, if it makes one."""
        return None


class DFlash(Network):
    """A head that drafts a whole block in one pass. Its cache holds only what it made of the target's rows."""

    def __init__(self, target: Trunk, weights: HeadWeights) -> None:
        super().__init__(target, weights)
        assert isinstance(weights.design, DFlashDesign)
        self.design = weights.design
        self._hidden_norm = self.ops.gamma(floats(weights.tensors, "hidden_norm"))

    @property
    def is_causal(self) -> bool:
        """Whether no row sees a later one, so that a short block's drafts are the first of a longer one's."""
        return all(sight.causal for sight in self.config.sights)

    def remember(self, rows: Sequence[Hidden], state: State) -> None:
        """Caches those rows of the target."""
        ops = self.ops
        ops.enter("drafting")
        mixed = ops.linear(ops.join(self.tapped(rows), axis=1), self._fc)
        self._decoder.remember(ops.rms_norm(mixed, self._hidden_norm, self.config.eps), state)

    def block(self, anchor: int, drafts: int) -> list[int]:
        """The tokens of the pass that gives that many drafts."""
        return [anchor, *[self.design.mask_token] * (drafts - self.design.from_anchor)]

    def forward(self, block: Array, state: State) -> Array:
        """The block's rows after the final norm. They stay in the state as speculative ones."""
        self.ops.enter("drafting")
        x, factor = self.embed(block), self.design.embedding_scale
        return self._decoder(x if factor == 1 else self.ops.scale(x, factor), state, speculative=True).normed

    def slots(self, rows: Array) -> Slots:
        return Slots(self, rows)
