"""The records of a table: delimited text, which pandas parses, or Parquet, which pyarrow does."""

import ast
import contextlib
import csv
import io
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError, MtpWarning
from mtp_runtime.vision.images import as_image, is_picture

from .images import embedded
from .limits import MAX_BYTES, MAX_COLUMNS, TooManyPrompts, check_record_length, too_large
from .messages import is_message
from .records import CHATS, PROMPT_FIELDS

_TOP = 2**16  # characters, among which the header must be
_SPARE = 32  # cells past the header's that a row may have, if they are empty
_AS_TEXT = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
_LISTS = ("turns", *CHATS, "prompt_ids", "tools", "images")


class Header(NamedTuple):
    line: int
    start: int  # in the text
    delimiter: str
    names: list[str]


def find_header(text: str, delimiters: str, named: str | None) -> Header | None:
    """The first line with a cell that names the prompt, unless that is a title above another such line."""
    wanted, lines = {named} if named else set(PROMPT_FIELDS), text[:_TOP].split("\n")
    by_line: dict[int, Header] = {}
    for delimiter in delimiters:
        rows, before = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        for row in rows:
            if wanted.intersection(names := [cell.strip().lower() for cell in row]):
                by_line.setdefault(before, Header(before + 1, sum(map(len, lines[:before])) + before, delimiter, names))
            if by_line and rows.line_num > min(by_line) + 3:
                break
            before = rows.line_num
    found = [by_line[line] for line in sorted(by_line) if line <= min(by_line) + 3]
    fuller = (header for header in found if sum(map(bool, header.names)) > 1)
    if found and len(found[0].names) == 1:  # below it, a sentence may have that word between commas
        fuller = (header for header in fuller if not any(" " in name for name in header.names))
    return next(fuller, found[0] if found else None)


def _stray_quote(body: str, delimiter: str) -> int | None:
    """Where a cell opens with a quote that does not close at its end. pandas would drop such quotes in silence."""
    ends = re.escape(delimiter + "\n")
    for cell in re.finditer(rf'(?<![^{ends}]) *+"(?:[^"]++|"")*+("(?= *(?![^{ends}])))?', body) if '"' in body else ():
        if not cell[1]:
            return cell.start()
    return None


