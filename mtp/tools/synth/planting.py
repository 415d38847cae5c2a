"""The stand-in's values, and the scale at which they give a wanted acceptance.

The head's `fc` passes the embedding through, so it drafts lm_head's choice for the last token
alone. The trunk makes the same choice unless its layers' outputs disturb it. Every weight is still
read and routing still varies; only the output projections are small.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mtp_kernels.backends import make_ops
from mtp_kernels.weights import Floats, Weight
from mtp_runtime.config import ModelConfig
from mtp_runtime.target import Target
from mtp_runtime.write.tensors import Parameter, Storage, parameters

from .noise import random_rows
from .routing import common_values, likings, with_start_of
from .vocabulary import logit_spreads

_OUTPUTS = ("out_proj", "o_proj", "down_proj")
_OUTPUT_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm")  # if sandwiched
# Shifted means like those of published heads, so that other tools do not take these norms for raw.
_NORMS = {"q_norm": 1.5, "k_norm": 1.5, "pre_fc_norm_embedding": 0.5, "pre_fc_norm_hidden": 0.5}
_LOGIT_SIZE = 10  # of a winning logit


@dataclass(frozen=True)
class Planter:
    config: ModelConfig
    output_scale: float
    seed: int
    overlap: float | None = None  # of neighbouring tokens' experts; None leaves it to chance
    embedding: Storage = Storage("bfloat16")  # noqa: RUF009 - it is a tuple
    read_width: int | None = None  # `lm_head` has zeros beyond so many columns, for a head that is that narrow

    def _rng(self, parameter: Parameter) -> np.random.Generator:
        return np.random.default_rng([self.seed, parameter.of_head, zlib.crc32(parameter.name.encode())])

    def is_noise(self, parameter: Parameter) -> bool:
        planted = self.overlap is not None and parameter.name.endswith("mlp.gate")
        return parameter.is_matrix and parameter.name != "fc" and not planted

    @cached_property
    def _alike(self) -> Weight:
        """Some embeddings with the start that all have, if the routers are planted."""
        rows = random_rows(np.random.default_rng(self.seed), self.embedding, 64, self.config.width, 1)
        return with_start_of(rows, rows)

    @cached_property
    def _likings(self) -> Floats:
        assert self.config.moe and self.overlap is not None
        return likings(self.config.moe, self.overlap)

    def _router(self, parameter: Parameter) -> Floats:
        rng, common = self._rng(parameter), common_values(self._alike)
        noise = rng.standard_normal(parameter.spec.shape, np.float32) * (common == 0) / math.sqrt(len(common))
        return np.asarray(noise + np.outer(rng.permutation(self._likings), common / (common @ common)), np.float32)

    def designed(self, parameter: Parameter) -> Floats:
        """The values of a tensor that is not noise."""
        module, shape = parameter.name.rpartition(".")[2], parameter.spec.shape
        if module == "gate":
            return self._router(parameter)
        if module == "fc":
            return np.eye(shape[0], shape[1], dtype=np.float32) / _NORMS["pre_fc_norm_embedding"]
        if module == "conv1d":
            return self._rng(parameter).standard_normal(shape, np.float32) / math.sqrt(shape[1])
        if module == "dt_bias":  # memories of a few to fifty tokens, so that a phrase does not recur
            return np.linspace(-4, -2, shape[0], dtype=np.float32)
        if self.config.recipe.sandwiched:
            return np.full(shape, self._sandwiched(module, shape[0]), np.float32)
        return np.full(shape, 0 if module in ("A_log", "bias") else _NORMS.get(module, 1), np.float32)

    def _sandwiched(self, module: str, size: int) -> float:
        """A vector's value in Gemma, where norms set the size of a layer's output and of its attention scores."""
        if module in _OUTPUT_NORMS:
            return self.output_scale * self.config.multipliers.embedding
        values = {"q_norm": size**-0.25, "k_norm": size**-0.25, "scale": size**0.5}
        return float(values.get(module, 1) * _NORMS.get(module, 1))

    def noise(self, parameter: Parameter, storage: Storage) -> Iterator[Weight]:
        rng, stored, rows = self._rng(parameter), parameter.spec.shape[-1], math.prod(parameter.spec.shape[:-1])
        columns = (parameter.name == "lm_head" and self.read_width) or stored
        zeros = random_rows(np.random.default_rng(0), storage, 16, stored - columns, 0) if columns < stored else None
        deviation = 1 if parameter.name == "embed_tokens" else columns**-0.5
        deviation *= self.output_scale if parameter.name.endswith(_OUTPUTS) and not self.config.recipe.sandwiched else 1
        spreads = _LOGIT_SIZE * logit_spreads(rows) if parameter.name == "lm_head" else np.ones(rows)
        step = 16 if parameter.name == "lm_head" else max(1, 2**21 // columns)
        for start in range(0, rows, step):
            part = spreads[start : start + step]
            made = random_rows(rng, storage, len(part), columns, deviation * part.min())
            if zeros:
                made = replace(made, columns=stored).with_arrays(
                    [np.hstack([own, rest[: len(part)]]) for own, rest in zip(made.arrays, zeros.arrays, strict=True)]
                )
            is_planted = self.overlap is not None and parameter.name == "embed_tokens"
            yield with_start_of(self._alike, made) if is_planted else made


def _disturbance_per_scale(config: ModelConfig) -> float:
    """The trunk's total output beside the embedding, measured on its first layers at a small scale."""
    moe = config.moe and replace(config.moe, experts=min(config.moe.experts, 2 * config.moe.top_k))
    sample = replace(config, recurrent=config.recurrent[:4], vocabulary=1024, moe=moe, tied=True)
    sample = replace(sample, sights=config.sights[:4], shared_kv_layers=0)
    planter, ops = Planter(sample, output_scale=0.01, seed=0), make_ops("cpu", "float32")
    tensors = {}
    for parameter in parameters(sample, has_head=False):
        if planter.is_noise(parameter):
            rows = np.concatenate([piece.data for piece in planter.noise(parameter, Storage("bfloat16"))])
            tensors[parameter.name] = Weight.of(rows.reshape(parameter.spec.shape))
        else:
            tensors[parameter.name] = Weight.of(planter.designed(parameter))
    target, tokens = Target(ops, sample, dict(tensors)), ops.tokens(range(96))
    residual = target.forward(tokens, target.new_state()).residual / config.multipliers.embedding
    added = residual - ops.embed(target.embedding, tokens)
    return float(added[32:].std()) / planter.output_scale * math.sqrt(len(config.recurrent) / len(sample.recurrent))


