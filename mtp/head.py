"""The MTP head, and the choice of a network for any kind of head."""

from collections.abc import Sequence

from mtp_kernels.ops import Array
from mtp_kernels.trees import Tree
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.layers import Hidden
from mtp_runtime.schema import floats
from mtp_runtime.state import State
from mtp_runtime.vision.rows import ImageRows

from .networks.assistant import Assistant
from .networks.base import ChainNetwork, Trunk
from .networks.dflash import DFlash
from .networks.dflash2 import DFlash2
from .networks.dspark import DSpark
from .networks.eagle3 import Eagle3


class Head(ChainNetwork):
    """An MTP head. The state that it reads is the target's last."""

    def __init__(self, target: Trunk, weights: HeadWeights, cheap: bool = False) -> None:
        super().__init__(target, weights, cheap)
        self._wiring = weights.wiring
        self._embedding_norm = self.ops.gamma(floats(weights.tensors, "pre_fc_norm_embedding"))
        self._hidden_norm = self.ops.gamma(floats(weights.tensors, "pre_fc_norm_hidden"))

    def inputs(self, rows: Sequence[Hidden]) -> Hidden:
        if len(rows) == 1:
            return rows[0]
        normed, residual = (
            self.ops.join([each.normed for each in rows]),
            self.ops.join([each.residual for each in rows]),
        )
        return Hidden(normed, residual, images=ImageRows.joined([each.images for each in rows]))

    def joined(self, hidden: Hidden, following: Array, start: int = 0) -> Array:
        """What `fc` reads. `start` is the index of the first of those tokens in its sequence."""
        ops, eps, embedded = self.ops, self.config.eps, self.embed(following)
        if hidden.images and not self._wiring.placeholders:
            embedded = hidden.images.put(ops, embedded, start)
        halves = [
            ops.rms_norm(embedded, self._embedding_norm, eps),
            ops.rms_norm(hidden.residual if self._wiring.pre_norm else hidden.normed, self._hidden_norm, eps),
        ]
        return ops.join(halves[::-1] if self._wiring.hidden_first else halves, axis=1)

    def forward(
        self, hidden: Hidden, following: Array, state: State, speculative: bool = False, tree: Tree | None = None
    ) -> Hidden:
        self.ops.enter("drafting")
        if (images := hidden.images) and not self._wiring.plain_positions:
            shift = min(1, images.grids[0].start)  # a row has the position of the token that it embeds
            state.lay_out([grid._replace(start=grid.start - shift) for grid in images.grids], images.axes)
        x = self.ops.linear(self.joined(hidden, following, state.length + 1), self._fc)
        return self._decoder(x, state, speculative, last_only=not speculative, tree=tree)


_CHAINS: dict[str, type[Head | Eagle3 | Assistant]] = {"mtp": Head, "eagle3": Eagle3, "assistant": Assistant}
_BLOCKS = {"dflash": DFlash, "dflash2": DFlash2, "dspark": DSpark}


def make_head(target: Trunk, weights: HeadWeights, cheap: bool = False) -> ChainNetwork | DFlash:
    """The network for those weights. A block's drafts share one read of `lm_head`, so `cheap` is only for chains."""
    if weights.kind in _CHAINS:
        return _CHAINS[weights.kind](target, weights, cheap)
    return _BLOCKS[weights.kind](target, weights)
