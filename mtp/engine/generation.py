"""From a prompt to text and figures."""

import time
import warnings
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from mtp_kernels.errors import MtpWarning
from mtp_kernels.kv_types import KvTypes
from mtp_kernels.ops import Cost
from mtp_runtime.footprint import peak_resident_bytes
from mtp_runtime.layers import Hidden
from mtp_runtime.routing import Routing, Steering
from mtp_runtime.savings import Traffic

from ..model import Model, non_finite_error
from ..speculation import verifiers
from ..speculation.acceptance import Acceptance
from ..speculation.constraints import Constraints
from ..speculation.contracts import DepthPolicy, Drafter, NonFiniteLogits, Round
from ..speculation.drafters.head import HeadDrafter
from ..speculation.paths import chain
from ..speculation.policies import Cutoff
from ..speculation.sampling import Sampler, SharedNoise, Stream
from .acceptors import Acceptor, ArgmaxAcceptor, LogprobAcceptor, Logprobs, SamplingAcceptor, prompt_logprobs
from .decoding import Decoding
from .device_acceptor import DeviceAcceptor, runs_on_device
from .expert_views import ExpertViews
from .prefixes import Prefixes
from .profile import phase_costs
from .prompts import tokenizer_of
from .request import Options, Prompt, checked_request, needs_head
from .result import Result
from .round import play_round

_MOST_LASTING = 32  # policies; a server's clients can ask for any number of settings


