"""Gemma 4's markup: a channel for reasoning, and calls such as `call:f{city:<|"|>Oslo<|"|>,days:3}`.

Each tag is a token of its own, so none is taken for a mention, as Qwen's may be.
"""

import json
import re
from collections.abc import Iterator

from mtp_runtime.tokenizer import Tokenizer

from .arguments import loose_json, typed
from .calls import Call, Ending, Schemas
from .markup import QWEN, Piece, Tags, settled

GEMMA = Tags("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>")
QUOTE, CHANNEL_NAME = '<|"|>', "thought"
_STRING = r'<\|"\|>(?P<text>.*?)<\|"\|>'
_CALL_MARK = re.compile(rf'{_STRING}|(?P<open><\|"\|>)|<tool_call\|>|(?=<\|tool_call>)', re.DOTALL)
_CALL = re.compile(r"\s*(?:call)?:(?P<name>[^{]+)(?P<arguments>\{.*\})\s*", re.DOTALL)
_ITEM = re.compile(
    rf"""{_STRING}|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|(?P<bare>[^\s{{}}\[\],:"][^{{}}\[\],:"]*+)(?P<key>:)?""",
    re.DOTALL,
)
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # its template writes None


def tags_of(tokenizer: Tokenizer) -> Tags:
    """The markup that a model with that tokenizer writes."""
    return GEMMA if tokenizer.is_gemmas else QWEN


def _as_json(item: re.Match[str]) -> str:
    if item["text"] is not None:
        return json.dumps(item["text"], ensure_ascii=False)
    if item["bare"] is None:
        return item[0]
    word = item["bare"].strip()
    if item["key"]:
        return json.dumps(word, ensure_ascii=False) + ":"
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word.lower()) or json.dumps(word, ensure_ascii=False)


def _read_call(text: str, schemas: Schemas) -> Call | None:
    """The call between two tags; None if it is malformed or names no offered function."""
    found = _CALL.fullmatch(text)
    if not found or (name := found["name"].strip()) not in schemas:
        return None
    try:
        given = loose_json(_ITEM.sub(_as_json, found["arguments"])).items()
    except (ValueError, AttributeError):
        return None
    return Call(name, {k: typed(v, k, schemas[name], quoted=True) if isinstance(v, str) else v for k, v in given})


class GemmaMarkup:
    """As `Markup`: it cuts text into pieces that add up to it, and holds a call back until it ends."""

    def __init__(self, schemas: Schemas | None) -> None:
        self._schemas = schemas or {}
        self._tags = (GEMMA.thought, GEMMA.call, GEMMA.called) if schemas else (GEMMA.thought,)
        self._held = ""

    def feed(self, text: str, ending: Ending) -> Iterator[Piece]:
        self._held += text
        if ending is Ending.MORE and ">" not in text and len(self._held) > len(text) + len(GEMMA.call):
            return  # a call is being held, and this cannot end it
        while self._held:
            before = self._held.partition("<")[0]
            if (piece := Piece(before) if before else self._at_tag(ending)) is None:
                return
            self._held = self._held[len(piece.text) :]
            yield piece

    def _at_tag(self, ending: Ending) -> Piece | None:
        tag = next(filter(self._held.startswith, self._tags), None)
        if tag is None:
            return None if ending is Ending.MORE and not settled(self._held, self._tags) else Piece("<")
        return self._at_call(ending) if tag == GEMMA.call else Piece(tag, markup=True)

    def _at_call(self, ending: Ending) -> Piece | None:
        """A call ends at its closing tag, or if that is missing, at the next call or with the reply."""
        held, start = self._held, len(GEMMA.call)
        end = next((mark for mark in _CALL_MARK.finditer(held, start) if mark["text"] is None), None)
        end = None if end and end["open"] else end
        if end is None and ending is Ending.MORE:
            return None
        inside, whole = (held[start : end.start()], held[: end.end()]) if end else (held[start:], held)
        call, was_cut = _read_call(inside, self._schemas), end is None and ending is Ending.LIMIT
        return Piece(whole, markup=bool(call) or was_cut or not inside.strip(), call=call)


class Channels:
    """Takes the reasoning out of a reply. The model may open its channel again after some text or a call."""

    def __init__(self, opened: bool) -> None:
        self.state = "inside" if opened else "before"  # or "opened", until the channel's name has been read
        self._text, self._trimming = "", opened
        self._spoke = False

    def _take(self, tag: str, ending: Ending) -> tuple[str, bool]:
        """The text before the tag, or all that surely is, and whether the tag has come."""
        text = self._text.lstrip() if self._trimming else self._text
        taken, found, rest = text.partition(tag)
        if not found and ending is Ending.MORE:
            taken = settled(text, [tag])
            rest = text[len(taken) :]
        self._text, self._trimming = rest, self._trimming and not taken
        return taken, bool(found)

    def feed(self, text: str, ending: Ending) -> Iterator[tuple[str, Ending | None]]:
        """Each stretch of reasoning with what follows it, and each of the answer with None."""
        self._text += text
        while True:
            if self.state == "opened":
                if CHANNEL_NAME.startswith(self._text) and ending is Ending.MORE:
                    return
                self._text, self.state, self._trimming = self._text.removeprefix(CHANNEL_NAME), "inside", True
            if self.state == "inside":
                thought, closed = self._take(GEMMA.thought, ending)
                yield thought, Ending.TURN if closed else ending
                if not closed:
                    yield "", None
                    return
                self.state, self._trimming = "after", not self._spoke
            answer, opened = self._take(GEMMA.think, ending)
            self._spoke |= bool(answer)
            yield answer, None
            if not opened:
                return
            self.state = "opened"
