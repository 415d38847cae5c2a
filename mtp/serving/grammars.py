"""The form that a request asks of its reply, as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mtp_kernels.errors import MtpError

from ..chat.calls import CALL, CALLED
from ..chat.markup import THINK, THOUGHT

MARKERS = (THINK, THOUGHT, CALL, CALLED)
# llguidance recurses along references, and its time grows with the square of an object's keys.
MOST_PARTS, MOST_PARTS_IN_ALL, MOST_CHARACTERS = 1000, 5000, 250_000
_LAYOUT = {"whitespace_pattern": r"[ \n\t]{1,24}"}  # with no bound, a model can write white space for ever
_REMARKS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_TERMINALS = r"""
TEXT: /(?s:.+)/ & ~/(?s:.*)<(\/?think>|\/?tool_call>|function=)(?s:.*)/
VALUE: (/(?s:.*)/ & ~/(?s:.*)<\/?(think|tool_call|function|parameter)[=>](?s:.*)/) "\n</parameter>\n"
"""


class Form(NamedTuple):
    """What may follow the reasoning: JSON, or free text, or calls."""

    schema: Any = None  # of the JSON
    free: bool = False  # there may be text, and it need not be followed by a call
    tools: Mapping[str, Any] = {}  # the parameters' schema of each function that may be called
    one_call: bool = False


def _parts(schema: Any) -> int:
    """Its objects, each counted as the properties that it lists or requires, if those are more."""
    count, waiting = 0, [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            lists = (part.get("properties"), part.get("required"))
            count += max([1, *(len(each) for each in lists if isinstance(each, dict | list))])
            waiting += part.values()
        elif isinstance(part, list):
            waiting += part
    return count


def check_size(schemas: Sequence[Any]) -> None:
    if len(json.dumps(schemas, ensure_ascii=False)) > MOST_CHARACTERS:
        raise MtpError(f"the schemas to enforce are over {MOST_CHARACTERS:,} characters; shorten them")
    parts = list(map(_parts, schemas))
    if max(parts) > MOST_PARTS or sum(parts) > MOST_PARTS_IN_ALL:
        raise MtpError(
            f"a schema to enforce may have {MOST_PARTS:,} objects and properties, and all of a request's "
            f"{MOST_PARTS_IN_ALL:,}; simplify them"
        )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT}, ensure_ascii=False)


def without_remarks(schema: Any) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in _REMARKS} if isinstance(schema, dict) else {}


def resolved(schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """A schema without its remarks, or if it only refers to one of the root's definitions, that one."""
    named = {f"#/{key}/{name}": each for key, group in _definitions(root).items() for name, each in group.items()}
    plain = without_remarks(schema)
    return without_remarks(named.get(str(plain["$ref"]))) if plain.keys() == {"$ref"} else plain


def _definitions(root: Mapping[str, Any]) -> dict[str, Any]:
    return {key: root[key] for key in _DEFINITIONS if isinstance(root.get(key), dict)}


