"""Gemma 4's assistant."""

import weakref
from collections.abc import Sequence

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.ops import Array, Ids, Vantage
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Floats
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.head_kinds.assistant import CENTROIDS, ORDERING, AssistantDesign
from mtp_runtime.layers import Hidden
from mtp_runtime.schema import floats
from mtp_runtime.state import State

from .base import ChainNetwork, Trunk
from .dflash import best_of, functions_for


class _Following(State):
    """Counts of rows, and the target's state. It does not keep that alive, as a snapshot of a prefix would then."""

    def __init__(self) -> None:
        super().__init__([], ())
        self.target: weakref.ref[State] | None = None

    def copy(self) -> "_Following":
        other = _Following()
        other.length, other.target = self.length, self.target
        return other


class Assistant(ChainNetwork):
    """It has no cache: every draft of a round reads the target's committed keys, from one position.

    In the rows that it passes on, `residual` is its guess at the target's last state.
    """

    def __init__(self, target: Trunk, weights: HeadWeights, cheap: bool = False) -> None:
        assert isinstance(weights.design, AssistantDesign)
        self._design, tensors = weights.design, weights.tensors
        super().__init__(target, weights, cheap and not self._design.clusters)
        ops = self.ops
        self._post_projection = ops.matrix(tensors["post_projection"])
        self._sources = [target.config.last_cache(sight) or 0 for sight in self.config.sights]
        self._lag = int(weights.wiring.position == "last")
        self._embedding_scale = target.config.embedding_scale(ops.dtype)
        if self._design.clusters:
            self._centroids = ops.matrix(tensors[CENTROIDS])
            self._members = ops.tokens(floats(tensors, ORDERING).astype(int).tolist()).reshape(
                self._design.clusters, -1
            )
            ops.finish([self._members])

    def new_state(self) -> State:
        return _Following()

    def inputs(self, rows: Sequence[Hidden]) -> Hidden:
        return Hidden(None, rows[-1].normed[-1:], state=rows[-1].state)

    def forward(
        self, hidden: Hidden, following: Array, state: State, speculative: bool = False, tree: Tree | None = None
    ) -> Hidden:
        assert isinstance(state, _Following)
        if speculative:
            state.pending += len(following)
        else:
            state.length, following = state.length + len(following), following[-1:]
            state.target = None if hidden.state is None else weakref.ref(hidden.state)
        if (read := state.target() if state.target else None) is None:
            raise MtpError("an assistant reads its target's cache; give its predictor context.rows, as they are")
        ops, vantage = self.ops, Vantage(state.length, state.length - self._lag)
        ops.enter("drafting")
        both = ops.join([ops.scale(self.embed(following), self._embedding_scale), hidden.residual], axis=1)
        normed = self._decoder.consult(ops.linear(both, self._fc), [read.layers[n] for n in self._sources], vantage)
        return Hidden(normed, ops.linear(normed, self._post_projection))

    def device_scores(self, hidden: Hidden) -> tuple[Array | None, Array]:
        """With clusters, only the tokens of the best few can be drafted."""
        if not (kept := self._design.kept_clusters):
            return super().device_scores(hidden)
        self.ops.enter("drafting")
        fit = self.ops.logits(hidden.normed, self._centroids)[0]
        xp = functions_for(fit)
        tokens = xp.sort(self._members[xp.argpartition(fit, -kept)[-kept:]].reshape(-1))
        return tokens, self.ops.some_logits(hidden.normed, self.lm_head, tokens)

    def greedy(self, hidden: Hidden) -> Array:
        if not self._design.clusters:
            return super().greedy(hidden)
        tokens, logits = self.device_scores(hidden)
        return self.ops.join([tokens, self.ops.tokens([-1])])[best_of(logits[0])]

    def scores(self, hidden: Hidden) -> tuple[Ids | None, Floats]:
        if not self._design.clusters:
            return super().scores(hidden)
        tokens, logits = self.device_scores(hidden)
        return np.array(tokens, np.int32), self.ops.read_floats(logits)[0]
