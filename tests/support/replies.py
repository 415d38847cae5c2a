"""Replies as models write them, and what the parser makes of them."""

import itertools

from mtp.chat.parser import Dialect, Parser, Text

PROPERTIES = {
    "path": {"type": "string"},
    "line": {"type": "integer"},
    "force": {"type": "boolean"},
    "tags": {"type": "array"},
    "more": {"properties": {}},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
}
SCHEMAS = {"edit": {"type": "object", "properties": PROPERTIES}}


def call(name="edit", **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def parsed(pieces, cut=False, **dialect):
    """The parts, with neighbouring texts of one kind joined. The last piece comes with the end of the reply."""
    parser = Parser(Dialect(**{"schemas": SCHEMAS} | dialect))
    *pieces, last = pieces or [""]
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed(last, final=True, cut=cut)
    runs = itertools.groupby(parts, lambda part: isinstance(part, Text) and part.kind)
    return [p for kind, run in runs for p in ([Text(kind, "".join(t.text for t in run))] if kind else run)]
