"""BPE tokenizers from GGUF metadata: Gemma's, and byte-level ones, whose split pattern it names instead of holding.

As in llama.cpp, they normalize text to NFC only if a key says so, which older files lack.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from mtp_kernels.errors import MtpError

from ..keys import Keys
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
GEMMA, SPACE = "gemma4", "\u2581"  # that tokenizer's name, and what its tokens have for a space
STAND_IN_SPLIT = PRE_TOKENIZERS["qwen35"]
_ALIASES = {"qwen36": "qwen35", "deepseek-r1-qwen": "qwen2", "llama3": "llama-bpe", "llama-v3": "llama-bpe"}
SPECIAL_KEYS = {  # by the name that a template knows each token by
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "pad_token": "padding_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",
    "mask_token": "mask_token_id",
}
# Ways of changing the text before it is split, which we do not apply.
_MUST_BE_OFF = (
    *("add_space_prefix", "remove_extra_whitespaces", "precompiled_charsmap", "dna_auto_tags"),
    *("normalizer.lowercase", "normalizer.strip_accents"),
)
# Those that are read, and those that do not bear on byte-level BPE.
_KNOWN = re.compile(
    r"model|pre|tokens|merges|token_type(_count)?|\w+_token_ids?|add_\w+_token|normalizer\.nfc|suppress_tokens"
    r"|scores|clean_spaces|metaspace\.prepend_scheme"
)


def is_known_tokenizer_key(name: str) -> bool:
    key = name.removeprefix("tokenizer.ggml.")
    return key in _MUST_BE_OFF or bool(_KNOWN.fullmatch(key))


def _build(values: Mapping[str, Any], pre: str, path: Path) -> Tokenizer:
    tokens, kinds = values["tokens"], values["token_type"]
    merges = [tuple(merge.split(" ", 1)) for merge in values["merges"]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if pre == GEMMA:
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        backend.normalizer = normalizers.Replace(" ", SPACE)
        backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre == "llama-bpe"))
        backend.pre_tokenizer, backend.decoder = PRE_TOKENIZERS[pre], decoders.ByteLevel()
        if values.get("normalizer.nfc"):
            backend.normalizer = normalizers.NFC()
    added = {int(TokenType.CONTROL): True, int(TokenType.USER_DEFINED): False}
    backend.add_tokens(
        [
            AddedToken(t, special=added[kind], normalized=False)
            for t, kind in zip(tokens, kinds, strict=True)
            if kind in added
        ]
    )
    special = {
        name: tokens[values[key]] for name, key in SPECIAL_KEYS.items() if 0 <= values.get(key, -1) < len(tokens)
    }
    needs_bos = pre == GEMMA and "bos_token" in special  # as in llama.cpp, since its first files said otherwise
    first = ["bos_token"] if needs_bos or values.get("add_bos_token", pre == "llama-bpe") else []
    last = ["eos_token"] if values.get("add_eos_token") else []
    if first or last:
        ends = [{"id": name, "ids": [values[f"{name}_id"]], "tokens": [special[name]]} for name in first + last]
        backend.post_processor = processors.TemplateProcessing(single=[*first, "$A", *last], special_tokens=ends)
    template, for_tools = (values.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    return Tokenizer(backend, template, special, path, for_tools)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path) -> Tokenizer | None:
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if "tokens" not in values:
        return None
    pre = _ALIASES.get(str(values.get("pre")), str(values.get("pre")))
    if values.get("model") == GEMMA:
        pre = GEMMA
    elif values.get("model") != "gpt2" or pre not in PRE_TOKENIZERS:
        raise MtpError(
            f"{path}: its tokenizer ({values.get('model')!s:.20}, {pre:.20}) is not supported; "
            f"use the safetensors release, or a file whose tokenizer is one of {', '.join(PRE_TOKENIZERS)}, {GEMMA}"
        )
    for key in _MUST_BE_OFF:
        if values.get(key):
            raise Keys(metadata, path).refuse(f"tokenizer.ggml.{key}", "off, as nothing else is supported")
    try:
        return _build(values, pre, path)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise MtpError(f"{path}: its tokenizer is damaged ({error!s:.80}); download it again") from error
