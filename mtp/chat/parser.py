"""Splits a reply into reasoning, text and tool calls as it arrives. The result does not depend on how it is cut."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .calls import Call, Schemas, parse_call

THINK, THOUGHT, CALL, CALLED = "<think>", "</think>", "<tool_call>", "</tool_call>"


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Part = Text | Call


def _settled(text: str, markers: Sequence[str]) -> str:
    """The text without the longest end that could grow into a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0) + 1)
    begun = (at for at in range(earliest, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return text[: next(begun, None)]


class _Reasoning:
    """Takes the reasoning off the front, and the white space around it. A call ends it too, if tools are offered."""

    def __init__(self, opened: bool, tools: bool) -> None:
        self._endings = [THOUGHT, CALL] if tools else [THOUGHT]
        self.state = "inside" if opened else "before"
        self._held, self._trimming = "", opened

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        held, self._held, thought = self._held + text, "", ""
        if self.state == "before":
            if held.lstrip().startswith(THINK):
                held, self.state, self._trimming = held.lstrip().removeprefix(THINK), "inside", True
            elif THINK.startswith(held.lstrip()) and not final:
                self._held = held
                return "", ""
            else:
                self.state = "after"
        if self.state == "inside":
            held = self._trimmed(held)
            thought, closed, answer = min(map(held.partition, self._endings), key=lambda parts: len(parts[0]))
            thought = (thought if closed or final else _settled(thought, self._endings)).rstrip()
            if not closed:
                self._held = held[len(thought) :]
                return thought, ""
            held, self.state, self._trimming = CALL * (closed == CALL) + answer, "after", True
        return thought, self._trimmed(held)

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._trimming else text
        self._trimming &= not text
        return text


class _Stops:
    """Ends the text before the first stop string to be completed."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.hit = False
        self._stops, self._held = stops, ""

    def feed(self, text: str, final: bool) -> str:
        held = self._held + text
        if found := [(at + len(stop), at) for stop in self._stops if (at := held.find(stop)) >= 0]:
            self.hit = True
            return held[: min(found)[1]]
        shown = held if final else _settled(held, self._stops)
        self._held = held[len(shown) :]
        return shown


class _Calls:
    """Finds the calls in the text. Each is held back until it ends, since a malformed one must come out as text."""

    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        self._held = ""
        self._gap: str | None = None  # after a call: the white space that was before it, for any text that follows

    def _end(self, start: int) -> int | None:
        """Where the call ends. A closing tag inside a value is part of it, unless the function closes there too."""
        for found in re.finditer(CALLED, self._held[start:]):
            body = self._held[start : start + found.start()]
            if body.rfind("<parameter=") <= body.rfind("</parameter>") or body.rstrip().endswith("</function>"):
                return start + found.start()
        return None

    def _release(self, count: int) -> Text:
        shown, self._held = self._held[:count], self._held[count:]
        return Text("content", shown)

    def feed(self, text: str, final: bool) -> Iterator[Part]:
        self._held += text
        while True:
            if self._gap is not None:
                if not (rest := self._held.lstrip()):
                    return
                self._held, self._gap = self._gap + rest, None
            before, opened, _ = self._held.partition(CALL)
            if not opened:
                yield self._release(len(before if final else _settled(before, [CALL]).rstrip()))
                return
            yield self._release(len(before.rstrip()))
            gap = before[len(before.rstrip()) :]
            end = self._end(start := len(gap + CALL))
            if end is None and not final:
                return
            if end is not None and (call := parse_call(self._held[start:end], self._schemas)):
                self._held, self._gap = self._held[end + len(CALLED) :], gap
                yield call
            else:
                yield self._release(start)  # only the tag, as a good call may begin after it


class Dialect(NamedTuple):
    chat: bool = True  # else it is all plain text
    reasoning: bool = False  # the prompt has opened the reasoning
    schemas: Schemas | None = None
    stops: Sequence[str] = ()  # they apply after the reasoning
    one_call: bool = False


class Parser:
    def __init__(self, dialect: Dialect) -> None:
        self.ended = False  # by a stop string, or by the one call allowed
        self._one_call = dialect.one_call
        self._reasoning = _Reasoning(dialect.reasoning, bool(dialect.schemas)) if dialect.chat else None
        self._stops = _Stops(dialect.stops)
        self._calls = _Calls(dialect.schemas) if dialect.schemas else None

    @property
    def is_reasoning(self) -> bool:
        return bool(self._reasoning and self._reasoning.state == "inside")

    def feed(self, text: str, final: bool = False) -> list[Part]:
        if self.ended:
            return []
        thought, answer = self._reasoning.feed(text, final) if self._reasoning else ("", text)
        answer = self._stops.feed(answer, final)
        self.ended = self._stops.hit
        parts: list[Part] = [Text("reasoning", thought)]
        for part in self._calls.feed(answer, final or self.ended) if self._calls else [Text("content", answer)]:
            parts.append(part)
            if isinstance(part, Call) and self._one_call:
                self.ended = True
                break
        return [part for part in parts if isinstance(part, Call) or part.text]
