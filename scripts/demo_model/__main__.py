"""python -m scripts.demo_model WORK: trains the demo into WORK/model. Each stage resumes from WORK."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from mtp.training.optimize import Optimizer, Progress

from . import corpus, data
from .continuations import Answerer, imitation_loss, repeated, unlikelihood_loss
from .export import export
from .head import Head, chained_loss
from .trunk import BATCH_ROWS, batch_at, new_trunk, next_token_loss

Lesson = tuple[torch.Tensor, ...]


def train(module: Any, loss_at: Callable[[int], torch.Tensor], *, minutes: float, rate: float, path: Path) -> None:
    def report(at: Progress, done: float) -> None:
        if at.steps % 10 == 0 or done == 1:
            print(f"{path.stem}: step {at.steps}, {at.seconds / 60:.1f} min, loss {at.loss:.3f}", flush=True)

    Optimizer(dict(module.named_parameters()), path).run(loss_at, seconds=60 * minutes, rate=rate, report=report)


def discourage_loops(trunk: Any, rows: torch.Tensor, answerer: Answerer, path: Path) -> None:
    @functools.lru_cache(maxsize=1)
    def answers(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        ids, mask = answerer.answer(32, seed)
        print(f"tokens inside repeated 4-grams: {repeated(ids, mask).sum() / mask.sum():.0%}", flush=True)
        return ids, mask

    def loss(step: int) -> torch.Tensor:
        own = (batch_at(part, step, 8) for part in answers(step // 4))
        return next_token_loss(trunk, batch_at(rows, step, 8)) + 4 * unlikelihood_loss(trunk, *own)

    train(trunk, loss, minutes=8, rate=1e-3, path=path)


def lessons(make: Callable[[int], Lesson], count: int, stem: Path) -> Callable[[int, int], Iterator[torch.Tensor]]:
    """Makes and keeps `count` sets of rows. Returns batch(step, size), which takes from each in turn."""
    sets = []
    for number in range(count):
        path = stem.with_name(f"{stem.name}-{number}.pt")
        if not path.exists():
            torch.save(make(number), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
        sets.append(torch.load(path))
    return lambda step, size: (batch_at(part, step // count, size) for part in sets[step % count])


def imitate_loop_free_answers(trunk: Any, rows: torch.Tensor, answerer: Answerer, work: Path) -> None:
    penalties = {"repetition_penalty": 1.15, "no_repeat_ngram_size": 4}
    batch = lessons(lambda number: answerer.answer(96, 500 + number, **penalties), 8, work / "loop-free")

    def loss(step: int) -> torch.Tensor:
        return next_token_loss(trunk, batch_at(rows, 200 + step, 4)) + imitation_loss(trunk, *batch(step, 10))

    train(trunk, loss, minutes=6, rate=1e-3, path=work / "imitating.safetensors")


def train_head(trunk: Any, answerer: Answerer, work: Path) -> Head:
    def make(number: int) -> Lesson:
        rows, mask = answerer.answer(128, 1000 + number)
        return rows, torch.cat([trunk.model(part, use_cache=False).last_hidden_state for part in rows.split(16)]), mask

    trunk.requires_grad_(False)
    batch, head = lessons(make, 10, work / "answers"), Head(trunk)
    path = work / "head.safetensors"
    train(head, lambda step: chained_loss(head, trunk, *batch(step, 12)), minutes=6, rate=3e-3, path=path)
    return head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    exchanges = corpus.exchanges(corpus.unpack_packages(work / "packages"))
    training = [e for e in exchanges if not e.held_out]
    if not (work / "model/tokenizer.json").exists():
        data.train_tokenizer(training, work / "model")
    tokenizer = AutoTokenizer.from_pretrained(work / "model")
    rows = data.token_rows(tokenizer, training)
    print(f"{len(training)} exchanges in {rows.numel()} tokens", flush=True)

    trunk = new_trunk()
    train(
        trunk,
        lambda step: next_token_loss(trunk, batch_at(rows, step)),
        minutes=55,
        rate=3e-3,
        path=work / "trunk.safetensors",
    )
    answerer = Answerer(trunk, tokenizer, training)
    discourage_loops(trunk, rows, answerer, work / "unlooped.safetensors")
    imitate_loop_free_answers(trunk, rows, answerer, work)
    export(trunk, train_head(trunk, answerer, work), tokenizer, work / "model")

    trunk.load_state_dict({name: w.bfloat16().float() for name, w in trunk.state_dict().items()})
    for category in data.THOUGHTS:
        held_out = data.token_rows(tokenizer, [e for e in exchanges if e.held_out and e.category == category])
        total = sum(next_token_loss(trunk, batch, balance=0) * len(batch) for batch in held_out.split(BATCH_ROWS))
        print(f"held-out loss, {category}: {total / len(held_out):.2f} nats over {held_out[:, 1:].numel()} tokens")


if __name__ == "__main__":
    main()
