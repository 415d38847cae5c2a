"""Checks a back end on this device against the float32 NumPy reference, with the demo model and at real sizes."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from mtp_kernels.backends import BACKENDS
from mtp_kernels.backends.reference import ReferenceOps
from mtp_kernels.ops import Ops
from mtp_kernels.weights import Floats, Weight
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.read.opening import open_checkpoint
from mtp_runtime.write.affine import quantize_affine

from ..engine.generation import Generation
from ..model import DEMO, Model, instantiate
from ..settings import SamplingOptions
from .selfcheck_operations import operation_errors

_PROMPT = "Continue the story: The carriage had scarcely left the village when it began to rain."
_BLOCK = 6
_SAMPLED: SamplingOptions = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 0.5}
# Bounds on the relative error of a row of logits, a few times what rounding alone gives.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "4-bit": 5e-2}


@dataclass(frozen=True)
class Check:
    name: str
    precision: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"error": self.error if np.isfinite(self.error) else None, "passed": self.passed}


def _errors(found: Floats, wanted: Floats) -> Floats:
    return np.asarray(np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1))


def _packed(checkpoint: Checkpoint) -> Checkpoint:
    tensors = dict(checkpoint.tensors)
    for name, weight in tensors.items():
        if isinstance(weight, Weight) and ("_proj" in name or name in ("embed_tokens", "lm_head")):
            tensors[name] = quantize_affine(weight.decode(), 4, 64, "float16")
    return replace(checkpoint, tensors=tensors)


def _logits_through_rollbacks(model: Model, ids: list[int], start: int) -> Floats:
    """The logits of `ids[start:]`, from blocks that keep 1, 2... rows and reject the rest."""
    target, rows = model.target, []
    state = target.new_state()
    target.forward(target.ops.tokens(ids[:start]), state)
    for kept in range(1, _BLOCK + 1):
        block = ids[state.length :][:kept] + ids[: _BLOCK - kept]
        rows.append(target.logits(target.forward(target.ops.tokens(block), state, speculative=True))[:kept])
        state.commit(kept)
    return np.concatenate(rows)


def _sampled(model: Model, prompt: list[int], verifier: str) -> tuple[list[int], list[list[int]]]:
    result = Generation(model, prompt, **_SAMPLED, verifier=verifier, seed=0, max_tokens=10, ignore_eos=True).run()
    return result.token_ids, result.round_drafts


def selfcheck(backend: str | None, threads: int | None, device: str | None = None) -> Iterator[tuple[Model, Check]]:
    demo = open_checkpoint(DEMO)
    tokens = _BLOCK * (_BLOCK + 1) // 2
    expected = Generation(Model(demo, ReferenceOps()), _PROMPT, max_tokens=tokens, ignore_eos=True).run()
    ids, start = expected.prompt_ids + expected.token_ids, len(expected.prompt_ids)

    for precision, limit in _TOLERANCES.items():
        checkpoint = _packed(demo) if precision == "4-bit" else demo
        dtype = None if precision == "4-bit" else precision
        model = instantiate(checkpoint, backend=backend, dtype=dtype, threads=threads, device=device)
        wanted, whole = Model(checkpoint, ReferenceOps()).logits(ids), model.logits(ids)
        with model.ops.running():
            rolled_back = _logits_through_rollbacks(model, ids, start)
        # Rounding can flip a near-tie between two experts, which moves a few rows far more than the rest.
        share = 1 if precision == "float32" else 0.75
        errors = {"logits": _errors(whole, wanted), "rollback": _errors(rolled_back, wanted[start:])}
        for name, rows in errors.items():
            yield model, Check(name, precision, float(np.quantile(rows, share)), limit)
        if BACKENDS[model.backend].batch_invariant:
            yield (
                model,
                Check("same bits in any block", precision, float(_errors(rolled_back, whole[start:]).max()), 0),
            )
        if precision == "float32":
            result = Generation(model, _PROMPT, max_tokens=tokens, ignore_eos=True).run()
            same = (result.token_ids, result.round_drafts) == (expected.token_ids, expected.round_drafts)
            yield model, Check("tokens and drafts", precision, float(not same), 0)
            for verifier in ("coupled", "rejection", "block"):
                ours, hosts = (_sampled(each, ids[:4], verifier) for each in (model, Model(demo, ReferenceOps())))
                yield model, Check(f"sampling, {verifier}", precision, float(ours != hosts), 0)
        for name, error, bound in operation_errors(model.ops, limit) if dtype else ():
            yield model, Check(name, precision, error, bound)


def run_checks(backend: str | None, threads: int | None, device: str | None) -> tuple[Ops, list[Check]]:
    """The checks, and the back end that the last ran on."""
    done = [(model.ops, check) for model, check in selfcheck(backend, threads, device)]
    return done[-1][0], [check for _, check in done]
