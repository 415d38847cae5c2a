"""A stand-in's tokens: how often each is chosen, and a tokenizer so that any engine can run it."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from scipy.special import ndtri
from tokenizers import decoders, models, pre_tokenizers

from mtp_runtime.read.gguf_tokenizer import STAND_IN_SPLIT
from mtp_runtime.tokenizer import Tokenizer

_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_INPUT_ONLY = 256 + 1 + len(_SPECIAL)  # the last ids: bytes, one merge and the special tokens
SMALLEST = 2 * _INPUT_ONLY
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def logit_spreads(size: int) -> NDArray[np.float64]:
    """The deviation of each token's logit, which is normal. That sets how often it is the largest.

    Frequency follows a Zipf-Mandelbrot law in the id. Its flat top is wider than real text's: the
    next token depends mostly on the last one, so very common tokens would repeat whole phrases.
    """
    words = size - _INPUT_ONLY
    frequencies = (np.arange(words) + max(words / 10, 16)) ** -2.0
    return np.concatenate([-1 / ndtri(frequencies / frequencies.sum()), np.full(_INPUT_ONLY, 0.02)])


def stand_in_tokenizer(size: int, origin: Path) -> Tokenizer:
    """A tokenizer that writes made-up words, and reads text a byte at a time."""
    syllables = ["".join(pair) for pair in itertools.product("bdfgklmnprstvz", "aeiou")]
    spellings = itertools.chain.from_iterable(itertools.product(syllables, repeat=n) for n in itertools.count(1))
    words = ["Ġ" + "".join(parts) for parts in itertools.islice(spellings, size - _INPUT_ONLY)]
    tokens = [*words, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ", *_SPECIAL]
    backend: Any = tokenizers.Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("Ġ", "Ġ")]))
    backend.pre_tokenizer, backend.decoder = STAND_IN_SPLIT, decoders.ByteLevel()
    backend.add_special_tokens(list(_SPECIAL))
    return Tokenizer(backend, _TEMPLATE, {"eos_token": _SPECIAL[2], "pad_token": _SPECIAL[0]}, origin)
