"""Reads one tool call, in Qwen3.5's XML or Qwen3's JSON, with the slips that models make in its tags."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from .arguments import loose_json, properties, typed

CALL, CALLED, FUNCTION = "<tool_call>", "</tool_call>", "<function="
Schemas = Mapping[str, Any]  # each function's JSON schema of its parameters, by name
_OPENING = re.compile(r"(?:<tool_call>\s*)*(?:<function=([^<>\n]+)>)?")
_BETWEEN = re.compile(r"\s*(?:<parameter=(?P<key>[^<>\n]+)>|</\w+>)")
_UNFINISHED = re.compile(r"\s*(?:<[^<>\n]*)?\Z")
_NEXT_CALL = re.compile(r"\s*(?:<tool_call>|<function=)")
_INNER_CALL = re.compile(r"<tool_call>\s*<function=")
# A value may hold any tag, so it ends only where what follows fits: at its closing tag, or if that is missing,
# at the next parameter or the end of the call. A NUL stands for the end of the reply.
_VALUE_END = re.compile(
    r"(?P<closed></parameter>)(?=\s*(?:<parameter=|</function|</?tool_call>|<function=|\0\Z))"
    r"|\n(?=<parameter=(?P<key>[^<>\n]+)>)"
    r"|</function>(?=\s*</tool_call>)"
    r"|\n</(?:function|tool_call)>(?=\s*(?:<tool_call>|\0\Z))"
)
_ANY_TAG = re.compile(r"</?(?:parameter|function|tool_call)")
_STRAY_END = re.compile(r"\n</parameter>(?:\s*</\w+>)*\s*\Z")
_JSON_MARK = re.compile(r""""(?:[^"\\]++|\\.?)*+"?|'(?:[^'\\]++|\\.?)*+'?|[{}<]""", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Ending(Enum):
    """What follows a text."""

    MORE = "more text"
    TURN = "nothing: the model ended it"
    LIMIT = "nothing: the token limit cut it"


class Unfinished(Exception):
    """The text is the start of a call, or may be."""


def _value(text: str, start: int, key: str, awaited: set[str], ending: Ending) -> tuple[str, int]:
    """The value that starts there, and where the next tag does. `awaited` are the parameters that may follow."""
    for end in _VALUE_END.finditer(text if ending is Ending.MORE else text + "\0", start):
        value = text[start : end.start()]
        unclosed = value.count("<parameter=") - value.count("</parameter>")
        inside_a_call = _INNER_CALL.search(value.rpartition(CALLED)[2])
        if inside_a_call or (end["closed"] and unclosed > 0) or (end["key"] and end["key"] not in awaited):
            continue
        if stray := (unclosed < 0 or not end["closed"]) and _STRAY_END.search(value):
            value = value[: stray.start() + 1]
        elif not end["closed"] and f"<{key}" not in value:
            value = value.removesuffix("\n").removesuffix(f"</{key}>")
        return value.removeprefix("\n").removesuffix("\n"), end.start()
    if ending is Ending.TURN and (rest := text[start:].strip("\n")) and not _ANY_TAG.search(rest):
        return rest, len(text)  # the model stopped with every tag open
    raise Unfinished


def _from_xml(text: str, at: int, name: str, schema: Any, ending: Ending) -> tuple[Call, int] | None:
    arguments, closed = dict[str, Any](), False
    while tag := _BETWEEN.match(text, at):
        at = tag.end()
        if tag[0].endswith(CALLED):
            return Call(name, arguments), at
        closed = not tag["key"] and (closed or "</function" in tag[0])
        if tag["key"]:
            key = tag["key"].strip()
            written, at = _value(text, at, key, properties(schema).keys() - {key, *arguments}, ending)
            value = typed(written, key, schema)
            if arguments.setdefault(key, value) != value:
                return None
    if _UNFINISHED.match(text, at):
        whole = closed or (ending is Ending.TURN and arguments and not text[at:].strip())
        if ending is Ending.MORE or not whole:
            raise Unfinished
    elif not (closed or (arguments and _NEXT_CALL.match(text, at))):
        return None
    return Call(name, arguments), at


def _object_end(text: str, start: int) -> tuple[int, int]:
    """Where the braces close or a tag comes, and how many are open there."""
    depth = 0
    for mark in _JSON_MARK.finditer(text, start):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if not depth or mark[0] == "<":
            return mark.start() if depth else mark.end(), depth
    raise Unfinished


def _from_json(text: str, start: int, schemas: Schemas) -> tuple[Call, int] | None:
    end, depth = _object_end(text, start)
    try:
        found = loose_json(text[start:end] + "}" * (depth == 1))
        name, given = found["name"], found.get("arguments", found.get("parameters")) or {}
        schema, given = schemas[name], loose_json(given) if isinstance(given, str) else given
        arguments = {
            key: typed(value, key, schema, quoted=True) if isinstance(value, str) else value
            for key, value in given.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return Call(name, arguments), end


def read_call(text: str, schemas: Schemas, ending: Ending) -> tuple[Call, int] | None:
    """The call that the text starts with, and its length; None if it is malformed or names no offered function.

    Whatever is added to the text, the answer stays the same. Until that is so, it raises `Unfinished`.
    """
    opening = _OPENING.match(text)
    assert opening  # every part of it is optional
    if name := opening[1]:
        name = name.strip(" \"'")
        return _from_xml(text, opening.end(), name, schemas[name], ending) if name in schemas else None
    if text.startswith("{", opening.end()):
        return _from_json(text, opening.end(), schemas)
    if _UNFINISHED.match(text, opening.end()):
        raise Unfinished
    return None
