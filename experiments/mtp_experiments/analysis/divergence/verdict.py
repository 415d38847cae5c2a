"""Compares two captures of one prompt.

Rounding enters a little at every stage, and a stage passes on a bounded multiple of the error that
reaches it. A bug shows as a stage whose output differs far more than all of its inputs do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.backends import BACKENDS

from .capture import Capture

_ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-20}  # relative; float32's allows for long sums
_EIGHT_BITS = 2**-7  # what quantized activations add
_GAIN = 12  # the most that one stage may multiply an error by
_BUILD_UP = 2  # so a mixer's error may grow by _GAIN / _BUILD_UP from its largest so far


def _errors(first: Capture, second: Capture, positions: int) -> NDArray[Any]:
    """[position, layer, stage], relative to the row's size, or to a typical row's where that is larger."""
    ours, theirs = first.stages[:positions], second.stages[:positions]
    sizes = np.maximum(np.linalg.norm(ours, axis=-1), np.linalg.norm(theirs, axis=-1))
    return np.asarray(np.linalg.norm(ours - theirs, axis=-1) / np.maximum(sizes, np.median(sizes, axis=0) + 1e-30))


def _earliest(marked: NDArray[Any], capture: Capture) -> dict[str, Any] | None:
    """The first place that is marked, in [position, layer, mixer or MLP]."""
    if not marked.any():
        return None
    position, layer, part = map(int, np.unravel_index(marked.argmax(), marked.shape))
    mixer = "Gated DeltaNet" if capture.recurrent[layer] else "attention"
    name = ("experts" if (capture.experts[0, layer] >= 0).any() else "MLP") if part else mixer
    return {"layer": layer, "part": name, "position": position, "in_prompt": position < capture.prompt_length}


def _place(found: dict[str, Any]) -> str:
    return f"layer {found['layer']}'s {found['part']} at position {found['position']}"


def _lead(capture: Capture, at: int, other: int) -> float:
    """The lead of its own token's logit over the other's, or over the last that was kept."""
    logits = capture.logits[at]
    least = min(logits.values())
    return logits.get(capture.tokens[at], least) - logits.get(other, least)


def _wrong_choice(capture: Capture, count: int, rounding: float) -> int | None:
    """The first token that its own logits do not choose."""
    for at, (token, logits) in enumerate(zip(capture.tokens[:count], capture.logits, strict=False)):
        if logits.get(token, -np.inf) < (best := max(logits.values())) - 4 * rounding * abs(best):
            return at
    return None


def judge(first: Capture, second: Capture, same_bits: bool, quantized: bool) -> dict[str, Any]:
    """The verdict. `same_bits`: the two are promised to agree exactly. `quantized`: either has 8-bit activations."""
    shared = min(len(first.tokens), len(second.tokens))
    at = next((i for i in range(shared) if first.tokens[i] != second.tokens[i]), None)
    compared = shared if at is None else at + 1  # tokens, and the rows that led to them
    positions = first.prompt_length + compared - 1
    errors = _errors(first, second, positions)
    flips = (first.experts[:positions] != second.experts[:positions]).any(-1)
    rounding = max(_ROUNDING[first.dtype], _ROUNDING[second.dtype], _EIGHT_BITS * quantized)

    # A mixer also reads every earlier position. Another expert's output may differ by any amount.
    reaching = np.stack([np.maximum.accumulate(errors[..., 0]), np.where(flips, np.inf, errors[..., 2])], -1)
    outputs = errors[..., 1::2]
    # An error can also build up in a recurrent state, as it does when the text loops. A bug comes as a jump.
    reaching[1:, :, 0] = np.maximum(reaching[1:, :, 0], np.maximum.accumulate(outputs[:-1, :, 0]) / _BUILD_UP)
    differing, unexplained = _earliest(outputs > 0, first), _earliest(outputs > _GAIN * (reaching + rounding), first)
    margins = None if at is None else [_lead(first, at, second.tokens[at]), _lead(second, at, first.tokens[at])]
    wrong = [
        _wrong_choice(one, compared, _ROUNDING[one.dtype] * BACKENDS[one.backend].rounds_logits)
        for one in (first, second)
    ]

    if unexplained:
        size = outputs[unexplained["position"], unexplained["layer"]].max()
        verdict, why = "bug", f"{_place(unexplained)} differs by {size:.0%}, far more than its inputs do"
    elif same_bits and differing:
        verdict, why = "bug", f"{_place(differing)} differs, where the back end promises the same bits"
    elif wrong != [None, None]:
        verdict, why = (
            "bug",
            f"token {min(i for i in wrong if i is not None)} is not the one that its own logits choose",
        )
    elif at is None or margins is None:
        verdict, why = "same", "the tokens are equal"
    else:
        size = max(map(abs, (*first.logits[at].values(), *second.logits[at].values())))
        allowed = 4 * size * (float(errors[-1, -1, 2:].max()) + rounding) * (not same_bits)
        verdict = "rounding" if sum(margins) <= allowed and not same_bits else "bug"
        cause = "rounding changed a choice of experts, and that" if flips.any() else "rounding"
        why = f"the last layers' difference cannot move the logits by {sum(margins):.3g}"
        if verdict == "rounding":
            why = f"no stage adds more than rounding does; {cause} moved the two logits by {sum(margins):.3g}"
    return {
        "verdict": verdict,
        "why": why,
        "token": at,
        "token_ids": None if at is None else [first.tokens[at], second.tokens[at]],
        "margins": margins,
        "first_layer": differing,
        "router_flips": int(flips.sum()),
        "router_choices": int((first.experts[:positions] >= 0).any(-1).sum()),
        "largest_gain": float(np.max(outputs / (reaching + rounding))),
    }
