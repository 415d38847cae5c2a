"""The MTP head."""

import numpy as np

from mtp_kernels.ops import Array, Ids, Shortlist
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Floats
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.layers import Decoder, Hidden
from mtp_runtime.schema import floats
from mtp_runtime.state import State
from mtp_runtime.target import Target

_LARGE_VOCABULARY = 2**14  # below it, lm_head is too little of a draft to be worth approximating


class Head:
    """A head on its target's back end.

    Row i reads the hidden state at token i and the embedding of token i + 1, and predicts i + 2.
    """

    def __init__(self, target: Target, weights: HeadWeights, cheap: bool = False) -> None:
        self.ops = ops = target.ops
        tensors = weights.tensors
        self._wiring = weights.wiring
        self._embed = target.embed
        self._eps = target.config.eps
        self._embedding = ops.matrix(tensors["embed_tokens"]) if "embed_tokens" in tensors else target.embedding
        self._lm_head = ops.matrix(tensors["lm_head"]) if "lm_head" in tensors else target.lm_head
        self._embedding_norm = ops.gamma(floats(tensors, "pre_fc_norm_embedding"))
        self._hidden_norm = ops.gamma(floats(tensors, "pre_fc_norm_hidden"))
        self._fc = ops.matrix(tensors["fc"])
        self._decoder = Decoder(ops, target.config.of_head(), tensors, target.savings, phase="drafting")
        self._vocabulary = target.config.vocabulary
        self._wants_cheap = cheap and ops.dtype != "float32" and self._vocabulary >= _LARGE_VOCABULARY
        self._shortlist: Shortlist | None = None

    def prepare(self) -> None:
        """Builds the cheap `lm_head`, once. Plain decoding and a first token need not wait for it."""
        if self._wants_cheap and self._shortlist is None:
            self._shortlist = self.ops.shortlist(self._lm_head, self._vocabulary)

    @property
    def is_cheap(self) -> bool:
        return self._shortlist is not None

    def new_state(self) -> State:
        return self._decoder.new_state()

    def forward(
        self, hidden: Hidden, following: Array, state: State, speculative: bool = False, tree: Tree | None = None
    ) -> Hidden:
        """Caches every row. Of committed ones, it returns only the last."""
        ops = self.ops
        ops.enter("drafting")
        halves = [
            ops.rms_norm(self._embed(self._embedding, following), self._embedding_norm, self._eps),
            ops.rms_norm(hidden.residual if self._wiring.pre_norm else hidden.normed, self._hidden_norm, self._eps),
        ]
        joined = ops.join(halves[::-1] if self._wiring.hidden_first else halves, axis=1)
        return self._decoder(ops.linear(joined, self._fc), state, speculative, last_only=not speculative, tree=tree)

    def greedy(self, hidden: Hidden) -> Array:
        self.ops.enter("drafting")
        if self._shortlist is None:
            return self.ops.argmax(hidden.normed, self._lm_head)
        ids, logits = self._shortlist(hidden.normed)
        return self.ops.tokens([ids[logits.argmax()] if np.isfinite(logits).all() else -1])

    def scores(self, hidden: Hidden) -> tuple[Ids | None, Floats]:
        """One row's logits: for the listed tokens, or for all."""
        self.ops.enter("drafting")
        if self._shortlist:
            return self._shortlist(hidden.normed)
        return None, self.ops.read_floats(self.ops.logits(hidden.normed, self._lm_head))[0]
