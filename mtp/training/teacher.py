"""Answers by the target, decoded in batches by the engine, keeping what the head learns from.

Each answer is a plain generation. Its drafter only records the target's rows, and its verifier chooses the tokens.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtp_kernels.errors import MtpError
from mtp_kernels.weights import FLOAT_TYPES, Floats

from ..engine.generation import Generation, decode_round
from ..engine.prefixes import Prefixes
from ..model import Model
from ..speculation.contracts import Context, Draft, Drafter, Targets
from ..speculation.sampling import Randomness
from .examples import Example
from .questions import Question, shared_length

_SAMPLED, _KEPT = 48, 12  # best tokens that sampling chooses from, and that are stored
_PROMPT_TEMPERATURE = 1.0
_SCORED_AT_ONCE = 64  # rows of a prompt; each has a logit for every token
_PREFIX_BYTES = 2**31
_STRAGGLERS = 0.1  # the last of a batch are cut short, since a step costs little less for few sequences
_LOOP = 24  # an answer that repeats this many of its own tokens has nothing more to teach


def top_tokens(logits: Floats, count: int) -> tuple[NDArray[np.int32], Floats]:
    """Each row's best tokens, best first and the lowest id on a tie, and their logits less the best one's."""
    count = min(count, logits.shape[1])
    ids = np.sort(np.argpartition(logits, -count)[:, -count:])
    rows = np.arange(len(logits))[:, None]
    ids = ids[rows, np.argsort(-logits[rows, ids], kind="stable")]
    values = logits[rows, ids]
    return ids.astype(np.int32), values - values[:, :1]


class _Rows(NamedTuple):
    """What is kept of some tokens. The fields are an `Example`'s."""

    hidden: NDArray[np.float16]
    top_ids: NDArray[np.int32]
    top_logits: NDArray[np.float16]
    taps: NDArray[Any]


class _Script:
    """Decides one sequence's tokens: a prompt that the target partly writes, then its answer."""

    def __init__(self, question: Question, stops: Collection[int], answer_tokens: int, context: int) -> None:
        self.question = question
        self.tokens = list(question.opening)  # those that the target has been fed, or is about to be
        self.answer_start = None if question.most else len(question.opening)
        self.is_over = False
        self._waiting = deque[int]()
        self._stops, self._answer_tokens, self._context = stops, answer_tokens, context
        self._runs: set[tuple[int, ...]] = set()

    @property
    def temperature(self) -> float:
        return _PROMPT_TEMPERATURE if self.answer_start is None else self.question.temperature

    @property
    def is_answering(self) -> bool:
        return self.answer_start is not None and len(self.tokens) > self.answer_start + 8

    def _write_prompt(self, ranked: list[int]) -> None:
        question = self.question
        written = len(self.tokens) - len(question.opening)
        token = next((t for t in ranked if written >= question.least or t not in self._stops), ranked[0])
        if token not in self._stops:
            self._waiting.append(token)
            if written + 1 < question.most:
                return
        self._waiting.extend(question.closing)
        self.answer_start = len(self.tokens) + len(self._waiting)

    def _answer(self, token: int, start: int) -> None:
        answered, run = len(self.tokens) - start, tuple(self.tokens[-_LOOP:])
        stopped = answered and self.tokens[-1] in self._stops
        looping = run in self._runs and not self.question.held_out
        self._runs.add(run)
        if not (stopped or looping or answered >= self._answer_tokens or len(self.tokens) >= self._context):
            self._waiting.append(token)

    def next_token(self, ranked: list[int]) -> int:
        """What follows, given the sampler's tokens in order of preference. Once it is over, that is never fed."""
        if not self._waiting and self.answer_start is None:
            self._write_prompt(ranked)
        elif not self._waiting and self.answer_start is not None:
            self._answer(ranked[0], self.answer_start)
        self.is_over = not self._waiting or len(self.tokens) >= self._context
        if self.is_over:
            return ranked[0]
        self.tokens.append(self._waiting.popleft())
        return self.tokens[-1]


