"""The contract between a model and a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .grids import Grid
from .kv_types import KvTypes
from .sampler import DeviceSampler
from .trees import Tree
from .weights import Floats, Stack, Weight, round_to

Array = Any  # a back end's own: activations [rows, width] of its float type, or token ids [rows]
Handle = Any  # weights as a back end holds them
Ids = NDArray[np.int32]
Shortlist = Callable[[Array], tuple[Ids, Floats]]  # from one row to its likely tokens, ascending, and their logits


@dataclass(frozen=True)
class GatedDeltaSpec:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled: bool  # value head m reads key head m % key_heads (GGUF's order), not m // ratio
    eps: float
    conv: Floats  # [channels, taps]
    decay_rate: Floats  # -exp(A_log)
    dt_bias: Floats
    norm: Floats

    @property
    def key_head_of(self) -> list[int]:
        ratio = self.value_heads // self.key_heads
        return [m % self.key_heads if self.tiled else m // ratio for m in range(self.value_heads)]


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    size: int
    gated: bool  # each head's query is followed by its output gate
    interleaved: bool  # RoPE pairs neighbours, not j with j + half
    eps: float
    query_norm: Floats | None
    key_norm: Floats | None
    frequencies: Floats  # radians per position, for each rotated pair
    stored: KvTypes | None = None  # None for the activations' type
    score_gain: float = 1.0  # over the usual scale
    rotated_gain: float = 1.0  # on the queries' rotated dimensions; needs a query norm, unless all are rotated
    window: int = 0  # a query sees only the keys that are nearer than this; 0 for all
    causal: bool = True  # if not, it sees the later rows of its own call too

    @property
    def score_scale(self) -> float:
        return float(self.score_gain * self.size**-0.5)

    def sight(self, length: int, count: int, tree: Tree | None = None) -> tuple[Ids, NDArray[np.bool_]]:
        """The positions of the last `count` of a cache's rows, and [count, length]: which rows each of those sees."""
        positions, base = np.arange(length, dtype=np.int32), length - len(tree or ())
        if tree:
            positions[base:] = base + tree.depths
        distances = positions[-count:, None] - positions
        seen = (distances >= 0) | (not self.causal)
        if tree:
            seen[:, base:] = tree.sees[-count:]
        return positions[-count:], seen & (abs(distances) < (self.window or length))

    def folded(self) -> "AttentionSpec":
        """The same attention with no `rotated_gain`, which has gone into the scores' scale or the query norm."""
        rotated = 2 * len(self.frequencies)
        if rotated == self.size or self.rotated_gain == 1:
            return replace(self, score_gain=self.score_gain * self.rotated_gain, rotated_gain=1.0)
        assert self.query_norm is not None
        gains = np.where(np.arange(self.size) < rotated, self.rotated_gain, 1).astype(np.float32)
        return replace(self, query_norm=self.query_norm * gains, rotated_gain=1.0)


SET_BACK = 1e4  # what ranks an expert behind all others: more than any router's logits differ by
PHASES = ("gdn", "attention", "experts", "lm_head", "drafting")


class Cost(NamedTuple):
    seconds: float
    bytes: int


# From rows of activations, and for each sequence its layers' states, its count of rows and its tree, to some arrays.
Program = Callable[[Array, Sequence[tuple[Sequence[Any], int, Tree | None]]], Sequence[Array]]


class Mlp(NamedTuple):
    gate: Handle
    up: Handle
    down: Handle


