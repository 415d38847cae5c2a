"""How GGUF spells the names of tensors, keys and files, and its numbers."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mtp_kernels.errors import MtpError

from ..config import ModelConfig
from ..families import family_of
from ..schema import with_suffix

FLOAT_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
SYNTHETIC_KEY = "mtp_bench.synthetic"
STOPS_KEY = "tokenizer.ggml.eos_token_ids"  # Ollama's
SAMPLING_PREFIX = "general.sampling."
SAMPLING_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # the others are named as ours are
ROPE_FACTORS = "rope_freqs.weight"
_TRUNK = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_ASSISTANT = {
    "fc": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "lm_head": "token_embd",
    "norm": "output_norm",
}
_HEAD = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "embed_tokens": "embed_tokens",
    "lm_head": "shared_head_head",
}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"self_attn.{name[0]}_proj{bias}": f"attn_{name}{bias}"
        for name in ("q", "k", "v", "output")
        for bias in ("", ".bias")
    },
    **{
        f"mlp.{module}{name}_proj": f"ffn_{name}{suffix}"
        for name in ("gate", "up", "down")
        for module, suffix in (("", ""), ("switch_mlp.", "_exps"), ("shared_expert.", "_shexp"))
    },
}
_ENDING = re.compile(r"([-_.](ud-)?(i?q\d\w*|b?f16|f32|mxfp4\w*))?(-\d{5}-of-\d{5})?\.gguf$")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def shortest(value: Any) -> Any:
    """A float32 as it was typed: 0.95, not 0.949999988."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value))) if isinstance(value, float) else value


def tensor_name(config: ModelConfig, name: str, of_head: bool) -> str:
    head_block = len(config.recurrent)
    if not name.startswith("layers."):
        own = _TRUNK if config.cached_layers else _ASSISTANT
        return with_suffix(f"blk.{head_block}.nextn.{_HEAD[name]}" if of_head else own[name])
    _, index, inner = name.split(".", 2)
    renamed = family_of(config).gguf_tensors.get(inner) or _LAYER[inner]
    return with_suffix(f"blk.{head_block if of_head else index}.{renamed}")


def spellings(config: ModelConfig, name: str, of_head: bool) -> list[str]:
    """The names that a tensor can have: llama.cpp's, then Ollama's."""
    usual = tensor_name(config, name, of_head)
    if not of_head:
        return [usual, usual.replace("ssm_dt.bias", "ssm_dt")]
    return [usual, f"mtp.layers.0.{usual.split('.', 2)[2]}", f"mtp.{with_suffix(name)}"]


def split_parts(name: str) -> list[str]:
    """The names of all parts of the file that `name` is a part of."""
    split = _SPLIT.fullmatch(name)
    if not split or not int(split[2]):
        return [name]
    return [f"{split[1]}-{part:05}-of-{split[2]}{split[3]}" for part in range(1, int(split[2]) + 1)]


def is_gguf(path: Path) -> bool:
    """Whether a file is one, by its name or else its first bytes: Ollama's are named by their digests."""
    if path.suffix.lower() in (".gguf", ".safetensors") or not (path.is_file() and os.access(path, os.R_OK)):
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_head_file(name: str) -> bool:
    return PurePosixPath(name).name.lower().startswith("mtp-")


def gguf_models(present: Collection[str]) -> list[str]:
    """The models among those files: first parts only, and no vision projectors."""
    files = (name for name in present if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({split_parts(name)[0] for name in files if not PurePosixPath(name).name.startswith("._")})


def head_file_for(model: str, present: Collection[str]) -> str | None:
    """`mtp-NAME.gguf` beside `NAME.gguf`; the two may end in different quantizations."""

    def stem(name: str) -> tuple[PurePosixPath, str]:
        path = PurePosixPath(name.lower())
        return path.parent, _ENDING.sub("", path.name.removeprefix("mtp-"))

    heads = [
        name for name in gguf_models(present) if is_head_file(name) and name != model and stem(name) == stem(model)
    ]
    return min(heads, key=lambda name: not name.endswith(PurePosixPath(model).name), default=None)


def choose_gguf(present: Collection[str], wanted: str, for_head: bool, place: str, how: str) -> str:
    """The one model whose name holds `wanted`."""
    models = gguf_models(present)
    found = [name for name in models if wanted.lower() in name.lower()]
    found = [name for name in found if name == wanted] or [n for n in found if is_head_file(n) == for_head] or found
    if len(found) != 1:
        choices = ", ".join((found or models)[:12]) or "none"
        raise MtpError(f"{place} has {len(found)} matching GGUF models; {how} (choices: {choices})")
    return found[0]
