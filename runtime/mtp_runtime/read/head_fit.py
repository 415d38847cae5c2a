"""Whether a head belongs to its trunk, and which of its norms lack their +1."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..checkpoint import Checkpoint, HeadWeights, Wiring
from ..config import ModelConfig
from ..schema import Tensors, floats

NORMS = {
    "pre_fc_norm_embedding": "pre_fc_norm_embedding",
    "pre_fc_norm_hidden": "pre_fc_norm_hidden",
    "input_layernorm": "layers.0.input_layernorm",
    "q_norm": "layers.0.self_attn.q_norm",
    "k_norm": "layers.0.self_attn.k_norm",
    "post_attention_layernorm": "layers.0.post_attention_layernorm",
    "norm": "norm",
}
# In published heads, these norms are raw exactly when their mean is below the figure. The other two
# have no such figure, and one figure for all would be wrong both ways.
_RAW_BELOW = {
    "pre_fc_norm_embedding": 0,
    "pre_fc_norm_hidden": 0,
    "input_layernorm": 0.5,
    "q_norm": 1.25,
    "k_norm": 1.25,
}


def refuse_other_model(head: ModelConfig, trunk: ModelConfig, path: Path) -> None:
    for size in ("architecture", "width", "vocabulary", "heads", "kv_heads", "head_size", "mlp_width", "moe"):
        if getattr(head, size) != getattr(trunk, size):
            raise MtpError(
                f"{path} is the head of another model (its {size.replace('_', ' ')} is {getattr(head, size)}, "
                f"this model's {getattr(trunk, size)}); use the head that belongs to this model"
            )


def in_other_row_order(tensors: Tensors, config: ModelConfig, to_gguf: bool) -> Tensors:
    """A head's tensors, between Hugging Face's order and that of a GGUF file that pairs RoPE's partners."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if config.pairs_neighbours and (".q_proj" in name or ".k_proj" in name):
            assert isinstance(weight, Weight)
            halves = (2, config.head_size // 2)
            order = np.arange(weight.shape[0]).reshape(-1, *(halves if to_gguf else halves[::-1]))
            result[name] = weight[order.swapaxes(1, 2).ravel()]
    return result


def parse_norms(text: str) -> frozenset[str] | None:
    """The raw norms that `--head-norms` names, or None for `auto`."""
    words = frozenset(word.strip().removeprefix("mtp.") for word in text.lower().split(","))
    named = {"auto": None, "raw": frozenset(NORMS), "shifted": frozenset[str]()}
    if len(words) == 1 and words <= set(named):
        return named[min(words)]
    if not words <= set(NORMS):
        raise MtpError(
            f"unknown head norms {text!r}; use auto, raw, shifted, or a list of the raw ones from {','.join(NORMS)}"
        )
    return words


def norms_text(raw: frozenset[str]) -> str:
    """The inverse of `parse_norms`."""
    return "raw" if len(raw) == len(NORMS) else ",".join(name for name in NORMS if name in raw) or "shifted"


def parse_wiring(text: str) -> Wiring | None:
    words = {word.strip().replace("_", "-") for word in text.lower().split(",")}
    if words == {"auto"}:
        return None
    wiring = Wiring(pre_norm="pre-norm" in words, hidden_first="hidden-first" in words)
    if not words <= set(str(wiring).split(",")):
        raise MtpError(f"unknown head wiring {text!r}; use auto, or post-norm|pre-norm,embedding-first|hidden-first")
    return wiring


def _like_the_trunks(checkpoint: Checkpoint, norm: str, mean: float) -> bool:
    peers = [floats(checkpoint.tensors, name).mean() for name in checkpoint.tensors if name.endswith(f".{norm}")]
    return bool(peers) and mean > 0.9 and abs(mean - float(np.mean(peers))) < 0.2


def judge_norms(checkpoint: Checkpoint, head: HeadWeights) -> tuple[frozenset[str], str | None]:
    """The raw norms of a head that is still as stored, and a warning if that is a guess."""
    everything = frozenset(NORMS)
    if head.declared_norms == "shifted":
        return frozenset(), None
    means = {norm: float(floats(head.tensors, name).mean()) for norm, name in NORMS.items()}
    raw = {norm for norm, limit in _RAW_BELOW.items() if means[norm] < limit}
    if head.declared_norms == "raw":
        if raw:
            odd = ", ".join(norm for norm, limit in _RAW_BELOW.items() if means[norm] > limit + 0.25)
            doubt = f"{head.file}: the head's norms are read as raw, but may be mixed ({odd} look shifted); "
            return (
                everything,
                f"{doubt}name the raw ones with --head-norms, or confirm with --head-norms raw" if odd else None,
            )
        return frozenset(), (
            f"{head.file}: the head's norms should be raw but all look shifted, and are used as shifted; "
            "if acceptance is low, use --head-norms raw"
        )
    if len(raw) == len(_RAW_BELOW):
        return everything, None
    # A small model's shifted q_norm can stay near 1, as its trunk's do.
    if all(_like_the_trunks(checkpoint, norm, means[norm]) for norm in raw):
        return frozenset(), None
    if means["post_attention_layernorm"] < 1.05:
        raw.add("post_attention_layernorm")
    if "input_layernorm" not in raw:  # old oQ files shifted only the norms whose raw mean was under 0.5
        raw.add("norm")
    guess = frozenset(raw)
    return guess, (
        f"{head.file}: the head's norms are mixed, some raw and some shifted, so 1 is added to a guessed set; check it "
        f"with `mtp inspect --probe`, then confirm or override it with --head-norms {norms_text(guess)} "
        "(or raw, or shifted)"
    )


def with_raw_norms(head: HeadWeights, raw: frozenset[str]) -> HeadWeights:
    """The same stored head, read as if exactly the norms in `raw` lacked their +1."""
    tensors = dict(head.tensors)
    for norm in raw ^ head.raw_norms:
        if NORMS[norm] in tensors:  # not every family has query and key norms
            tensors[NORMS[norm]] = Weight.of(floats(tensors, NORMS[norm]) + (1 if norm in raw else -1))
    return replace(head, tensors=tensors, raw_norms=raw)
