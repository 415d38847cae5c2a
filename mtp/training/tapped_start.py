"""Where an EAGLE-3 or DFlash head's training starts: an existing head, or a new one that is fitted to the data."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtp_runtime.schema import floats

from ..networks.dflash import DFlash
from .examples import Example
from .initial import random_weights, rms, sample_of, whitener_of
from .plan import Plan
from .student import LEVELS, Student

_SELF_SCORE = 6.0  # what a row's attention first gives to its own token
_DISTANCES = (2, 1, 3, 4)  # that DFlash's heads first look back: from the first mask, the last context row is 2 away
_SHARPNESS = 2.0  # the first gain of its query and key norms, in the dimensions that do so
_FLOOR = 0.4  # the least gain of `fc` on a feature that it keeps


def tapped_weights(plan: Plan, seed: int) -> dict[str, Tensor]:
    if plan.start:
        return {name: torch.from_numpy(floats(plan.start.tensors, name)) for name in plan.schema}
    return random_weights(plan.schema, seed) | {LEVELS: torch.ones(plan.schema["fc"].shape[1])}


def _look_at_own_token(head: Student) -> None:
    """Makes EAGLE-3's queries match the keys of the same token, as attention is that token's only way in."""
    config = head.config
    q, k = (head.weights[f"layers.0.self_attn.{name}_proj"] for name in "qk")
    keys = k.view(config.kv_heads, 1, config.head_size, -1)[..., : config.width]
    keys *= (_SELF_SCORE * config.head_size**0.5 / keys.square().sum((2, 3), keepdim=True)).sqrt()
    q.view(config.kv_heads, -1, config.head_size, 2 * config.width)[..., : config.width] = keys


def _look_back(head: Student, network: DFlash, features: Tensor, tokens: Tensor) -> None:
    """Makes each of DFlash's heads look a fixed way back, and the first layer copy the last context row.

    All masks are alike, so only positions can tell a query where to look. Without a bias, that needs a direction in
    which every input is about 1, and training is slow to find one.
    """
    config, weights = head.config, head.weights
    size, groups, half = config.head_size, config.kv_heads, config.head_size // 2
    mask = torch.full_like(tokens[: len(tokens) // 8 + 1], network.design.mask_token)
    embedded = network.embed(torch.cat([tokens, mask]).to(head.ops.device)).cpu()
    context = features / rms(features, 1)
    inputs = torch.cat([context, embedded / rms(embedded, 1)])
    whitener = whitener_of(inputs, 0.01)
    constant = (whitener @ whitener @ inputs.mean(0)).to(head.ops.device)
    speeds = head.floats(config.frequencies[: max(1, half // 3)])  # of the pairs that turn fastest
    left, right = slice(len(speeds)), slice(half, half + len(speeds))
    for layer in range(len(config.recurrent)):
        prefix = f"layers.{layer}.self_attn"
        q = weights[f"{prefix}.q_proj"].mul_(0.5).view(groups, -1, size, config.width)
        k = weights[f"{prefix}.k_proj"].mul_(0.5).view(groups, size, config.width)
        k[:, left], k[:, right] = constant, 0
        for index in range(q.shape[1]):
            angles = -speeds[:, None] * _DISTANCES[(layer + index) % len(_DISTANCES)]
            q[:, index, left], q[:, index, right] = angles.cos() * constant, angles.sin() * constant
        for norm in (weights[f"{prefix}.q_norm"], weights[f"{prefix}.k_norm"]):
            norm[left] = norm[right] = _SHARPNESS

    axes = torch.linalg.eigh(context.T @ context).eigenvectors.flip(1)[:, : groups * size].to(head.ops.device)
    gain = max(1.0, 4 * float(rms(embedded[-1], 0)))  # so that the copy outweighs the mask's own embedding
    v, o = (weights[f"layers.0.self_attn.{name}_proj"] for name in "vo")
    for group in range(groups):
        own = axes[:, group::groups]
        v.view(groups, size, -1)[group, : own.shape[1]] = own.T
        o.view(config.width, groups, -1)[:, group, : own.shape[1]] = gain * own


@torch.no_grad()
def fit_tapped_head(head: Student, examples: Sequence[Example], seed: int) -> None:
    """Brings the taps to one size, and makes `fc` keep what best predicts the target's next hidden state.

    A sequence's first row is left out, as models park huge values there.
    """
    sample = sample_of(examples, head.weights["fc"].shape[1])
    taps = torch.from_numpy(np.concatenate([e.taps[1:-1] for e in sample]).astype(np.float32)).flatten(1)
    wanted = torch.from_numpy(np.concatenate([e.hidden[2:] for e in sample])).float()
    sizes = rms(taps, 0)[0].view(-1, head.config.width)
    levels = 1 / sizes.maximum(sizes.median(1, keepdim=True).values).flatten()
    gamma = rms(wanted, 0)[0].clamp(min=0.05 * float(wanted.square().mean().sqrt()))
    taps *= levels
    whitener = whitener_of(taps, 0.05)
    left, gains, right = torch.linalg.svd(whitener @ (taps.T @ (wanted / gamma)) / len(taps), full_matrices=False)
    fitted = {LEVELS: levels, "norm": gamma, "fc": (whitener @ (left * gains.clamp(min=_FLOOR)) @ right).T}
    for name, values in fitted.items():
        head.weights[name].copy_(values)
    if isinstance(network := head.network(), DFlash):
        tokens = torch.from_numpy(np.concatenate([e.tokens[1:-1] for e in sample])).long()
        _look_back(head, network, taps @ fitted["fc"].T, tokens)
    else:
        _look_at_own_token(head)