def _disturbance_for(agreement: float, vocabulary: int) -> float:
    """The relative noise under which the largest logit stays the largest that often, by simulation."""
    rng, spreads, contenders, trials = np.random.default_rng(0), logit_spreads(vocabulary), 256, 400
    best, noise = np.empty((trials, contenders)), np.empty((trials, 16, contenders))
    for trial in range(trials):
        logits = spreads * rng.standard_normal(vocabulary, np.float32)
        top = np.argpartition(logits, -contenders)[-contenders:]
        best[trial], noise[trial] = logits[top], spreads[top] * rng.standard_normal((16, contenders))
    low, high = 0.0, 8.0
    for _ in range(16):
        middle = (low + high) / 2
        kept = ((best[:, None] + middle * noise).argmax(-1) == best.argmax(-1)[:, None]).mean()
        low, high = (middle, high) if kept > agreement else (low, middle)
    return high


def planter_for(config: ModelConfig, acceptance: float, seed: int) -> Planter:
    """The planter that gives that acceptance rate at two drafts: (p + p^2) / 2, if each agrees with chance p."""
    agreement = (math.sqrt(1 + 8 * acceptance) - 1) / 2
    return Planter(config, _disturbance_for(agreement, config.vocabulary) / _disturbance_per_scale(config), seed)
