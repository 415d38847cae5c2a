"""Gemma 4's text models, dense and with experts: sliding and global attention, and a norm on each side of a branch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..config import GlobalAttention, ModelConfig, MoeConfig, Multipliers, Recipe, Sight
from ..keys import Keys
from .base import Family, Fields

ASSISTANT_TYPES, ASSISTANT_IN_GGUF = ("gemma4_assistant", "gemma4_unified_assistant"), "gemma4-assistant"
_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 2**17, "vocab_size": 2**18}
_LONGEST = 2**31 - 1
_STILL = 1e30  # what divides the frequency of a pair that does not turn, in GGUF
# transformers' names, then mlx-lm's.
_OUR_NAMES = {".router.proj.": ".mlp.gate.", ".experts.switch_glu.": ".mlp.switch_mlp.", ".experts.": ".mlp.experts."}


def _sliding_layers(keys: Keys) -> list[bool]:
    count = keys.size("num_hidden_layers", most=1024)
    usual = [_SLIDING if (layer + 1) % 6 and layer < count - 1 else _GLOBAL for layer in range(count)]
    kinds = keys.values.get("layer_types", usual)
    valid = isinstance(kinds, list) and len(kinds) == count and all(kind in (_SLIDING, _GLOBAL) for kind in kinds)
    if not valid or kinds[-1] != _GLOBAL:  # libraries disagree on what a last layer that slides would mean
        raise keys.refuse("layer_types", f"a list of {count} layers, each {_SLIDING} or {_GLOBAL}, as the last is")
    return [kind == _SLIDING for kind in kinds]


def _rope(keys: Keys, kind: str) -> Keys:
    """RoPE's keys for one type of layer."""
    sections = Keys(keys.section("rope_parameters") or _ROPE, keys.origin)
    if kind not in sections.values:
        raise keys.refuse("rope_parameters", f"an object with {_SLIDING} and {_GLOBAL}")
    rope = Keys(sections.section(kind), keys.origin)
    rope.choice("factor", 1)
    if rope.choice("rope_type", *dict.fromkeys(("default", _ROPE[kind]["rope_type"]))) == "default":
        rope.choice("partial_rotary_factor", 1)
    return rope


def _global_sizes(keys: Keys, sliding: list[bool]) -> tuple[int, int]:
    """The global layers' KV heads and head size. Newer configs give them for each layer, and older ones once."""
    usual = Keys(_DEFAULTS | keys.values, keys.origin)
    kv_heads = usual.size("num_key_value_heads")
    if "per_layer_config" not in keys.values:
        own_heads = keys.size("num_global_key_value_heads", kv_heads)
        return own_heads if keys.switch("attention_k_eq_v", False) else kv_heads, keys.size("global_head_dim", 512)
    listed = {number.lstrip("0") or "0": own for number, own in keys.section("per_layer_config").items()}
    last, sizes = listed.get(str(len(sliding) - 1), {}), {"head_dim", "num_key_value_heads"}
    wanted = {str(layer): last for layer, slides in enumerate(sliding) if last and not slides}
    if not isinstance(last, dict) or last.keys() - sizes or {n: own for n, own in listed.items() if own} != wanted:
        raise keys.refuse("per_layer_config", "one head_dim and num_key_value_heads, for every global layer alone")
    own = Keys(usual.values | last, keys.origin)
    return own.size("num_key_value_heads"), own.size("head_dim")


def _shared_fields(width: int, sliding: list[bool], window: int) -> Fields:
    sights = tuple(Sight(window * slides) for slides in sliding)
    return {"sights": sights, "multipliers": Multipliers(embedding=width**0.5, scores=1.0)}


def _by_layer(keys: Keys, key: str, count: int) -> list[int]:
    """A GGUF key that holds a size, or one for each layer."""
    listed = keys.values.get(key)
    if isinstance(listed, list) and len(listed) != count:
        raise keys.refuse(key, f"a size, or a list of {count}")
    return [
        Keys({key: size}, keys.origin).width(key) for size in (listed if isinstance(listed, list) else [listed] * count)
    ]


def _pattern(keys: Keys) -> list[bool]:
    count, listed = keys.size("block_count", most=1024), keys.values.get("attention.sliding_window_pattern")
    if not isinstance(listed, list) or len(listed) != count or listed[-1]:
        raise keys.refuse("attention.sliding_window_pattern", f"a list of {count} layers, the last of which is global")
    return list(map(bool, listed))


def _kv_heads(keys: Keys, slides: bool) -> int:
    sliding, key = _pattern(keys), "attention.head_count_kv"
    counts = _by_layer(keys, key, len(sliding))
    if len(own := {count for count, kind in zip(counts, sliding, strict=True) if kind == slides}) > 1:
        raise keys.refuse(key, "the same in every layer of a type, as nothing else is supported")
    return min(own or counts)