def listed_properties(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """An object's properties, if its schema asks for no more than those, and that some of them be there."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return None
    known = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
    is_all = not without_remarks(schema).keys() - known
    return properties if is_all and all(isinstance(key, str) and key in properties for key in required) else None


def call_schemas(form: Form) -> dict[str, dict[str, Any]]:
    """The schema of each function's arguments."""
    nothing = {"properties": {}, "additionalProperties": False}
    return {name: (parameters or nothing) | {"type": "object"} for name, parameters in form.tools.items()}


def _is_word(text: Any) -> bool:
    return isinstance(text, str) and bool(text) and text == text.strip() and not set(text) & set("<>\n")


def _value(schema: Any, root: Mapping[str, Any]) -> str | None:
    """An argument in the XML form, with its closing tag. None if that form cannot be held to its schema."""
    definitions, plain, closing = _definitions(root), resolved(schema, root), r' "\n</parameter>\n"'
    text, nothing = {"type": "string"}, {"type": "null"}
    if plain in (text, {"type": ["string", "null"]}, {"anyOf": [text, nothing]}):
        return "VALUE"
    if plain.keys() == {"type", "enum"} and plain["type"] == "string" and isinstance(words := plain["enum"], list):
        return f"({' | '.join(map(quoted, words))}){closing}" if words and all(map(_is_word, words)) else None
    written = json.dumps([plain, definitions])
    references_hold = written.count('"$ref"') == sum(written.count(f'"$ref": "#/{key}/') for key in definitions)
    if plain.get("type") in ("integer", "number", "boolean", "array", "object") and references_hold:
        return json_rule(plain | (definitions if '"$ref"' in json.dumps(plain) else {})) + closing
    return None


def _xml_call(name: str, schema: Mapping[str, Any]) -> str | None:
    """A call as Qwen3.5 writes one, if its schema asks for nothing that such text cannot be held to."""
    if (properties := listed_properties(schema)) is None:
        return None
    required = schema.get("required", [])
    steps = [quoted(f"<function={name}>\n")]
    for key, each in properties.items():
        if not (_is_word(key) and (value := _value(each, schema))):
            return None
        opening = quoted(f"<parameter={key}>\n")
        steps.append(f"({opening} {value}){'?' * (key not in required)}")
    body = " ".join([*steps, quoted("</function>")])
    return body if len(body) <= 4 * len(json.dumps(schema)) + 1000 else None  # definitions are repeated in it


def _json_call(name: str, schema: Mapping[str, Any]) -> str:
    opening = quoted(f'{{"name": {quoted(name)}, "arguments":')
    return f'{opening} " "? {json_rule(schema)} "}}"'


def _calls(form: Form, xml: bool) -> Iterator[str]:
    for name, schema in call_schemas(form).items():
        yield (xml and _xml_call(name, schema)) or _json_call(name, schema)


class Productions:
    """The rules of a grammar that is being written. `tokens` are the markers that no text in a grammar matches."""

    def __init__(self, terminals: str, tokens: Mapping[str, int]) -> None:
        self.lines, self._tokens = [terminals], tokens

    def marker(self, text: str) -> str:
        return f"({quoted(text)} | <[{self._tokens[text]}]>)" if text in self._tokens else quoted(text)

    def text_until(self, text: str, terminal: str) -> str:
        self.lines.append(f"{terminal}: TEXT? {quoted(text)}")
        return f"({terminal} | TEXT? <[{self._tokens[text]}]>)" if text in self._tokens else terminal

    def grammar(self, form: Form, thought: str, calls: str) -> str:
        """The whole: that reasoning, then the form's JSON, its free text or those calls."""
        answers = [json_rule(form.schema)] if form.schema is not None else []
        answers += ["TEXT?"] * form.free + [calls] * bool(form.tools)
        # A model that has read the tools' schemas is best left to cut its text into tokens as it likes.
        options = ['%llguidance {"no_forcing": true}'] if form.tools else []
        return "\n".join([*options, f"start: {thought} ({' | '.join(answers)})", *self.lines])


def reply_grammar(form: Form, tokens: Mapping[str, int], reasoning: bool | None, xml: bool) -> str:
    """The grammar of a whole reply.

    Args:
        tokens: The markers that are special tokens, which no text in a grammar matches.
        reasoning: Whether the prompt has opened the reasoning; None if the reply may.
        xml: The model writes calls in the XML form, and not as JSON.
    """
    check_size([form.schema, *form.tools.values()])
    rules, calls = Productions(_TERMINALS, tokens), ""
    if form.tools:
        rules.lines.append(rf'call: "\n" ({" | ".join(_calls(form, xml))}) "\n" {rules.marker(CALLED)}')
        more = "" if form.one_call else rf' ("\n" {rules.marker(CALL)} call)*'
        calls = f"{rules.text_until(CALL, 'PREAMBLE') if form.free else rules.marker(CALL)} call{more}"
    thought = "" if reasoning is False else rules.text_until(THOUGHT, "THOUGHT") + r' "\n\n"'
    return rules.grammar(form, f"({rules.marker(THINK)} {thought})?" if reasoning is None else thought, calls)
