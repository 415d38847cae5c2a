"""EAGLE-3."""

from collections.abc import Sequence

from mtp_kernels.ops import Array
from mtp_kernels.trees import Tree
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.head_kinds.eagle3 import Eagle3Design
from mtp_runtime.layers import Hidden
from mtp_runtime.schema import floats
from mtp_runtime.state import State

from .base import ChainNetwork, Trunk


class Eagle3(ChainNetwork):
    """The state that it reads is `fc`'s mix of some of the target's layers. A token enters only through attention."""

    def __init__(self, target: Trunk, weights: HeadWeights, cheap: bool = False) -> None:
        super().__init__(target, weights, cheap)
        assert isinstance(weights.design, Eagle3Design)
        self._design, tensors = weights.design, weights.tensors
        norms = (name for name, spec in self._design.schema().items() if spec.kind == "norm")
        self._norms = {name: self.ops.gamma(floats(tensors, name)) for name in norms}
        if self.config.tied and "embed_tokens" in tensors and "lm_head" not in tensors:
            self.lm_head = self._embedding

    def _normed(self, x: Array, norm: str) -> Array:
        return self.ops.rms_norm(x, self._norms[norm], self.config.eps)

    def inputs(self, rows: Sequence[Hidden]) -> Hidden:
        ops, taps = self.ops, self.tapped(rows)
        ops.enter("drafting")
        if self._design.norm_before_fc:
            whole, width = self._normed(ops.join(taps, axis=1), "input_norm"), self.config.width
            taps = [whole[:, at : at + width] for at in range(0, whole.shape[1], width)]
        if self._design.fc_norm:
            taps = [self._normed(tap, f"fc_norm.{index}") for index, tap in enumerate(taps)]
        features = ops.linear(ops.join(taps, axis=1), self._fc)
        return Hidden(features, features)

    def forward(
        self, hidden: Hidden, following: Array, state: State, speculative: bool = False, tree: Tree | None = None
    ) -> Hidden:
        self.ops.enter("drafting")
        features = hidden.normed if self._design.norm_output else hidden.residual
        normed = self._normed(features, "layers.0.hidden_norm")
        both = self.ops.join([self._normed(self.embed(following), "layers.0.input_layernorm"), normed], axis=1)
        residual = normed if self._design.norm_before_residual else features
        return self._decoder(residual, state, speculative, last_only=not speculative, tree=tree, mixer_input=both)
