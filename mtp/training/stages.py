"""The two stages of a run. Each takes up its work where it was left."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_kernels.weights import round_to
from mtp_runtime.checkpoint import Checkpoint

from ..model import Model
from ..speculation.acceptance import Acceptance
from .devices import sequences_that_fit
from .evaluation import acceptance
from .examples import ExampleFolder
from .export import write_head, write_tapped_head
from .initial import existing_weights, fit_new_head, random_weights
from .objective import Objective
from .optimize import Optimizer, Progress
from .plan import Plan
from .questions import LEAST_PROMPTS, Questions
from .settings import TrainingSettings
from .student import Student
from .tapped_start import fit_tapped_head, tapped_weights
from .teacher import Teacher
from .torch_ops import TorchOps

Say = Callable[[str], None]
LEAST_TOKENS = 1000
_NEW_RATE, _TUNING_RATE = 3e-3, 3e-4
_SLOW_FLOPS, _TYPICAL_TOKENS = 2e10, 400
_SAY_EVERY_S = 30
_GLANCE = 12  # held-out examples that are scored along the way


def _now_and_then(say: Say) -> Say:
    said_at = time.monotonic()

    def maybe(line: str) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _SAY_EVERY_S:
            said_at = time.monotonic()
            say(line)

    return maybe


def _batch_size(checkpoint: Checkpoint, data: ExampleFolder, seconds: float, most: int) -> int:
    """What should finish in the time left, going by the last batch, or at first by a slow machine's speed."""
    if not data.batches:
        weights = sum(math.prod(weight.shape) for _, weight in checkpoint.weights())
        return min(most, max(LEAST_PROMPTS, int(seconds * _SLOW_FLOPS / (2 * weights * _TYPICAL_TOKENS))))
    count, took = data.batches[-1]
    size = int(count * seconds / max(took, 1e-3))
    return min(size, most) if size >= min(most, LEAST_PROMPTS) // 2 else 0


def gather(
    load: Callable[[], Model], plan: Plan, questions: Questions, folder: Path, settings: TrainingSettings, say: Say
) -> ExampleFolder:
    """Adds batches until its share of the time, or the prompts, run out. It loads the target if needed."""
    data, model, maybe = ExampleFolder(folder), None, _now_and_then(say)
    budget = 60 * settings.minutes * settings.data_share
    while (left := budget - data.seconds) > 0:
        batch = questions.take(len(data.examples), _batch_size(plan.target, data, left, settings.batch))
        if not batch:
            break
        longest = max(question.longest for question in batch) + settings.max_tokens
        model = model or load()
        batch = batch[: sequences_that_fit(model, longest, len(plan.taps))]
        teacher = Teacher(model, settings.max_tokens, plan.taps)
        began = time.monotonic()

        def tick(began: float = began) -> None:
            maybe(f"generating: {(data.seconds + time.monotonic() - began) / 60:.1f} of {budget / 60:.1f} min")

        examples = teacher.answer(batch, (settings.seed, len(data.examples)), left, tick)
        took = time.monotonic() - began
        if not data.batches and took >= left:  # kept, its cut answers would be the held-out ones of a longer run
            raise MtpError(f"too little data: {len(batch)} answers take over {left:.2g} s; give more --minutes")
        data.add(examples, took)
        tokens = sum(len(example.tokens) for example in data.examples)
        maybe(f"generating: {len(data.examples)} answers, {tokens} tokens, {data.seconds / 60:.1f} min")
    return data


def survival_text(survival: list[float]) -> str:
    return " / ".join(f"{share:.1%}" for share in survival)


def _figures(counts: Acceptance) -> dict[str, Any]:
    return asdict(counts) | {"survival": counts.survival, "acceptance_length": counts.length}


def _starting_head(plan: Plan, ops: TorchOps, seed: int) -> Student:
    if plan.design:
        return Student(ops, plan, tapped_weights(plan, seed))
    config = plan.target.config
    return Student(ops, plan, existing_weights(plan.start, config) if plan.start else random_weights(plan.schema, seed))


def learn(
    plan: Plan, ops: TorchOps, data: ExampleFolder, state: Path, settings: TrainingSettings, say: Say
) -> dict[str, Any]:
    """Trains for the rest of the time, writes the head and returns its figures."""
    training, held_out = data.split()
    tokens, drafts = sum(len(example.tokens) for example in training), plan.drafts
    if tokens < LEAST_TOKENS or not held_out:
        raise MtpError(
            f"too little data: {tokens} tokens to train on and {len(held_out)} held-out answers, where "
            f"{LEAST_TOKENS} and 1 are the least; give more --minutes, --prompts or --max-tokens"
        )
    say(f"data: {len(training)} answers with {tokens} tokens, and {len(held_out)} held out")
    head, checkpoint = _starting_head(plan, ops, settings.seed), plan.target
    before = acceptance(head, held_out, drafts) if plan.start else None
    optimizer = Optimizer(head.weights, state, ops.products)
    if optimizer.progress.steps:
        say(f"resuming after step {optimizer.progress.steps}")
    elif not plan.start:
        (fit_tapped_head if plan.design else fit_new_head)(head, training, settings.seed)

    budget = 60 * settings.minutes - min(data.seconds, 60 * settings.minutes * settings.data_share)
    maybe, fifths = _now_and_then(say), None

    def report(progress: Progress, done: float) -> None:
        nonlocal fifths
        line = f"training: {done:.0%}, step {progress.steps}, {progress.seconds / 60:.1f} min, loss {progress.loss:.3f}"
        if fifths is not None and fifths < int(5 * done) < 5:
            say(f"{line}; held-out survival {survival_text(acceptance(head, held_out[:_GLANCE], drafts).survival)}")
        else:
            maybe(line)
        fifths = int(5 * done)

    objective = Objective(head, training, drafts, settings.seed)
    rate = settings.learning_rate or (_TUNING_RATE if plan.start else _NEW_RATE)
    progress = optimizer.run(objective, seconds=budget, steps=settings.steps, rate=rate, report=report)

    stored = {name: round_to(ops.read_floats(weight), checkpoint.dtype) for name, weight in head.folded().items()}
    if plan.design:
        write_tapped_head(settings.out, stored, plan, checkpoint, settings.model)
    else:
        write_head(settings.out, stored, checkpoint, settings.model, drafts)
    head.weights = {name: head.floats(values) for name, values in stored.items()}
    after = acceptance(head, held_out, drafts)
    if before and (after.length or 0) < (before.length or 0):
        notice = "the new head accepts less than the one it started from; give it more data or a lower --learning-rate"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    return {
        "answers": len(training),
        "tokens": tokens,
        "data_s": data.seconds,
        "steps": progress.steps,
        "epochs": objective.tokens_seen(progress.steps) / tokens,
        "train_s": progress.seconds,
        "loss": progress.loss,
        "held_out_answers": len(held_out),
        "held_out_before": before and _figures(before),
        "held_out": _figures(after),
    }
