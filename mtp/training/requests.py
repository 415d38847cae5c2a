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

from ..prompts import read_prompts
from ..request import encode
from .forms import FORMS, Blanks

LEAST_PROMPTS = 16
_LONGEST_PROMPT = 2048
_HELD_OUT_EVERY, _HELD_OUT_MOST = 16, 64
_PASSES = 4  # over a file: greedy answers, then sampled ones
_ANSWER_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Request:
    """The prompt is `opening`, then from `least` to `most` tokens that the target samples, then `closing`."""

    opening: Sequence[int]
    temperature: float = 0  # of the answer
    held_out: bool = False
    least: int = 0
    most: int = 0
    closing: Sequence[int] = ()

    @property
    def longest(self) -> int:
        return len(self.opening) + self.most + len(self.closing)


class Requests(Protocol):
    identity: str  # with the seed, it determines the requests

    def take(self, start: int, count: int) -> list[Request]:
        """Requests `start` and on; fewer than `count` once they run out."""


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """Of the prefix that all have in common."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _is_held_out(index: int) -> bool:
    return index % _HELD_OUT_EVERY == 0 and index < _HELD_OUT_EVERY * _HELD_OUT_MOST


class FilePrompts:
    def __init__(self, checkpoint: Checkpoint, path: Path, seed: int, raw: bool, thinking: bool | None) -> None:
        tokenizer = checkpoint.tokenizer
        if tokenizer is None:
            raise MtpError(f"{checkpoint.path} has no tokenizer; add its tokenizer.json, or drop --prompts")
        listed = read_prompts(path)
        encoded = {tuple(encode(checkpoint, p.content, raw or p.raw, thinking, p.variables)) for p in listed}
        limit = min(_LONGEST_PROMPT, checkpoint.config.context * 3 // 4)
        prompts = sorted(ids for ids in encoded if 0 < len(ids) <= limit)
        if len(prompts) < LEAST_PROMPTS:
            raise MtpError(
                f"too little data: {path} has {len(prompts)} distinct prompts of up to {limit} tokens; give at least "
                f"{LEAST_PROMPTS} (thousands are better), or drop --prompts and the model writes its own"
            )
        if max(map(max, prompts)) >= checkpoint.config.vocabulary:
            raise MtpError(f"the tokenizer of {checkpoint.path} gives ids that the model lacks; use its own tokenizer")
        if left_out := len(encoded) - len(prompts):
            warnings.warn(f"{left_out} prompts of {path} are over {limit} tokens and unused", MtpWarning, stacklevel=2)
        self.identity = digest(prompts)
        random.Random(seed).shuffle(prompts)
        first = [Request(ids, held_out=_is_held_out(index)) for index, ids in enumerate(prompts)]
        again = [Request(request.opening, _ANSWER_TEMPERATURE) for request in first if not request.held_out]
        self._requests = first + again * (_PASSES - 1)

    def take(self, start: int, count: int) -> list[Request]:
        return self._requests[start : start + count]


class WrittenPrompts:
    """The target samples each user turn. Without a chat template, it samples the start of a text."""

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
        self.identity = "model-written " + digest([self._before, self._after, FORMS])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special=False) if self._tokenizer else []

    def _request(self, index: int) -> Request:
        chance, held_out = random.Random(f"{self._seed}/{index}"), _is_held_out(index)
        form = chance.choices(FORMS, [form.share for form in FORMS])[0]
        opening = self._before + self._encode(self._blanks.fill(chance.choice(form.starts), chance))
        least, most = (min(length, self._config.context // 2) for length in form.lengths)
        return Request(
            opening or [chance.randrange(self._config.vocabulary)],
            temperature=0 if held_out or chance.random() < 0.5 else _ANSWER_TEMPERATURE,
            held_out=held_out,
            least=least,
            most=most,
            closing=self._encode(chance.choice(form.ends)) + self._after,
        )

    def take(self, start: int, count: int) -> list[Request]:
        return [self._request(index) for index in range(start, start + count)]
