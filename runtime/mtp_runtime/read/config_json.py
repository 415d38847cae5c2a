"""A Hugging Face `config.json` as a model's shape."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError

from ..config import ModelConfig
from ..families import family_in_config
from ..keys import Keys

_INSTEAD = "use the BF16 release, an MLX affine conversion or a GGUF file"


def refuse_foreign_quantization(top: Keys) -> None:
    for section in (top.section("quantization"), top.section("quantization_config")):
        overrides = [value for value in section.values() if isinstance(value, dict)]
        for scheme in (section.get("quant_method"), *(part.get("mode") for part in (section, *overrides))):
            if scheme not in (None, "affine", "mlx"):
                raise MtpError(f"{top.origin}: {str(scheme).upper():.40} quantization is not supported; {_INSTEAD}")


def refuse_foreign_tensor(file: Path, name: str, scheme: str) -> MtpError:
    return MtpError(f"{file}: {name} uses {scheme} quantization, which is not supported; {_INSTEAD}")


def _recurrent_layers(text: Keys, hybrid: bool) -> tuple[bool, ...]:
    count = text.size("num_hidden_layers", most=1024)
    kinds = text.values.get("layer_types")
    if kinds is None:
        interval = text.size("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(count))
    known = ("full_attention", "linear_attention") if hybrid else ("full_attention",)
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise text.refuse("layer_types", f"a list of {count} layers, each {' or '.join(known)}")
    return tuple(kind == "linear_attention" for kind in kinds)


def _rope_stretch(rope: Keys, theta: float, rotated: int) -> tuple[float, ...]:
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
    """Reads the keys that all families share here, and the rest in the family's file."""
    top = Keys(content, origin)
    text = Keys({**top.values, **top.section("text_config")}, origin)
    family = family_in_config(str(top.values.get("model_type")), text)
    refuse_foreign_quantization(top)
    text.choice("hidden_act", "silu", "swish")
    text.choice("mlp_bias", False)
    text.choice("use_sliding_window", False)

    width, heads = text.width("hidden_size"), text.size("num_attention_heads")
    head_size = text.size("head_dim", family.default_head_size or width // heads)
    rope = Keys({**text.values, **text.section("rope_parameters"), **text.section("rope_scaling")}, origin)
    theta = rope.number("rope_theta", family.default_rope_theta)
    rotated = int(head_size * min(2, rope.number("partial_rotary_factor", family.default_rotated_share)))
    own = family.from_config(text)
    shared: dict[str, Any] = {
        "architecture": family.name,
        "recipe": family.recipe,
        "vocabulary": text.size("vocab_size", most=2**24),
        "width": width,
        "context": text.size("max_position_embeddings", most=2**31 - 1),
        "recurrent": _recurrent_layers(text, hybrid="gated_delta" in own),
        "heads": heads,
        "kv_heads": text.size("num_key_value_heads", heads),
        "head_size": head_size,
        "eps": text.number("rms_norm_eps", 1e-6),
        "tied": bool(top.values.get("tie_word_embeddings") or text.values.get("tie_word_embeddings")),
        "rope_theta": theta,
        "rotated": rotated,
        "rope_stretch": _rope_stretch(rope, theta, rotated),
        "biased": tuple("qkvo" if text.values.get("attention_bias") else ""),
    }
    return ModelConfig(**shared | own).checked(origin)
