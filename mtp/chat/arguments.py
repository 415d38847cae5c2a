"""The values of a tool call's arguments: from text to the types that its schema gives."""

import ast
import json
import math
import re
from collections.abc import Iterator
from typing import Any

_HALF = re.compile("[\ud800-\udfff]")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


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


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def loose_json(text: str) -> Any:
    """As `strict_json`, but it takes raw line breaks in strings, and Python's literals."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            value = ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), mode="eval")))
        return strict_json(json.dumps(value))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is neither JSON nor a Python literal") from error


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
    if "type" not in schema:
        yield from (name for key, name in (("items", "array"), ("properties", "object")) if key in schema)
    referred = root if str(schema.get("$ref")).startswith("#/") else None
    for step in str(schema.get("$ref")).split("/")[1:]:
        referred = referred.get(step) if isinstance(referred, dict) else None
    for other in (referred, *(one for key in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(key)))):
        yield from _types(other, root, seen)


def properties(schema: Any) -> dict[str, Any]:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def typed(text: str, name: str, schema: Any, quoted: bool = False) -> Any:
    """An argument in its schema's type. One that does not fit stays text, for the client to judge.

    So does one that was `quoted` as a string, unless the schema rules strings out.
    """
    types, word = set(_types(properties(schema).get(name), schema, set())), text.strip().lower()
    may_be_text = not types or "string" in types
    if quoted and may_be_text:
        return text
    read = loose_json if types & {"array", "object"} and word.startswith(("[", "{", "(")) else strict_json
    try:
        value = _WORDS[word] if word in _WORDS and not may_be_text else read(text)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        value = int(value)
    fits = not types or _type_of(value) in types or (_type_of(value) == "integer" and "number" in types)
    return value if fits and not isinstance(value, str) else text
