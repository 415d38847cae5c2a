"""Checks what a caller asks for, before any work is done."""

import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.checkpoint import DROPPED_HEAD_NOTICE, Checkpoint

from ..model import Model, checked_ids
from ..settings import (
    DECODING,
    SAMPLING,
    CallOptions,
    PromptOptions,
    SamplingOptions,
    SpeculationOptions,
    only,
    resolved,
)
from ..speculation import registry
from ..speculation.contracts import DepthPolicy, Drafter, Verifier
from ..speculation.policies import AUTO_BLOCK_SIZE
from ..speculation.sampling import Sampling
from .prompts import encode
from .vocabularies import check_draft_model

DEFAULT_BLOCK_SIZE = 3
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Options(
    PromptOptions, SamplingOptions, SpeculationOptions[Model, Drafter, Verifier, DepthPolicy], CallOptions, total=False
):
    """The keyword arguments of `mtp.generate`."""


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    limit: int  # new tokens
    stops: frozenset[int]
    prefill_chunk: int
    block_size: int
    sampling: Sampling
    seed: int | None  # None if nothing is left to chance
    drafter: Callable[..., Drafter]
    draft_model: Model | None
    verifier: Verifier
    policy: Callable[[int], DepthPolicy]
    min_confidence: float
    policy_name: str


def needs_head(drafter: Callable[..., Any]) -> bool:
    return bool(getattr(drafter, "needs_head", False))


def takes_draft_model(drafter: Callable[..., Any]) -> bool:
    return bool(getattr(drafter, "takes_draft_model", False))


def checked_block_size(checkpoint: Checkpoint, block_size: Any, uses_head: bool = True) -> int:
    can_draft = bool(checkpoint.head) or not uses_head
    if block_size is None:
        if checkpoint.declares_head and not can_draft:
            warnings.warn(f"{DROPPED_HEAD_NOTICE}, or silence this with --block-size 1", MtpWarning, stacklevel=5)
        return DEFAULT_BLOCK_SIZE if can_draft else 1
    size = AUTO_BLOCK_SIZE if block_size == "auto" else int(DECODING["block_size"].checked(block_size))
    if size > 1 and not can_draft:
        raise MtpError(
            f"{checkpoint.path} has no MTP head, so it cannot draft for block size {block_size}; "
            "give one with --head, or use --drafter lookup or --block-size 1"
        )
    return size


def _drafter(model: Model, options: Mapping[str, Any]) -> Callable[..., Drafter]:
    small = options.get("draft_model")
    drafter = registry.find("drafter", options.get("drafter") or ("model" if small else "head"))
    if takes_draft_model(drafter) != (small is not None):
        raise MtpError("the drafter `model` and a draft model go together; give --draft-model and no other --drafter")
    if small is not None:
        if not isinstance(small, Model) or small.backend != model.backend:
            raise MtpError(f"draft_model must come from mtp.load(..., backend={model.backend!r})")
        check_draft_model(model.checkpoint, small.checkpoint)
    return drafter


def checked_request(model: Model, prompt: Prompt, options: Options) -> Request:
    values = resolved(DECODING, options)
    checkpoint, drafter = model.checkpoint, _drafter(model, values)
    block_size = checked_block_size(checkpoint, values["block_size"], needs_head(drafter))
    policy = values["policy"] or ("auto" if values["block_size"] == "auto" else "fixed")
    sampling = Sampling(**only(SAMPLING, values))
    seed = secrets.randbits(32) if values["seed"] is None else values["seed"]
    tools = {"tools": values["tools"]} if values["tools"] else None
    ids = checked_ids(checkpoint, encode(checkpoint, prompt, values["raw"], values["thinking"], tools))
    return Request(
        prompt_ids=ids,
        limit=min(values["max_tokens"], checkpoint.config.context - len(ids) + 1),
        stops=frozenset() if values["ignore_eos"] else checkpoint.stop_ids,
        prefill_chunk=values["prefill_chunk"],
        block_size=block_size,
        sampling=sampling,
        seed=seed if sampling.temperature else None,
        drafter=drafter,
        draft_model=values["draft_model"],
        verifier=registry.find("verifier", values["verifier"]),
        policy=registry.find("policy", policy),
        min_confidence=values["min_confidence"],
        policy_name=registry.name_of(policy),
    )
