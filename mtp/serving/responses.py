"""Updates as OpenAI's chunks, or gathered into one response."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mtp_runtime.tokenizer import Tokenizer

from ..chat.calls import Call
from ..chat.parser import Part, Text
from .scheduler import Update, Usage

Json = dict[str, Any]


def _joined(parts: Sequence[Part], kind: str) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.kind == kind)


class Writer:
    """Writes the response of /v1/completions."""

    _prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, choices: int, per_prompt: int, logprobs: bool) -> None:
        self.name = f"{self._prefix}-{secrets.token_hex(12)}"
        self._head = {"id": self.name, "created": int(time.time()), "model": model}
        self._tokenizer, self._choices, self._per_prompt, self._logprobs = tokenizer, choices, per_prompt, logprobs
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

    def _scores(self, update: Update) -> Json:
        offsets, tokens = [], [self._token(each.token) for each in update.logprobs]
        for token in tokens:
            offsets.append(self._written[update.choice])
            self._written[update.choice] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [each.logprob for each in update.logprobs],
            "top_logprobs": [{self._token(token): logprob for token, logprob in each.top} for each in update.logprobs],
            "text_offset": offsets,
        }

    def _body(self, update: Update, streamed: bool) -> Json:
        return {"text": _joined(update.parts, "content")}

    def _choice(self, update: Update, streamed: bool) -> Json:
        ending = {"logprobs": self._scores(update) if self._logprobs else None, "finish_reason": update.finish_reason}
        return {"index": update.choice, **self._body(update, streamed), **ending}

    def note(self, update: Update) -> None:
        if update.usage:
            self._usages[update.choice] = update.usage

    def opening(self) -> list[Json]:
        return []

    def chunk(self, update: Update) -> Json:
        return self._head | {"object": self._chunk_kind, "choices": [self._choice(update, streamed=True)]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self._chunk_kind, "choices": [], "usage": self._usage()}

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = []
        for choice in range(self._choices):
            own = [update for update in updates if update.choice == choice]
            parts, logprobs = [p for u in own for p in u.parts], [each for u in own for each in u.logprobs]
            choices.append(self._choice(own[-1]._replace(parts=parts, logprobs=logprobs), streamed=False))
        return self._head | {"object": self._whole_kind, "choices": choices, "usage": self._usage()}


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
        said = {key: value for key, value in (texts | {"tool_calls": calls}).items() if value}
        return (
            {"delta": said} if streamed else {"message": {"role": "assistant", "content": None if calls else ""} | said}
        )

    def opening(self) -> list[Json]:
        delta = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._head | {"object": self._chunk_kind, "choices": [{"index": n} | delta]} for n in range(self._choices)
        ]
