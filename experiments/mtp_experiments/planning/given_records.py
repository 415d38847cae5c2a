"""Prompts that come from Python. A run keeps them in a file that is named after its content, wherever that is."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp.prompt_files import MAX_BYTES
from mtp.prompt_files.text import unpacked

GIVEN = "the given set of prompts"
Records = Mapping[str, Any]  # frames and lists, by the names that stand for them in a config


def _is_set(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not all(isinstance(item, str | os.PathLike | None) for item in value)
    return hasattr(value, "itertuples")


def _is_sentence(text: str) -> bool:
    return not re.search(r"/|\.\w+$", text) and not os.path.lexists(text)


def take_records(settings: dict[str, Any]) -> Records:
    """Replaces the frames and lists of records in `prompts` with names. A list of strings is a list of files."""
    given = settings.get("prompts")
    texts = [item for item in given if isinstance(item, str)] if isinstance(given, list | tuple) else []
    if texts and len(texts) == len(given or ()) and all(map(_is_sentence, texts)):
        raise MtpError(f"{texts[0]!r:.60} is no file; to give the prompts themselves, write each as {{'prompt': TEXT}}")
    is_axis = isinstance(given, list | tuple) and any(hasattr(item, "itertuples") for item in given)
    sources: list[Any] = list(given or ()) if is_axis else [given]
    records = {f"/records {at}": source for at, source in enumerate(sources) if _is_set(source)}
    if records:
        settings["prompts"] = [f"/records {at}" if _is_set(source) else source for at, source in enumerate(sources)]
    return records


def file_name(content: bytes) -> str:
    return f"prompts-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"


def saved_records(source: str | None) -> bytes | None:
    """The file's content, if a run saved it and nobody has changed it since."""
    if source is None or not re.fullmatch(r"prompts-[0-9a-f]{16}\.jsonl", (path := Path(source)).name):
        return None
    content = unpacked(path, MAX_BYTES)[1]
    return content if file_name(content) == path.name else None
