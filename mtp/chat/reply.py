"""Follows a generation, token by token, as a chat's reply."""

from collections.abc import Iterator

from mtp_runtime.tokenizer import Detokenizer, Tokenizer

from ..engine.generation import Generation
from .calls import Call
from .gemma import tags_of
from .parser import Dialect, Parser, Part


class Reply:
    def __init__(self, generation: Generation, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self.generation = generation
        self.tokens = self.reasoning_tokens = 0  # a stop string can end the reply inside a round's tokens
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"
        self._text, self._parser, self._called = (
            Detokenizer(tokenizer),
            Parser(dialect._replace(tags=tags_of(tokenizer))),
            False,
        )

    def read(self) -> Iterator[tuple[int, list[Part]]]:
        """Each token that is new since the last call, by its index in the answer, with the parts that it completes."""
        generation, parser = self.generation, self._parser
        while self.finish_reason is None and self.tokens < len(generation.token_ids):
            token, was_reasoning = generation.token_ids[self.tokens], parser.is_reasoning
            self.tokens += 1
            stopped, last = token in generation.request.stops, self.tokens == generation.request.limit
            text = "" if stopped else self._text.add(token)
            final = stopped or last
            parts = parser.feed(text + self._text.rest() if final else text, final, cut=last and not stopped)
            self.reasoning_tokens += was_reasoning or parser.is_reasoning
            self._called |= any(isinstance(part, Call) for part in parts)
            if stopped or parser.ended:
                self.finish_reason = "tool_calls" if self._called else "stop"
            elif last:
                self.finish_reason = "length"
            yield self.tokens - 1, parts