class Moe(NamedTuple):
    top_k: int
    router: Handle
    experts: Mlp | None  # None if the caller runs them, between `route` and `mix_experts`
    shared_gate: Handle | None = None  # None without a shared expert
    shared: Mlp | None = None
    normalized: bool = True  # the chosen experts' shares are rescaled to add up to 1
    # For each block of rows, its first row and the most experts that it may have, or 0. It keeps its first row's
    # experts and those to which the other rows give the largest shares, and those rows choose again among them.
    budgets: tuple[tuple[int, int], ...] = ()
    preferred: tuple[int, ...] = ()  # experts that rank before all others
    gelu: bool = False  # the routed experts are as in `gelu_mlp`
    gains: Handle | None = None  # on each expert's result, from `gamma`; the shares that are reported lack them
    router_input: Array | None = None  # what the router reads in this pass, if not what the experts do

    def routed_by(self, x: Array) -> Array:
        """What the router reads when the experts read `x`."""
        return x if self.router_input is None else self.router_input

    def blocks(self, rows: int) -> list[tuple[slice, int]]:
        """Each block's rows, and its budget."""
        ends = [*(first for first, _ in self.budgets[1:]), rows]
        return [(slice(first, end), budget) for (first, budget), end in zip(self.budgets, ends, strict=False)]


class Mixture(NamedTuple):
    output: Array
    experts: Array  # [rows, top_k], of any type of number
    shares: Array


class Vantage(NamedTuple):
    """The place of queries that are not those of a cache's rows."""

    end: int  # each sees what the row before this one would
    position: int  # for RoPE


class LayerState(Protocol):
    def copy(self) -> Self:
        """An independent copy, though the two may share memory."""

    def allocations(self) -> Mapping[int, int]:
        """Its memory, as bytes by an identity that is the same in the states that share them."""


class GatedDeltaState(LayerState, Protocol):
    def commit(self, rows: int) -> None:
        """Keeps the first `rows` of the last pass, which was speculative."""

    def gather(self, path: Sequence[int]) -> None:
        """Moves a path through that pass's tree to the front, before `commit`."""


class KvCache(LayerState, Protocol):
    @property
    def length(self) -> int: ...

    def truncate(self, length: int) -> None: ...

    def forget(self, before: int) -> None:
        """May free the rows before that one, to which nothing will attend again."""

    def lay_out(self, grids: Sequence[Grid], axes: Sequence[int]) -> None:
        """Says where the sequence's images are, those to come too, and which axis each rotated pair follows in them.

        A row's rotation then follows from its index alone, so rollback has nothing to undo. Copies keep it.
        """

    def gather(self, start: int, path: Sequence[int]) -> None:
        """Moves a path through the tree of rows from `start` on to their front, before `truncate`."""


