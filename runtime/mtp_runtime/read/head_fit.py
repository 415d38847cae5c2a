"""Whether a head belongs to its trunk, and which of its norms lack their +1."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import Weight

from ..checkpoint import Checkpoint, HeadWeights, Wiring
from ..config import ModelConfig
from ..head_kinds.assistant import POSITIONS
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
# The means of gamma in published heads, with a margin.
_USUAL = {
    "pre_fc_norm_embedding": (0.15, 0.85),
    "pre_fc_norm_hidden": (0.15, 0.85),
    "input_layernorm": (0.7, 1.45),
    "q_norm": (1.35, 2.05),
    "k_norm": (1.35, 2.05),
    "post_attention_layernorm": (1.1, 2.0),
    "norm": (2.15, 3.7),
}


def refuse_other_model(head: ModelConfig, trunk: ModelConfig, path: Path) -> None:
    if head.moe and trunk.moe:  # a trunk's experts may have been pruned
        head = replace(head, moe=replace(head.moe, experts=trunk.moe.experts))
    for size in ("architecture", "width", "vocabulary", "heads", "kv_heads", "head_size", "mlp_width", "moe"):
        if getattr(head, size) != getattr(trunk, size):
            raise MtpError(
                f"{path} is the head of another model (its {size.replace('_', ' ')} is {getattr(head, size)}, "
                f"this model's {getattr(trunk, size)}); use the head that belongs to this model"
            )


def other_settings(head: ModelConfig, trunk: ModelConfig, path: Path) -> tuple[str, ...]:
    """A warning for each setting that a head's own config gives another value than the trunk's, with which it runs."""
    names = {"eps": "norm epsilon", "rope_theta": "RoPE base", "rotated": "count of rotated dimensions"}
    values = {words: (getattr(head, name), getattr(trunk, name)) for name, words in names.items()}
    values |= {"YaRN factor": (head.yarn.factor, trunk.yarn.factor if trunk.yarn else 1)} if head.yarn else {}
    return tuple(
        f"{path}: the head's {words} is {its:g}, but it runs with this model's, {ours:g}; acceptance may be lower"
        for words, (its, ours) in values.items()
        if not math.isclose(its, ours, rel_tol=1e-5)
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
    if taps := re.fullmatch(r"taps=([0-9]{1,4}(\+[0-9]{1,4})*)", "".join(text.lower().split())):
        return Wiring(taps=tuple(map(int, taps[1].split("+"))))
    for position in POSITIONS:
        if "".join(text.lower().split()) == f"position={position}":
            return Wiring(position=position)
    wiring = Wiring(pre_norm="pre-norm" in words, hidden_first="hidden-first" in words)
    wiring = replace(wiring, placeholders="placeholders" in words, plain_positions="plain-positions" in words)
    if not words <= set(str(wiring).split(",")):
        raise MtpError(
            f"unknown head wiring {text!r}; use auto, or post-norm|pre-norm,embedding-first|hidden-first, "
            "with placeholders or plain-positions for images, "
            "for a DFlash or EAGLE-3 head its layers, as in taps=1+4+6, or for an assistant position=last|next"
        )
    return wiring


def rewired(head: HeadWeights, wiring: Wiring, trunk: ModelConfig) -> HeadWeights:
    """The same stored head, fed in that way."""
    if head.wiring.position:
        if not wiring.position:
            raise MtpError(
                f"{head.file} is an assistant; give --head-wiring position=last or position=next, or drop it"
            )
        return replace(head, wiring=wiring)
    if wiring.position:
        raise MtpError(f"{head.file} is no assistant, and only those have a choice of position; drop --head-wiring")
    if not head.design:
        if wiring.taps:
            raise MtpError(f"{head.file} is an MTP head, which reads no taps; drop --head-wiring")
        return replace(head, wiring=wiring)
    if len(wiring.taps) != len(head.design.taps) or max(wiring.taps) >= len(trunk.recurrent):
        raise MtpError(
            f"{head.file} reads {len(head.design.taps)} of the layers from 0 to {len(trunk.recurrent) - 1}; "
            f"give --head-wiring in the form {head.wiring}, or drop it"
        )
    return replace(head, wiring=wiring, design=replace(head.design, taps=wiring.taps))


def _like_the_trunks(checkpoint: Checkpoint, norm: str, mean: float) -> bool:
    peers = [floats(checkpoint.tensors, name).mean() for name in checkpoint.tensors if name.endswith(f".{norm}")]
    return bool(peers) and mean > 0.9 and abs(mean - float(np.mean(peers))) < 0.2


def _off_by_one(norm: str, gammas: dict[str, float], trunk: Tensors) -> int:
    """1 or -1 if adding that makes an unlikely mean a likely one: like published heads', or the trunk's last."""
    peers = [name for name in trunk if name == norm or (name.endswith(f".{norm}") and "linear_attn" not in name)]
    peer = float(floats(trunk, peers[-1]).mean()) if peers else math.nan
    rest_usual = all(low < gammas[other] < high for other, (low, high) in _USUAL.items() if other != norm)

    def likelihood(mean: float) -> int:
        near, usual = -0.35 < mean - peer < 0.6, _USUAL[norm][0] < mean < _USUAL[norm][1]
        # The final norm's usual range is wider than 1, but it follows the trunk's, as both feed one lm_head.
        return 2 if near and norm == "norm" else int(usual or (near and not rest_usual))

    return max((0, -1, 1), key=lambda step: likelihood(gammas[norm] + step))


def _by_thresholds(checkpoint: Checkpoint, means: dict[str, float]) -> set[str]:
    """The raw norms of a head that declares nothing."""
    raw = {norm for norm, limit in _RAW_BELOW.items() if means[norm] < limit}
    if len(raw) == len(_RAW_BELOW):
        return set(NORMS)
    # A small model's shifted q_norm can stay near 1, as its trunk's do.
    if all(_like_the_trunks(checkpoint, norm, means[norm]) for norm in raw):
        return set()
    if means["post_attention_layernorm"] < 1.05:
        raw.add("post_attention_layernorm")
    if "input_layernorm" not in raw:  # old oQ files shifted only the norms whose raw mean was under 0.5
        raw.add("norm")
    return raw


def judge_norms(checkpoint: Checkpoint, head: HeadWeights, sketched: bool = False) -> tuple[frozenset[str], str | None]:
    """The raw norms of a head that is still as stored, and a warning if that is in doubt.

    A `sketched` trunk holds zeros, and so is not compared with.
    """
    if head.declared_norms == "shifted" and (head.target or not checkpoint.config.recipe.raw_norms):
        return frozenset(), None  # `mtp train-head` wrote it, or its family knows no other way
    means = {norm: float(floats(head.tensors, name).mean()) for norm, name in NORMS.items()}
    if head.declared_norms == "shifted" and not any(means.values()):  # it is a sketch itself
        return frozenset(), None
    if head.declared_norms == "raw" and not any(means[norm] < limit for norm, limit in _RAW_BELOW.items()):
        return frozenset(), (
            f"{head.file}: the head's norms should be raw but look shifted or mixed, and are used as shifted; "
            "if acceptance is low, use --head-norms raw, or name the raw ones"
        )
    declared = {"raw": set(NORMS), "shifted": set[str]()}.get(head.declared_norms or "")
    raw = _by_thresholds(checkpoint, means) if declared is None else declared
    trunk = {} if sketched else checkpoint.tensors
    gammas = {norm: mean + (norm in raw) for norm, mean in means.items()}
    steps = {norm: _off_by_one(norm, gammas, trunk) for norm in NORMS}
    if head.declared_norms == "raw":
        steps |= {norm: -1 for norm, limit in _RAW_BELOW.items() if means[norm] > limit + 0.25}
    guess = frozenset(norm for norm, step in steps.items() if (norm in raw) + step > 0)
    if 0 < len(raw) < len(NORMS):
        return guess, (
            f"{head.file}: the head's norms are mixed, some raw and some shifted, so 1 is added to a guessed set; "
            f"check it with `mtp inspect --probe`, then confirm or override it with --head-norms {norms_text(guess)} "
            "(or raw, or shifted)"
        )
    looks = {-1: "shifted" if raw else "shifted twice", 1: "too small" if raw else "raw"}
    odd = {look: [norm for norm in NORMS if steps[norm] == step] for step, look in looks.items()}
    doubts = "; ".join(f"{', '.join(norms)} look {look}" for look, norms in odd.items() if norms)
    verdict = norms_text(frozenset(raw))
    fix = f"use --head-norms {norms_text(guess)}, or " if guess != raw else ""
    warning = (
        f"{head.file}: the head's norms are read as {verdict}, but may be mixed ({doubts}); check with "
        f"`mtp inspect --probe`, then {fix}confirm with --head-norms {verdict}"
    )
    return frozenset(raw), warning if doubts else None


def with_raw_norms(head: HeadWeights, raw: frozenset[str]) -> HeadWeights:
    """The same stored head, read as if exactly the norms in `raw` lacked their +1."""
    tensors = dict(head.tensors)
    for norm in raw ^ head.raw_norms:
        if NORMS[norm] in tensors:  # not every family has query and key norms
            tensors[NORMS[norm]] = Weight.of(floats(tensors, NORMS[norm]) + (1 if norm in raw else -1))
    return replace(head, tensors=tensors, raw_norms=raw)
