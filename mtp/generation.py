"""From a prompt to text and figures."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Unpack

from mtp_kernels.errors import MtpWarning
from mtp_kernels.ops import Cost
from mtp_runtime.footprint import peak_resident_bytes

from . import verifiers
from .acceptance import Acceptance
from .drafters import HeadDrafter
from .judges import ArgmaxJudge, Judge, SamplingJudge
from .loop import Decoding
from .model import Model, non_finite_error
from .policies import Auto, Cutoff
from .profile import phase_costs
from .request import Options, Prompt, checked_request, needs_head, tokenizer_of
from .sampling import Sampler, SharedNoise, Stream
from .speculation import DepthPolicy, Drafter, NonFiniteLogits, Round


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str | None  # None without a tokenizer; it leaves out the stop token
    prompt_ids: list[int]
    token_ids: list[int]  # the new ones, with the stop token
    stop_reason: str  # "stop" or "length"
    seed: int | None  # None at temperature 0
    block_size: int  # the largest allowed, where a policy chooses
    policy: str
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


class Generation:
    """One checked request. Iterate `tokens()` or `pieces()` once, then take `result()`.

    Before that, a study may put its own `drafter`, `policy` or `judge` in place, or set `synchronised`.
    """

    def __init__(self, model: Model, prompt: Prompt, **options: Unpack[Options]) -> None:
        self._model = model
        self.request = request = checked_request(model, prompt, options)
        chance = SharedNoise if request.verifier is verifiers.coupled else Stream
        self._sampler = Sampler(request.sampling, chance(request.seed or 0), model._target.config.vocabulary)
        self.drafter: Drafter | None = None
        self.policy = DepthPolicy(0)
        if request.block_size > 1:
            self.drafter = request.drafter(model, *filter(None, [request.draft_model]))
            self.policy = self._policy()
        self.judge: Judge = SamplingJudge(model._target, self._sampler, request.verifier)
        if request.sampling.is_argmax and request.verifier in verifiers.EXACT:
            self.judge = ArgmaxJudge(model._target)  # all that they can do with one certain token
        self.synchronised = False
        self.token_ids: list[int] = []
        self._prefill_s = self._decode_s = 0.0
        self.rounds: list[Round] = []
        self.costs: dict[str, Cost] = {}  # of decoding, by phase, where the back end counts them

    def _policy(self) -> DepthPolicy:
        request = self.request
        policy = request.policy(request.block_size - 1)
        if request.policy is Auto:  # costs belong to the model and the machine, so they outlast a sequence
            small = request.draft_model and request.draft_model._checkpoint.path
            key = (
                request.block_size,
                request.drafter,
                small,
                request.sampling,
                request.verifier,
                request.min_confidence,
            )
            policy = self._model._learnt.setdefault(key, policy)
        return Cutoff(policy, request.min_confidence) if request.min_confidence else policy

    def tokens(self) -> Iterator[int]:
        """The clock stops while the caller holds a token."""
        target, head, request = self._model._target, self._model._head, self.request
        try:
            with target.ops.running():
                began = time.perf_counter()
                decoding = Decoding(target, self.drafter, self.policy, self._sampler, self.judge, self.synchronised)
                self.token_ids = [decoding.prefill(request.prompt_ids, request.prefill_chunk)]
                self._prefill_s = time.perf_counter() - began
                yield self.token_ids[0]
                if head and needs_head(request.drafter) and request.block_size > 1 and request.limit > 2:
                    head.prepare()  # part of loading, so it is on neither clock
                before = target.ops.costs()
                began = time.perf_counter()
                for finished in decoding.rounds(self.token_ids[0], request.limit - 1, request.stops):
                    self._decode_s += time.perf_counter() - began
                    self.rounds.append(finished)
                    self.token_ids += finished.tokens
                    yield from finished.tokens
                    began = time.perf_counter()
                rollback_s = sum(finished.rollback_s or 0 for finished in self.rounds)
                self.costs = phase_costs(before, target.ops.costs(), rollback_s, self._decode_s)
        except NonFiniteLogits as error:
            if str(error) == "head" and not needs_head(request.drafter):
                raise non_finite_error(request.draft_model or self._model, "drafter") from None
            raise non_finite_error(self._model, str(error)) from None

    def pieces(self) -> Iterator[str]:
        shown = (token for token in self.tokens() if token not in self.request.stops)
        return tokenizer_of(self._model._checkpoint).pieces(shown)

    def run(self) -> Result:
        for _ in self.tokens():
            pass
        return self.result()

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance.count(((len(r.drafts), r.accepted) for r in self.rounds), self.request.block_size - 1)

    def warn_if_implausible(self) -> None:
        greedy_head = type(self.drafter) is HeadDrafter and self.request.sampling.is_argmax
        if greedy_head and (message := self.acceptance.warning):
            warnings.warn(message, MtpWarning, stacklevel=3)

    def result(self) -> Result:
        model, tokens = self._model, self.token_ids
        tokenizer, stopped = model._checkpoint.tokenizer, tokens[-1] in self.request.stops
        return Result(
            text=tokenizer.decode(tokens[:-1] if stopped else tokens) if tokenizer else None,
            prompt_ids=self.request.prompt_ids,
            token_ids=tokens,
            stop_reason="stop" if stopped else "length",
            block_size=self.request.block_size,
            policy=self.request.policy_name,
            seed=self.request.seed,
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
    """Decodes from text, chat messages or token ids; greedily, unless `temperature` is set.

    Length and prompt: `max_tokens`, `ignore_eos`, `raw`, `thinking`, `prefill_chunk`.
    Sampling: `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `presence_penalty`, `seed`.
    Speculation: `block_size`, `drafter`, `draft_model`, `verifier`, `policy`, `min_confidence`.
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