class Ops(ABC):
    """One back end at one precision. The concrete methods suit those that work on NumPy arrays."""

    name: str  # "cpu" or "mlx"
    simd: str  # the kernels that run: an instruction set, "numpy", "metal"...
    dtype: str  # of activations, and by default of the KV cache
    threads: int | None = None
    quantizes_activations = False  # to 8 bits, for packed weights
    lazy = False  # results are computed after the call that asks for them returns
    frugal = False  # if it is set, `settle` gives working memory back to the system, though that costs time
    device = "cpu"  # or "gpu"
    sampler: DeviceSampler | None = None  # without one, the host samples

    @property
    def experts_read(self) -> int | None:
        """A running count of distinct experts per MoE call, if it is known without a device read."""
        return None

    @property
    def working_set(self) -> int | None:
        """The bytes that a GPU can keep resident, which may be well under the machine's memory."""
        return None

    def device_info(self) -> dict[str, Any]:
        """What the device says of itself."""
        return {}

    def take_peak_bytes(self) -> int | None:
        """The most that its own allocator, if it has one, has held since the last call, with its cache."""
        return None

    def enter(self, phase: str) -> None:  # noqa: B027
        """Charges the operations that follow to one of PHASES."""

    def costs(self) -> dict[str, Cost]:
        """Running totals by phase, or nothing if the back end cannot count them."""
        return {}

    # Loading.

    def loading(self, release: Callable[[NDArray[Any]], None]) -> AbstractContextManager[None]:
        """Surrounds the loading of a model. A back end that copies weights calls `release` on each part that it has."""
        return nullcontext()

    @abstractmethod
    def matrix(self, weight: Stack) -> Handle: ...

    def reads_in_place(self, weight: Weight) -> bool:
        """Whether `matrix` keeps the weight's own arrays, and so sees what is later written to them."""
        return False

    def guard(self, mapped: NDArray[np.uint8]) -> Callable[[], bool]:
        """Turns a failed read of a mapped file from a crash into zeros. The result says if that has happened."""
        return lambda: False

    def gamma(self, values: Floats) -> Handle:
        return np.ascontiguousarray(values)

    def activations(self, values: Floats) -> Array:
        return np.ascontiguousarray(round_to(values, self.dtype))

    def gated_delta_layer(self, spec: GatedDeltaSpec) -> Handle:
        return spec

    def attention_layer(self, spec: AttentionSpec) -> Handle:
        return spec

    @abstractmethod
    def gated_delta_state(self, layer: Handle) -> GatedDeltaState: ...

    @abstractmethod
    def kv_cache(self, layer: Handle) -> KvCache: ...

    # Moving data.

    def tokens(self, ids: Sequence[int]) -> Array:
        return np.array(ids, np.int32)

    def join(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate(arrays, axis)

    def read_tokens(self, tokens: Array) -> list[int]:
        return list(tokens.tolist())

    def read_floats(self, x: Array) -> Floats:
        return np.asarray(x, np.float32)

    @abstractmethod
    def read_state(self, state: GatedDeltaState | KvCache) -> tuple[Floats, Floats]:
        """S [value heads, key size, value size] and the conv window; or K and V [heads, rows held, size]."""

    # Scheduling, which only a lazy back end needs.

    def start(self, *arrays: Array) -> None:  # noqa: B027
        """Begins computing the arrays without waiting for them."""

    def finish(self, arrays: Sequence[Array], states: Sequence[GatedDeltaState | KvCache] = ()) -> None:  # noqa: B027
        """Waits for the arrays and the states, so that a timer around them means something."""

    def settle(self, states: Sequence[GatedDeltaState | KvCache]) -> None:  # noqa: B027
        """Finishes the work that the states depend on, and frees its temporary memory."""

    def running(self) -> AbstractContextManager[None]:
        """Surrounds a generation."""
        return nullcontext()

    def record(self, forward: Callable[[Array], Sequence[Array]]) -> Program | None:
        """The operations that `forward` calls, to be run again without Python; None if the back end cannot.

        It gets a stand-in for the rows, and gives each mixer the number of its layer in place of a state.
        """
        return None

    # The operations.

    @abstractmethod
    def embed(self, weight: Handle, tokens: Array) -> Array:
        """The tokens' rows of the weight. Id -1, which `argmax` gives for broken logits, reads the last row."""

    @abstractmethod
    def add(self, x: Array, y: Array) -> Array:
        """x + y. `y` may be a single row."""

    def scale(self, x: Array, factor: float) -> Array:
        return x * factor

    @abstractmethod
    def rms_norm(self, x: Array, gamma: Handle, eps: float) -> Array: ...

    def norm_runs(self, x: Array, gamma: Handle, eps: float) -> Array:
        """`rms_norm` of each run of as many columns as `gamma` has."""
        return self.rms_norm(x.reshape(x.shape[0], -1, gamma.shape[0]), gamma, eps).reshape(x.shape)

    def columns(self, x: Array, first: int, count: int) -> Array:
        return x[:, first : first + count]

    def add_norm(self, x: Array, delta: Array, gamma: Handle, eps: float) -> tuple[Array, Array]:
        """x + delta, and its norm."""
        total = self.add(x, delta)
        return total, self.rms_norm(total, gamma, eps)

    def layer_norm(self, x: Array, gamma: Handle, beta: Handle, eps: float) -> Array:
        """Both weights are made by `gamma`."""
        raise NotImplementedError

    def gelu(self, x: Array, exact: bool = False) -> Array:
        """GELU, in its tanh form unless `exact`."""
        raise NotImplementedError

    def gelu_gate(self, gate: Array, x: Array) -> Array:
        """gelu(gate) * x, in the tanh form."""
        raise NotImplementedError

    @abstractmethod
    def linear(self, x: Array, weight: Handle) -> Array: ...

    def biased_linear(self, x: Array, weight: Handle, bias: Array) -> Array:
        """`linear`, plus one row. It cannot be recorded."""
        return self.add(self.linear(x, weight), bias)

    def project(self, x: Array, weights: Sequence[Handle]) -> list[Array]:
        """Several products of one input, whatever their encodings."""
        return [self.linear(x, weight) for weight in weights]

    @abstractmethod
    def logits(self, x: Array, weight: Handle) -> Array:
        """As `linear`, but no more rounded than the back end must."""

    @abstractmethod
    def argmax(self, x: Array, weight: Handle) -> Array:
        """Each row's best token, lowest id on a tie, or -1 if any of its logits is not finite."""

    def some_logits(self, x: Array, weight: Handle, tokens: Array) -> Array:
        """`logits` of one row, for those tokens alone. They ascend."""
        return x @ self.embed(weight, tokens).T

    def soft_cap(self, logits: Array, cap: float) -> Array:
        """cap * tanh(logits / cap) in float32, and NaN where a logit is not finite. It may overwrite the logits."""
        if not np.isfinite(logits.sum()):
            logits[~np.isfinite(logits)] = np.nan
        np.tanh(np.multiply(logits, np.float32(1 / cap), out=logits), out=logits)
        return np.multiply(logits, np.float32(cap), out=logits)

    def best(self, logits: Array) -> Array:
        """As `argmax`, from the logits."""
        return np.where(np.isfinite(logits).all(-1), logits.argmax(-1), -1).astype(np.int32)

    def shortlist(self, weight: Handle, rows: int) -> Shortlist | None:
        """A cheap stand-in for `logits` that may miss the best token; None if the back end has none."""
        return None

    @abstractmethod
    def mlp(self, x: Array, weights: Mlp) -> Array: ...

    def gelu_mlp(self, x: Array, weights: Mlp) -> Array:
        """`mlp`, with tanh-GELU for SiLU."""
        return self.linear(self.gelu_gate(*self.project(x, weights[:2])), weights.down)

    @abstractmethod
    def moe(self, x: Array, weights: Moe) -> Mixture: ...

    def route(self, x: Array, weights: Moe) -> tuple[Ids, Array]:
        """The first step of `moe`: each row's experts, on the host, and their shares. Both are [rows, top_k]."""
        raise NotImplementedError

    def weighted(self, weights: Moe, experts: Array, shares: Array) -> Array:
        """The shares that `mix_experts` takes: times those experts' gains, if there are any."""
        return shares if weights.gains is None else (shares * weights.gains[experts]).astype(shares.dtype)

    def mix_experts(self, x: Array, weights: Moe, shared: Array | None, shares: Array, results: Array) -> Array:
        """The last step of `moe`. `results` has a row for each of `shares`; `shared` is any shared expert's."""
        raise NotImplementedError

    @abstractmethod
    def gated_delta(
        self, state: Any, *, qkv: Array, z: Array, a: Array, b: Array, speculative: bool, tree: Tree | None = None
    ) -> Array:
        """Conv, recurrence and gated norm. A speculative pass may be a tree, and `state.commit` must follow it."""

    @abstractmethod
    def attention(self, cache: Any, *, q: Array | None, k: Array, v: Array, tree: Tree | None = None) -> Array:
        """Norms, RoPE, attention and its gate. `q` may hold only the last rows; with None, it only fills the cache.

        A tree is of the cache's last rows: the new ones, and any speculative ones before them.
        """

    def recall(self, layer: Handle, cache: Any, q: Array, view: Tree | Vantage | None = None) -> Array:
        """`attention` by one layer's queries to another's cache, to which it adds nothing.

        Without a vantage, the queries are those of the cache's last rows.
        """
        raise NotImplementedError

    def grid_attention(self, layer: Handle, grid: Grid, axes: Sequence[int], *, q: Array, k: Array, v: Array) -> Array:
        """Attention among the cells of one image, which start at 0. The layer is not causal, and has only RoPE."""
        cache = self.kv_cache(layer)
        cache.lay_out([grid], axes)
        return self.attention(cache, q=q, k=k, v=v)
