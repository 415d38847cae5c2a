"""The records of JSON text: one a line, or a list of them, however it is indented."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mtp_kernels.errors import MtpError

from .limits import MAX_RECORD, TooManyPrompts, check_record_length
from .messages import folded, is_message
from .records import PROMPT_FIELDS, REQUESTS

_BETWEEN = re.compile(r"(?:[\s,\ufeff]++|(?:#|//).*+)*+")  # files that were joined have byte order marks inside
_LIST_A_LINE = re.compile(r"\[.*\]\s*\n\s*[\[{\"]")
_DECODER = json.JSONDecoder()


def _skip(text: str, at: int) -> int:
    return _BETWEEN.match(text, at).end()  # type: ignore[union-attr]


def json_values(text: str, source: object) -> Iterator[tuple[int, Any]]:
    """Each value with its line. Those of a list come one by one, so that a long list is never in memory whole."""
    at, line, counted = _skip(text, 0), 1, 0
    in_list = text.startswith("[", at) and not _LIST_A_LINE.match(text, at)
    at = _skip(text, at + in_list)
    while at < len(text) or in_list:
        if in_list and text.startswith("]", at):
            at, in_list = _skip(text, at + 1), False
            continue
        line, counted = line + text.count("\n", counted, at), at
        if not in_list and len(text) - at > MAX_RECORD:
            end = text.find("\n", at)
            check_record_length((len(text) if end < 0 else end) - at, f"{source}, line {line}")
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            wrong, problem = getattr(error, "pos", at), getattr(error, "msg", "too large")
            if wrong == len(text) or (not in_list and text.startswith("\n{", wrong - 1)):  # it was never closed
                wrong = len(text[:wrong].rstrip())
            line += text.count("\n", at, wrong)
            raise MtpError(f"{source}, line {line}: invalid JSON ({problem}); correct it") from error
        if end - at > MAX_RECORD and in_list:
            check_record_length(end - at, f"{source}, line {line}")
        yield line, value
        at = _skip(text, end)


def _inner_list(value: Any, named: str | None) -> list[Any] | None:
    """The records of a document such as `{"version": 1, "data": [...]}`."""
    if not isinstance(value, dict) or folded(value).keys() & {*PROMPT_FIELDS, *REQUESTS, named}:
        return None
    lists = [
        items
        for key, items in folded(value).items()
        if items and isinstance(items, list) and not is_message(items[0])
        if isinstance(items[0], dict) or key in ("prompts", "questions")
    ]
    return lists[0] if len(lists) == 1 else None


def json_rows(text: str, source: object, named: str | None, most: int) -> Iterator[tuple[str, Any]]:
    values = json_values(text, source)
    if (first := next(values, None)) is None:
        return
    line, value = first
    if is_message(value) and not folded(value).keys() & {*PROMPT_FIELDS, named}:  # the whole text is one conversation
        yield f"line {line}", [value, *(message for _, message in values)]
        return
    second = next(values, None)
    if second is None and (records := _inner_list(value, named)):
        if len(records) > most:
            raise TooManyPrompts(source, most)
        yield from ((f"record {number}", record) for number, record in enumerate(records, 1))
        return
    yield from ((f"line {line}", value) for line, value in filter(None, (first, second)))
    yield from ((f"line {line}", value) for line, value in values)
