"""Prompt sets, from JSON Lines, CSV or plain text."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtp import MtpError
from mtp_runtime.files import read_text

BUNDLED = Path(__file__).parent / "prompts.jsonl"


@dataclass(frozen=True)
class Prompt:
    line: int
    category: str
    content: str | list[dict[str, str]]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else json.dumps(self.content, ensure_ascii=False)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))


def _from_record(record: Mapping[Any, Any], path: Path, line: int) -> Prompt:
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    text, turns, messages = (fields.get(key) for key in ("prompt", "turns", "messages"))
    category = str(fields.get("category") or "").strip() or "general"
    if isinstance(turns, list) and turns:
        text = turns[0]
    if isinstance(text, str) and text.strip():
        return Prompt(line, category, text)
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return Prompt(line, category, messages)
    raise MtpError(
        f"{path}, line {line}: there is no prompt; give it text in `prompt`, or a list in `turns` or `messages`"
    )


def _json_lines(text: str, path: Path) -> Iterator[Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", "too large")
                raise MtpError(
                    f"{path}, line {number}: invalid JSON ({problem}); put one JSON object on each line"
                ) from error
            yield _from_record(record if isinstance(record, dict) else {"prompt": record}, path, number)


def _table(text: str, path: Path) -> Iterator[Prompt]:
    """The header is the first row with a `prompt` cell, and it tells the delimiter."""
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


def read_prompts(path: Path) -> list[Prompt]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        prompts = list(_json_lines(text, path))
    elif suffix in (".csv", ".tsv"):
        prompts = list(_table(text, path))
    else:
        prompts = [Prompt(n, "general", line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not prompts:
        raise MtpError(f"{path} holds no prompts; add at least one")
    return prompts
