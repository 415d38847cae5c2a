"""The text between a tool call's tags, as a function and arguments of the types that its schema gives."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Any]  # each function's JSON schema of its parameters, by name
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
# A value ends at the closing tag that the next parameter or the end follows, so it may hold that tag itself.
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_HALF = re.compile("[\ud800-\udfff]")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def strict_json(text: str | bytes) -> Any:
    """What can be written back as JSON in UTF-8, or a ValueError. Half a character, as from a cut, becomes U+FFFD."""
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        whole, halves = _HALF.subn("\ufffd", json.dumps(value, ensure_ascii=False))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return json.loads(whole) if halves else value


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _types(schema: Any, root: Any, seen: set[int]) -> Iterator[str]:
    if not isinstance(schema, dict) or id(schema) in seen or len(seen) > 200:
        return
    seen.add(id(schema))
    yield from (name.lower() for name in _listed(schema.get("type")) if isinstance(name, str))
    yield from map(_type_of, _listed(schema.get("enum")) + ([schema["const"]] if "const" in schema else []))
    referred = root if str(schema.get("$ref")).startswith("#/") else None
    for step in str(schema.get("$ref")).split("/")[1:]:
        referred = referred.get(step) if isinstance(referred, dict) else None
    for other in (referred, *(one for key in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(key)))):
        yield from _types(other, root, seen)


def _typed(text: str, name: str, schema: Any) -> Any:
    """An argument in its schema's type. One that does not fit stays text, for the client to judge."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    types = set(_types(properties.get(name) if isinstance(properties, dict) else None, schema, set()))
    word = text.strip().lower()
    try:
        value = _WORDS[word] if word in _WORDS and types and "string" not in types else strict_json(text)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        value = int(value)
    fits = not types or _type_of(value) in types or (_type_of(value) == "integer" and "number" in types)
    return value if fits and not isinstance(value, str) else text


def _from_json(body: str, schemas: Schemas) -> Call | None:
    """A call in the form that Qwen2.5 and Qwen3 use."""
    try:
        found = strict_json(body)
        call = Call(found["name"], found.get("arguments", {}))
        return call if call.name in schemas and isinstance(call.arguments, dict) else None
    except (ValueError, TypeError, KeyError):
        return None


def parse_call(body: str, schemas: Schemas) -> Call | None:
    """The call in that text, or None if it is malformed or names no offered function."""
    if not (function := _FUNCTION.fullmatch(body)):
        return _from_json(body, schemas)
    name, rest, at, arguments = function[1].strip(), function[2].rstrip(), 0, dict[str, Any]()
    while name in schemas and (parameter := _PARAMETER.match(rest, at)):
        key = parameter[1].strip()
        if key in arguments or parameter[2].count("<parameter=") > parameter[2].count("</parameter>"):
            return None  # given twice, or never closed
        arguments[key], at = _typed(parameter[2], key, schemas[name]), parameter.end()
    return Call(name, arguments) if name in schemas and at == len(rest) else None
