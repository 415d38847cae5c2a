"""The model whose output is wanted."""

from collections.abc import Callable, Collection, Sequence

from mtp_kernels.ops import Array, Handle, Ops
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Floats

from .config import ModelConfig
from .layers import Decoder, Hidden
from .savings import IN_MEMORY, Savings, Traffic
from .schema import Tensors
from .state import Batch, State
from .watch import WatchedFile


class Target:
    def __init__(
        self,
        ops: Ops,
        config: ModelConfig,
        tensors: Tensors,
        savings: Savings = IN_MEMORY,
        files: Sequence[WatchedFile] = (),
    ) -> None:
        self._files = files  # those that it goes on reading
        self.ops = ops
        self.config = config
        self.savings = savings
        self.embedding = ops.matrix(tensors["embed_tokens"])
        self.lm_head = self.embedding if config.tied else ops.matrix(tensors["lm_head"])
        self._decoder = Decoder(ops, config, tensors, savings)

    def new_state(self) -> State:
        return self._decoder.new_state()

    def traffic(self) -> Traffic | None:
        """Running totals, the head's included, if experts are streamed."""
        return self.savings.stream.traffic() if self.savings.stream else None

    def check_files(self) -> None:
        """Raises if the weights have changed under it."""
        for file in self._files:
            file.check()

    def embed(self, weight: Handle, tokens: Array) -> Array:
        self.check_files()
        rows = self.ops.embed(weight, tokens)
        if self.savings.stream:
            self.savings.stream.release_embedding()
        return rows

    def forward(
        self,
        tokens: Array,
        state: State | Batch,
        speculative: bool = False,
        tapped: Collection[int] = (),
        tree: Tree | None = None,
    ) -> Hidden:
        """The tokens' hidden states. After a speculative pass, each state's `commit(n)` must say how many to keep."""
        self.ops.enter("lm_head")  # the embedding is charged with it
        x, factor = self.embed(self.embedding, tokens), self.config.multipliers.embedding
        return self._decoder(
            x if factor == 1 else self.ops.scale(x, factor), state, speculative, tapped=tapped, tree=tree
        )

    def _output(self, operation: Callable[[Array, Handle], Array], hidden: Hidden) -> Array:
        self.ops.enter("lm_head")
        result = operation(hidden.normed, self.lm_head)
        self.check_files()
        return result

    def greedy(self, hidden: Hidden) -> Array:
        """Each row's best token, still on the device; -1 where a logit is not finite."""
        return self._output(self.ops.argmax, hidden)

    def device_logits(self, hidden: Hidden) -> Array:
        return self._output(self.ops.logits, hidden)

    def logits(self, hidden: Hidden) -> Floats:
        return self.ops.read_floats(self.device_logits(hidden))

    def router_logits(self, layer: int, mlp_input: Array) -> Floats | None:
        """Each expert's score for each row, or None for a dense layer."""
        logits = self._decoder.router_logits(layer, mlp_input)
        return None if logits is None else self.ops.read_floats(logits)
