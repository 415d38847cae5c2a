"""From a prompt to text and figures."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.ops import Cost
from mtp_runtime.checkpoint import DROPPED_HEAD_NOTICE, Checkpoint
from mtp_runtime.footprint import peak_resident_bytes
from mtp_runtime.tokenizer import Tokenizer

from .acceptance import Acceptance
from .head import HeadDrafter
from .loop import PREFILL_CHUNK, Decoding, NonFiniteLogits
from .model import Model, checked_ids, non_finite_error
from .profile import phase_costs
from .speculation import FixedDepth, Round

MAX_BLOCK_SIZE = 16
Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]


class Options(TypedDict, total=False):
    block_size: int | None  # rows verified per round, so drafts + 1; 3 with a head, else 1
    max_tokens: int  # 256
    raw: bool  # skips the chat template
    thinking: bool | None  # None leaves it to the template
    ignore_eos: bool
    prefill_chunk: int  # 512 tokens


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str | None  # None without a tokenizer; it leaves out the stop token
    prompt_ids: list[int]
    token_ids: list[int]  # the new ones, with the stop token
    stop_reason: str  # "stop" or "length"
    block_size: int
    rounds: int
    drafted: int
    accepted: int
    round_drafts: list[list[int]]
    round_accepted: list[int]
    prefill_s: float
    decode_s: float
    decode_tok_s: float | None  # None if there was no token after the first
    peak_rss_mb: float  # of the whole process so far
    backend: str
    simd: str
    dtype: str
    synthetic: bool  # the model is a stand-in, from `mtp synth`


def _count(name: str, value: Any, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= (most or value):
        raise MtpError(
            f"{name} must be a whole number {f'from 1 to {most}' if most else 'of 1 or more'}, not {value!r}"
        )
    return int(value)


def checked_block_size(checkpoint: Checkpoint, block_size: int | None) -> int:
    if block_size is None:
        if checkpoint.declares_head and not checkpoint.head:
            warnings.warn(f"{DROPPED_HEAD_NOTICE}, or silence this with --block-size 1", MtpWarning, stacklevel=4)
        return 3 if checkpoint.head else 1
    block_size = _count("the block size", block_size, MAX_BLOCK_SIZE)
    if block_size > 1 and not checkpoint.head:
        raise MtpError(
            f"{checkpoint.path} has no MTP head, so it cannot draft for block size {block_size}; "
            "give one with --head, or use --block-size 1"
        )
    return block_size


def _tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise MtpError(
            f"{checkpoint.path} has no tokenizer; add its tokenizer.json, or give token ids with --prompt-ids"
        )
    return checkpoint.tokenizer


def prompt_ids(checkpoint: Checkpoint, prompt: Any, raw: bool = False, thinking: bool | None = None) -> list[int]:
    if isinstance(prompt, str):
        if not (prompt if raw else prompt.strip()):
            raise MtpError("the prompt is empty; give some text")
        tokenizer = _tokenizer(checkpoint)
        prompt = tokenizer.encode(prompt) if raw else tokenizer.chat([{"role": "user", "content": prompt}], thinking)
    elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        prompt = _tokenizer(checkpoint).chat(prompt, thinking)
    return checked_ids(checkpoint, prompt)


class Generation:
    """One checked request. Iterate `tokens()` or `pieces()` once, then take `result()`."""

    def __init__(self, model: Model, prompt: Prompt, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
        checkpoint = model._checkpoint
        self._model = model
        self._block_size = checked_block_size(checkpoint, options.get("block_size"))
        self._chunk = _count("the prefill chunk", options.get("prefill_chunk", PREFILL_CHUNK))
        max_tokens = _count("max tokens", options.get("max_tokens", 256))
        self._prompt = prompt_ids(checkpoint, prompt, options.get("raw", False), options.get("thinking"))
        self._limit = min(max_tokens, checkpoint.config.context - len(self._prompt) + 1)
        self._stops = frozenset() if options.get("ignore_eos") else checkpoint.stop_ids
        self._tokens: list[int] = []
        self._prefill_s = self._decode_s = 0.0
        self.rounds: list[Round] = []
        self.costs: dict[str, Cost] = {}  # of decoding, by phase, where the back end counts them

    def tokens(self) -> Iterator[int]:
        """The clock stops while the caller holds a token."""
        target, head = self._model._target, self._model._head
        try:
            with target.ops.running():
                began = time.perf_counter()
                drafter = HeadDrafter(head) if head and self._block_size > 1 else None
                decoding = Decoding(target, drafter, FixedDepth(self._block_size - 1))
                self._tokens = [decoding.prefill(self._prompt, self._chunk)]
                self._prefill_s = time.perf_counter() - began
                yield self._tokens[0]
                if head and drafter and self._limit > 2:
                    head.prepare()  # part of loading, so it is on neither clock
                before = target.ops.costs()
                began = time.perf_counter()
                for finished in decoding.rounds(self._tokens[0], self._limit - 1, self._stops):
                    self._decode_s += time.perf_counter() - began
                    self.rounds.append(finished)
                    self._tokens += finished.tokens
                    yield from finished.tokens
                    began = time.perf_counter()
                rollback_s = sum(finished.rollback_s or 0 for finished in self.rounds)
                self.costs = phase_costs(before, target.ops.costs(), rollback_s, self._decode_s)
        except NonFiniteLogits as error:
            raise non_finite_error(self._model, str(error)) from None

    def pieces(self) -> Iterator[str]:
        return _tokenizer(self._model._checkpoint).pieces(token for token in self.tokens() if token not in self._stops)

    def run(self) -> Result:
        for _ in self.tokens():
            pass
        return self.result()

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance.count(((len(r.drafts), r.accepted) for r in self.rounds), self._block_size - 1)

    def warn_if_implausible(self) -> None:
        if message := self.acceptance.warning:
            warnings.warn(message, MtpWarning, stacklevel=3)

    def result(self) -> Result:
        model, tokens = self._model, self._tokens
        tokenizer, stopped = model._checkpoint.tokenizer, tokens[-1] in self._stops
        return Result(
            text=tokenizer.decode(tokens[:-1] if stopped else tokens) if tokenizer else None,
            prompt_ids=self._prompt,
            token_ids=tokens,
            stop_reason="stop" if stopped else "length",
            block_size=self._block_size,
            rounds=len(self.rounds),
            drafted=sum(len(r.drafts) for r in self.rounds),
            accepted=sum(r.accepted for r in self.rounds),
            round_drafts=[list(r.drafts) for r in self.rounds],
            round_accepted=[r.accepted for r in self.rounds],
            prefill_s=self._prefill_s,
            decode_s=self._decode_s,
            decode_tok_s=(len(tokens) - 1) / self._decode_s if self.rounds else None,
            peak_rss_mb=peak_resident_bytes() / 1e6,
            backend=model.backend,
            simd=model.simd,
            dtype=model.dtype,
            synthetic=model._checkpoint.synthetic,
        )


def generate(model: Model, prompt: Prompt, **options: Unpack[Options]) -> Result:
    """Decodes greedily from text, chat messages or token ids.

    The options are `block_size`, `max_tokens`, `raw`, `thinking`, `ignore_eos` and `prefill_chunk`.
    """
    generation = Generation(model, prompt, **options)
    result = generation.run()
    generation.warn_if_implausible()
    return result


def stream(model: Model, prompt: Prompt, **options: Unpack[Options]) -> Iterator[str]:
    """As `generate`, but yields the text in pieces as it is decoded."""
    generation = Generation(model, prompt, **options)
    pieces = generation.pieces()  # bad input raises here, not at the first piece

    def then_warn() -> Iterator[str]:
        yield from pieces
        generation.warn_if_implausible()

    return then_warn()