class Generation:
    """One checked request. Iterate `tokens()` or `pieces()` once, then take `result()`. To decode it beside
    others, iterate `prefill()`, then call `decode_round` until it is `done`.

    Before that, a study may put its own `drafter`, `policy` or `acceptor` in place, or set `synchronised`.
    """

    def __init__(self, model: Model, prompt: Prompt, **options: Unpack[Options]) -> None:
        self.model = model
        self.request = request = checked_request(model, prompt, options)
        chance = SharedNoise if verifiers.shares_noise(request.verifier) else Stream
        self._sampler = Sampler(request.sampling, chance(request.seed or 0), model.target.config.vocabulary)
        self.drafter: Drafter | None = None
        self.policy = DepthPolicy(0)
        if request.block_size > 1:
            self.drafter = request.drafter(model, *filter(None, [request.draft_model]))
            self.policy = self._policy()
        self.acceptor: Acceptor = SamplingAcceptor(model.target, self._sampler, request.verifier)
        if request.sampling.is_argmax and verifiers.matches_when_greedy(request.verifier):
            self.acceptor = ArgmaxAcceptor(model.target)
        elif model.ops.sampler and runs_on_device(request.verifier, request.sampling.temperature):
            self.acceptor = DeviceAcceptor(model.target, self._sampler, request.verifier)
        self.synchronised = False
        self.token_ids: list[int] = []
        self._prefill_s = self._decode_s = 0.0
        self.rounds: list[Round] = []
        self.costs: dict[str, Cost] = {}  # of decoding, by phase, where the back end counts them
        self.cached = 0  # tokens of the prompt that a snapshot had already consumed
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from its second token on
        self._prompt_top: int | None = None
        self._prompt_routing: list[Routing] = []
        self._decoding: Decoding | None = None
        self._prefill_traffic = self._traffic = Traffic()

    def _policy(self) -> DepthPolicy:
        request = self.request
        policy = request.policy(request.tree_nodes or request.block_size - 1)
        policy = policy.for_trees() if request.tree_nodes else policy
        if policy.outlasts_sequence:
            drafting = (request.block_size, request.tree_nodes, request.drafter, request.draft_model)
            accepting = (request.sampling, request.verifier, request.min_confidence, request.expert_budget)
            key = (type(policy), *drafting, *accepting)
            lasting = self.model.lasting.setdefault(DepthPolicy, {})
            policy = lasting[key] = lasting.pop(key, policy)
            if len(lasting) > _MOST_LASTING:
                del lasting[next(iter(lasting))]
        return Cutoff(policy, request.min_confidence) if request.min_confidence else policy

    def constrain(self, constraints: Constraints) -> None:
        """Binds its tokens, which are then chosen on the host. It replaces the acceptor, so it comes first."""
        self._sampler.constraints = constraints
        self.acceptor = SamplingAcceptor(self.model.target, self._sampler, self.request.verifier)

    def record_logprobs(self, top: int, of_prompt: bool = False) -> None:
        self.acceptor = LogprobAcceptor(self.acceptor, top, self.logprobs)
        self._prompt_top = top if of_prompt else None

    def _note_prompt(self, hidden: Hidden, following: Sequence[int]) -> None:
        if self._prompt_top is not None:
            self.prompt_logprobs += prompt_logprobs(self.model.target, hidden, following, self._prompt_top)
        if self.request.record_routing and self._decoding and (routes := self._decoding.state.routes):
            self._prompt_routing.append(routes.read())

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, NonFiniteLogits):
            return error
        if str(error) == "head" and not needs_head(self.request.drafter):
            return non_finite_error(self.request.draft_model or self.model, "drafter")
        return non_finite_error(self.model, str(error))

    def prefill(self, prefixes: Prefixes | None = None, borders: Collection[int] = ()) -> Iterator[int]:
        """Yields how much of the prompt is consumed, after each chunk. The clock stops while the caller holds that.

        With `prefixes`, it starts from the longest snapshot, and leaves one for each prefix whose length is a border.
        """
        feed, images = self.model.image_feed(self.request.images), self.request.images  # loading is on no clock
        target, prompt, began = self.model.target, self.request.prompt_ids, time.perf_counter()
        roles = (self.drafter, self.policy, self._sampler, self.acceptor)
        reach = (self.request.tree_nodes, self.request.block_size - 1)
        views = ExpertViews(self.model) if self.policy.reads_routing else None
        steering = Steering(self.request.record_routing or bool(views), self.request.expert_budget or 0)
        self._decoding = decoding = Decoding(target, *roles, self.synchronised, *reach, steering, views, feed)
        if prefixes:
            reads_prompt = self._prompt_top is not None or self.request.record_routing  # a snapshot holds neither
            if not reads_prompt and (snapshot := prefixes.longest(prompt, images)):
                decoding.restore(snapshot, prompt)
                self.cached = decoding.state.length
            for border in borders:
                prefixes.touch(prompt[:border], images)
        ends, chunk = [self.cached], self.request.prefill_chunk
        # A snapshot has consumed all of its tokens but the last.
        for stop in sorted({len(prompt), *(border - 1 for border in borders if prefixes and border - 1 > self.cached)}):
            ends += [*range(ends[-1] + chunk, stop, chunk), stop]
        before = target.traffic()
        try:
            for end in decoding.prefill(prompt, ends[1:], self._note_prompt):
                if end == len(prompt):
                    self.token_ids = decoding.tokens[-1:]
                    decoding.allow(self.request.limit - 1, self.request.stops)
                elif prefixes and end + 1 in borders:
                    prefixes.keep(decoding)
                if before and (after := target.traffic()):
                    self._prefill_traffic += after - before
                self._prefill_s += time.perf_counter() - began
                yield end
                began, before = time.perf_counter(), target.traffic()
        except NonFiniteLogits as error:
            raise self._explained(error) from None

    @property
    def done(self) -> bool:
        return bool(self.token_ids) and (self._decoding is None or self._decoding.done)

    def raise_failure(self) -> None:
        if self._decoding and self._decoding.failure:
            raise self._explained(self._decoding.failure)

    def keep(self, prefixes: Prefixes) -> None:
        """Saves the prompt and the answer so far, for a prompt that continues them."""
        assert self._decoding
        prefixes.keep(self._decoding)

    def release(self) -> None:
        """Frees the state. The result stays."""
        self._decoding = self.drafter = None

    def prepare(self) -> Decoding:
        """Its sequence, ready for a round. What that takes is part of loading, so it is on neither clock."""
        request = self.request
        if self.model.head and needs_head(request.drafter) and request.block_size > 1 and request.limit > 2:
            self.model.head.prepare()
        assert self._decoding
        return self._decoding

    def count(self, finished: Round | None, seconds: float, traffic: Traffic | None) -> None:
        """Adds a round to its figures."""
        if finished:
            self._decode_s += seconds
            self.rounds.append(finished)
            self.token_ids += finished.tokens
        if traffic:
            self._traffic += traffic

    @contextmanager
    def profiled(self) -> Iterator[None]:
        """Surrounds all of its rounds, to fill `costs`."""
        target = self.model.target
        if not self.done:
            self.prepare()
        before = target.ops.costs()
        yield
        rollback_s = sum(finished.rollback_s or 0 for finished in self.rounds)
        wait_s = self._traffic.wait_s if target.savings.stream else None
        self.costs = phase_costs(before, target.ops.costs(), rollback_s, self._decode_s, wait_s)

    def tokens(self) -> Iterator[int]:
        """Yields each new token. The clock stops while the caller holds one."""
        with self.model.ops.running():
            if not self.token_ids:
                deque(self.prefill(), 0)
            yield self.token_ids[0]
            with self.profiled():
                while not self.done:
                    decode_round([self])
                    self.raise_failure()
                    yield from self.rounds[-1].tokens

    def pieces(self) -> Iterator[str]:
        shown = (token for token in self.tokens() if token not in self.request.stops)
        return tokenizer_of(self.model.checkpoint).pieces(shown)

    def run(self) -> Result:
        for _ in self.tokens():
            pass
        return self.result()

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance.of(self.rounds, self.request.block_size - 1)

    def warn_if_implausible(self) -> None:
        greedy_head = self.request.drafter is HeadDrafter and self.request.sampling.is_argmax
        if greedy_head and not self.request.tree_nodes and (message := self.acceptance.warning):
            warnings.warn(message, MtpWarning, stacklevel=3)

    def result(self) -> Result:
        model, tokens = self.model, self.token_ids
        tokenizer, stopped = model.checkpoint.tokenizer, tokens[-1] in self.request.stops
        kv_types, stream = model.target.savings
        branched = self.request.tree_nodes or any(finished.parents for finished in self.rounds)
        streaming: dict[str, Any] = {}
        if stream:
            streaming = {f"expert_{name}": count for name, count in vars(self._traffic).items()}
            wanted = self._traffic.hits + self._traffic.misses
            streaming |= {"expert_slots": stream.slots, "prefill_expert_bytes": self._prefill_traffic.bytes}
            streaming |= {"expert_hit_rate": self._traffic.hits / wanted if wanted else None}
        return Result(
            text=tokenizer.decode(tokens[:-1] if stopped else tokens) if tokenizer else None,
            prompt_ids=self.request.prompt_ids,
            image_tokens=sum(image.grid.height * image.grid.width for image in self.request.images),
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
            tree_nodes=self.request.tree_nodes,
            round_parents=[list(r.parents or chain(len(r.drafts))) for r in self.rounds] if branched else None,
            lossy=self.request.is_lossy,
            prompt_routing=Routing.joined(self._prompt_routing) if self._prompt_routing else None,
            round_routing=[r.routing for r in self.rounds if r.routing] if self._prompt_routing else None,
            prefill_s=self._prefill_s,
            decode_s=self._decode_s,
            decode_tok_s=(len(tokens) - 1) / self._decode_s if self.rounds else None,
            peak_rss_mb=peak_resident_bytes() / 1e6,
            backend=model.backend,
            simd=model.simd,
            dtype=model.dtype,
            synthetic=model.checkpoint.synthetic,
            kv_type=model.kv_type,
            kv_type_used=str(kv_types or KvTypes(model.dtype, model.dtype)),
            **streaming,
        )


def decode_round(batch: Sequence[Generation]) -> float:
    """Plays a round for generations of one model that are past their prefill and not done. Returns its time."""
    target, sequences = batch[0].model.target, [generation.prepare() for generation in batch]
    before, began = target.traffic(), time.perf_counter()
    rounds = play_round(sequences)
    seconds, after = time.perf_counter() - began, target.traffic()
    for generation, finished in zip(batch, rounds, strict=True):
        generation.count(finished, seconds, after - before if before and after else None)
    return seconds
