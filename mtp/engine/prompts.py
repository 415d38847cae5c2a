"""From text or messages to a model's token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint
from mtp_runtime.tokenizer import Tokenizer

from ..model import checked_ids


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
) -> Any:
    """Text or messages as ids. Anything else is left as it is."""
    if isinstance(prompt, str):
        if not (prompt if raw else prompt.strip()):
            raise MtpError("the prompt is empty; give some text")
        if raw:
            return tokenizer_of(checkpoint).encode(prompt)
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        return tokenizer_of(checkpoint).chat(prompt, thinking, variables)
    return prompt


def prompt_ids(checkpoint: Checkpoint, prompt: Any, raw: bool = False, thinking: bool | None = None) -> list[int]:
    return checked_ids(checkpoint, encode(checkpoint, prompt, raw, thinking))
