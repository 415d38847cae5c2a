"""Byte-level BPE tokenizers from GGUF metadata, which names a split pattern instead of holding it.

Like llama.cpp, and unlike Qwen's tokenizer.json, they do not normalize text to NFC.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

from mtp_kernels.errors import MtpError

from ..tokenizer import Tokenizer


def _split_pattern(letters: str, digits: str) -> str:
    return "|".join(
        (
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
            rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
            rf"\p{{N}}{digits}",
            rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
            r"\s*[\r\n]+|\s+(?!\S)|\s+",
        )
    )


def _splitting(pattern: str, then_as_gpt2: bool = False) -> Any:
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_as_gpt2)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytewise])


PRE_TOKENIZERS: dict[str, Any] = {
    "qwen35": _splitting(_split_pattern(r"\p{L}\p{M}", "")),
    "qwen2": _splitting(_split_pattern(r"\p{L}", "")),
    "llama-bpe": _splitting(_split_pattern(r"\p{L}", "{1,3}")),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _splitting(r"\p{N}", then_as_gpt2=True)),
    "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
}
STAND_IN_SPLIT = PRE_TOKENIZERS["qwen35"]


def _build(values: Mapping[str, Any], pre: str, path: Path) -> Tokenizer:
    tokens, kinds = values["tokens"], values["token_type"]
    merges = [tuple(merge.split(" ", 1)) for merge in values["merges"]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre == "llama-bpe"))
    backend.pre_tokenizer, backend.decoder = PRE_TOKENIZERS[pre], decoders.ByteLevel()
    added = {int(TokenType.CONTROL): True, int(TokenType.USER_DEFINED): False}
    backend.add_tokens(
        [
            AddedToken(t, special=added[kind], normalized=False)
            for t, kind in zip(tokens, kinds, strict=True)
            if kind in added
        ]
    )
    ids = {"bos_token": "bos_token_id", "eos_token": "eos_token_id", "pad_token": "padding_token_id"}
    special = {name: tokens[values[key]] for name, key in ids.items() if key in values}
    if values.get("add_bos_token", pre == "llama-bpe"):
        first = [(special["bos_token"], values["bos_token_id"])]
        backend.post_processor = processors.TemplateProcessing(
            single=[special["bos_token"], "$A"], special_tokens=first
        )
    return Tokenizer(backend, values.get("tokenizer.chat_template"), special, path)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path) -> Tokenizer | None:
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if "tokens" not in values:
        return None
    pre = str(values.get("pre")).replace("qwen36", "qwen35")
    if values.get("model") != "gpt2" or pre not in PRE_TOKENIZERS:
        raise MtpError(
            f"{path}: its tokenizer ({values.get('model')!s:.20}, {pre:.20}) is not supported; "
            f"use the safetensors release, or a file whose tokenizer is one of {', '.join(PRE_TOKENIZERS)}"
        )
    try:
        return _build(values, pre, path)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise MtpError(f"{path}: its tokenizer is damaged ({error!s:.80}); download it again") from error
