"""DSpark."""

from collections.abc import Sequence

from mtp_kernels.ops import Array, Ids, Ops
from mtp_kernels.weights import Floats
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.head_kinds.dspark import DSparkDesign
from mtp_runtime.schema import Tensors, floats

from .base import Trunk
from .dflash import DFlash, Slots, best_of, functions_for


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * functions_for(x).tanh(0.5 * x)


class _Biased:
    """A linear map with a bias, of several inputs side by side."""

    def __init__(self, ops: Ops, tensors: Tensors, module: str) -> None:
        self._ops, self._matrix = ops, ops.matrix(tensors[module])
        self._bias = ops.activations(floats(tensors, f"{module}.bias")[None])

    def __call__(self, *inputs: Array) -> Array:
        return self._ops.add(self._ops.linear(self._ops.join(inputs, axis=1), self._matrix), self._bias)


class _MarkovHead:
    """Gives what is added to a row's logits, from the token before its draft."""

    def __init__(self, ops: Ops, tensors: Tensors, design: DSparkDesign) -> None:
        self._ops, self._type, self._rank = ops, design.markov_type, design.markov_rank
        self._codes, self._output = (ops.matrix(tensors[f"markov_head.markov_w{number}"]) for number in (1, 2))
        if self._type != "vanilla":
            self._mix = _Biased(ops, tensors, f"markov_head.{'gate' if self._type == 'gated' else 'joint'}_proj")

    def code(self, token: Array) -> Array:
        return self._ops.embed(self._codes, token)

    def _recur(self, rows: Array, before: Sequence[Array]) -> Array:
        rank, tanh = self._rank, functions_for(rows).tanh
        state = self.code(before[0]) * 0
        for index, token in enumerate(before):
            mixed = self._mix(state, self.code(token), rows[index : index + 1])
            kept = _sigmoid(mixed[:, :rank])
            state = self._ops.add(kept * state, (1 - kept) * tanh(mixed[:, rank : 2 * rank]))
        return tanh(mixed[:, 2 * rank :])

    def __call__(self, rows: Array, before: Sequence[Array]) -> Array:
        """The bias of the last of the block's first `rows`. `before` has a token for each of them."""
        code = self._recur(rows, before) if self._type == "rnn" else self.code(before[-1])
        if self._type == "gated":
            code = code * _sigmoid(self._mix(rows[-1:], code))
        return self._ops.logits(self._ops.scale(code, 1.0), self._output)[0]  # scaling rounds it to the right type


class _BiasedSlots(Slots):
    _network: "DSpark"

    def _scores(self, path: Sequence[Array]) -> Array:
        logits, markov = self._logits[len(path) - 1], self._network.markov
        if markov is None:
            return logits
        before = path if self._design.from_anchor else [path[0], *path]  # the anchor's row is given the anchor too
        return logits + markov(self._rows[: len(before)], before)

    def best(self, path: Sequence[Array]) -> Array:
        return self._network.tokens_of(best_of(self._scores(path)))

    def scores(self, path: Sequence[Array]) -> tuple[Ids | None, Floats]:
        return self._network.ids, self._ops.read_floats(self._scores(path))

    def device_scores(self, path: Sequence[Array]) -> tuple[Array | None, Array]:
        return self._network.with_tokens(self._scores(path)[None])

    def confidence(self, path: Sequence[Array]) -> float | None:
        network, inputs = self._network, [self._drafting[len(path) - 1 : len(path)]]
        if network.judge is None:
            return None
        if network.judge_reads_markov and network.markov:
            inputs.append(network.markov.code(path[-1]))
        return float(_sigmoid(self._ops.read_floats(network.judge(*inputs)))[0, 0])


class DSpark(DFlash):
    def __init__(self, target: Trunk, weights: HeadWeights) -> None:
        super().__init__(target, weights)
        design, tensors = weights.design, weights.tensors
        assert isinstance(design, DSparkDesign)
        self.markov = _MarkovHead(self.ops, tensors, design) if design.markov_rank else None
        self.judge = _Biased(self.ops, tensors, "confidence_head.proj") if design.has_confidence else None
        self.judge_reads_markov = design.confidence_reads_markov

    def slots(self, rows: Array) -> Slots:
        return _BiasedSlots(self, rows)
