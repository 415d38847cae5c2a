"""Checks what a caller asks for, before any work is done."""

import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, TypedDict

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.checkpoint import DROPPED_HEAD_NOTICE, Checkpoint
from mtp_runtime.tokenizer import Tokenizer

from . import drafters, roles
from .loop import PREFILL_CHUNK
from .model import Model, checked_ids
from .policies import AUTO_BLOCK_SIZE
from .sampling import Sampling
from .speculation import DepthPolicy, Drafter, Verifier

MAX_BLOCK_SIZE = 16
DEFAULT_BLOCK_SIZE = 3
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Options(TypedDict, total=False):
    block_size: int | Literal["auto"] | None  # rows verified per round, so drafts + 1; 3 with a drafter, else 1
    max_tokens: int  # 256
    raw: bool  # skips the chat template
    thinking: bool | None  # None leaves it to the template
    tools: Sequence[Mapping[str, Any]] | None  # in OpenAI's form, for the template
    ignore_eos: bool
    prefill_chunk: int  # 512 tokens
    temperature: float  # 0; this and the next five are `Sampling`'s
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    seed: int | None  # None picks one, which the result gives
    drafter: str | Callable[[Model], Drafter] | None  # the draft model if there is one, else the head
    draft_model: Model | None
    verifier: str | Verifier  # "coupled"
    policy: str | Callable[[int], DepthPolicy]  # "fixed"
    min_confidence: float  # 0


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


def checked_count(name: str, value: Any, most: int | None = None, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= (most or value):
        bounds = f"from {least} to {most}" if most else f"of {least} or more"
        raise MtpError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def needs_head(drafter: Callable[..., Any]) -> bool:
    return isinstance(drafter, type) and issubclass(drafter, drafters.HeadDrafter)


def checked_block_size(checkpoint: Checkpoint, block_size: Any, uses_head: bool = True) -> int:
    can_draft = bool(checkpoint.head) or not uses_head
    if block_size is None:
        if checkpoint.declares_head and not can_draft:
            warnings.warn(f"{DROPPED_HEAD_NOTICE}, or silence this with --block-size 1", MtpWarning, stacklevel=5)
        return DEFAULT_BLOCK_SIZE if can_draft else 1
    size = AUTO_BLOCK_SIZE if block_size == "auto" else checked_count("the block size", block_size, MAX_BLOCK_SIZE)
    if size > 1 and not can_draft:
        raise MtpError(
            f"{checkpoint.path} has no MTP head, so it cannot draft for block size {block_size}; "
            "give one with --head, or use --drafter lookup or --block-size 1"
        )
    return size


def same_tokens(one: Checkpoint, other: Checkpoint) -> bool:
    ours, theirs, probe = one.tokenizer, other.tokenizer, range(0, one.config.vocabulary, 97)
    alike = one.config.vocabulary == other.config.vocabulary
    return alike and not (ours and theirs and ours.decode(probe) != theirs.decode(probe))


def check_draft_model(checkpoint: Checkpoint, small: Checkpoint) -> None:
    if not same_tokens(checkpoint, small):
        raise MtpError(f"{small.path} has other tokens than {checkpoint.path}; draft with a model of the same family")


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise MtpError(
            f"{checkpoint.path} has no tokenizer; add its tokenizer.json, or give token ids with --prompt-ids"
        )
    return checkpoint.tokenizer


def encode(
    checkpoint: Checkpoint,
    prompt: Any,
    raw: bool = False,
    thinking: bool | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Any:
    """Text or messages as ids. Anything else is left as it is."""
    if isinstance(prompt, str):
        if not (prompt if raw else prompt.strip()):
            raise MtpError("the prompt is empty; give some text")
        if raw:
            return tokenizer_of(checkpoint).encode(prompt)
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        return tokenizer_of(checkpoint).chat(prompt, thinking, variables)
    return prompt


def prompt_ids(checkpoint: Checkpoint, prompt: Any, raw: bool = False, thinking: bool | None = None) -> list[int]:
    return checked_ids(checkpoint, encode(checkpoint, prompt, raw, thinking))


def _drafter(model: Model, options: Options) -> Callable[..., Drafter]:
    small = options.get("draft_model")
    drafter = roles.find("drafter", options.get("drafter") or ("model" if small else "head"))
    if (drafter is drafters.ModelDrafter) != (small is not None):
        raise MtpError("the drafter `model` and a draft model go together; give --draft-model and no other --drafter")
    if small is not None:
        if not isinstance(small, Model) or small.backend != model.backend:
            raise MtpError(f"draft_model must come from mtp.load(..., backend={model.backend!r})")
        check_draft_model(model._checkpoint, small._checkpoint)
    return drafter


def checked_request(model: Model, prompt: Prompt, options: Options) -> Request:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    given: Mapping[str, Any] = options
    checkpoint, drafter = model._checkpoint, _drafter(model, options)
    block_size = checked_block_size(checkpoint, options.get("block_size"), needs_head(drafter))
    policy = options.get("policy", "auto" if options.get("block_size") == "auto" else "fixed")
    sampling = Sampling(**{field.name: given[field.name] for field in fields(Sampling) if field.name in given})
    seed = secrets.randbits(32) if given.get("seed") is None else checked_count("the seed", given["seed"], 2**63 - 1, 0)
    least = options.get("min_confidence", 0)
    if not isinstance(least, Real) or not 0 <= least <= 1:
        raise MtpError(f"min_confidence must be a number from 0 to 1, not {least!r}")
    max_tokens = checked_count("max tokens", options.get("max_tokens", 256))
    tools = {"tools": options["tools"]} if options.get("tools") else None
    ids = checked_ids(checkpoint, encode(checkpoint, prompt, options.get("raw", False), options.get("thinking"), tools))
    return Request(
        prompt_ids=ids,
        limit=min(max_tokens, checkpoint.config.context - len(ids) + 1),
        stops=frozenset() if options.get("ignore_eos") else checkpoint.stop_ids,
        prefill_chunk=checked_count("the prefill chunk", options.get("prefill_chunk", PREFILL_CHUNK)),
        block_size=block_size,
        sampling=sampling,
        seed=seed if sampling.temperature else None,
        drafter=drafter,
        draft_model=options.get("draft_model"),
        verifier=roles.find("verifier", options.get("verifier", "coupled")),
        policy=roles.find("policy", policy),
        min_confidence=least,
        policy_name=roles.name_of(policy),
    )
