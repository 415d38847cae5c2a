"""Batched generation by the target, keeping what the head learns from.

All sequences of a batch stand at the same position, so there is no padding: at each step some are fed their prompt
while others sample. A common prefix is run once, and a finished sequence leaves the batch.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.target import Target

from .examples import Example
from .questions import Question, shared_length
from .states import BatchCache
from .torch_ops import TorchOps

_SAMPLED, _KEPT = 48, 12  # best tokens that sampling chooses from, and that are stored
_PROMPT_TEMPERATURE = 1.0
_PASS_ROWS = 512  # over all sequences, while all are in their prompts
_STRAGGLERS = 0.1  # the last of a batch are cut short, since a step costs little less for few sequences
_LOOP = 24  # an answer that repeats this many of its own tokens has nothing more to teach


def top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(count)`, but faster: the best tokens lie in the `count` blocks with the highest maxima."""
    size = math.gcd(logits.shape[-1], 64)
    blocks = logits.unflatten(-1, (-1, size))
    chosen = blocks.amax(-1).topk(min(count, blocks.shape[-2])).indices
    values, places = blocks.gather(-2, chosen[..., None].expand(*chosen.shape, size)).flatten(-2).topk(count)
    return values, chosen.gather(-1, places // size) * size + places % size


class _Sequence:
    def __init__(self, question: Question, stops: Collection[int], answer_tokens: int, context: int) -> None:
        self.question = question
        self.tokens: list[int] = []  # those that the target has been fed
        self.waiting = deque(question.opening)
        self.answer_start = None if question.most else len(question.opening)
        self._stops, self._answer_tokens, self._context = stops, answer_tokens, context
        self._runs: set[tuple[int, ...]] = set()

    @property
    def temperature(self) -> float:
        return _PROMPT_TEMPERATURE if self.answer_start is None else self.question.temperature

    @property
    def is_answering(self) -> bool:
        return self.answer_start is not None and len(self.tokens) > self.answer_start + 8

    def choose(self, ranked: list[int]) -> None:
        """Queues what follows, given the sampler's tokens in order of preference. Nothing, at the end."""
        question, length = self.question, len(self.tokens)
        if self.answer_start is None:
            written = length - len(question.opening)
            token = next((t for t in ranked if written >= question.least or t not in self._stops), ranked[0])
            if token not in self._stops:
                self.waiting.append(token)
                if written + 1 < question.most:
                    return
            self.waiting.extend(question.closing)
            self.answer_start = length + len(self.waiting)
            return
        answered, run = length - self.answer_start, tuple(self.tokens[-_LOOP:])
        stopped = answered and self.tokens[-1] in self._stops
        looping = run in self._runs and not question.held_out
        self._runs.add(run)
        if not (stopped or looping or answered >= self._answer_tokens or length >= self._context):
            self.waiting.append(ranked[0])


class Teacher:
    def __init__(self, checkpoint: Checkpoint, ops: TorchOps, answer_tokens: int) -> None:
        self._ops, self._checkpoint, self._answer_tokens = ops, checkpoint, answer_tokens
        self._target = Target(ops, checkpoint.config, checkpoint.tensors)
        self._logits = self._target.lm_head.new_empty((0, checkpoint.config.vocabulary))

    def _best(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden.flatten(0, 1)
        if len(rows) > len(self._logits):  # one buffer: fresh memory of this size is slow to touch
            self._logits = self._logits.new_empty((len(rows), self._logits.shape[1]))
        logits = torch.mm(rows, self._target.lm_head.T, out=self._logits[: len(rows)])
        values, ids = top_tokens(logits, min(_SAMPLED, logits.shape[1]))
        if not (values.isfinite().all() and rows.half().isfinite().all()):
            raise MtpError(
                f"{self._checkpoint.path} gives values that are not finite in {self._ops.dtype}; "
                "try --dtype float32, or download it again"
            )
        shape = (*hidden.shape[:2], -1)
        return (values - values[:, :1]).float().view(shape).cpu(), ids.view(shape).cpu()

    @torch.no_grad()
    def answer(
        self,
        questions: Sequence[Question],
        seed: Sequence[int],
        seconds: float,
        tick: Callable[[], None] = lambda: None,
    ) -> list[Example]:
        """An example for each request. Those that are unfinished after `seconds` are cut short."""
        config, deadline = self._checkpoint.config, time.monotonic() + seconds
        everyone = [_Sequence(r, self._checkpoint.stop_ids, self._answer_tokens, config.context) for r in questions]
        shape = (len(questions), max(question.longest for question in questions) + self._answer_tokens)
        hidden = np.empty((*shape, config.width), np.float16)
        kept = min(_KEPT, config.vocabulary)
        top_ids, top_logits = np.empty((*shape, kept), np.int32), np.empty((*shape, kept), np.float16)
        state = self._target.new_state()
        for layer in state.layers:
            if isinstance(layer, BatchCache):
                layer.reserve(*shape)

        chance = np.random.default_rng(seed)
        live, at, running = list(range(len(questions))), 0, 1  # `running` sequences are in the state
        shared = shared_length([question.opening for question in questions])
        while live and time.monotonic() < deadline:
            if at >= shared and running < len(live):
                running = len(live)
                for layer in state.layers:
                    layer.arrange([0] * running)
            sequences = [everyone[index] for index in live]
            known = shared - at if at < shared else min(len(sequence.waiting) for sequence in sequences)
            count = min(known, max(1, _PASS_ROWS // running))
            for sequence in sequences:
                sequence.tokens += [sequence.waiting.popleft() for _ in range(count)]
            fed = self._ops.tokens([sequence.tokens[at:] for sequence in sequences[:running]])
            normed = self._target.forward(fed, state).normed
            logits, ids = self._best(normed)
            rows = (live, slice(at, at + count))
            hidden[rows] = normed.half().cpu().numpy()
            top_ids[rows], top_logits[rows] = ids[..., :kept].numpy(), logits[..., :kept].numpy()
            at += count

            temperatures = np.array([[sequence.temperature] for sequence in sequences])
            noisy = logits[:, -1].numpy() + temperatures * chance.gumbel(size=(len(live), logits.shape[-1]))
            ranked = np.take_along_axis(ids[:, -1].numpy(), np.argsort(-noisy, kind="stable")[:, :4], 1)
            for sequence, choices in zip(sequences, ranked.tolist(), strict=True):
                if not sequence.waiting:
                    sequence.choose(choices)
            going = [place for place, sequence in enumerate(sequences) if sequence.waiting]
            if len(going) < len(live):  # the last sequences move into the gaps
                sources = [p if sequences[p].waiting else going.pop() for p in range(len(going))]
                live = [live[source] for source in sources]
                if running > 1:
                    running = len(live)
                    for layer in state.layers:
                        layer.arrange(sources)
            if len(live) < _STRAGGLERS * len(questions) and all(everyone[index].is_answering for index in live):
                break
            tick()
        return [
            Example(
                np.array(sequence.tokens, np.int32),
                hidden[index, : len(sequence.tokens)],
                top_ids[index, : len(sequence.tokens)],
                top_logits[index, : len(sequence.tokens)],
                answer_start=min(sequence.answer_start or shape[1], len(sequence.tokens)),
                held_out=sequence.question.held_out,
            )
            for index, sequence in enumerate(everyone)
        ]
