"""The one thread that owns the model. It decodes the requests that hold slots together."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_runtime.target import Target

from ..chat.parser import Part, Text
from ..chat.reply import Reply
from ..engine.acceptors import Logprobs
from ..engine.generation import Generation, decode_round
from ..engine.prefixes import Prefixes
from ..engine.prompts import tokenizer_of
from ..model import Model
from .errors import ApiError, logged
from .requests import ChoiceRequest

_ECHOED_AT_ONCE = 256  # tokens in a chunk of a stream
_OF_RESULT = ("token_ids", "block_size", "tree_nodes", "round_accepted", "prefill_s", "decode_s", "lossy", "synthetic")


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int
    accepted: int
    rejected: int


class Update(NamedTuple):
    """What a round added to one choice."""

    choice: int
    parts: list[Part]
    logprobs: list[Logprobs]
    finish_reason: str | None
    usage: Usage | None  # with the finish
    is_echo: bool = False  # it is of the prompt
    rounds: dict[str, Any] | None = None  # with the finish, if they were asked for


@dataclass(eq=False)
class Job:
    name: str
    choice: int
    request: ChoiceRequest
    send: Callable[[Update | ApiError], None]
    cancelled: bool = False  # any thread may set it
    arrived: float = field(default_factory=time.monotonic)
    first_token_s: float | None = None


class Running(NamedTuple):
    job: Job
    reply: Reply
    prefill: Iterator[int]

    @property
    def usage(self) -> Usage:
        generation = self.reply.generation
        accepted, drafted = (sum(n) for n in (generation.acceptance.accepted_at, generation.acceptance.drafted_at))
        counts = (self.reply.tokens, self.reply.reasoning_tokens, accepted, drafted - accepted)
        return Usage(len(self.job.request.ids), generation.cached, *counts)

    @property
    def rounds(self) -> dict[str, Any] | None:
        if not self.job.request.reports_rounds:
            return None
        result, rounds = self.reply.generation.result(), self.reply.generation.rounds
        return {key: getattr(result, key) for key in _OF_RESULT} | {
            "round_drafted": [len(finished.drafts) for finished in rounds],
            "round_judged": [finished.judged for finished in rounds],
            "round_s": [finished.seconds for finished in rounds],
        }


Observer = Callable[[Running, str], None]  # told of each job that leaves its slot, and why


def _echo(running: Running) -> Iterator[Update]:
    """The prompt's text and its tokens' log probabilities. Nothing predicts the first token, so it has NaN."""
    job, scored = running.job, running.reply.generation.prompt_logprobs
    first = [] if job.request.logprobs is None else [Logprobs(job.request.ids[0], math.nan, [])]
    yield Update(job.choice, [Text("content", job.request.echo or "")], first, None, None, True)
    for start in range(0, len(scored), _ECHOED_AT_ONCE):
        yield Update(job.choice, [], scored[start : start + _ECHOED_AT_ONCE], None, None, True)


class Scheduler:
    def __init__(self, batch_size: int, queue: int, prefix_bytes: int) -> None:
        self.prefixes = Prefixes(prefix_bytes)
        self.observers: list[Observer] = []
        self.running: list[Running] = []
        self.waiting: deque[Job] = deque()
        self._batch_size, self._capacity = batch_size, batch_size + queue
        self._changed = threading.Condition()
        self._stopping = False
        self._target: Target | None = None

    def start(self, load: Callable[[], Model]) -> Model:
        """Loads on the new thread, as MLX requires, and waits for that."""
        loaded: Future[Model] = Future()
        self._thread = threading.Thread(target=self._work, args=(load, loaded), name="mtp-model", daemon=True)
        self._thread.start()
        model = loaded.result()
        self._target = model.target
        return model

    def stop(self) -> None:
        """Stops after the current round. Every job then gets an error."""
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def join(self) -> None:
        self._thread.join()

    def check_health(self) -> None:
        if self._stopping:
            raise ApiError(503, "the server is shutting down")
        try:
            if self._target:
                self._target.check_files()
        except MtpError as error:
            raise ApiError(503, str(error)) from None

    def check_room(self, count: int) -> None:
        with self._changed:
            if self._stopping:
                raise ApiError(503, "the server is shutting down")
            if count > self._capacity:
                raise ApiError(
                    400, f"that is {count} choices, and the server holds {self._capacity}; ask for fewer", "n"
                )
            jobs = [*self.waiting, *(running.job for running in self.running)]
            if count + sum(not job.cancelled for job in jobs) > self._capacity:
                raise ApiError(429, "the queue is full; try again shortly", code="queue_full")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queues all of the jobs, or none."""
        with self._changed:
            self.check_room(len(jobs))
            self.waiting += jobs
            self._changed.notify()

    def _leave(self, running: Running, outcome: str, last: Update | ApiError | None) -> None:
        """Ends a job. The client hears last, so that it finds the slot free and the counts up to date."""
        for observer in self.observers:
            try:
                observer(running, outcome)
            except Exception as error:  # the reply is sound, and is still sent
                logged(error)
        with self._changed:
            self.running.remove(running)
        if last is not None:
            running.job.send(last)

    @contextmanager
    def _failing(self, affected: Sequence[Running]) -> Iterator[None]:
        """Turns an error into the end of the jobs that it touched. The server goes on."""
        try:
            yield
        except BaseException as error:  # a Rust library's panic is no Exception, and no signal reaches this thread
            failure = logged(error)
            for running in [running for running in affected if running in self.running]:
                self._leave(running, "error", failure)

    def _begin(self, model: Model, job: Job) -> Running:
        request = job.request
        generation = Generation(model, request.ids, **request.options)
        if request.rules:
            generation.constrain(request.rules.constraints(model.checkpoint))
        if request.logprobs is not None:
            generation.record_logprobs(request.logprobs, of_prompt=request.echo is not None)
        reply = Reply(generation, tokenizer_of(model.checkpoint), request.dialect)
        return Running(job, reply, generation.prefill(self.prefixes if request.caches else None, request.borders))

    def _admit(self, model: Model) -> None:
        """Fills the free slots. A job begins outside the lock, which the event loop takes too."""
        with self._changed:
            self.waiting = deque(job for job in self.waiting if not job.cancelled)
        while self.waiting and len(self.running) < self._batch_size:
            job, begun = self.waiting[0], []
            try:
                begun.append(self._begin(model, job))
            except BaseException as error:  # a researcher's drafter can fail in any way
                job.send(logged(error))
            with self._changed:
                self.waiting.popleft()
                self.running += begun

    def _prefill(self, running: Running) -> None:
        job = running.job
        if next(running.prefill) < len(job.request.ids):
            return
        for update in () if job.request.echo is None else _echo(running):
            job.send(update)
        if job.request.only_prompt:
            return self._leave(running, "length", Update(job.choice, [], [], "length", running.usage))
        self._report(running)

    def _report(self, running: Running) -> None:
        job, reply, generation = running.job, running.reply, running.reply.generation
        generation.raise_failure()
        if not (new := list(reply.read())):
            return
        job.first_token_s = job.first_token_s or time.monotonic() - job.arrived
        scored = generation.logprobs[new[0][0] : reply.tokens]
        # After an echo, clients count back from the end to find the prompt's, so a stop token keeps its place.
        logprobs = [e for e in scored if job.request.echo is not None or e.token not in generation.request.stops]
        update = Update(job.choice, [part for _, parts in new for part in parts], logprobs, reply.finish_reason, None)
        if reply.finish_reason:
            if job.request.caches:
                generation.keep(self.prefixes)
            self._leave(running, reply.finish_reason, update._replace(usage=running.usage, rounds=running.rounds))
        elif update.parts or update.logprobs:
            job.send(update)

    def _drop_cancelled(self) -> None:
        for running in [running for running in self.running if running.job.cancelled]:
            self._leave(running, "cancelled", None)

    def _step(self, model: Model) -> None:
        """A chunk of the oldest unfinished prompt, then a round for all that are past theirs."""
        self._drop_cancelled()
        self._admit(model)
        for running in [running for running in self.running if not running.reply.tokens][:1]:
            with self._failing([running]):
                self._prefill(running)
        self._drop_cancelled()
        if decoding := [running for running in self.running if running.reply.tokens]:
            with self._failing(decoding):
                decode_round([running.reply.generation for running in decoding])
            for running in [running for running in decoding if running in self.running]:
                with self._failing([running]):
                    self._report(running)

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self.waiting or self.running)
            return not self._stopping

    def _work(self, load: Callable[[], Model], loaded: Future[Model]) -> None:
        try:
            model = load()
        except BaseException as error:
            return loaded.set_exception(error)
        loaded.set_result(model)
        try:
            with model.ops.running():
                while self._has_work():
                    self._step(model)
        finally:
            self.stop()
            for job in self.waiting:
                job.send(ApiError(503, "the server is shutting down"))
            for running in list(self.running):
                self._leave(running, "cancelled", ApiError(503, "the server is shutting down"))
