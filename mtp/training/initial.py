"""Where an MTP head's training starts: an existing head, or a new one that is fitted to the data."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.errors import MtpWarning
from mtp_kernels.weights import matrices
from mtp_runtime.checkpoint import HeadWeights
from mtp_runtime.config import ModelConfig
from mtp_runtime.layers import Hidden
from mtp_runtime.read.head_fit import in_other_row_order
from mtp_runtime.schema import Spec, head_schema

from ..head import Head
from .examples import Example
from .optimize import orthogonalize
from .student import Student

_SAMPLE_VALUES = 2**25  # rows times width
_FLOOR = 0.4  # the least gain of `fc` on a feature that it keeps
_POINTER_STEPS = 400
_COPY_LOGIT = 12.0  # what a copied token gains


def existing_weights(head: HeadWeights, config: ModelConfig) -> dict[str, Tensor]:
    """A head's weights, in the standard wiring and row order."""
    tensors, weights = in_other_row_order(head.tensors, config, to_gguf=False), {}
    for name, spec in head_schema(config, head.experts, head.dense_width).items():
        values = np.stack([part.decode() for part in matrices(tensors[name])])
        weights[name] = torch.from_numpy(values.reshape(spec.shape))
    if own := sorted(tensors.keys() - weights.keys()):
        notice = f"{head.file} has its own {' and '.join(own)}, and is retrained to use the model's"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    if head.wiring.hidden_first:
        weights["fc"] = weights["fc"].roll(config.width, 1)
    if head.wiring.pre_norm:
        notice = f"{head.file} reads the hidden state before the final norm, and is retrained to read it after"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    return weights


def random_weights(schema: Mapping[str, Spec], seed: int) -> dict[str, Tensor]:
    """A new head's weights. Its layers start by adding nothing to their input."""
    generator, weights = torch.Generator().manual_seed(seed % 2**63), {}
    for name, spec in schema.items():
        if spec.kind == "norm":
            weights[name] = torch.ones(spec.shape)
        elif name.endswith(("bias", "o_proj", "down_proj")):
            weights[name] = torch.zeros(spec.shape)
        else:
            weights[name] = torch.randn(spec.shape, generator=generator) * 0.5 * spec.shape[-1] ** -0.5
    return weights


