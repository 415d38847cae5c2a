"""From text or messages to a model's token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.tokenizer import PromptTooLong, Tokenizer
from mtp_runtime.vision.images import opened
from mtp_runtime.vision.placing import place

from ..model import checked_ids
from .images import attached

MOST_TO_CUT = 2**20  # tokens of a prompt that its caller will cut down to the context


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise MtpError(
            f"{checkpoint.path} has no tokenizer; add its tokenizer.json, or give token ids with --prompt-ids"
        )
    return checkpoint.tokenizer


def encode(
    checkpoint: Checkpoint,
    prompt: Any,
    raw: bool = False,
    thinking: bool | None = None,
    variables: Mapping[str, Any] | None = None,
    most: int | None = None,
    images: Any = None,
) -> Any:
    """Text or messages as ids, which carry any images of the messages, and `images`. Anything else is left as it is.

    More than `most` tokens, by default the model's context, raise `PromptTooLong` before all is tokenized.
    A caller that cuts the prompt afterwards passes `MOST_TO_CUT`.
    """
    most = checkpoint.config.context if most is None else most
    given = opened(images)
    if isinstance(prompt, str):
        if not (given and not raw) and (not prompt or (prompt.isspace() and not raw)):
            raise MtpError("the prompt is empty; give some text")
        prompt = tokenizer_of(checkpoint).encode(prompt, most=most) if raw else [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        chat = attached(prompt, given)
        vision = checkpoint.vision if chat.images else None  # a text model's template would fail less clearly
        ids = tokenizer_of(checkpoint).chat(chat.messages, thinking, variables, most)
        return chat.placed(vision, ids, most) if vision else ids
    if given:
        return place(checkpoint.vision, checked_ids(checkpoint, prompt), given, most)
    if isinstance(prompt, Sequence) and len(prompt) > most:
        raise PromptTooLong.in_tokens(most, len(prompt))
    return prompt


def prompt_ids(checkpoint: Checkpoint, prompt: Any, raw: bool = False, thinking: bool | None = None) -> list[int]:
    return checked_ids(checkpoint, encode(checkpoint, prompt, raw, thinking))
