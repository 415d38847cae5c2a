"""A model's shape, and how to get it from a Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Floats

HYBRIDS = ("qwen3_5_moe", "qwen3_5")
ARCHITECTURES = (*HYBRIDS, "llama", "qwen2", "qwen3")
_INSTEAD = "use the BF16 release, an MLX affine conversion or a GGUF file"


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
    shared_width: int


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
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
    gguf_order: bool = False  # GDN value heads, or Llama's query and key rows, are ordered as in GGUF

    @property
    def hybrid(self) -> bool:
        return self.architecture in HYBRIDS

    @property
    def query_key_norms(self) -> bool:
        return self.architecture not in ("llama", "qwen2")

    @property
    def frequencies(self) -> Floats:
        exponents = np.arange(0, self.rotated, 2, dtype=np.float32) / self.rotated
        return np.asarray(1 / np.float32(self.rope_theta) ** exponents / (self.rope_stretch or 1), np.float32)

    def checked(self, origin: Path) -> "ModelConfig":
        gdn, moe = self.gated_delta, self.moe
        problems = {
            "query heads are not a multiple of key heads": self.heads % self.kv_heads,
            "RoPE's dimensions do not fit a head": not 0 < self.rotated <= self.head_size or self.rotated % 2,
            "GDN value heads are not a multiple of key heads": gdn and gdn.value_heads % gdn.key_heads,
            "more experts are chosen than there are": moe and moe.top_k > moe.experts,
        }
        for problem, present in problems.items():
            if present:
                raise MtpError(f"{origin}: {problem}; restore the model's original configuration")
        return self


class Settings:
    """Typed reads from a file's keys. Sizes are bounded, so that none can exhaust time or memory."""

    def __init__(self, values: Mapping[str, Any], origin: Path) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    def refuse(self, key: str, wanted: str) -> MtpError:
        found = f"is {self.values[key]!r:.60}" if key in self.values else "is missing"
        return MtpError(f"{self.origin}: {key} {found}; it must be {wanted}")

    def size(self, key: str, default: int | None = None, most: int = 4096, least: int = 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def width(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, most=2**16)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise self.refuse(key, "a positive number")
        return float(value)

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return value

    def choice(self, key: str, *supported: Any) -> Any:
        """The first of `supported` is the default."""
        if self.values.get(key, supported[0]) not in supported:
            raise self.refuse(key, f"{' or '.join(map(repr, supported))}, as nothing else is supported")
        return self.values.get(key, supported[0])


def refuse_foreign_quantization(top: Settings) -> None:
    for section in (top.section("quantization"), top.section("quantization_config")):
        overrides = [value for value in section.values() if isinstance(value, dict)]
        for scheme in (section.get("quant_method"), *(part.get("mode") for part in (section, *overrides))):
            if scheme not in (None, "affine", "mlx"):
                raise MtpError(f"{top.origin}: {str(scheme).upper():.40} quantization is not supported; {_INSTEAD}")


def refuse_foreign_tensor(file: Path, name: str, scheme: str) -> MtpError:
    return MtpError(f"{file}: {name} uses {scheme} quantization, which is not supported; {_INSTEAD}")


def _recurrent_layers(text: Settings, hybrid: bool) -> tuple[bool, ...]:
    count = text.size("num_hidden_layers", most=1024)
    kinds = text.values.get("layer_types")
    if kinds is None:
        interval = text.size("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(count))
    known = ("full_attention", "linear_attention") if hybrid else ("full_attention",)
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise text.refuse("layer_types", f"a list of {count} layers, each {' or '.join(known)}")
    return tuple(kind == "linear_attention" for kind in kinds)


def _rope_stretch(rope: Settings, theta: float, rotated: int) -> tuple[float, ...]:
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", "mrope", "linear", "llama3")
    if kind in ("default", "mrope"):
        return ()
    factor = rope.number("factor")
    if kind == "linear":
        return (factor,) * (rotated // 2)
    # Pairs that turn often within the original context keep their speed; slow ones are stretched.
    turns = rope.number("original_max_position_embeddings") / (
        2 * math.pi * theta ** (np.arange(0, rotated, 2) / rotated)
    )
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())


def parse_config(content: Mapping[str, Any], origin: Path) -> ModelConfig:
    top = Settings(content, origin)
    text = Settings({**top.values, **top.section("text_config")}, origin)
    architecture = str(top.values.get("model_type")).removesuffix("_text")
    if architecture == "qwen3_5_mtp":
        architecture = "qwen3_5_moe" if text.values.get("num_experts") else "qwen3_5"
    if architecture not in ARCHITECTURES:
        raise MtpError(f"{origin}: unknown architecture {architecture!r:.60}; use one of {', '.join(ARCHITECTURES)}")
    refuse_foreign_quantization(top)
    hybrid, sparse = architecture in HYBRIDS, architecture == "qwen3_5_moe"
    text.choice("hidden_act", "silu", "swish")
    text.choice("mlp_bias", False)
    text.choice("use_sliding_window", False)

    width, heads = text.width("hidden_size"), text.size("num_attention_heads")
    head_size = text.size("head_dim", width // heads)
    rope = Settings({**text.values, **text.section("rope_parameters"), **text.section("rope_scaling")}, origin)
    theta = rope.number("rope_theta", None if hybrid else 1e4)
    rotated = int(head_size * min(2, rope.number("partial_rotary_factor", 0.25 if hybrid else 1)))
    biased = "qkv" if architecture == "qwen2" else "qkvo" if text.values.get("attention_bias") else ""
    gated_delta = moe = None
    if hybrid:
        gated_delta = GatedDeltaConfig(
            key_heads=text.size("linear_num_key_heads"),
            value_heads=text.size("linear_num_value_heads"),
            key_size=text.size("linear_key_head_dim"),
            value_size=text.size("linear_value_head_dim"),
            taps=text.size("linear_conv_kernel_dim", least=2),
        )
    if sparse:
        text.choice("norm_topk_prob", True)
        moe = MoeConfig(
            text.size("num_experts"), text.size("num_experts_per_tok"), text.width("shared_expert_intermediate_size")
        )
    return ModelConfig(
        architecture=architecture,
        vocabulary=text.size("vocab_size", most=2**24),
        width=width,
        context=text.size("max_position_embeddings", most=2**31 - 1),
        recurrent=_recurrent_layers(text, hybrid),
        heads=heads,
        kv_heads=text.size("num_key_value_heads", heads),
        head_size=head_size,
        mlp_width=text.width("moe_intermediate_size" if sparse else "intermediate_size"),
        eps=text.number("rms_norm_eps", 1e-6),
        tied=bool(top.values.get("tie_word_embeddings") or text.values.get("tie_word_embeddings")),
        rope_theta=theta,
        rotated=rotated,
        rope_stretch=_rope_stretch(rope, theta, rotated),
        biased=tuple(biased),
        gated_delta=gated_delta,
        moe=moe,
    ).checked(origin)
