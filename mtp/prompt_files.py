"""Prompt sets, from JSON Lines, CSV or plain text."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtp_kernels.errors import MtpError
from mtp_runtime.files import read_text, unfenced

FORMAT_VERSION = 1  # of the lines that `mtp serve --record` writes
MAX_BYTES = 2**26
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class PromptRecord:
    line: int
    category: str
    content: str | Messages
    later_turns: tuple[str, ...] = ()  # what the user says after each answer
    raw: bool = False  # it skips the chat template, whatever the arm says
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else json.dumps(self.content, ensure_ascii=False)


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and all(isinstance(item.get(key), str) for key in ("role", "content"))
        and bool(item["role"].strip())
    )


def _folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def _framing(fields: Mapping[str, Any], where: str) -> dict[str, Any]:
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise MtpError(f"{where}: format version {version} is newer than this release reads; update mtp-bench")
    tools, variables = fields.get("tools"), fields.get("chat_template_kwargs")
    variables = dict(variables) if isinstance(variables, dict) else {}
    # Other data sets use these names for other things, such as a list of tools' names.
    variables |= {"tools": tools} if tools and isinstance(tools, list) and isinstance(tools[0], dict) else {}
    return {"raw": fields.get("raw") is True, "variables": variables}


def _from_record(record: Mapping[Any, Any], path: Path, line: int) -> PromptRecord:
    fields = _folded(record)
    text, turns, messages = (fields.get(key) for key in ("prompt", "turns", "messages"))
    category = str(fields.get("category") or "").strip() or "general"
    try:
        json.dumps([category, text, turns, messages], ensure_ascii=False).encode()
    except (UnicodeEncodeError, RecursionError):
        raise MtpError(f"{path}, line {line}: the text is not valid Unicode; remove its half characters") from None
    framing = _framing(fields, f"{path}, line {line}")
    turns = turns if isinstance(turns, list) and turns else [turns or text]
    if all(isinstance(turn, str) and turn.strip() for turn in turns):
        return PromptRecord(line, category, turns[0], tuple(turns[1:]), **framing)
    if isinstance(messages, list):
        messages = [_folded(message) if isinstance(message, dict) else message for message in messages]
        if messages and all(map(_is_message, messages)):
            messages = [message | {"role": message["role"].strip().lower()} for message in messages]
            return PromptRecord(line, category, messages, **framing)
    raise MtpError(
        f"{path}, line {line}: there is no prompt; give it text in `prompt`, or a list in `turns` or `messages`"
    )


def _json_lines(text: str, path: Path) -> Iterator[PromptRecord]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                record = json.loads(line.rstrip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", "too large")
                raise MtpError(
                    f"{path}, line {number}: invalid JSON ({problem}); put one JSON object on each line"
                ) from error
            yield _from_record(record if isinstance(record, dict) else {"prompt": record}, path, number)


def _json(text: str, path: Path) -> Iterator[PromptRecord]:
    """One list of records or one record, however it is indented; failing that, JSON Lines."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        yield from _json_lines(text, path)
        return
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield _from_record(record if isinstance(record, dict) else {"prompt": record}, path, number)


def _table(text: str, path: Path) -> Iterator[PromptRecord]:
    """The prompts of a table. Its header is the first row with a `prompt` cell, and tells the delimiter."""
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((row for row in rows if "prompt" in (cell.strip().lower() for cell in row)), None)
            if header is None:
                continue
            above = rows.line_num
            rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
            while rows.line_num < above:  # again, now that an unclosed quote can be told from a wrong delimiter
                next(rows)
            for row in rows:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise MtpError(
                        f"{path}, line {rows.line_num}: more cells than the header has; put the prompt in quotes"
                    )
                if any(cell.strip() for cell in row):
                    yield _from_record(
                        {key: cell.strip() for key, cell in zip(header, row, strict=False)}, path, rows.line_num
                    )
            return
        except csv.Error as error:
            raise MtpError(f"{path}, line {rows.line_num}: {error}; check its quotes, or use JSON Lines") from error
    raise MtpError(f"{path} has no `prompt` column; add a header row that names one")


def read_prompts(path: Path) -> list[PromptRecord]:
    text, suffix = read_text(path, MAX_BYTES), path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        prompts = list(_json(unfenced(text), path))
    elif suffix in (".csv", ".tsv"):
        prompts = list(_table(unfenced(text), path))
    else:
        prompts = [
            PromptRecord(n, "general", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()
        ]
    if not prompts:
        raise MtpError(f"{path} holds no prompts; add at least one")
    return prompts
