"""The keys that llama.cpp needs in a GGUF file: the model's shape and its tokenizer."""

import json
from typing import Any

import gguf
from gguf import TokenType

from mtp_kernels.errors import MtpError

from ..config import ModelConfig
from ..families import family_of
from ..read.gguf_tokenizer import PRE_TOKENIZERS
from ..tokenizer import Tokenizer

_TELLTALE = "It's 12345 cafe\u0301s,\n\n  (हिन्दी) I'VE a1 "  # each known pattern splits this differently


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
        **family_of(config).to_gguf(config),
    }
    if has_head:
        keys["nextn_predict_layers"] = 1
    if config.gated_delta:
        keys["attention.recurrent_layers"] = [*config.recurrent, *[False] * has_head]
    adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in keys.items():
        adders[type(value)](f"{writer.arch}.{key}", value)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.eps)


def _pre_tokenizer_name(tokenizer: Tokenizer) -> str:
    if own := tokenizer.backend.pre_tokenizer:
        for name, known in PRE_TOKENIZERS.items():
            if known.pre_tokenize_str(_TELLTALE) == own.pre_tokenize_str(_TELLTALE):
                return name
    raise MtpError(
        f"{tokenizer.origin}: its tokenizer is none of {', '.join(PRE_TOKENIZERS)}; convert with llama.cpp instead"
    )


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer | None, vocabulary: int) -> None:
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    backend = tokenizer.backend
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
    tokens = [backend.id_to_token(number) for number in range(vocabulary)]
    kinds = [TokenType.UNUSED if token is None else TokenType.NORMAL for token in tokens]
    for number, added in backend.get_added_tokens_decoder().items():
        if number < vocabulary:
            kinds[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    writer.add_token_list([f"[PAD{number}]" if token is None else token for number, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]])
    adders = {
        "bos_token": writer.add_bos_token_id,
        "eos_token": writer.add_eos_token_id,
        "pad_token": writer.add_pad_token_id,
    }
    for name, token in tokenizer.special.items():
        if (number := backend.token_to_id(token)) is not None:
            adders[name](number)
    writer.add_add_bos_token(bool(tokenizer.encode("")))
    if tokenizer.template:
        writer.add_chat_template(tokenizer.template)
