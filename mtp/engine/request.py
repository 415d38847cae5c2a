"""Checks what a caller asks for, before any work is done."""

import functools
import os
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.checkpoint import DROPPED_HEAD_NOTICE, Checkpoint
from mtp_runtime.vision.placing import Placed, images_of

from ..model import Model, checked_ids, load_draft_model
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
from ..speculation import registry, verifiers
from ..speculation.contracts import DepthPolicy, Drafter, Verifier
from ..speculation.drafters.draft_model import ModelDrafter
from ..speculation.policies import AUTO_BLOCK_SIZE
from ..speculation.sampling import Sampling
from .acceptors import NO_TREES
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
    images: tuple[Placed, ...]
    limit: int  # new tokens
    stops: frozenset[int]
    prefill_chunk: int
    block_size: int
    tree_nodes: int | None
    sampling: Sampling
    seed: int | None  # None if nothing is left to chance
    drafter: Callable[..., Drafter]
    draft_model: Model | None
    verifier: Verifier
    policy: Callable[[int], DepthPolicy]
    min_confidence: float
    policy_name: str
    expert_budget: int | None
    record_routing: bool

    @property
    def is_lossy(self) -> bool:
        return self.block_size > 1 and (verifiers.is_lossy(self.verifier) or bool(self.expert_budget))


def needs_head(drafter: Callable[..., Any]) -> bool:
    return verifiers.declared(drafter, "needs_head")


def takes_draft_model(drafter: Callable[..., Any]) -> bool:
    return verifiers.declared(drafter, "takes_draft_model")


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


_HELPED = {
    "lookup": functools.partial(ModelDrafter, lookup=True),
    "head": functools.partial(ModelDrafter, head=True),
    "head+lookup": functools.partial(ModelDrafter, head=True, lookup=True),
}


def chosen_drafter(options: Mapping[str, Any]) -> Callable[..., Drafter]:
    """The drafter that the settings of speculation name, if they go together. This loads no model."""
    small, helper = options["draft_model"], options["draft_drafter"] or (options["draft_head"] and "head")
    drafter = registry.find("drafter", options["drafter"] or ("model" if small else "head"))
    if takes_draft_model(drafter) != (small is not None):
        raise MtpError("the drafter `model` and a draft model go together; give --draft-model and no other --drafter")
    if (options["draft_head"] or options["draft_bits"]) and not isinstance(small, str | os.PathLike):
        raise MtpError("--draft-head and --draft-bits say how a draft model is loaded; name one with --draft-model")
    if not helper or drafter is not ModelDrafter:
        if options["draft_drafter"]:
            raise MtpError("--draft-drafter helps a draft model; give --draft-model and no other --drafter")
        return drafter
    if (helper := str(helper).lower()) not in _HELPED or (options["draft_head"] and "head" not in helper):
        raise MtpError(f"--draft-drafter must be lookup, or with a head, head or head+lookup; not {helper!r:.40}")
    return _HELPED[helper]


def chosen_draft_model(model: Model, options: Mapping[str, Any]) -> Model | None:
    small = options["draft_model"]
    if isinstance(small, str | os.PathLike):
        small = load_draft_model(small, model, options["draft_head"], options["draft_bits"])
    if small is None:
        return None
    if not isinstance(small, Model) or small.backend != model.backend:
        raise MtpError(f"draft_model must be a model's name, or come from mtp.load(..., backend={model.backend!r})")
    check_draft_model(model.checkpoint, small.checkpoint)
    return small


def check_tree(verifier: Verifier, sampling: Sampling) -> None:
    """Refuses a verifier that would be called on a tree, and cannot judge one."""
    is_skipped = sampling.is_argmax and verifiers.matches_when_greedy(verifier)
    if not (is_skipped or verifiers.declared(verifier, "takes_trees")):
        raise MtpError(NO_TREES)


def check_experts(checkpoint: Checkpoint, options: Mapping[str, Any], drafter: Any, policy: Any) -> None:
    """Refuses what needs experts that the model does not have."""
    moe, budget = checkpoint.config.moe, options["expert_budget"]
    needs = {
        "--expert-budget": budget,
        "--record-routing": options.get("record_routing"),
        "this --drafter": verifiers.declared(drafter, "needs_experts"),
        "this --policy": verifiers.declared(policy, "reads_routing"),
    }
    if not moe and (flag := next(filter(needs.get, needs), None)):
        raise MtpError(f"{checkpoint.path} is a dense model, so it routes nothing; drop {flag}")
    if moe and budget and budget < moe.top_k:
        raise MtpError(f"an expert budget of {budget} cannot hold one token's experts; give at least {moe.top_k}")


def checked_request(model: Model, prompt: Prompt, options: Options) -> Request:
    values = resolved(DECODING, options)
    checkpoint, drafter = model.checkpoint, chosen_drafter(values)
    block_size = checked_block_size(checkpoint, values["block_size"], needs_head(drafter))
    policy = values["policy"] or ("auto" if values["block_size"] == "auto" else "fixed")
    sampling = Sampling(**only(SAMPLING, values))
    verifier, tree_nodes = registry.find("verifier", values["verifier"]), values["tree_nodes"]
    if tree_nodes and block_size == 1:
        raise MtpError("--tree-nodes needs drafts; give a --block-size above 1, and a --head or another --drafter")
    if tree_nodes:
        check_tree(verifier, sampling)
    if values["expert_budget"] and block_size == 1:
        raise MtpError("--expert-budget limits drafts; give a --block-size above 1, and a --head or another --drafter")
    check_experts(checkpoint, values, drafter, registry.find("policy", policy))
    seed = secrets.randbits(32) if values["seed"] is None else values["seed"]
    tools = {"tools": values["tools"]} if values["tools"] else None
    encoded = encode(checkpoint, prompt, values["raw"], values["thinking"], tools, images=values["images"])
    ids = checked_ids(checkpoint, encoded)
    return Request(
        prompt_ids=list(ids),
        images=images_of(ids),
        limit=min(values["max_tokens"], checkpoint.config.context - len(ids) + 1),
        stops=frozenset() if values["ignore_eos"] else checkpoint.stop_ids,
        prefill_chunk=values["prefill_chunk"],
        block_size=block_size,
        tree_nodes=tree_nodes,
        sampling=sampling,
        seed=seed if sampling.temperature else None,
        drafter=drafter,
        draft_model=chosen_draft_model(model, values),
        verifier=verifier,
        policy=registry.find("policy", policy),
        min_confidence=values["min_confidence"],
        policy_name=registry.name_of(policy),
        expert_budget=values["expert_budget"],
        record_routing=values["record_routing"],
    )