def _chunks(text: str, header: Header, source: object) -> Iterator[Any]:
    import pandas as pd

    body, quoting = text[header.start :].replace("\0", ""), csv.QUOTE_MINIMAL  # pandas would end a cell at a NUL
    if len(header.names) == 1 and header.delimiter == "," and re.search(r'\n[^"\n,]*+, \S', body):
        header = header._replace(delimiter="\x1f")  # Excel leaves the commas of prose bare where it separates by ;
    if (stray := _stray_quote(body, header.delimiter)) is not None:
        if header.delimiter != "\t" or body.startswith('"'):
            line = header.line + body.count("\n", 0, stray)
            raise MtpError(f"{source}, line {line}: a cell's quote does not close at its end; check its quotes")
        quoting = csv.QUOTE_NONE  # tab-separated files often have no quoting
    if (width := len(header.names)) > MAX_COLUMNS:
        raise MtpError(f"{source} has over {MAX_COLUMNS:,} columns; keep those that you need")
    shape = {"header": None, "names": range(width + _SPARE), "chunksize": 2**18 // (width + _SPARE)}
    try:
        with pd.read_csv(
            io.BytesIO(body.encode()), sep=header.delimiter, quoting=quoting, **_AS_TEXT, **shape
        ) as chunks:
            yield from chunks
    except ValueError as error:
        raise MtpError(f"{source}: a row has more cells than the header ({error!s:.120}); check its quotes") from error


def _cell(text: str) -> str:
    """The text without the spaces that stray around a cell. Those of code are kept."""
    return text if "\n" in text.strip() or text.startswith("  ") else text.strip()


def _list_in(cell: str) -> list[Any] | None:
    """The list that a cell holds, as JSON or just as Python prints one."""
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if repr(items := ast.literal_eval(cell)) == cell:  # NumPy prints no commas, and Python would join its strings
            return list(items)
    return None


def _value(name: str, cell: str, named: str | None, place: str, is_prompt: bool) -> Any:
    if not (cell.startswith("[") and cell.endswith("]") and name in (*_LISTS, "prompt", named)):
        return cell
    items = _list_in(cell)
    if items is not None and (name in _LISTS or (items and is_message(items[0]))):
        return items
    if cell.startswith(("['", '["', "[{")):
        if name in _LISTS and is_prompt:
            raise MtpError(f"{place}: `{name}` is not a list in JSON; save the table as JSON Lines or Parquet")
        if is_prompt:
            advice = f"a cell of `{name}` looks like a list, and is sent as text; if it holds turns, call it `turns`"
            warnings.warn(advice, MtpWarning, stacklevel=2)
    return cell


def _refuse_too_many(text: str, header: Header, source: object, named: str | None, most: int) -> None:
    """Counts the cells of the prompt's column alone, which is quick. A fault is left for `_chunks` to explain."""
    import pandas as pd

    column = next(header.names.index(name) for name in ([named] if named else PROMPT_FIELDS) if name in header.names)
    file, count = io.BytesIO(text[header.start :].encode()), 0
    options = {"sep": header.delimiter, "usecols": [column], "index_col": False, "chunksize": 2**16}
    with contextlib.suppress(ValueError), pd.read_csv(file, **options, **_AS_TEXT) as chunks:
        for chunk in chunks:
            if (count := count + int((chunk.to_numpy() != "").sum())) > most:
                raise TooManyPrompts(source, most)


def table_rows(text: str, header: Header, source: object, named: str | None, most: int) -> Iterator[tuple[str, Any]]:
    if text.count("\n") > most:
        _refuse_too_many(text, header, source, named, most)
    names, following = list[str](), header.line
    for row in (row for chunk in _chunks(text, header, source) for row in chunk.to_numpy().tolist()):
        line, whole = following, "".join(row)
        following += 1 + whole.count("\n")
        place = f"{source}, line {line}"
        check_record_length(len(whole), place)
        if not names:
            names = [cell.strip() for cell in row[: len(header.names)]]
            lower = [name.lower() for name in names]
            if twice := [name for name in ([named] if named else PROMPT_FIELDS) if lower.count(name) > 1]:
                raise MtpError(f"{place}: two columns are called `{twice[0]}`; rename one")
        elif "".join(row[len(names) :]).strip():
            raise MtpError(f"{place}: more cells than the header has; put the prompt in quotes")
        elif whole.strip():
            cells = {name: _cell(cell) for name, cell in zip(names, row, strict=False) if name}
            filled = {name.lower() for name, cell in cells.items() if cell}
            sent = named or next((name for name in PROMPT_FIELDS if name in filled), None)
            values = {n: _value(n.lower(), cell, named, place, n.lower() == sent) for n, cell in cells.items()}
            yield f"line {line}", values


def plain(value: Any) -> Any:
    """A table's value as JSON has it. A null is how a table says that a record lacks that field."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, Mapping):
        return {str(key): item for key, item in zip(value, map(plain, value.values()), strict=True) if item is not None}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return plain(listed)
    if is_picture(value):
        return as_image(value).data_url
    if isinstance(value, bytes):
        return embedded(value) or {"bytes": len(value)}
    return None if str(value) in ("<NA>", "NaT") else str(value)


def parquet_rows(content: bytes, source: object, most: int) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        if file.metadata.num_rows > most:
            raise TooManyPrompts(source, most)
        stored = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
        if stored > MAX_BYTES:
            raise too_large(f"{source}, unpacked,")
        batches, size = [], 0
        # A value that repeats is stored once, so only reading tells the size. Each row may be as large as the file.
        rows = max(MAX_BYTES // 4 // (stored + 1), file.metadata.num_rows // 4096, 1)
        for batch in file.iter_batches(min(rows, 1024), use_threads=False):
            batches.append(batch)
            spelt = (each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in batch.columns)
            if (size := size + sum(column.nbytes for column in spelt)) > MAX_BYTES:
                raise too_large(f"{source}, unpacked,")
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            check_record_length(sum(len(v) for v in record.values() if isinstance(v, str)), f"{source}, row {number}")
            yield f"row {number}", dict.fromkeys(record) | plain(record)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise MtpError(f"cannot read {source} as Parquet ({error!s:.120}); download or save it again") from error
