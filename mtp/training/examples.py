"""The target's answers, as they are kept on disk: a file for each batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .storage import loading, save_arrays

_PER_TOKEN = ("tokens", "top_ids", "hidden", "top_logits", "taps")


@dataclass(frozen=True, eq=False)
class Example:
    tokens: NDArray[np.int32]  # a prompt and its answer
    hidden: NDArray[np.float16]  # [tokens, width], after the final norm
    top_ids: NDArray[np.int32]  # [tokens, k]: the best candidates for the next token
    top_logits: NDArray[np.float16]  # less the best one's
    taps: NDArray[Any]  # [tokens, layers, width]: the outputs that the head reads, if any, in BF16 for their range
    answer_start: int
    held_out: bool

    @property
    def prompt(self) -> bytes:
        return self.tokens[: self.answer_start].tobytes()


@dataclass
class ExampleFolder:
    """The examples in a folder. Example i answers request i."""

    folder: Path
    examples: list[Example] = field(default_factory=list)
    batches: list[tuple[int, float]] = field(default_factory=list)  # examples and seconds

    def __post_init__(self) -> None:
        while self._next_path.exists():
            self._read()

    @property
    def _next_path(self) -> Path:
        return self.folder / f"from-{len(self.examples):08}.safetensors"

    def _read(self) -> None:
        with loading(self._next_path) as (arrays, facts):
            start = 0
            arrays = {"taps": arrays["hidden"][:, None][:, :0], **arrays}  # a file without them is for an MTP head
            for length, answer_start, held_out in facts["examples"]:
                parts = {name: arrays[name][start : start + length] for name in _PER_TOKEN}
                self.examples.append(Example(**parts, answer_start=answer_start, held_out=held_out))
                start += length
            if not facts["examples"] or any(len(arrays[name]) != start for name in _PER_TOKEN):
                raise ValueError("the lengths disagree")
            self.batches.append((len(facts["examples"]), float(facts["seconds"])))

    def add(self, examples: Sequence[Example], seconds: float) -> None:
        arrays = {name: np.concatenate([getattr(example, name) for example in examples]) for name in _PER_TOKEN}
        arrays = {name: array for name, array in arrays.items() if array.size}
        listed = [(len(example.tokens), example.answer_start, example.held_out) for example in examples]
        save_arrays(self._next_path, arrays, {"examples": listed, "seconds": seconds})
        self._read()

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.batches)

    def split(self) -> tuple[list[Example], list[Example]]:
        """Examples to train on, and held-out ones. No prompt is in both."""
        held_out = [e for e in self.examples if e.held_out and len(e.tokens) > e.answer_start + 2]
        unseen = {example.prompt for example in held_out}
        return [e for e in self.examples if e.prompt not in unseen and len(e.tokens) > 2], held_out
