"""The two ends of the user turns that a target writes for itself.

Left alone, a chat model asks the same few short questions. Random words from its vocabulary spread it over topics, and
passages give it, and so the head, something to copy.
"""

import random
import re
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple


class Pattern(NamedTuple):
    """A kind of prompt. The target writes what lies between a start and an end."""

    share: float
    starts: tuple[str, ...]
    ends: tuple[str, ...] = ("",)
    lengths: tuple[int, int] = (4, 48)


def _joined(*parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(map("".join, product(*parts)))


_QUESTIONS = (
    *("Who was {name}", "Who", "When did {name}", "Where is {name}", "Which {word}", "Why do {word}", "What is {word}"),
    *("How many {word}", "How do I {word}", "What happened to {name}", "what does {word}", "is {name}", "Is {word}"),
)
_TASKS = (
    *("Write a story about {name} and {word}", "Write a poem about {word}", "Write a letter to {name} about {word}"),
    *("Write an article on {word}", "Describe the {word}", "Explain {word}", "Compare {word} and", "List some {word}"),
    *("Tell me about {name}", "Imagine you are {name}", "Suppose that {word}", "My friend {name}", "I need {word}"),
    *("Make a plan for {word}", "Give me advice on {word}", "Make a table of {word}", "Make a JSON object for {word}"),
    *("Write a function for {word}", "Write a program that {word}", "Fix this code:\n\ndef {word}"),
)
_SUMS = (
    *(
        "{name} has {number} {word}",
        "{name} buys {number}",
        "A shop sells {number} {word}",
        "There are {number} {word}",
    ),
    *("If {number} {word}", "Each week, {name} spends {number}", "Solve {number}", "Calculate the {word} of {number}"),
)
_FOREIGN = (
    "Der {name}",
    "Die {name}",
    "Les {name}",
    "Selon {name}",
    "El {name}",
    "Il {name}",
    "Het {name}",
    "{name} é",
)
_LEADS = ("", "Read this article.\n\n", "Here is a news report.\n\n", "Consider this passage from an encyclopedia.\n\n")
_PASSAGES = (
    *(
        "{name}",
        "{name} {name}",
        "The {word}",
        "The {name}",
        "A {word}",
        "In {name}",
        "After {name}",
        "Last year, {name}",
    ),
    *("{name} {name}, {number},", "Officials in {name}", "{number} {word}", "When the {word}", '"The {word}'),
)
_ABOUT_A_PASSAGE = (
    *("Summarize the text.", "What are the main points?", "Who is mentioned, and what did they do?", "Shorten this."),
    *("Rewrite this in simple words.", "What happened, according to the text?", "When and where was this?"),
    *("Correct any mistakes in this.", "What is this about?", "List the facts above.", ""),
)

PATTERNS = (
    Pattern(0.04, ("",), lengths=(4, 96)),
    Pattern(0.14, _QUESTIONS, lengths=(3, 24)),
    Pattern(0.27, _TASKS),
    Pattern(0.10, _SUMS, ("", "", " How many is that in all?", " Work it out step by step."), (16, 64)),
    Pattern(0.07, _joined(('What does this mean? "', "Put this into English.\n\n", ""), _FOREIGN), lengths=(16, 48)),
    Pattern(0.38, _joined(_LEADS, _PASSAGES), _joined(["\n\n"], _ABOUT_A_PASSAGE), (60, 256)),
)


class Blanks:
    """Fills in {word}, {name} and {number}. The first two come from the texts of a vocabulary's tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        words = sorted({text[1:] for text in tokens if re.fullmatch(" [A-Za-z][a-z]{2,}", text)})
        self._choices = {
            "word": [word for word in words if word.islower()] or ["things"],
            "name": [word for word in words if word.istitle()] or ["Someone"],
            "number": [*map(str, range(2, 100))],
        }

    def fill(self, text: str, chance: random.Random) -> str:
        return re.sub(r"\{(\w+)\}", lambda blank: chance.choice(self._choices[blank[1]]), text)
