"""Updates as OpenAI's chunks, or gathered into one response."""

import codecs
import json
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import nlargest
from typing import Any

from mtp_runtime.tokenizer import Tokenizer

from ..chat.calls import Call
from ..chat.parser import Part, Text
from ..engine.acceptors import Logprobs
from .scheduler import Update, Usage
from .schemas import ChatBody, CompletionBody

Json = dict[str, Any]
_UTF8 = codecs.getincrementaldecoder("utf-8")


def _joined(parts: Sequence[Part], kind: str) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.kind == kind)


def _mean_logprob(updates: Sequence[Update]) -> float:
    scores = [each.logprob for update in updates if not update.is_echo for each in update.logprobs]
    return sum(scores) / len(scores) if scores else -math.inf


class Writer:
    """Writes the response of /v1/completions."""

    _prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, body: ChatBody | CompletionBody, choices: int) -> None:
        self.name = f"{self._prefix}-{secrets.token_hex(12)}"
        self._head = {"id": self.name, "created": int(time.time()), "model": model}
        self._tokenizer, self._choices, self._per_prompt, self._shown = tokenizer, choices, body.per_prompt, body.n
        self._logprobs = body.logprobs is not None and body.logprobs is not False
        self._as_function = isinstance(body, ChatBody) and bool(body.functions)  # the older form of a call
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](lambda: _UTF8("replace"))
        self._rounds: Json = {}  # for the end of the response
        self._usages: dict[int, Usage] = {}
        self._written: Counter[int] = Counter()  # by choice: characters, or in a chat, calls

    @property
    def is_complete(self) -> bool:
        return len(self._usages) == self._choices

    def _usage(self) -> Json:
        """The totals. A prompt counts once, however many choices it has."""
        counted = [u._replace(prompt=0, cached=0) if n % self._per_prompt else u for n, u in self._usages.items()]
        total = Usage(*map(sum, zip(*counted, strict=True)))
        return {
            "prompt_tokens": total.prompt,
            "completion_tokens": total.completion,
            "total_tokens": total.prompt + total.completion,
            "prompt_tokens_details": {"cached_tokens": total.cached},
            "completion_tokens_details": {
                "reasoning_tokens": total.reasoning,
                "accepted_prediction_tokens": total.accepted,
                "rejected_prediction_tokens": total.rejected,
            },
        }

    def _token(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _rivals(self, scored: Logprobs) -> dict[str, float]:
        """The best tokens by their text. Of two with the same text, the likelier stays."""
        rivals: dict[str, float] = {}
        for token, logprob in scored.top:
            rivals.setdefault(self._token(token), logprob)
        return rivals

    def _scores(self, update: Update) -> Json:
        offsets, decoder = [], self._decoders[update.choice]
        for each in update.logprobs:
            offsets.append(self._written[update.choice])
            self._written[update.choice] += len(decoder.decode(self._tokenizer.token_bytes(each.token)))
        return {
            "tokens": [self._token(each.token) for each in update.logprobs],
            "token_logprobs": [None if math.isnan(each.logprob) else each.logprob for each in update.logprobs],
            "top_logprobs": [None if math.isnan(each.logprob) else self._rivals(each) for each in update.logprobs],
            "text_offset": offsets,
        }

    def _body(self, update: Update, streamed: bool) -> Json:
        return {"text": _joined(update.parts, "content")}

    def _choice(self, update: Update, streamed: bool) -> Json:
        reason = "function_call" if self._as_function and update.finish_reason == "tool_calls" else update.finish_reason
        ending = {"logprobs": self._scores(update) if self._logprobs else None, "finish_reason": reason}
        return {"index": update.choice, **self._body(update, streamed), **ending}

    def note(self, update: Update) -> None:
        if update.usage:
            self._usages[update.choice] = update.usage
        if update.rounds:
            self._rounds = {"mtp": update.rounds}

    def opening(self) -> list[Json]:
        return []

    def chunk(self, update: Update) -> Json:
        choices = [self._choice(update, streamed=True)]
        return self._head | {"object": self._chunk_kind, "choices": choices} | (self._rounds if update.rounds else {})

    def usage_chunk(self) -> Json:
        return self._head | {"object": self._chunk_kind, "choices": [], "usage": self._usage()}

    def _kept(self, updates: Sequence[Update]) -> Iterator[list[Update]]:
        """The updates of each choice to show: all, or with `best_of`, each prompt's likeliest for their length."""
        by_choice: list[list[Update]] = [[] for _ in range(self._choices)]
        for update in updates:
            by_choice[update.choice].append(update)
        for start in range(0, self._choices, self._per_prompt):
            rivals = by_choice[start : start + self._per_prompt]
            yield from rivals if self._shown == len(rivals) else nlargest(self._shown, rivals, _mean_logprob)

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = []
        for index, own in enumerate(self._kept(updates)):
            parts, logprobs = [p for u in own for p in u.parts], [each for u in own for each in u.logprobs]
            choices.append(self._choice(Update(index, parts, logprobs, own[-1].finish_reason, None), streamed=False))
        return self._head | {"object": self._whole_kind, "choices": choices, "usage": self._usage()} | self._rounds


class ChatWriter(Writer):
    _prefix, _whole_kind, _chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _scored(self, token: int, logprob: float) -> Json:
        return {"token": self._token(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}

    def _scores(self, update: Update) -> Json:
        listed = [
            self._scored(each.token, each.logprob) | {"top_logprobs": [self._scored(*pair) for pair in each.top]}
            for each in update.logprobs
        ]
        return {"content": listed}

    def _body(self, update: Update, streamed: bool) -> Json:
        calls: list[Json] = []
        for call in (part for part in update.parts if isinstance(part, Call)):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
            calls[-1] |= {"index": self._written[update.choice]} if streamed else {}
            self._written[update.choice] += 1
        texts = {"reasoning_content": _joined(update.parts, "reasoning"), "content": _joined(update.parts, "content")}
        called: Json = {"function_call": calls[0]["function"]} if calls and self._as_function else {"tool_calls": calls}
        said = {key: value for key, value in (texts | called).items() if value}
        return (
            {"delta": said} if streamed else {"message": {"role": "assistant", "content": None if calls else ""} | said}
        )

    def opening(self) -> list[Json]:
        delta = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._head | {"object": self._chunk_kind, "choices": [{"index": n} | delta]} for n in range(self._choices)
        ]
