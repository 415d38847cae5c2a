"""From a stream of events to a trial's figures, in our definitions."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from ...planning.arms import Arm
from .client import Json, ServerError, Stream
from .dialects import Reported, count, counts, number, part

_ENOUGH_ROUNDS = 4  # to tell a shallower depth from the drafts that the token limit cut


def _choice(event: Json) -> Json:
    return part(choices[0]) if isinstance(choices := event.get("choices"), list) and choices else {}


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


@dataclass
class Answer:
    """One streamed answer, timed on the client. Its clock starts at the first chunk that has any text."""

    stream: Stream

    def __post_init__(self) -> None:
        self.ending: Json = {}  # the last value of each key
        self.finish_reason = ""
        self._content = self._reasoning = ""
        self._calls: dict[str, list[str]] = {}  # the name and the arguments, by index
        self._chunks: list[tuple[float, Json]] = []  # those with text
        self.last = 0.0
        for when, event in self.stream.events:
            self.ending |= {key: value for key, value in event.items() if value is not None}
            if self._read(choice := _choice(event)):
                self._chunks.append((when, event))
                self.last = when
            if not self.finish_reason and (reason := _string(choice.get("finish_reason"))):
                self.finish_reason = reason
                self.last = self.last if self.last and reason == "length" else when  # a stop token has no text
        if not self.finish_reason:
            raise ServerError("the server's answer broke off before its end; check the server's log")
        self.first = self._chunks[0][0] if self._chunks else self.last
        if not (tokens := count(part(self.ending, "usage").get("completion_tokens"))):
            raise ServerError("the server did not count its answer's tokens; it must honour include_usage")
        self.tokens = tokens

    def _read(self, choice: Json) -> bool:
        delta = part(choice, "delta")
        content = _string(choice.get("text")) + _string(delta.get("content"))
        reasoning = _string(delta.get("reasoning_content")) or _string(delta.get("reasoning"))
        self._content, self._reasoning = self._content + content, self._reasoning + reasoning
        calls = delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else []
        for call in calls:
            parts = self._calls.setdefault(str(part(call).get("index")), ["", ""])
            for at, key in enumerate(("name", "arguments")):
                parts[at] += _string(part(call, "function").get(key))
        return bool(content or reasoning or calls)

    @property
    def text(self) -> str:
        """With its reasoning and its calls, in the tags that a model writes."""
        calls = (
            f'{{"name": {json.dumps(name)}, "arguments": {given or "{}"}}}' for name, given in self._calls.values()
        )
        thought = f"<think>\n{self._reasoning}\n</think>\n\n" if self._reasoning else ""
        text = thought + self._content + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        return text.encode(errors="replace").decode()

    @property
    def ttft_s(self) -> float:
        return self.first - self.stream.sent

    @property
    def tpot_s(self) -> float | None:
        return (self.last - self.first) / (self.tokens - 1) if self.tokens > 1 and self.last > self.first else None

    def progress(self, counts_drafts: bool) -> Json:
        """The tokens, seconds and rounds after the first token, at each chunk, where the stream tells them."""
        timings = [part(event, "timings") for _, event in self._chunks]
        usages = (part(event, "usage") for _, event in self._chunks)
        told = [count(t.get("predicted_n", u.get("completion_tokens"))) for t, u in zip(timings, usages, strict=True)]
        if None in told and len(told) < self.tokens - (self.finish_reason != "length"):
            return {}  # a chunk is not a token
        tokens = list(range(len(told))) if None in told else [max(0, (each or 0) - 1) for each in told]
        found: Json = {"progress_tokens": tokens, "progress_s": [when - self.first for when, _ in self._chunks]}
        if counts_drafts and all(timings):  # a round's accepted drafts are counted before they are sent
            rounds = (n - (count(t.get("draft_n_accepted")) or 0) for n, t in zip(tokens, timings, strict=True))
            found["progress_rounds"] = list(itertools.accumulate(rounds, max))
        return found

    def own_rounds(self) -> Json:
        """The columns that only our server gives."""
        own = part(self.ending, "mtp")
        found: Json = {key: counts(own.get(key)) for key in ("token_ids", "round_drafted", "round_accepted")}
        found |= {"round_judged": counts(own.get("round_judged"))}
        seconds = [number(each) or 0.0 for each in own["round_s"]] if isinstance(own.get("round_s"), list) else []
        if sum(seconds):  # stretched to the client's clock, on which the other servers are timed
            found["round_s"] = [each * (self.last - self.first) / sum(seconds) for each in seconds]
        if len({len(value) for key, value in found.items() if key != "token_ids" and value is not None}) > 1:
            raise ServerError("the server's lists of rounds differ in length")
        found |= {key: True for key in ("lossy", "synthetic") if own.get(key) is True}
        return {key: value for key, value in found.items() if value is not None}


def counted(reported: Reported, tokens: int) -> Json:
    """The counts. Every round gives one token beside its accepted drafts, which tells those that had no draft."""
    if reported.drafted is None or reported.accepted is None:
        return dict.fromkeys(("rounds", "drafted", "accepted"))
    if reported.accepted > reported.drafted:
        raise ServerError(f"the server accepted {reported.accepted} of {reported.drafted} drafts, which cannot be")
    return {
        "rounds": max(tokens - 1 - reported.accepted, reported.drafting_rounds or 0, tokens > 1),
        "drafted": reported.drafted,
        "accepted": reported.accepted,
        "drafting_rounds": reported.drafting_rounds if reported.drafted else 0,
        "accepted_at": reported.accepted_at if reported.drafted else [],
    }


def wrong_depth(arm: Arm, reported: Reported, tokens: int) -> tuple[str, bool] | None:
    """How the drafts contradict the arm's block size, and whether they must: a drafter may also stop early."""
    wanted, drafted = arm.block_size - 1, reported.drafted
    if reported.block_size is not None:
        return None if reported.block_size == arm.block_size else (f"it ran at block size {reported.block_size}", True)
    if drafted is None or not (drafted or wanted):
        return None
    rounds = reported.drafting_rounds or max(1, tokens - 1 - (reported.accepted or 0))
    if drafted > wanted * (rounds + (reported.drafting_rounds is None)) or any((reported.accepted_at or [])[wanted:]):
        return f"it drafted more than {wanted} a round" if wanted else "it made drafts", True
    if rounds >= _ENOUGH_ROUNDS + wanted and drafted <= (wanted - 1) * rounds:
        return (f"it drafted fewer than {wanted} a round" if drafted else "it made no drafts"), False
    return None


def remarks(arm: Arm, answer: Answer, reported: Reported, cached: int | None) -> list[str]:
    """What a reader of its figures should know."""
    is_short = answer.tokens < arm.max_tokens and (arm.ignore_eos or answer.finish_reason == "length")
    cause = "the server did not honour ignore_eos" if answer.finish_reason != "length" else "its context may be full"
    found = {
        "the prompt was partly cached, so the time to the first token is left out": cached,
        f"the answer is shorter than was asked; {cause}": is_short,
        "the answer is longer than max_tokens": answer.tokens > arm.max_tokens,
        "the server reported no drafts, so its depth is unchecked": reported.drafted is None and arm.drafter,
        "the answer came all at once, so the client could not time it": answer.tokens > 1 and not answer.tpot_s,
    }
    return [text for text, applies in found.items() if applies]
