"""What the target is asked: the prompts of a file, or prompts that it writes itself."""

import hashlib
import json
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.tokenizer import PromptTooLong

from ..engine.prompts import encode
from ..prompt_files import read_prompts
from .prompt_patterns import PATTERNS, Blanks

LEAST_PROMPTS = 16
_LONGEST_PROMPT = 2048
_HELD_OUT_EVERY, _HELD_OUT_MOST = 16, 64
_PASSES = 4  # over a file: greedy answers, then sampled ones
_ANSWER_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Question:
    """A prompt: `opening`, then from `least` to `most` tokens that the target samples, then `closing`."""

    opening: Sequence[int]
    temperature: float = 0  # of the answer
    held_out: bool = False
    least: int = 0
    most: int = 0
    closing: Sequence[int] = ()

    @property
    def longest(self) -> int:
        return len(self.opening) + self.most + len(self.closing)


class Questions(Protocol):
    identity: str  # with the seed, it determines the questions

    def take(self, start: int, count: int) -> list[Question]:
        """Questions `start` and on; fewer than `count` once they run out."""


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """The length of the prefix that all have in common."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _is_held_out(index: int) -> bool:
    return index % _HELD_OUT_EVERY == 0 and index < _HELD_OUT_EVERY * _HELD_OUT_MOST


class FilePrompts:
    def __init__(
        self,
        checkpoint: Checkpoint,
        path: Path,
        seed: int,
        raw: bool,
        thinking: bool | None,
        prompt_field: str | None = None,
    ) -> None:
        limit = min(_LONGEST_PROMPT, checkpoint.config.context * 3 // 4)
        encoded, left_out = set[tuple[int, ...]](), 0
        for prompt in read_prompts(path, prompt_field):
            if checkpoint.tokenizer is None and not prompt.is_ids:
                raise MtpError(f"{checkpoint.path} has no tokenizer; add its tokenizer.json, or drop --prompts")
            if prompt.has_images:
                raise MtpError(f"{path}, {prompt.place}: heads are trained on text alone; leave out the images")
            try:
                ids = encode(checkpoint, prompt.content, raw or prompt.raw, thinking, prompt.variables, limit)
                encoded.add(tuple(ids))
            except PromptTooLong:
                left_out += 1
        prompts = sorted(filter(None, encoded))
        if len(prompts) < LEAST_PROMPTS:
            raise MtpError(
                f"too little data: {path} has {len(prompts)} distinct prompts of up to {limit} tokens; give at least "
                f"{LEAST_PROMPTS} (thousands are better), or drop --prompts and the model writes its own"
            )
        if min(map(min, prompts)) < 0 or max(map(max, prompts)) >= checkpoint.config.vocabulary:
            raise MtpError(f"{path} gives ids that the model lacks; use the ids or the tokenizer of {checkpoint.path}")
        if left_out:
            warnings.warn(f"{left_out} prompts of {path} are over {limit} tokens and unused", MtpWarning, stacklevel=2)
        self.identity = digest(prompts)
        random.Random(seed).shuffle(prompts)
        first = [Question(ids, held_out=_is_held_out(index)) for index, ids in enumerate(prompts)]
        again = [Question(question.opening, _ANSWER_TEMPERATURE) for question in first if not question.held_out]
        self._questions = first + again * (_PASSES - 1)

    def take(self, start: int, count: int) -> list[Question]:
        return self._questions[start : start + count]


class WrittenPrompts:
    """Prompts that the target samples: a user's turn, or without a chat template, the start of a text."""

    def __init__(self, checkpoint: Checkpoint, seed: int, raw: bool, thinking: bool | None) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._config, self._seed = checkpoint.config, seed
        self._before: list[int] = tokenizer.encode("") if tokenizer else []
        self._after: list[int] = []
        if tokenizer and tokenizer.template and not raw:
            one, other = (tokenizer.chat([{"role": "user", "content": text}], thinking) for text in "AZ")
            self._before = one[: shared_length([one, other])]
            self._after = one[len(one) - shared_length([one[::-1], other[::-1]]) :]
        # Decoded twice over, as some tokenizers drop the space that begins a text.
        doubled = (tokenizer.decode([token] * 2) for token in range(self._config.vocabulary)) if tokenizer else ()
        self._blanks = Blanks(text[len(text) // 2 :] for text in doubled)
        self.identity = "model-written " + digest([self._before, self._after, PATTERNS])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special=False) if self._tokenizer else []

    def _question(self, index: int) -> Question:
        chance, held_out = random.Random(f"{self._seed}/{index}"), _is_held_out(index)
        pattern = chance.choices(PATTERNS, [pattern.share for pattern in PATTERNS])[0]
        opening = self._before + self._encode(self._blanks.fill(chance.choice(pattern.starts), chance))
        least, most = (min(length, self._config.context // 2) for length in pattern.lengths)
        return Question(
            opening or [chance.randrange(self._config.vocabulary)],
            temperature=0 if held_out or chance.random() < 0.5 else _ANSWER_TEMPERATURE,
            held_out=held_out,
            least=least,
            most=most,
            closing=self._encode(chance.choice(pattern.ends)) + self._after,
        )

    def take(self, start: int, count: int) -> list[Question]:
        return [self._question(index) for index in range(start, start + count)]
