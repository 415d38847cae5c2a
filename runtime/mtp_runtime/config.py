"""A model's shape, and the recipe of its layers."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats, round_to

from .rope import Yarn


@dataclass(frozen=True)
class Recipe:
    """What all models of a family have in common, beyond the plainest decoder."""

    query_key_norms: bool = False
    gated_attention: bool = False  # each head's query is followed by a gate for its output
    raw_norms: bool = False  # its official files store most norms as gamma - 1
    holds_head: bool = False  # its files have a place for an MTP head
    has_assistant: bool = False  # it drafts with a small model that reads its cache, and never with an MTP head
    gguf_pairs_neighbours: bool = False  # GGUF reorders query and key rows, so that RoPE's partners are neighbours
    gguf_tiles_value_heads: bool = False  # GGUF reorders GDN value heads, so that m reads key head m % key_heads
    value_norm: bool = False  # each head's value is normed, with no weight
    sandwiched: bool = (
        False  # a branch's output is normed too, a layer's is scaled, and experts have an MLP beside them
    )
    gelu: bool = False  # MLPs gate with tanh-GELU, not SiLU
    rounds_embedding_scale: bool = False  # to the activations' type


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    scores: float | None = None  # attention's; None for one over the root of the head size
    residual: float = 1.0  # on what each mixer and MLP adds
    logits: float = 1.0


@dataclass(frozen=True)
class Sight:
    """Which keys a layer's queries see."""

    window: int = 0  # only those nearer than this; 0 for all
    causal: bool = True  # if not, the later rows of their own pass too


@dataclass(frozen=True)
class GlobalAttention:
    """The layers that see every key, in a model whose other sizes are those of its sliding layers."""

    kv_heads: int
    head_size: int
    rope_theta: float
    turning: int  # RoPE pairs up the whole head, but turns only this many of the pairs
    keys_are_values: bool  # there is no `v_proj`: a value is its key, before the norm and RoPE