class _Recorder(Drafter):
    """Keeps the target's rows of one sequence, and has its script choose each token."""

    reuses_prefixes = True

    def __init__(self, model: Model, layers: Sequence[int], script: _Script, chance: np.random.Generator) -> None:
        super().__init__(model)
        self.layers, self.script, self._chance = layers, script, chance
        self._kept: list[_Rows] = []
        self._best: tuple[NDArray[np.int32], Floats]  # of the last row that was verified

    def verify(self, drafts: Sequence[Draft], target: Targets, random: Randomness) -> list[int]:
        ids, logits = self._best = top_tokens(target.logits(0)[None], _SAMPLED)
        noisy = logits[0] + self.script.temperature * self._chance.gumbel(size=logits.shape[1])
        return [self.script.next_token(ids[0, np.argsort(-noisy, kind="stable")[:4]].tolist())]

    def observe(self, context: Context) -> None:
        hidden = context.hidden()
        if context.prefilling:
            chunks = (hidden[at : at + _SCORED_AT_ONCE] for at in range(0, len(hidden), _SCORED_AT_ONCE))
            best = [top_tokens(self.model.lm_head(chunk), _KEPT) for chunk in chunks]
            ids, logits = map(np.concatenate, zip(*best, strict=True))
        else:
            ids, logits = (each[:, :_KEPT] for each in self._best)
        taps = np.empty((len(hidden), len(self.layers), hidden.shape[1]), FLOAT_TYPES["bfloat16"])
        for index, layer in enumerate(self.layers):
            taps[:, index] = context.hidden(layer)
        with np.errstate(over="ignore"):
            self._kept.append(_Rows(hidden.astype(np.float16), ids, logits.astype(np.float16), taps))

    def save_prefix(self, context: Context) -> list[_Rows]:
        return list(self._kept)

    def restore_prefix(self, saved: list[_Rows]) -> None:
        self._kept = list(saved)

    def example(self) -> Example:
        rows, script = _Rows(*map(np.concatenate, zip(*self._kept, strict=True))), self.script
        if not np.isfinite(rows.hidden).all() or np.isnan(rows.top_logits).any():
            raise MtpError(
                f"{self.model.checkpoint.path} gives values that are not finite in {self.model.dtype}; "
                "try --dtype float32, or download it again"
            )
        length = len(rows.hidden)
        return Example(
            np.array(script.tokens[:length], np.int32),
            *rows,
            answer_start=min(script.answer_start or length, length),
            held_out=script.question.held_out,
        )


class Teacher:
    def __init__(self, model: Model, answer_tokens: int, taps: Sequence[int] = ()) -> None:
        self._model, self._answer_tokens, self._taps = model, answer_tokens, taps

    def _begin(self, question: Question, chance: np.random.Generator) -> tuple[Generation, _Recorder]:
        model, checkpoint = self._model, self._model.checkpoint
        script = _Script(question, checkpoint.stop_ids, self._answer_tokens, checkpoint.config.context)
        recorder = _Recorder(model, self._taps, script, chance)
        most = question.longest + self._answer_tokens + 1
        generation = Generation(
            model, question.opening, block_size=1, verifier=recorder.verify, max_tokens=most, ignore_eos=True
        )
        generation.drafter = recorder
        return generation, recorder

    def answer(
        self,
        questions: Sequence[Question],
        seed: Sequence[int],
        seconds: float,
        tick: Callable[[], None] = lambda: None,
    ) -> list[Example]:
        """An example for each question. After `seconds`, answers are cut short, and questions not begun are left."""
        deadline, chance = time.monotonic() + seconds, np.random.default_rng(seed)
        prefixes, shared = Prefixes(_PREFIX_BYTES), shared_length([question.opening for question in questions])
        recorders: dict[Generation, _Recorder] = {}
        with self._model.ops.running():
            for question in questions:
                generation, recorders[generation] = self._begin(question, chance)
                deque(generation.prefill(prefixes, [shared]), 0)
                tick()
                if time.monotonic() >= deadline:
                    break
            going = list(recorders)
            while time.monotonic() < deadline:
                for generation in going:
                    generation.raise_failure()
                    if recorders[generation].script.is_over:
                        generation.release()
                going = [generation for generation in going if not generation.done]
                are_answering = all(recorders[generation].script.is_answering for generation in going)
                if len(going) < _STRAGGLERS * len(questions) and are_answering:
                    break
                decode_round(going)
                tick()
        return [recorder.example() for recorder in recorders.values()]