def sample_of(examples: Sequence[Example], width: int) -> Sequence[Example]:
    """Enough examples for a linear fit to rows of that width."""
    enough = np.cumsum([len(e.tokens) for e in examples]).searchsorted(max(_SAMPLE_VALUES // width, 16 * width))
    return examples[: int(enough) + 1]


def whitener_of(x: Tensor, ridge: float) -> Tensor:
    values, vectors = torch.linalg.eigh(x.T @ x / len(x))
    whitener: Tensor = vectors * (values.clamp(min=0) + ridge * values.mean() + 1e-12).rsqrt() @ vectors.T
    return whitener


def rms(x: Tensor, axis: int) -> Tensor:
    return (x.square().mean(axis, keepdim=True) + 1e-8).sqrt()


def _slow_dimensions(config: ModelConfig) -> Tensor:
    """The dimensions of a head that RoPE turns least, in which a match holds at any distance."""
    speeds = np.concatenate([config.frequencies, config.frequencies, np.zeros(config.head_size - config.rotated)])
    count = np.clip((speeds < 2e-3).sum(), config.head_size // 4, config.head_size // 2)
    return torch.from_numpy(np.argsort(speeds, kind="stable")[: max(1, min(count, config.width // 8))])


def _fit_pointer(
    examples: Sequence[Example], inputs: Callable[[Example], Tensor], whitener: Tensor, size: int, seed: int
) -> Tensor:
    """Queries and keys, [inputs, 2 * size], that find an earlier row holding the token that the target wants next.

    These steps cost a hundredth of the head's, so the head need not spend its own on learning to look back.
    """
    chance = np.random.default_rng([seed, 2])
    maps = torch.tensor(0.01 * chance.standard_normal((len(whitener), 2 * size)), dtype=torch.float32)
    momentum, steps = torch.zeros_like(maps), min(_POINTER_STEPS, len(examples) // 2)
    for step in range(steps):
        current = (whitener @ maps).requires_grad_()
        for index in chance.choice(len(examples), 8):
            example = examples[index]
            right = torch.from_numpy(example.top_ids[1:, :3, None] == example.tokens[1:])
            worth = (right * torch.tensor(example.top_logits[1:, :3, None]).float().mul(1.5).softmax(1)).sum(1)
            with torch.enable_grad():
                queries, keys = (inputs(example) @ current).chunk(2, 1)
                looks = (queries @ keys.T + torch.full_like(worth, -torch.inf).triu(1)).softmax(1)
                (-((looks * worth).sum(1) + 0.02).log().sum()).backward()
        assert current.grad is not None
        momentum.lerp_(whitener @ current.grad, 0.1)
        maps -= 0.03 * (1 - step / steps) * orthogonalize(momentum)
    return whitener @ maps


@torch.no_grad()
def fit_new_head(head: Student, examples: Sequence[Example], seed: int) -> None:
    """Makes `fc` a linear guess at the next hidden state, and one query head of each group a copier.

    A copier looks for the row whose token should come next, and raises that token's logit.
    """
    config, slow = head.config, _slow_dimensions(head.config)
    width, size, groups = config.width, config.head_size, config.kv_heads

    network = head.network()  # it holds the weights themselves, and so follows their changes
    assert isinstance(network, Head)

    def inputs_of(example: Example) -> Tensor:
        hidden = head.floats(example.hidden[:-1])
        joined: Tensor = network.joined(Hidden(hidden, hidden), head.ops.tokens(example.tokens[1:]))
        return joined.detach().cpu()

    sample = sample_of(examples, width)
    inputs = torch.cat([inputs_of(example) for example in sample])
    tokens = torch.from_numpy(np.concatenate([example.tokens[1:] for example in sample])).long()
    wanted = torch.from_numpy(np.concatenate([example.hidden[1:] for example in sample])).float()
    levels = 1 / rms(inputs, 0)[0].clamp(min=0.1)
    for name, level in zip(("pre_fc_norm_embedding", "pre_fc_norm_hidden"), levels.chunk(2), strict=True):
        head.weights[name].copy_(level)
    inputs *= levels
    weights = {name: weight.detach().cpu().clone() for name, weight in head.weights.items()}
    weights["norm"] = rms(wanted, 0)[0].clamp(min=0.05 * float(wanted.square().mean().sqrt()))
    whitener = whitener_of(inputs, 0.05)
    pointer = inputs @ _fit_pointer(examples, inputs_of, whitener, len(slow), seed)

    # The value is a short code of the token's row in `lm_head`. Copying matters most for rare tokens.
    rarity = 1 / (tokens.bincount()[tokens, None] + 4.0)
    rarity /= rarity.mean()
    scored = head.lm_head[tokens.to(head.ops.device)].cpu()
    scored -= (scored * rarity).mean(0)
    carried = min(groups * size, width // 3)
    spread, axes = torch.linalg.eigh((scored * rarity).T @ scored / len(scored))
    to_code = (axes * (spread.clamp(min=0) + 1e-3 * spread.mean() + 1e-12).rsqrt())[:, -carried:]

    # `fc` halves the width. It keeps queries, keys and values, and then what best predicts the next hidden state.
    codes, goal = torch.cat([pointer, scored @ to_code], 1), wanted / weights["norm"]
    coding, predicting = (whitener @ (inputs.T @ y) / len(y) for y in (codes, goal))
    basis = torch.linalg.qr(coding).Q
    others = torch.linalg.svd(predicting - basis @ (basis.T @ predicting), full_matrices=False).U
    basis = torch.cat([basis, others], 1)[:, :width]
    left, gains, right = torch.linalg.svd(basis.T @ predicting)
    weights["fc"] = (whitener @ basis @ (left * gains.clamp(min=_FLOOR)) @ right).T

    residual = inputs @ weights["fc"].T
    scale = float(residual.square().mean().sqrt())
    normed = residual / rms(residual, 1)
    whitener = whitener_of(normed, 0.01)
    readers = (whitener @ whitener @ (normed.T @ codes) / len(codes)).T.split([len(slow), len(slow), carried])
    q, k, v, o = (weights[f"layers.0.self_attn.{name}_proj"] for name in "qkvo")
    copiers = q.view(groups, config.heads // groups, -1, width)[:, 0]
    copiers.zero_()
    copiers[:, slow] = size**0.25 * readers[0]
    k.view(groups, size, width)[:, slow] = size**0.25 * readers[1]
    writer = (
        to_code
        / weights["norm"][:, None]
        * (scale * _COPY_LOGIT / carried)
        * (2 if config.recipe.gated_attention else 1)
    )
    balance = (writer.norm() / (readers[2].norm() + 1e-12)).sqrt()  # Muon moves all matrices at one speed
    for group in range(groups):
        count = len(readers[2][group::groups])
        v.view(groups, size, width)[group, :count] = balance * readers[2][group::groups]
        o.view(width, groups, -1)[:, group, :count] = writer[:, group::groups] / balance
    for name, weight in head.weights.items():
        weight.copy_(weights[name])
