"""The config of an MLX folder: RoPE as both mlx-lm and transformers read it, and all that a GGUF file implies."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..checkpoint import Checkpoint
from ..config import ModelConfig
from ..families import family_of
from ..read.config_json import parse_config
from ..read.gguf_names import shortest
from ..rope import Yarn, yarn_gain
from ..schema import Tensors, head_schema, trunk_schema


def yarn_section(yarn: Yarn) -> dict[str, Any]:
    section = {"rope_type": "yarn", **asdict(yarn)}
    if yarn.factor > 1 and not math.isclose(yarn.attention_factor, yarn_gain(yarn.factor)):
        section["mscale"] = (yarn.attention_factor - 1) / (yarn_gain(yarn.factor) - 1)  # mlx-lm reads only this
    return section


def with_nested_yarn(settings: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """A nested family's config with YaRN in `rope_parameters`, the one place where mlx-lm looks for it."""
    assert config.yarn
    text = dict(settings.get("text_config") or settings)
    given = (text.get("rope_parameters") or {}) | (text.pop("rope_scaling", None) or {})
    text["rope_parameters"] = {
        **{key: value for key, value in given.items() if key.startswith("mrope")},
        "rope_theta": shortest(config.rope_theta),
        "partial_rotary_factor": config.rotated / config.head_size,
        **yarn_section(config.yarn),
    }
    outer = {key: value for key, value in settings.items() if key not in ("rope_scaling", "rope_parameters")}
    return outer | {"text_config": text} if settings.get("text_config") else text


def spelt_out(settings: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """A config in the nested form, with every key that shapes the text model, and nothing of other towers."""
    family = family_of(config)
    outer = {key: value for key, value in settings.items() if key not in ("audio_config", "architectures")}
    text = (outer.get("text_config") or outer) | shape_settings(config) | family.to_config(config)
    text = {key: value for key, value in text.items() if not key.startswith("quantization")}
    outer = outer if outer.get("text_config") else {key: outer.get(key) for key in ("model_type", "eos_token_id")}
    return outer | {"vocab_size": config.vocabulary, "text_config": text | {"model_type": f"{family.name}_text"}}


def _stretch_section(config: ModelConfig) -> dict[str, Any]:
    """The scaling that would give GGUF's factors. In Llama 3's, what a pair keeps is linear in its frequency."""
    stretch = np.array(config.rope_stretch or [1.0])
    factor = shortest(float(stretch.max()))
    between = (stretch > 1) & (stretch < stretch.max())
    if between.sum() < 2:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    kept = (1 / stretch[between] - 1 / factor) / (1 - 1 / factor)
    slope, intercept = np.polyfit(replace(config, rope_stretch=(), yarn=None).frequencies[between], kept, 1)
    if not (slope > 0 > intercept):
        return {"rope_type": "default"}  # which the caller finds to be wrong
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": round(float(1 - 1 / intercept), 4),
        "original_max_position_embeddings": round(-2 * math.pi * slope / intercept),
    }


def shape_settings(config: ModelConfig) -> dict[str, Any]:
    """The keys of `config.json` that all families have, except RoPE's and the biases'."""
    return {
        "vocab_size": config.vocabulary,
        "hidden_size": config.width,
        "num_hidden_layers": len(config.recurrent),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context,
        "rms_norm_eps": shortest(config.eps),
        "tie_word_embeddings": config.tied,
    }


def _implied_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    config, family, tokenizer = checkpoint.config, family_of(checkpoint.config), checkpoint.tokenizer
    own = {key: shortest(value) for key, value in family.to_config(config).items()}
    rope = own.pop("rope_parameters", {})
    if not config.global_attention:  # else the family has given a section for each type of layer
        rope["rope_theta"] = shortest(config.rope_theta)
        rope |= yarn_section(config.yarn) if config.yarn else _stretch_section(config)
    text = own | {
        **shape_settings(config),
        "attention_bias": bool(config.biased),
        "rope_parameters": rope,
        "eos_token_id": sorted(checkpoint.stop_ids) or None,
        "bos_token_id": tokenizer and tokenizer.backend.token_to_id(tokenizer.special.get("bos_token", "")),
    }
    if config.gated_delta:
        rope["partial_rotary_factor"] = config.rotated / config.head_size
        text["layer_types"] = ["linear_attention" if kind else "full_attention" for kind in config.recurrent]
        text["mtp_num_hidden_layers"] = int(checkpoint.head is not None)
    if family.nested:
        return {"model_type": family.name, "text_config": {"model_type": f"{family.name}_text"} | text}
    return {"model_type": family.name} | text


def from_gguf(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Any]]:
    """A config for a GGUF file, and the checkpoint with zeros for any bias that only the config calls for."""
    settings = _implied_settings(checkpoint)
    config, written = checkpoint.config, parse_config(settings, checkpoint.path)
    if written.rotated != config.rotated or not np.allclose(written.frequencies, config.frequencies, 1e-4, 0):
        raise MtpError(f"config.json cannot describe the RoPE of {checkpoint.path}; use --format gguf")
    if not set(config.biased) <= set(written.biased):
        raise MtpError(f"config.json cannot describe the attention biases of {checkpoint.path}; use --format gguf")
    config = replace(config, biased=written.biased)

    def filled(tensors: Tensors, of_head: bool) -> Tensors:
        schema = head_schema(config) if of_head else trunk_schema(config)
        return {n: Weight.of(np.zeros(s.shape, np.float32)) for n, s in schema.items() if n not in tensors} | tensors

    head = checkpoint.head and replace(checkpoint.head, tensors=filled(checkpoint.head.tensors, True))
    return replace(checkpoint, config=config, tensors=filled(checkpoint.tensors, False), head=head), settings


def generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """`generation_config.json`, for a checkpoint that has none."""
    settings: dict[str, Any] = {"eos_token_id": sorted(checkpoint.stop_ids) or None, **checkpoint.sampling}
    return settings | ({"do_sample": settings["temperature"] > 0} if "temperature" in settings else {})
