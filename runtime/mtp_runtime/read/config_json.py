"""A Hugging Face `config.json` as a model's shape."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import MINIFLOATS

from ..config import ModelConfig
from ..families import family_in_config
from ..families.base import Fields
from ..keys import Keys
from ..rope import llama3_stretch, yarn, yarn_gain

INSTEAD = "use the BF16 or FP8 release, an MLX conversion or a GGUF file"
# Keys that would change the maths, and the values at which they do not.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),  # of a Gated DeltaNet's norm
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "is_causal": (True,),
    "rope_traditional": (False,),
    "per_layer_config": (None, {}),
    "attn_logit_softcapping": (None, 0),
    "final_logit_softcapping": (None, 0),
    "model_file": (None,),  # code that mlx-lm runs in place of its own
}
# The keys in RoPE's section that any type may have (M-RoPE is plain RoPE for text), then each type's own.
_ROPE_KEYS = """rope_type type rope_theta partial_rotary_factor mrope_section mrope_interleaved
    original_max_position_embeddings finetuned"""
_ROPE_TYPES = {
    "default": "",
    "mrope": "",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor mscale mscale_all_dim beta_fast beta_slow truncate",
}


def text_keys(top: Keys) -> Keys:
    """The text model's keys, whether the config is flat or nested."""
    return Keys({**top.values, **Keys(top.section("text_config"), top.origin).values}, top.origin)


def _refuse_foreign_quantization(keys: Keys) -> None:
    for section in (keys.section("quantization"), keys.section("quantization_config")):
        overrides = [value for value in section.values() if isinstance(value, dict)]
        for scheme in (section.get("quant_method"), *(part.get("mode") for part in (section, *overrides))):
            if scheme not in (None, "affine", "mlx", "fp8", *MINIFLOATS):
                raise MtpError(f"{keys.origin}: {str(scheme).upper():.40} quantization is not supported; {INSTEAD}")


def fp8_block(top: Keys) -> tuple[int, int]:
    """The rows and columns that share a scale in FP8."""
    keys = Keys(text_keys(top).section("quantization_config"), top.origin)
    match keys.values.get("weight_block_size", [128, 128]):
        case [int(rows), int(columns)] if 0 < rows <= 2**24 and 0 < columns <= 2**24:
            return rows, columns
    raise keys.refuse("weight_block_size", "two positive whole numbers")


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


def _rope_section(text: Keys) -> Keys:
    """RoPE's own keys, from both of their places, with the type as `rope_type`."""
    merged: dict[str, Any] = {}
    for place in ("rope_parameters", "rope_scaling"):
        keys = Keys(text.section(place), text.origin)
        if any(isinstance(value, dict) for value in keys.values.values()):
            raise text.refuse(place, "the same for every layer, as nothing else is supported")
        kinds = {keys.choice(key, *_ROPE_TYPES) for key in ("type", "rope_type") if key in keys.values}
        if len(kinds) > 1 and kinds != {"default", "mrope"}:
            raise keys.refuse("type", f"the same as rope_type, which is {keys.values['rope_type']!r}")
        merged |= keys.values | ({"rope_type": min(kinds)} if kinds else {})
    return Keys({"rope_type": "default"} | merged, text.origin)


def _yarn(rope: Keys, context: int) -> Fields:
    def optional(key: str) -> float | None:
        return rope.number(key) if rope.values.get(key) else None

    original = rope.size("original_max_position_embeddings", context, most=2**31 - 1)
    factor = rope.number("factor", context / original if context > original else None)
    gain = rope.number("attention_factor") if "attention_factor" in rope.values else None
    if gain is None and (over := optional("mscale")) and (under := optional("mscale_all_dim")):
        gain = yarn_gain(factor, over) / yarn_gain(factor, under)
    settings = yarn(factor, original, optional("beta_fast"), optional("beta_slow"), gain, rope.switch("truncate", True))
    # Models' instructions for YaRN leave max_position_embeddings as it was.
    return {"yarn": settings, "context": min(max(context, int(original * factor)), 2**31 - 1)}


def _rope_scaling(rope: Keys, theta: float, rotated: int, context: int) -> Fields:
    match rope.values["rope_type"]:
        case "linear":
            return {"rope_stretch": (rope.number("factor"),) * (rotated // 2)}
        case "llama3":
            original = rope.number("original_max_position_embeddings", context)
            turns = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
            return {"rope_stretch": llama3_stretch(theta, rotated, rope.number("factor"), original, turns)}
        case "yarn":
            return _yarn(rope, context)
    return {}


def config_warnings(top: Keys) -> list[str]:
    """The settings that transformers passes over, as we do, but with which another engine gives other results."""
    text = text_keys(top)
    rope = _rope_section(family_in_config(str(top.values.get("model_type")), text).plain_keys(text)).values
    known = f"{_ROPE_KEYS} {_ROPE_TYPES[rope['rope_type']]}".split()
    named = [f"RoPE's {key:.40}" for key in rope if key not in known and (key, rope[key]) != ("factor", 1)]
    named += ["quantize_activations"] * bool(text.values.get("quantize_activations"))
    named += ["the code in auto_map"] * ("AutoModelForCausalLM" in str(text.values.get("auto_map")))
    notice = (
        f"{top.origin}: mtp-bench does not apply {', '.join(named[:8])}; an engine that does will give other results"
    )
    return [notice] if named else []


def parse_config(content: Mapping[str, Any], origin: Path) -> ModelConfig:
    """Reads the keys that all families share here, and the rest in the family's file."""
    top = Keys(content, origin)
    whole = text_keys(top)
    family = family_in_config(str(top.values.get("model_type")), whole)
    text = family.plain_keys(whole)
    _refuse_foreign_quantization(top)
    _refuse_foreign_quantization(text)
    for key, values in (_FIXED | {"attn_output_gate": (family.recipe.gated_attention,)}).items():
        text.choice(key, *values)

    width, heads = text.width("hidden_size"), text.size("num_attention_heads")
    head_size = text.size("head_dim", family.default_head_size or width // heads)
    context = text.size("max_position_embeddings", most=2**31 - 1)
    outside = {key: text.values[key] for key in ("original_max_position_embeddings",) if key in text.values}
    rope = Keys(text.values | _rope_section(text).values | outside, origin)  # transformers' order of precedence
    if family.default_rotated_share == 1 and "mtp_bench" not in content:  # libraries disagree on what it would mean
        rope.choice("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", family.default_rope_theta)
    rotated = int(head_size * min(2, rope.number("partial_rotary_factor", family.default_rotated_share)))
    own = family.from_config(whole)
    shared: dict[str, Any] = {
        "architecture": family.name,
        "recipe": family.recipe,
        "vocabulary": text.size("vocab_size", most=2**24),
        "width": width,
        "context": context,
        "recurrent": _recurrent_layers(text, hybrid="gated_delta" in own),
        "heads": heads,
        "kv_heads": text.size("num_key_value_heads", heads),
        "head_size": head_size,
        "eps": text.number("rms_norm_eps", 1e-6),
        "tied": bool(top.values.get("tie_word_embeddings") or text.values.get("tie_word_embeddings")),
        "rope_theta": theta,
        "rotated": rotated,
        "biased": tuple("qkvo" if text.values.get("attention_bias") else ""),
    }
    return ModelConfig(**shared | _rope_scaling(rope, theta, rotated, context) | own).checked(origin)
