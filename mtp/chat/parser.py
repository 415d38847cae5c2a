"""Splits a reply into reasoning, text and tool calls as it arrives. The result does not depend on how it is cut."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

from .calls import Call, Ending, Schemas
from .gemma import GEMMA, Channels, GemmaMarkup
from .markup import QWEN, THINK, THOUGHT, Markup, Tags, is_fenced, settled


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Part = Text | Call


def _closes(text: str, at: int, ending: Ending) -> bool | None:
    """Whether the closing tag there ends the reasoning, or is only mentioned. None if it could be either."""
    before, after = text[at - 1], text[at + len(THOUGHT) :][:2]
    doubt = False if ending is Ending.LIMIT else None  # reasoning that was cut short needs no closing tag
    if before == "\n":
        return doubt if is_fenced(text, at) else True
    if len(after) < 2 and ending is Ending.MORE:
        return None
    if (after[:1] == "`" and after != "``") or (before in "\"'" and after[:1] == before):
        return False
    if after in ("\n\n", "\n", "") or not (before.isspace() or after[0] in " ,.;:)\"'"):
        return True
    return None if before != " " and after[0] == " " else doubt


class _Reasoning:
    """Takes the reasoning off the front. A closing tag that may be a mention counts if no later one does."""

    def __init__(self, opened: bool) -> None:
        self.state = "opened" if opened else "before"
        self._text, self._shown, self._trimming = "", 0, opened

    def feed(self, text: str, ending: Ending) -> Iterator[tuple[str, Ending | None]]:
        """Reasoning with what follows it, and then the answer with None."""
        self._text += text
        while self.state != "after":
            if self.state != "inside" and not self._open(ending):
                return
            if self.state == "inside":
                end, closed = self._end(ending)
                thought, self._shown = self._text[self._shown : end], end
                if closed:
                    self._text, self.state, self._trimming = self._text[end + len(THOUGHT) :], "before", True
                yield thought, Ending.TURN if closed else ending
                if not closed:
                    return
        answer, self._text = self._text, ""
        yield answer, None

    def _open(self, ending: Ending) -> bool:
        """Reads the opening tag, which a model may write though the prompt has it. False until that is known."""
        start = self._text.lstrip()
        if start.startswith(THINK):
            self._text, self.state = start.removeprefix(THINK), "opened"
        elif THINK.startswith(start) and ending is Ending.MORE:
            return False
        elif self.state == "opened":
            self._text, self._shown, self.state = "\n" + start, 1, "inside"
        else:
            self._text, self.state = start if self._trimming else self._text, "after"
        return True

    def _end(self, ending: Ending) -> tuple[int, bool]:
        """How far the text is surely reasoning, and whether that ends there."""
        doubts = []
        for tag in re.compile(THOUGHT).finditer(self._text, self._shown):
            if closes := _closes(self._text, tag.start(), ending):
                return tag.start(), True
            doubts += [tag.start()] * (closes is None)
        if ending is Ending.MORE:
            return doubts[0] if doubts else len(settled(self._text, [THOUGHT])), False
        return (doubts[-1], True) if doubts else (len(self._text), False)


class _Thoughts:
    """The reasoning's text, and the calls in it. Those that it ends with are taken out of the text."""

    def __init__(self, new_markup: Callable[[], Markup | GemmaMarkup]) -> None:
        self.calls: list[Call] = []
        self.last_calls: list[Call] = []  # with no prose after them
        self._new_markup, self._markup, self._held = new_markup, new_markup(), ""

    def feed(self, text: str, ending: Ending) -> str:
        shown = ""
        for piece in self._markup.feed(text, ending):
            self._held += piece.text
            if piece.call:
                self.calls += [piece.call] * (piece.call not in self.calls)
                self.last_calls += [piece.call] * (piece.call not in self.last_calls)
            elif not (piece.markup or piece.text.isspace()):
                prose = self._held.rstrip()
                shown, self._held, self.last_calls = shown + prose, self._held[len(prose) :], []
        if ending is not Ending.MORE:
            shown += "" if self.last_calls else self._held.rstrip()
            self._markup, self._held = self._new_markup(), ""
        return shown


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
        shown = held if final else settled(held, self._stops)
        self._held = held[len(shown) :]
        return shown


