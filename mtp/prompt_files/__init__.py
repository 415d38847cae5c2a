"""Prompt sets, from files as benchmarks and spreadsheets ship them, or from records in memory."""

from .limits import MAX_BYTES, MAX_PROMPTS, TooManyPrompts
from .messages import Messages
from .reading import as_json_lines, read_json_lines, read_prompts
from .records import FORMAT_VERSION, Content, PromptRecord

__all__ = [
    "FORMAT_VERSION",
    "MAX_BYTES",
    "MAX_PROMPTS",
    "Content",
    "Messages",
    "PromptRecord",
    "TooManyPrompts",
    "as_json_lines",
    "read_json_lines",
    "read_prompts",
]
