"""The model whose output is wanted."""

from collections.abc import Collection

from mtp_kernels.ops import Array, Ops
from mtp_kernels.weights import Floats

from .config import ModelConfig
from .layers import Decoder, Hidden, State
from .schema import Tensors


class Target:
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors) -> None:
        self.ops = ops
        self.config = config
        self.embedding = ops.matrix(tensors["embed_tokens"])
        self.lm_head = self.embedding if config.tied else ops.matrix(tensors["lm_head"])
        self._decoder = Decoder(ops, config, tensors, config.recurrent)

    def new_state(self) -> State:
        return self._decoder.new_state()

    def forward(self, tokens: Array, state: State, speculative: bool = False, tapped: Collection[int] = ()) -> Hidden:
        """After a speculative pass, `state.commit(n)` must say how many of its rows to keep."""
        self.ops.enter("lm_head")  # the embedding is charged with it
        return self._decoder(self.ops.embed(self.embedding, tokens), state, speculative, tapped=tapped)

    def greedy(self, hidden: Hidden) -> Array:
        """Each row's best token, still on the device; -1 where a logit is not finite."""
        self.ops.enter("lm_head")
        return self.ops.argmax(hidden.normed, self.lm_head)

    def logits(self, hidden: Hidden) -> Floats:
        self.ops.enter("lm_head")
        return self.ops.read_floats(self.ops.logits(hidden.normed, self.lm_head))

    def router_logits(self, layer: int, mlp_input: Array) -> Floats | None:
        """None for a dense layer."""
        logits = self._decoder.router_logits(layer, mlp_input)
        return None if logits is None else self.ops.read_floats(logits)