class Gemma4(Family):
    name = gguf_name = "gemma4"
    recipe = Recipe(
        query_key_norms=True,
        value_norm=True,
        sandwiched=True,
        gelu=True,
        has_assistant=True,
        rounds_embedding_scale=True,
    )
    nested = True
    gguf_lists = ("attention.head_count_kv", "feed_forward_length")
    gguf_tensors = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale",
    }

    def claims(self, model_type: str, keys: Keys) -> bool:
        return model_type in (self.name, "gemma4_unified")

    def plain_keys(self, keys: Keys) -> Keys:
        """The sliding layers', as if there were no others."""
        keys.choice("rope_scaling", None)
        own = dict.fromkeys(("layer_types", "per_layer_config", "final_logit_softcapping", "partial_rotary_factor"))
        return Keys(_DEFAULTS | keys.values | own | {"rope_parameters": _rope(keys, _SLIDING).values}, keys.origin)

    def from_config(self, keys: Keys) -> Fields:
        keys.choice("hidden_activation", "gelu_pytorch_tanh")
        keys.choice("use_bidirectional_attention", None, "vision")  # which leaves text causal
        keys.choice("attention_bias", False)
        unified, sliding, rope = (
            "unified" in str(keys.values.get("model_type")),
            _sliding_layers(keys),
            _rope(keys, _GLOBAL),
        )
        kv_heads, size = _global_sizes(keys, sliding)
        turning = int(min(1, rope.number("partial_rotary_factor", 1)) * size // 2)
        keys_are_values = keys.switch("attention_k_eq_v", False)
        window = keys.size("sliding_window", 1024 if unified else 512, most=_LONGEST)
        fields: Fields = _shared_fields(keys.width("hidden_size"), sliding, window) | {
            "mlp_width": keys.width("intermediate_size"),
            "tied": keys.switch("tie_word_embeddings", True),
            "global_attention": GlobalAttention(kv_heads, size, rope.number("rope_theta"), turning, keys_are_values),
            "shared_kv_layers": keys.size("num_kv_shared_layers", 0, least=0, most=len(sliding)),
            "layer_input_width": keys.size("hidden_size_per_layer_input", 0 if unified else 256, least=0),
            "logit_cap": keys.number("final_logit_softcapping") if keys.values.get("final_logit_softcapping") else 0.0,
        }
        fields["doubles_mlps"] = keys.switch("use_double_wide_mlp", False) and fields["shared_kv_layers"] > 0
        if fields["layer_input_width"]:
            keys.choice("vocab_size_per_layer_input", keys.values.get("vocab_size", _DEFAULTS["vocab_size"]))
        if keys.switch("enable_moe_block", False):
            moe = MoeConfig(keys.size("num_experts"), keys.size("top_k_experts"), 0, dense_width=fields["mlp_width"])
            first_release = keys.values.get("expert_intermediate_size")
            fields |= {"moe": moe, "mlp_width": keys.width("moe_intermediate_size", first_release)}
        return fields

    def to_config(self, config: ModelConfig) -> Fields:
        """Every key, as mlx-lm's defaults are not transformers'."""
        wide, moe = config.global_attention, config.moe
        assert wide
        keys: Fields = {
            "hidden_activation": "gelu_pytorch_tanh",
            "intermediate_size": config.dense_width(0),
            "layer_types": [_SLIDING if sight.window else _GLOBAL for sight in config.sights],
            "sliding_window": config.window or 1,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_size,
            "global_head_dim": wide.head_size,
            "num_global_key_value_heads": wide.kv_heads,
            "attention_k_eq_v": wide.keys_are_values,
            "num_kv_shared_layers": config.shared_kv_layers,
            "use_double_wide_mlp": config.doubles_mlps,
            "hidden_size_per_layer_input": config.layer_input_width,
            "vocab_size_per_layer_input": config.vocabulary * bool(config.layer_input_width),
            "final_logit_softcapping": config.logit_cap or None,
            "enable_moe_block": moe is not None,
            "rope_parameters": {
                _SLIDING: _ROPE[_SLIDING] | {"rope_theta": config.rope_theta},
                _GLOBAL: _ROPE[_GLOBAL]
                | {"rope_theta": wide.rope_theta, "partial_rotary_factor": 2 * wide.turning / wide.head_size},
            },
        }
        if wide.kv_heads != config.kv_heads and not wide.keys_are_values:  # the older keys cannot say that
            sizes = {"head_dim": wide.head_size, "num_key_value_heads": wide.kv_heads}
            keys["per_layer_config"] = {str(n): sizes for n, sight in enumerate(config.sights) if not sight.window}
        if moe:
            keys |= {"num_experts": moe.experts, "top_k_experts": moe.top_k, "moe_intermediate_size": config.mlp_width}
        return keys

    def claims_gguf(self, architecture: str, keys: Keys) -> bool:
        return architecture in (self.gguf_name, ASSISTANT_IN_GGUF)

    def plain_gguf_keys(self, keys: Keys) -> Keys:
        """The sliding layers', as if there were no others."""
        keys.choice("rope.scaling.type", "none")
        for key in ("rope.scaling.factor", "rope.scaling.attn_factor", "rope.scale_linear"):
            keys.choice(key, 1, 0)
        size = keys.size("attention.key_length_swa")
        sliding = {
            "attention.head_count_kv": _kv_heads(keys, slides=True),
            "attention.key_length": size,
            "attention.value_length": keys.choice("attention.value_length_swa", size),
            "rope.dimension_count": keys.choice("rope.dimension_count_swa", size),
            "rope.freq_base": keys.number("rope.freq_base_swa", 1e4),
            "nextn_predict_layers": None,  # an assistant counts its own layers there
        }
        return Keys(keys.values | sliding, keys.origin)

    def from_gguf(self, keys: Keys) -> Fields:
        sliding, cap = _pattern(keys), "final_logit_softcapping"
        shared = keys.size("attention.shared_kv_layers", 0, least=0, most=len(sliding))
        shared = len(sliding) if keys.values["general.architecture"] == ASSISTANT_IN_GGUF else shared
        widths = _by_layer(keys, "feed_forward_length", len(sliding))
        doubled = [widths[0]] * (len(sliding) - shared) + [2 * widths[0]] * shared
        if len(set(widths)) > 1 and widths != doubled:
            raise keys.refuse("feed_forward_length", "the same in every layer, or double in those that share KV")
        window = keys.size("attention.sliding_window", most=_LONGEST)
        fields = _shared_fields(keys.width("embedding_length"), sliding, window) | {
            "mlp_width": widths[0],
            "doubles_mlps": len(set(widths)) > 1,
            "shared_kv_layers": shared,
            "layer_input_width": keys.size("embedding_length_per_layer_input", 0, least=0),
            "logit_cap": keys.number(cap, 30) if keys.values.get(cap, 30) else 0.0,  # llama.cpp's default
        }
        if keys.values.get("expert_count"):
            moe = MoeConfig(keys.size("expert_count"), keys.size("expert_used_count"), 0, dense_width=widths[0])
            fields |= {"moe": moe, "mlp_width": keys.width("expert_feed_forward_length")}
        return fields

    def from_gguf_tensors(self, keys: Keys, weights: Mapping[str, Weight]) -> Fields:
        size, found = keys.size("attention.key_length"), weights.get("rope_freqs.weight")
        keys.choice("attention.value_length", size)
        keys.choice("rope.dimension_count", size)
        factors = found.decode() if found and found.is_float and found.shape == (size // 2,) else np.zeros(1)
        turning = int((factors == 1).sum())
        if not (factors[turning:] >= _STILL / 2).all():
            raise MtpError(f"{keys.origin}: rope_freqs is not Gemma 4's proportional RoPE; convert the model again")
        first = _pattern(keys).index(False)
        keys_are_values = not any(f"blk.{first}.attn_{name}.weight" in weights for name in ("v", "qkv"))
        theta = keys.number("rope.freq_base")
        return {"global_attention": GlobalAttention(_kv_heads(keys, False), size, theta, turning, keys_are_values)}

    def to_gguf(self, config: ModelConfig) -> Fields:
        wide, moe, layers = config.global_attention, config.moe, range(len(config.recurrent))
        assert wide
        keys: dict[str, Any] = {
            "feed_forward_length": list(map(config.dense_width, layers))
            if config.doubles_mlps
            else config.dense_width(0),
            "attention.head_count_kv": [config.of_layer(layer).kv_heads for layer in layers],
            "attention.sliding_window": config.window or 1,
            "attention.sliding_window_pattern": [bool(sight.window) for sight in config.sights],
            "attention.shared_kv_layers": config.shared_kv_layers,
            "embedding_length_per_layer_input": config.layer_input_width,
            "final_logit_softcapping": float(config.logit_cap),
            "rope.freq_base": wide.rope_theta,
            "rope.freq_base_swa": config.rope_theta,
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: wide.head_size, f"{key}_swa": config.head_size}
        if moe:
            keys |= {"expert_count": moe.experts, "expert_used_count": moe.top_k}
            keys["expert_feed_forward_length"] = config.mlp_width
        return keys

    def our_name(self, stored: str) -> str:
        return next((stored.replace(theirs, ours) for theirs, ours in _OUR_NAMES.items() if theirs in stored), stored)

    def mlx_name(self, ours: str) -> str:
        if ours.endswith(".mlp.gate"):
            return ours.removesuffix("mlp.gate") + "router.proj"
        return ours.replace(".mlp.switch_mlp.", ".experts.switch_glu.")
