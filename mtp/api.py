"""`mtp.generate` and `mtp.stream`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

import numpy as np

from mtp_kernels.errors import MtpError

from .engine.batches import run_together
from .engine.generation import Generation
from .engine.request import Options, Prompt
from .engine.result import Result
from .model import Model
from .settings import BATCH_SIZE, DECODING, show_settings

Prompts = list[str] | Sequence[Sequence[int]] | Sequence[Sequence[Mapping[str, Any]]]


def _is_batch(prompt: Any) -> bool:
    listed = isinstance(prompt, list | tuple) or (isinstance(prompt, np.ndarray) and prompt.ndim > 1)
    return listed and len(prompt) > 0 and (isinstance(prompt[0], Sequence) or np.ndim(prompt[0]) > 0)


@overload
def generate(model: Model, prompt: Prompt, *, batch_size: int = ..., **options: Unpack[Options]) -> Result: ...
@overload
def generate(model: Model, prompt: Prompts, *, batch_size: int = ..., **options: Unpack[Options]) -> list[Result]: ...
def generate(
    model: Model, prompt: Any, *, batch_size: int = BATCH_SIZE.default, **options: Unpack[Options]
) -> Result | list[Result]:
    """Decodes from text, chat messages or token ids; greedily, unless `temperature` is set.

    A list of prompts gives a list of results, and `batch_size` of them are decoded together.
    """
    batch_size, several = BATCH_SIZE.checked(batch_size), _is_batch(prompt)
    generations = []
    for each in prompt if several else [prompt]:  # a comprehension would be one more frame above a warning
        generations.append(Generation(model, each, **options))
    run_together(generations, batch_size)
    results = [generation.result() for generation in generations]
    max(generations, key=lambda generation: len(generation.rounds)).warn_if_implausible()
    return results if several else results[0]


def stream(model: Model, prompt: Prompt, **options: Unpack[Options]) -> Iterator[str]:
    """As `generate` for one prompt, but yields the text in pieces as it is decoded."""
    if _is_batch(prompt):
        raise MtpError("mtp.stream takes one prompt; give several to mtp.generate")
    generation = Generation(model, prompt, **options)
    pieces = generation.pieces()  # bad input raises here, not at the first piece

    def then_warn() -> Iterator[str]:
        yield from pieces
        generation.warn_if_implausible()

    return then_warn()


show_settings(generate, DECODING)
show_settings(stream, DECODING)
