"""The model whose output is wanted."""

from collections.abc import Callable, Collection, Sequence

from mtp_kernels.ops import Array, Handle, Ops
from mtp_kernels.trees import Tree
from mtp_kernels.weights import Floats

from .config import ModelConfig
from .layers import Decoder, Hidden, RouteWatcher
from .savings import IN_MEMORY, Savings, Traffic
from .schema import Tensors, floats
from .state import Batch, State
from .vision.rows import ImageRows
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
        self._embedding_scale = config.embedding_scale(ops.dtype)
        if config.layer_input_width:
            self._input_table = ops.matrix(tensors["embed_tokens_per_layer"])
            self._input_projection = ops.matrix(tensors["per_layer_model_projection"])
            self._input_norm = ops.gamma(floats(tensors, "per_layer_projection_norm"))

    def new_state(self) -> State:
        return self._decoder.new_state()

    def watch_routes(self, watcher: RouteWatcher | None) -> None:
        self._decoder.watcher = watcher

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

    def _with_layer_inputs(self, tokens: Array, x: Array) -> Array:
        """The embeddings, each followed by its token's input to every layer."""
        ops, config = self.ops, self.config
        projected = ops.scale(ops.linear(x, self._input_projection), config.width**-0.5)
        listed = ops.scale(self.embed(self._input_table, tokens), config.layer_input_width**0.5)
        both = ops.add(ops.norm_runs(projected, self._input_norm, config.eps), listed)
        return ops.join([x, ops.scale(both, 0.5**0.5)], axis=1)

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
        x, factor = self.embed(self.embedding, tokens), self._embedding_scale
        x = x if factor == 1 else self.ops.scale(x, factor)
        x = self._with_layer_inputs(tokens, x) if self.config.layer_input_width else x
        return self._decoder(x, state, speculative, tapped=tapped, tree=tree)

    def prefill(self, tokens: Array, state: State, images: ImageRows | None, tapped: Collection[int] = ()) -> Hidden:
        """As `forward`, for the next tokens of a prompt that may hold images."""
        if images is None:
            return self.forward(tokens, state, tapped=tapped)
        self.ops.enter("lm_head")
        state.lay_out(images.grids, images.axes)
        x = images.put(self.ops, self.embed(self.embedding, tokens), state.length)
        return self._decoder(x, state, tapped=tapped)._replace(images=images)

    def _output(self, operation: Callable[[Array, Handle], Array], hidden: Hidden) -> Array:
        self.ops.enter("lm_head")
        result = operation(hidden.normed, self.lm_head)
        self.check_files()
        return result

    def greedy(self, hidden: Hidden) -> Array:
        """Each row's best token, still on the device; -1 where a logit is not finite."""
        if self.config.logit_cap:  # which can make a tie, so that the choice must be that of `logits`
            return self.ops.best(self.device_logits(hidden))
        return self._output(self.ops.argmax, hidden)

    def device_logits(self, hidden: Hidden) -> Array:
        logits, cap = self._output(self.ops.logits, hidden), self.config.logit_cap
        return self.ops.soft_cap(logits, cap) if cap else logits

    def logits(self, hidden: Hidden) -> Floats:
        return self.ops.read_floats(self.device_logits(hidden))

    def router_logits(self, layer: int, mlp_input: Array) -> Floats | None:
        """Each expert's score for each row, or None for a dense layer."""
        logits = self._decoder.router_logits(layer, mlp_input)
        return None if logits is None else self.ops.read_floats(logits)