@dataclass(frozen=True)
class GatedDeltaConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    shared_width: int  # 0 without a shared expert
    normalized: bool = True  # the chosen experts' shares are rescaled to add up to 1
    dense_layers: tuple[int, ...] = ()  # those with a plain MLP in place of experts
    dense_width: int = 0  # of those, or of the MLP that a sandwiched layer has beside its experts


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # its family's name
    recipe: Recipe = field(repr=False)  # it follows from the architecture
    vocabulary: int
    width: int
    context: int
    recurrent: tuple[bool, ...]  # per layer: Gated DeltaNet, or attention
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int  # of one expert, in a MoE
    eps: float
    tied: bool
    rope_theta: float
    rotated: int  # dimensions of each head
    rope_stretch: tuple[float, ...] = ()  # what divides each pair's frequency, if anything
    biased: tuple[str, ...] = ()  # the attention projections that have a bias: "q", "k", "v", "o"
    gated_delta: GatedDeltaConfig | None = None
    moe: MoeConfig | None = None
    gguf_order: bool = False  # rows are ordered as in GGUF; the recipe says which that affects
    multipliers: Multipliers = Multipliers()
    yarn: Yarn | None = None  # from `rope.yarn`; it applies on top of `rope_stretch`, and in the head too
    sights: tuple[Sight, ...] = ()  # per layer, if any has other than the default
    global_attention: GlobalAttention | None = None
    shared_kv_layers: int = 0  # this many last layers have no cache, and read the last one of their own type
    doubles_mlps: bool = False  # those layers' MLPs are twice as wide
    layer_input_width: int = 0  # of the input that each layer gets from the token itself
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap)

    def sight(self, layer: int) -> Sight:
        return self.sights[layer] if self.sights else Sight()

    def embedding_scale(self, dtype: str) -> float:
        factor = self.multipliers.embedding
        return float(round_to(np.array(factor), dtype)) if self.recipe.rounds_embedding_scale else factor

    @property
    def window(self) -> int:
        """The widest of its layers' windows; 0 if none slides."""
        return max((sight.window for sight in self.sights), default=0)

    def of_layer(self, layer: int) -> "ModelConfig":
        """The config with that layer's own sizes of attention, and its RoPE."""
        if (own := self.global_attention) is None or self.sight(layer).window:
            return self
        stretch = (1.0,) * own.turning + (math.inf,) * (own.head_size // 2 - own.turning)
        sizes = replace(self, kv_heads=own.kv_heads, head_size=own.head_size, rotated=own.head_size)
        return replace(sizes, rope_theta=own.rope_theta, rope_stretch=stretch)

    def projections(self, layer: int) -> str:
        """Which of `q_proj`, `k_proj` and `v_proj` an attention layer has."""
        if layer >= self.cached_layers:
            return "q"
        own = self.global_attention
        return "qk" if own and own.keys_are_values and not self.sight(layer).window else "qkv"

    @property
    def cached_layers(self) -> int:
        """How many layers have a state of their own. They come first."""
        return len(self.recurrent) - self.shared_kv_layers

    def last_cache(self, like: Sight) -> int | None:
        """The last layer with a cache that slides if that does, and else the last whose cache does not."""
        alike = (n for n in range(self.cached_layers) if bool(self.sight(n).window) == bool(like.window))
        return max(alike, default=None)

    def dense_width(self, layer: int) -> int:
        """The width of a layer's plain MLP."""
        width = self.moe.dense_width if self.moe else self.mlp_width
        return 2 * width if self.doubles_mlps and layer >= self.cached_layers else width

    @property
    def pairs_neighbours(self) -> bool:
        return self.gguf_order and self.recipe.gguf_pairs_neighbours

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer not in self.moe.dense_layers

    @property
    def expert_layers(self) -> int:
        return sum(map(self.has_experts, range(len(self.recurrent))))

    def of_head(self, experts: int = 0, dense_width: int = 0) -> "ModelConfig":
        """The shape of its MTP head's body: one attention layer, with no multipliers.

        `experts` is the head's own count, if known: pruning a trunk's experts often leaves the head's whole. With
        `dense_width`, it has a plain MLP instead.
        """
        if dense_width:
            return replace(self, moe=None, mlp_width=dense_width).of_head()
        moe = self.moe and replace(self.moe, dense_layers=(), experts=experts or self.moe.experts)
        return replace(self, recurrent=(False,), moe=moe, multipliers=Multipliers())

    @property
    def frequencies(self) -> Floats:
        exponents = np.arange(0, self.rotated, 2, dtype=np.float32) / self.rotated
        plain = 1 / np.float32(self.rope_theta) ** exponents / (self.rope_stretch or 1)
        return np.asarray(plain / self.yarn.stretch(self.rope_theta, self.rotated) if self.yarn else plain, np.float32)

    def checked(self, origin: Path) -> "ModelConfig":
        gdn, moe, wide = self.gated_delta, self.moe, self.global_attention
        problems = {
            "query heads are not a multiple of key heads": self.heads % self.kv_heads
            or (wide and self.heads % wide.kv_heads),
            "the global layers' head size is odd": wide and wide.head_size % 2,
            "a layer that shares KV has no earlier one of its type": (
                self.cached_layers and any(self.last_cache(sight) is None for sight in set(self.sights))
            ),
            "RoPE's dimensions do not fit a head": not 0 < self.rotated <= self.head_size or self.rotated % 2,
            "YaRN needs a RoPE base above 1": self.yarn and self.rope_theta <= 1,
            "this family cannot use YaRN on a part of each head": (
                self.yarn and self.rotated < self.head_size and not self.recipe.query_key_norms
            ),
            "GDN value heads are not a multiple of key heads": gdn and gdn.value_heads % gdn.key_heads,
            "more experts are chosen than there are": moe and moe.top_k > moe.experts,
        }
        for problem, present in problems.items():
            if present:
                raise MtpError(f"{origin}: {problem}; restore the model's original configuration")
        return self
