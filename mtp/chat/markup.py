"""Tells a reply's markup (its calls, and tags that have strayed) from its prose, which may mention tags."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .calls import CALL, CALLED, FUNCTION, Call, Ending, Schemas, Unfinished, read_call

THINK, THOUGHT = "<think>", "</think>"
_CLOSING, _HALF_CLOSING = re.compile(r"</\w+>"), re.compile(r"<(?:/\w*)?")
_EMPTY_CALL = re.compile(r"(?:<tool_call>\s*)+(?:</tool_call>|\Z)")
_FENCE = re.compile(r"^ *```", re.MULTILINE)


class Tags(NamedTuple):
    """What opens and closes a model's reasoning, and a call."""

    think: str
    thought: str
    call: str
    called: str


QWEN = Tags(THINK, THOUGHT, CALL, CALLED)


class Piece(NamedTuple):
    text: str
    markup: bool = False
    call: Call | None = None


def settled(text: str, markers: Sequence[str]) -> str:
    """The text without the longest end that could grow into a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0) + 1)
    begun = (at for at in range(earliest, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return text[: next(begun, None)]


def is_fenced(text: str, at: int) -> bool:
    """Whether that place is in a Markdown block of code."""
    return len(_FENCE.findall(text, 0, at)) % 2 == 1


class Markup:
    """Cuts text into pieces that add up to it. A call is held back until it ends, as a malformed one is prose."""

    def __init__(self, schemas: Schemas | None) -> None:
        self._schemas = schemas or {}
        self._tags = (THINK, THOUGHT, CALL, CALLED, FUNCTION) if schemas else (THINK, THOUGHT)
        self._prose, self._held = "\n", ""  # a line break in the prose stands for its start, and for markup
        self._after_call = False
        self._in_prose_call = False  # its closing tag is prose too

    def feed(self, text: str, ending: Ending) -> Iterator[Piece]:
        self._held += text
        while self._held:
            before = self._held.partition("<")[0]
            if (piece := Piece(before) if before else self._at_tag(ending)) is None:
                return
            self._held = self._held[len(piece.text) :]
            self._prose += "\n" if piece.markup else piece.text
            self._after_call = bool(piece.call) or (self._after_call and (piece.markup or piece.text.isspace()))
            yield piece

    def _at_tag(self, ending: Ending) -> Piece | None:
        """The piece that starts at a `<`, or None until that is known."""
        held, more = self._held, ending is Ending.MORE
        if self._after_call and (closing := _CLOSING.match(held) or _HALF_CLOSING.fullmatch(held)):
            return None if more and not closing[0].endswith(">") else Piece(closing[0], markup=True)
        tag = next(filter(held.startswith, self._tags), None)
        if tag is None:
            return None if more and any(tag.startswith(held) for tag in self._tags) else Piece("<")
        if self._is_quoted():
            self._in_prose_call |= tag == CALL
            return Piece(tag)
        if tag in (CALL, FUNCTION):
            return self._at_call(tag, ending)
        if tag == CALLED and self._in_prose_call:
            self._in_prose_call = False
            return Piece(tag)
        if more and held == tag:
            return None
        at_an_edge = self._prose.endswith("\n") or held[len(tag) : len(tag) + 1] in ("\n", "")
        return Piece(tag, markup=at_an_edge and not is_fenced(self._prose, len(self._prose)))

    def _is_quoted(self) -> bool:
        """Whether a backtick has just opened inline code, with at most an opening tag after it."""
        line = self._prose.rstrip().removesuffix(CALL).rpartition("\n")[2]
        just = self._prose.endswith("`") or self._prose.rstrip().endswith("`" + CALL)
        return just and line.count("`") % 2 == 1 and "```" not in line

    def _at_call(self, tag: str, ending: Ending) -> Piece | None:
        if tag == FUNCTION and (not self._prose.endswith("\n") or is_fenced(self._prose, len(self._prose))):
            return Piece(tag)
        try:
            found = read_call(self._held, self._schemas, ending)
            # In the middle of a sentence, tags of which none is closed are only mentioned.
            opens_a_line = self._prose.endswith("\n") and not self._in_prose_call
            if found and (opens_a_line or re.search("</|}", self._held[: found[1]])):
                return Piece(self._held[: found[1]], markup=True, call=found[0])
        except Unfinished:
            if ending is not Ending.TURN:
                return None if ending is Ending.MORE else Piece(self._held, markup=True)
        if empty := _EMPTY_CALL.match(self._held):
            following = self._held[empty.end() : empty.end() + 1]
            if ending is Ending.MORE and not following:
                return None
            if self._prose.endswith("\n") or following in ("\n", ""):
                return Piece(empty[0], markup=True)
        self._in_prose_call |= tag == CALL
        return Piece(tag)
