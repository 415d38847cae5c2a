"""The keys that llama.cpp needs in a GGUF file: the model's shape, its tokenizer and its defaults."""

import json
import math
import warnings
from typing import Any

import gguf
import numpy as np
from gguf import TokenType
from tokenizers.models import BPE

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.weights import Floats

from ..checkpoint import Checkpoint
from ..config import ModelConfig
from ..families import family_of
from ..read.gguf_names import SAMPLING_NAMES, SAMPLING_PREFIX, STOPS_KEY
from ..read.gguf_tokenizer import GEMMA, PRE_TOKENIZERS, SPACE, SPECIAL_KEYS
from ..rope import Yarn, yarn_gain
from ..tokenizer import Tokenizer

_TELLTALE = "It's 12345 cafe\u0301s,\n\n  (हिन्दी) I'VE a1 "  # each known pattern splits this differently
# Gemma's markup, which llama.cpp's parser sees only in tokens that are not control tokens.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')


def _is_linear(config: ModelConfig) -> bool:
    return len(set(config.rope_stretch)) == 1 and not config.yarn


def rope_factors(config: ModelConfig) -> Floats:
    """The tensor for a scaling that no key describes, which may be empty."""
    if wide := config.global_attention:  # it is for those layers alone
        return np.where(np.arange(wide.head_size // 2) < wide.turning, 1, 1e30).astype(np.float32)
    stretch = np.array(() if _is_linear(config) else config.rope_stretch, np.float32)
    if stretch.size and not family_of(config).gguf_rope_factors:
        raise MtpError(f"this RoPE scaling for {config.architecture} cannot be written as GGUF; use --format mlx")
    return stretch


def _rope_scaling(config: ModelConfig) -> dict[str, Any]:
    if not (yarn := config.yarn):
        return {"type": "linear", "factor": config.rope_stretch[0]} if _is_linear(config) else {}
    keys = {
        "type": "yarn",
        "factor": float(yarn.factor),
        "original_context_length": yarn.original_max_position_embeddings,
    }
    if not math.isclose(gain := yarn.attention_factor / yarn_gain(yarn.factor), 1):
        keys["attn_factor"] = gain
    unusual = [name for name in ("beta_fast", "beta_slow", "truncate") if getattr(yarn, name) != getattr(Yarn, name)]
    if unusual:
        notice = f"YaRN's {', '.join(unusual)} will be in the GGUF file, but llama.cpp uses its own defaults"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    return keys | {f"yarn_{name}": getattr(yarn, name) for name in unusual}


def add_shape(writer: gguf.GGUFWriter, config: ModelConfig, has_head: bool) -> None:
    keys: dict[str, Any] = {
        "block_count": len(config.recurrent) + has_head,
        "context_length": config.context,
        "embedding_length": config.width,
        "vocab_size": config.vocabulary,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "rope.dimension_count": config.rotated,
        "rope.freq_base": float(config.rope_theta),
        **{f"rope.scaling.{key}": value for key, value in _rope_scaling(config).items()},
        **family_of(config).to_gguf(config),
    }
    if has_head:
        keys["nextn_predict_layers"] = 1
    if config.gated_delta:
        keys["attention.recurrent_layers"] = [*config.recurrent, *[False] * has_head]
    adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    adders |= {str: writer.add_string, bool: writer.add_bool}
    for key, value in keys.items():
        adders[type(value)](f"{writer.arch}.{key}", value)
    writer.add_layer_norm_rms_eps(config.eps)


def add_defaults(writer: gguf.GGUFWriter, source: Checkpoint) -> None:
    """The sampling defaults, and the stop tokens that the tokenizer does not imply."""
    for name, value in source.sampling.items():
        key = SAMPLING_PREFIX + SAMPLING_NAMES.get(name, name)
        writer.add_int32(key, min(value, 2**31 - 1)) if isinstance(value, int) else writer.add_float32(key, value)
    implied = source.tokenizer.stop_ids if source.tokenizer else frozenset()
    if others := sorted(token for token in source.stop_ids - implied if 0 <= token < source.config.vocabulary):
        writer.add_array(STOPS_KEY, sorted([*implied, *others]))
        for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
            add(token)  # llama.cpp reads only these


def _normalizes(tokenizer: Tokenizer, description: dict[str, Any] | None) -> bool:
    steps = description.get("normalizers", [description]) if description else []
    if other := {step["type"] for step in steps} - {"NFC"}:
        raise MtpError(f"{tokenizer.origin}: GGUF cannot describe its {min(other)} normalizer; use --format mlx")
    return bool(steps)


def _pre_tokenizer_name(tokenizer: Tokenizer) -> str:
    if own := tokenizer.backend.pre_tokenizer:
        for name, known in PRE_TOKENIZERS.items():
            if known.pre_tokenize_str(_TELLTALE) == own.pre_tokenize_str(_TELLTALE):
                return name
    raise MtpError(
        f"{tokenizer.origin}: its tokenizer is none of {', '.join(PRE_TOKENIZERS)}; convert with llama.cpp instead"
    )


def _is_gemmas(tokenizer: Tokenizer) -> bool:
    """Whether it merges characters, with a mark for spaces and bytes for what it lacks, and never splits a text."""
    backend, marked = tokenizer.backend, _TELLTALE.replace(" ", SPACE)
    normalized = backend.normalizer.normalize_str(_TELLTALE) if backend.normalizer else _TELLTALE
    pieces = backend.pre_tokenizer.pre_tokenize_str(normalized) if backend.pre_tokenizer else [(normalized, None)]
    merges = isinstance(backend.model, BPE) and backend.model.byte_fallback
    return bool(merges and [piece for piece, _ in pieces] == [marked])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer | None, vocabulary: int) -> None:
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    backend = tokenizer.backend
    description = json.loads(backend.to_str())
    writer.add_tokenizer_model(GEMMA if (is_gemmas := _is_gemmas(tokenizer)) else "gpt2")
    writer.add_add_space_prefix(False) if is_gemmas else writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
    tokens = [backend.id_to_token(number) for number in range(vocabulary)]
    kinds = [TokenType.UNUSED if t in (None, f"[PAD{n}]") else TokenType.NORMAL for n, t in enumerate(tokens)]
    for number in (backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256 * is_gemmas)):
        if number is not None and number < vocabulary:
            kinds[number] = TokenType.BYTE
    for number, added in backend.get_added_tokens_decoder().items():
        if number < vocabulary:
            is_hidden = added.special and added.content not in _SHOWN
            kinds[number] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    writer.add_token_list([f"[PAD{number}]" if token is None else token for number, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    if not is_gemmas and _normalizes(tokenizer, description["normalizer"]):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    special = {name: backend.token_to_id(tokenizer.special.get(name, "")) for name in SPECIAL_KEYS}
    sample = backend.encode("a")  # GGUF can put BOS before a text, and EOS after it
    before = sample.ids[: sample.special_tokens_mask.index(0)] if 0 in sample.special_tokens_mask else []
    after = sample.ids[len(before) + sample.special_tokens_mask.count(0) :]
    if len(before) > 1 or after not in ([], [special["eos_token"]]):
        raise MtpError(f"{tokenizer.origin}: GGUF cannot describe the tokens that it adds to a text; use --format mlx")
    for name, number in (special | ({"bos_token": before[0]} if before else {})).items():
        if number is not None:
            writer.add_uint32(f"tokenizer.ggml.{SPECIAL_KEYS[name]}", number)
    writer.add_add_bos_token(bool(before))
    if after:
        writer.add_add_eos_token(True)
    if tokenizer.template:
        writer.add_chat_template(tokenizer.stored_templates)
