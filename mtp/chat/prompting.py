"""A conversation as a prompt, and the places in it that a later turn will come back to."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError
from mtp_runtime.tokenizer import Tokenizer
from mtp_runtime.vision.config import Vision
from mtp_runtime.vision.placing import images_of

from ..engine.images import Attached
from .gemma import CHANNEL_NAME, GEMMA
from .markup import THINK

_WORTH_A_SNAPSHOT = 16  # tokens since the one before
UNSETTLED = 2  # the last tokens of a text may merge with what is added, as Qwen's two line breaks do


class ChatPrompt(NamedTuple):
    ids: list[int]
    borders: list[int]  # lengths of prefixes to keep
    reasoning: bool  # it ends inside the reasoning


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], most: int | None = None
) -> ChatPrompt:
    """The prompt. Its borders come from what the template makes of the conversations that may come next.

    Pass the context as `most`: more tokens than that raise `PromptTooLong` before all is tokenized.
    """
    text = tokenizer.render(messages, variables, most)
    ids, ends = tokenizer.encode_with_ends(text, most)
    reply, question = {"role": "assistant", "content": "\x01"}, {"role": "user", "content": "\x01"}
    system = [message for message in messages[:1] if message["role"] == "system"]
    shared = []
    # Another chat with the same system prompt and tools; a new question, at which earlier reasoning is dropped;
    # and a tool's result, at which it is not.
    for later in ([*system, question], [*messages, reply, question], [*messages, reply]):
        with suppress(MtpError):
            common = os.path.commonprefix([text, tokenizer.render(later, variables)])  # noqa: RUF071 - it is no path
            shared.append(bisect_right(ends, len(common)) - UNSETTLED)
    borders = [0]
    for length in sorted(shared):
        borders += [length] * (length - borders[-1] >= _WORTH_A_SNAPSHOT)
    return ChatPrompt(ids, borders[1:], text.rstrip().endswith((THINK, GEMMA.think + CHANNEL_NAME)))


def with_its_images(prompt: ChatPrompt, chat: Attached, vision: Vision, most: int) -> ChatPrompt:
    """The prompt that was made of `chat.messages`, with the images in it and its borders moved past them."""
    ids, borders = chat.placed(vision, prompt.ids, most), prompt.borders
    for grid in (image.grid for image in images_of(ids)):
        borders = [border + (grid.end - grid.start - 1) * (border > grid.start) for border in borders]
    return ChatPrompt(ids, borders, prompt.reasoning)
