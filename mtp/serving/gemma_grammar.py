"""The form that a request asks of its reply, in Gemma 4's markup."""

import re
from collections.abc import Mapping
from typing import Any

from ..chat.gemma import CHANNEL_NAME, GEMMA, QUOTE
from .grammars import Form, Productions, call_schemas, check_size, json_rule, listed_properties, quoted, resolved

GEMMA_MARKERS = (*GEMMA, QUOTE)
_TERMINALS = r"""TEXT: /(?s:.+)/ & ~/(?s:.*)(<\|(channel|tool_call|"\|)>|<(channel|tool_call)\|>)(?s:.*)/"""
_KEY = re.compile(r"\w[\w.-]*")
_DEEPEST, _MOST_RULES = 8, 2000  # a definition is written out at each use, and may refer to itself


class _Beyond(Exception):
    """A schema asks for something that Gemma's way of writing values cannot be held to."""


class _Values:
    """Writes the rules for one function's arguments."""

    def __init__(self, rules: Productions, root: Mapping[str, Any]) -> None:
        self._rules, self._root = rules, root
        self.lines: list[str] = []

    def _named(self, body: str) -> str:
        if len(self.lines) >= _MOST_RULES:
            raise _Beyond
        self.lines.append(f"{(name := f'value_{len(self._rules.lines) + len(self.lines)}')}: {body}")
        return name

    def _object(self, schema: Mapping[str, Any], depth: int) -> str:
        """Its properties come in the order in which the template lists them."""
        properties = listed_properties(schema)
        if properties is None or not all(map(_KEY.fullmatch, properties)):
            raise _Beyond
        first = later = '"}"'  # what is left of it before any property, and after one
        for key in sorted(properties, key=str.lower, reverse=True):
            member = self._named(f"{quoted(f'{key}:')} {self.rule(properties[key], depth + 1)} {later}")
            if key in schema.get("required", ()):
                first, later = member, self._named(f'"," {member}')
            else:
                first, later = self._named(f"{member} | {first}"), self._named(f'"," {member} | {later}')
        return f'"{{" {first}'

    def _string(self, schema: Mapping[str, Any]) -> str:
        words, quote = schema.get("enum"), self._rules.marker(QUOTE)
        if schema.keys() == {"type"}:
            return "string"
        if schema.keys() != {"type", "enum"} or not (words and isinstance(words, list)):
            raise _Beyond
        if not all(isinstance(word, str) and word and "<" not in word for word in words):
            raise _Beyond
        return f"{quote} ({' | '.join(map(quoted, words))}) {quote}"

    def rule(self, given: Any, depth: int = 0) -> str:
        schema = resolved(given, self._root)
        kind, choices = schema.get("type"), schema.get("anyOf") if len(schema) == 1 else None
        if isinstance(kind, list) and len(schema) == 1:
            choices = [{"type": each} for each in kind]
        if depth > _DEEPEST:
            raise _Beyond
        if choices and isinstance(choices, list):
            return self._named(" | ".join(self.rule(each, depth + 1) for each in choices))
        if kind == "array" and schema.keys() == {"type", "items"}:
            item = self.rule(schema["items"], depth + 1)
            return self._named(f'"[" ({item} ("," {item})*)? "]"')
        if kind in ("integer", "number", "boolean", "null") and "$ref" not in str(schema):
            return self._named(json_rule(schema))
        if kind not in ("object", "string"):
            raise _Beyond
        return self._named(self._object(schema, depth) if kind == "object" else self._string(schema))


def _arguments(rules: Productions, schema: Mapping[str, Any]) -> str:
    """As Gemma writes them where that can be held to the schema, and else as JSON."""
    values = _Values(rules, schema)
    try:
        rule = values.rule(schema)
    except _Beyond:
        return json_rule(schema)
    rules.lines += values.lines
    return rule


def gemma_grammar(form: Form, tokens: Mapping[str, int], reasoning: bool | None) -> str:
    """As `reply_grammar`."""
    check_size([form.schema, *form.tools.values()])
    rules, calls = Productions(_TERMINALS, tokens), ""
    if form.tools:
        rules.lines.append(f"string: {rules.marker(QUOTE)} {rules.text_until(QUOTE, 'STRING')}")
        each = [f"{quoted(f'call:{name}')} {_arguments(rules, schema)}" for name, schema in call_schemas(form).items()]
        rules.lines.append(f"call: ({' | '.join(each)}) {rules.marker(GEMMA.called)}")
        more = "" if form.one_call else f" ({rules.marker(GEMMA.call)} call)*"
        calls = f"{rules.text_until(GEMMA.call, 'PREAMBLE') if form.free else rules.marker(GEMMA.call)} call{more}"
    thought = "" if reasoning is False else rules.text_until(GEMMA.thought, "THOUGHT")
    opening = f"{rules.marker(GEMMA.think)} {quoted(CHANNEL_NAME)}"
    return rules.grammar(form, f"({opening} {thought})?" if reasoning is None else thought, calls)
