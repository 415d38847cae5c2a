"""The model whose output is wanted."""

from collections.abc import Callable, Collection

from mtp_kernels.ops import Array, Handle, Ops
from mtp_kernels.weights import Floats

from .config import ModelConfig
from .layers import IN_MEMORY, Decoder, Hidden, Storage
from .schema import Tensors
from .state import Batch, State
from .streaming.experts import Traffic


class Target:
    def __init__(self, ops: Ops, config: ModelConfig, tensors: Tensors, storage: Storage = IN_MEMORY) -> None:
        self.ops = ops
        self.config = config
        self.storage = storage
        self.embedding = ops.matrix(tensors["embed_tokens"])
        self.lm_head = self.embedding if config.tied else ops.matrix(tensors["lm_head"])
        self._decoder = Decoder(ops, config, tensors, config.recurrent, storage)

    def new_state(self) -> State:
        return self._decoder.new_state()

    def traffic(self) -> Traffic | None:
        """Running totals, the head's included, if experts are streamed."""
        return self.storage.stream.traffic() if self.storage.stream else None

    def embed(self, weight: Handle, tokens: Array) -> Array:
        rows = self.ops.embed(weight, tokens)
        if self.storage.stream:
            self.storage.stream.release_embedding()
        return rows

    def forward(
        self, tokens: Array, state: State | Batch, speculative: bool = False, tapped: Collection[int] = ()
    ) -> Hidden:
        """After a speculative pass, each state's `commit(n)` must say how many of its rows to keep."""
        self.ops.enter("lm_head")  # the embedding is charged with it
        return self._decoder(self.embed(self.embedding, tokens), state, speculative, tapped=tapped)

    def _output(self, operation: Callable[[Array, Handle], Array], hidden: Hidden) -> Array:
        self.ops.enter("lm_head")
        result = operation(hidden.normed, self.lm_head)
        if self.storage.stream:
            self.storage.stream.check()
        return result

    def greedy(self, hidden: Hidden) -> Array:
        """Each row's best token, still on the device; -1 where a logit is not finite."""
        return self._output(self.ops.argmax, hidden)

    def logits(self, hidden: Hidden) -> Floats:
        return self.ops.read_floats(self._output(self.ops.logits, hidden))

    def router_logits(self, layer: int, mlp_input: Array) -> Floats | None:
        """None for a dense layer."""
        logits = self._decoder.router_logits(layer, mlp_input)
        return None if logits is None else self.ops.read_floats(logits)