class _Answer:
    """The answer's prose and calls. Of the white space around markup, one run stays if prose is on both sides."""

    def __init__(self, markup: Markup | GemmaMarkup, holds_space: bool) -> None:
        self._markup, self._holds_space = markup, holds_space  # else a stop string of spaces is seen at once
        self._space = ""
        self._begun = self._after_markup = self._spaced = False

    def feed(self, text: str, ending: Ending) -> Iterator[str | Call]:
        for piece in self._markup.feed(text, ending):
            if piece.markup:
                self._space *= self._begun
                self._after_markup, self._spaced = True, bool(self._space) or not self._begun
                yield piece.call or ""
            elif self._after_markup and piece.text.isspace():
                self._space += "" if self._spaced else piece.text
            else:
                prose = self._space + (piece.text.lstrip() if self._spaced else piece.text)
                shown = prose.rstrip() if self._holds_space else prose
                self._space, self._after_markup, self._spaced = prose[len(shown) :], False, False
                self._begun |= bool(shown)
                yield shown
        if ending is not Ending.MORE and not self._after_markup:
            yield self._space


class Dialect(NamedTuple):
    chat: bool = True  # else it is all plain text
    reasoning: bool = False  # the prompt has opened the reasoning
    schemas: Schemas | None = None
    stops: Sequence[str] = ()  # they apply to the answer's prose, not to reasoning or calls
    one_call: bool = False
    tags: Tags = QWEN


class Parser:
    def __init__(self, dialect: Dialect) -> None:
        self.ended = False  # by a stop string, or by the one call allowed
        schemas, is_gemmas = None if dialect.tags.call in dialect.stops else dialect.schemas, dialect.tags == GEMMA
        new_markup = partial(GemmaMarkup if is_gemmas else Markup, schemas)
        self._one_call = dialect.one_call or dialect.tags.called in dialect.stops
        self._reasoning = (Channels if is_gemmas else _Reasoning)(dialect.reasoning) if dialect.chat else None
        self._thoughts, self._stops = _Thoughts(new_markup), _Stops(dialect.stops)
        self._answer = _Answer(new_markup(), holds_space=bool(schemas) or not dialect.stops)
        self._spoke = self._called = False

    @property
    def is_reasoning(self) -> bool:
        return bool(self._reasoning and self._reasoning.state in ("opened", "inside"))

    def feed(self, text: str, final: bool = False, cut: bool = False) -> list[Part]:
        """The parts that this text completes. `cut` says that the final text ends at the token limit."""
        if self.ended:
            return []
        ending = (Ending.LIMIT if cut else Ending.TURN) if final else Ending.MORE
        parts: list[Part] = []
        if self._reasoning is None:
            parts += self._answered([text], final)
        else:
            sections = list(self._reasoning.feed(text, ending))
            for number, (section, following) in enumerate(sections, 1):
                if self.ended:
                    break
                if following:
                    parts.append(Text("reasoning", self._thoughts.feed(section, following)))
                elif number < len(sections):
                    parts += self._answered(self._answer.feed(section, Ending.MORE), False)
                else:
                    parts += self._answered(self._answer.feed(section, ending), final)
        if (final or self.ended) and not self._called:
            # Calls in the reasoning were drafts if the answer has its own, or if more reasoning led to an answer.
            meant = self._thoughts.last_calls if self._spoke or cut else self._thoughts.calls
            parts += meant[: 1 if self._one_call else None]
        return [part for part in parts if isinstance(part, Call) or part.text]

    def _answered(self, said: Iterable[str | Call], final: bool) -> Iterator[Part]:
        for item in said:
            is_call = isinstance(item, Call)
            self._spoke |= isinstance(item, str) and bool(item.strip())
            yield Text("content", self._stops.feed(item if isinstance(item, str) else "", final=is_call))
            if isinstance(item, Call):
                self._called = True
                yield item
            if self._stops.hit or (is_call and self._one_call):
                self.ended = True
                return
        yield Text("content", self._stops.feed("", final))
