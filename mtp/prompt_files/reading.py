"""Tells a prompt file's format, counts its records, and then makes prompts of them."""

import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.files import unfenced

from .json_text import json_rows, json_values
from .limits import MAX_BYTES, MAX_PROMPTS, TooManyPrompts, check_record_length, too_large
from .messages import folded
from .records import PROMPT_FIELDS, REQUESTS, PromptRecord, RecordReader
from .tables import Header, find_header, parquet_rows, plain, table_rows
from .text import decoded, unpacked

Rows = Iterable[tuple[str, Any]]  # each record, after its place
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_OTHERS = ".yaml .yml .toml .xml .html .xlsx .xls .ods .numbers .docx .rtf .pdf .arrow .feather .pkl .tar .tgz .7z"
_LINE = re.compile(r"\S.*")


def _count(items: Iterable[Any], source: object, most: int) -> None:
    if next(itertools.islice(items, most, None), None) is not None:
        raise TooManyPrompts(source, most)


def _json(text: str, source: object, named: str | None, most: int) -> Rows:
    if text.count("}\n{") + text.count("},\n{") >= most:  # quick, for a record a line
        raise TooManyPrompts(source, most)
    if text.count("\n") + text.count(",") + text.count("}") >= most:
        _count(json_values(text, source), source, most)
    return json_rows(text, source, named, most)


def _lines(text: str, source: object, most: int) -> Iterator[tuple[str, str]]:
    if text.count("\n") >= most:
        _count(_LINE.finditer(text), source, most)
    number, counted = 1, 0
    for line in _LINE.finditer(text):
        number, counted = number + text.count("\n", counted, line.start()), line.start()
        check_record_length(line.end() - line.start(), f"{source}, line {number}")
        yield f"line {number}", line[0].rstrip()


def _opens_as_json(text: str, named: str | None) -> bool:
    """Whether it begins with a record. A prompt that is itself JSON has other keys."""
    with contextlib.suppress(MtpError):
        first = next(json_values(text, ""), (0, None))[1] if re.match(r"\s*[\[{]", text) else None
        return isinstance(first, dict) and not folded(first).keys().isdisjoint((*PROMPT_FIELDS, *REQUESTS, named))
    return False


def _header_of_text(text: str, named: str | None) -> Header | None:
    """The header of a table that has a text file's name, as Excel's "Unicode Text" has."""
    if (header := find_header(text, "\t", named)) and len(header.names) > 1 and header.line <= 10:
        return header
    header = find_header(text, "\t,;", named)
    is_first = header and not text[: header.start].strip()
    return header if header and is_first and " " not in text[header.start : header.start + 200].split("\n")[0] else None


def _question_lines(text: str, path: Path, named: str | None) -> None:
    """Speaks up if the text, which is read as a prompt a line, may be meant as something else."""
    top = [line for line in text[:10_000].split("\n")[:5] if line.strip()]
    if named and top:
        raise MtpError(f"{path} has no header with `{named:.60}`; add one, or drop --prompt-field")
    if len(top) > 1 and all("\t" in line.strip() for line in top):
        advice = f"{path} looks like a table, but each whole line is sent; name a column with --prompt-field"
        warnings.warn(advice, MtpWarning, stacklevel=2)


def _rows(path: Path, named: str | None, most: int) -> Rows:
    name, content = unpacked(path, MAX_BYTES)
    suffix = PurePath(name.lower()).suffix
    if suffix == ".txt" and (inner := PurePath(name[:-4].lower()).suffix) in (*_JSON, *_TABLES):  # Notepad adds it
        suffix = inner
    if suffix == ".parquet" or (content.startswith(b"PAR1") and content.endswith(b"PAR1")):
        return parquet_rows(content, path, most)
    if suffix in _OTHERS.split():
        raise MtpError(f"{path}: prompts are not read from {suffix} files; save it as CSV, JSON Lines or Parquet")
    text = decoded(content, path)
    del content
    if suffix in _JSON or (suffix not in _TABLES and _opens_as_json(text, named)):
        return _json(unfenced(text), path, named, most)
    if suffix in _TABLES and text and not text.isspace():
        if not (header := find_header(unfenced(text), "\t,;|" if suffix == ".tsv" else ",;\t|", named)):
            first = text[:2000].strip().split("\n")[0]
            raise MtpError(
                f"{path} has no `{named or 'prompt':.60}` column; add a header row, or name a column with "
                f"--prompt-field. It begins {first!r:.160}"
            )
    elif not (header := _header_of_text(unfenced(text), named)):
        _question_lines(text, path, named)
        return _lines(text, path, most)
    return table_rows(unfenced(text), header, path, named, most)


def _prompts(rows: Rows, source: object, prompt_field: str | None) -> list[PromptRecord]:
    reader, prompts, firsts = RecordReader(prompt_field), [], dict[str, str]()
    for place, record in rows:
        try:
            prompts.append(reader.read(record, place))
        except MtpError as error:
            raise MtpError(f"{source}, {place}: {error}") from None
        except RecursionError:
            raise MtpError(f"{source}, {place}: it is nested too deeply; flatten it") from None
        if len(firsts) < len(reader.remarks):
            firsts = dict.fromkeys(reader.remarks, place) | firsts
    notes = [f"{firsts[text]}{f' and {n - 1:,} more' * (n > 1)}: {text}" for text, n in reader.remarks.items()]
    if not any(prompts):
        raise MtpError(f"{source} holds no prompts; " + (notes[0] if notes else "add at least one"))
    for text in notes:
        warnings.warn(f"{source}, {text}", MtpWarning, stacklevel=3)
    return list(filter(None, prompts))


def read_prompts(path: Path, prompt_field: str | None = None, most: int = MAX_PROMPTS) -> list[PromptRecord]:
    """A file's prompts. More than `most` records raise `TooManyPrompts`, before any prompt is made."""
    return _prompts(_rows(path, prompt_field and prompt_field.strip().lower(), most), path, prompt_field)


def as_json_lines(records: Any, source: str, most: int = MAX_PROMPTS) -> bytes:
    """A list of records or a data frame, as a file that `read_json_lines` and `read_prompts` read alike."""
    if len(records) > most:
        raise TooManyPrompts(source, most)
    if hasattr(records, "itertuples"):
        frame = records.reset_index() if set(records.index.names).isdisjoint([None, *records.columns]) else records
        if frame.columns.has_duplicates:
            raise MtpError(f"{source} has two columns of one name; rename one")
        records = (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    content = bytearray()
    for number, record in enumerate(records, 1):
        try:
            record = dict.fromkeys(map(str, record)) | plain(record) if isinstance(record, dict) else plain(record)
            line = json.dumps(record if isinstance(record, dict) else {"prompt": record}, ensure_ascii=False)
        except RecursionError:
            raise MtpError(f"{source}, record {number}: it is nested too deeply; flatten it") from None
        check_record_length(len(line), f"{source}, record {number}")
        content += line.encode(errors="backslashreplace") + b"\n"
        if len(content) > MAX_BYTES:
            raise too_large(source)
    return bytes(content)


def read_json_lines(content: bytes, source: str, prompt_field: str | None = None) -> list[PromptRecord]:
    rows = ((f"record {number}", json.loads(line)) for number, line in enumerate(content.splitlines(), 1))
    return _prompts(rows, source, prompt_field)
