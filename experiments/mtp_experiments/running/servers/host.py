"""Runs trials on outside servers, and starts those that a function of the user's can."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from mtp import MtpError
from mtp.prompt_files import Content, PromptRecord

from ...planning.arms import Arm
from ...planning.config import Server, SweepConfig
from ...planning.server_addresses import checked_url, key_variable
from .. import hardware
from ..failures import failure
from ..trial import WARM_UP_TOKENS, Job
from .answers import Answer, counted, remarks, wrong_depth
from .client import Client, Json, ServerError, Stalled, Stream
from .dialects import DIALECTS, Dialect, Reported, count, dialect_of, part, read_counters, refined

# From a server's name and a block size, to a context in which it runs. That gives its URL, or None for the config's.
Launcher = Callable[[str, int], AbstractContextManager[str | None]]
_MOST_STALLS = 2  # in a row; each costs the whole timeout
_WARM_UP = PromptRecord("", "", "Count from one to twenty.")  # no trial's prompt, which a cache could keep


def _key(name: str) -> str | None:
    key = os.environ.get(key_variable(name), "").strip()
    if not (key.isascii() and key.isprintable()):
        raise MtpError(f"{key_variable(name)} holds characters that no key has; set it again")
    return key or None


@dataclass
class _Endpoint:
    """One running server."""

    server: Server
    client: Client
    is_declared: bool  # the user has said what depth it was started with
    dialect: Dialect | None = None
    model: str = ""
    stalls: int = 0
    warm: set[Arm] = field(default_factory=set)

    def greet(self) -> Dialect:
        if self.dialect is None:
            cards = self.client.get_json("/v1/models").get("data")
            card = part(cards[0]) if isinstance(cards, list) and cards else {}
            self.model = self.server.model or str(card.get("id", "default"))[:300].encode(errors="replace").decode()
            self.dialect = DIALECTS[self.server.dialect] if self.server.dialect else dialect_of(self.client, card)
        return self.dialect

    def ask(self, arm: Arm, prompt: PromptRecord, content: Content, seed: int) -> Stream:
        dialect, variables = self.greet(), dict(prompt.variables)
        body = {"model": self.model, "stream": True, "max_tokens": arm.max_tokens, "seed": seed % 2**31}
        body |= dialect.fields(arm) | self.server.extra
        if prompt.is_ids or (isinstance(content, str) and (arm.raw or prompt.raw)):
            return self.client.stream("/v1/completions", body | {"prompt": content}, dialect.headers)
        body["messages"] = [{"role": "user", "content": content}] if isinstance(content, str) else content
        body |= {"tools": variables.pop("tools")} if "tools" in variables else {}
        variables |= {} if arm.thinking is None else {"enable_thinking": arm.thinking}
        body |= {"chat_template_kwargs": variables} if variables else {}
        return self.client.stream("/v1/chat/completions", body, dialect.headers)

    def ask_together(self, job: Job) -> list[Answer]:
        """Sends the job's prompt and its companions at once. The threads never keep the process from ending."""
        asked = [(job.prompt, job.content), *((prompt, prompt.content) for prompt in job.companions)]
        outcomes: queue.SimpleQueue[tuple[int, Stream | Exception]] = queue.SimpleQueue()

        def ask(at: int) -> None:
            try:
                outcomes.put((at, self.ask(job.arm, *asked[at], job.seed + at)))
            except Exception as error:
                outcomes.put((at, error))

        for at in range(len(asked)):
            threading.Thread(target=ask, args=(at,), daemon=True).start()
        answers = []
        for _, outcome in sorted(outcomes.get() for _ in asked):
            if isinstance(outcome, Exception):
                raise outcome
            answers.append(Answer(outcome))
        return answers

    def _counters(self, arm: Arm) -> dict[tuple[str, int], float]:
        """They are of the whole server, so they tell of one request only if it is alone."""
        prefix = self.greet().counters
        return read_counters(self.client.get("/metrics") or "", prefix) if prefix and arm.concurrency == 1 else {}

    def _warm_up(self, job: Job) -> None:
        arm, dialect = job.arm.changed(max_tokens=min(WARM_UP_TOKENS, job.arm.max_tokens)), self.greet()
        others = [_WARM_UP] * len(job.companions)
        answer = self.ask_together(replace(job, arm=arm, prompt=_WARM_UP, content=_WARM_UP.content, companions=others))
        self.dialect = dialect if self.server.dialect else refined(dialect, answer[0].ending)
        self.warm.add(job.arm)

    def _check_depth(self, arm: Arm, reported: Reported, tokens: int) -> list[str]:
        takes_depth, name = self.greet().takes_depth, self.server.name
        if not (wrong := wrong_depth(arm, reported, tokens)):
            return []
        if wrong[1] or not (self.is_declared or takes_depth):
            fix = f"start one for each block size, and give each as {name}@BLOCK=URL or in `urls`"
            fix = "check how it was started" if self.is_declared else fix
            raise ServerError(f"the server ignored block size {arm.block_size}: {wrong[0]}; {fix}")
        return [f"{wrong[0]}: its drafter stops early, or it has another depth"]

    def measure(self, job: Job) -> Json:
        arm = job.arm
        if arm.policy == "auto" and self.greet().name != "mtp":
            raise ServerError("only our server takes the block size auto; give this one a number")
        if arm not in self.warm:
            self._warm_up(job)
        before = self._counters(arm)
        with hardware.other_work() as watched:
            own, *others = answers = self.ask_together(job)
        reported = self.greet().read(own.ending, own.tokens)
        _add_counters(reported, before, self._counters(arm))
        usage = part(own.ending, "usage")
        cached = reported.cached or count(part(usage, "prompt_tokens_details").get("cached_tokens")) or reported.cached
        decode_s = max(each.last for each in answers) - min(each.first for each in answers)
        beside = sum(each.tokens - 1 for each in others)
        return {
            "status": "ok",
            **watched,
            **counted(reported, own.tokens),
            **({} if others else own.progress(reported.drafted is not None)),
            **own.own_rounds(),
            "other_cores": None,  # the server is among them
            "text": own.text,
            "seed": job.seed % 2**31 if arm.temperature else None,
            "stop_reason": "length" if own.finish_reason == "length" else "stop",
            "prompt_tokens": count(usage.get("prompt_tokens")),
            "completion_tokens": own.tokens,
            "cached_tokens": cached,
            "companion_tokens": beside,
            "prefill_s": own.ttft_s,
            "decode_s": decode_s,
            "decode_tok_s": (own.tokens - 1 + beside) / decode_s if own.tpot_s else None,
            "server_tok_s": (own.tokens - 1) / reported.decode_s if reported.decode_s and own.tokens > 1 else None,
            "server_prefill_s": reported.prefill_s,
            "load_ttft_s": [each.ttft_s for each in answers],
            "load_tpot_s": [each.tpot_s for each in answers if each.tpot_s],
            "load_tokens": sum(each.tokens for each in answers),
            "load_s": max(each.last for each in answers) - min(each.stream.sent for each in answers),
            "server_dialect": self.greet().name,
            "server_model": self.model,
            "server_version": ascii(own.ending.get("system_fingerprint", "")).strip("'")[:80] or None,
            "remarks": self._check_depth(arm, reported, own.tokens) + remarks(arm, own, reported, cached),
        }


def _add_counters(reported: Reported, before: dict[Any, float], after: dict[Any, float]) -> None:
    """Fills in what the reply left out, unless the counters show that another request ran meanwhile."""
    added = {key: round(value - before.get(key, 0)) for key, value in after.items()}
    totals = (added.get(("draft_tokens", 0)), added.get(("accepted_tokens", 0)))
    is_alone = reported.drafted is None or totals == (reported.drafted, reported.accepted)
    if not before or None in totals or not is_alone or not all(0 <= value < 2**31 for value in added.values()):
        return
    positions = sorted(key for key in added if key[0] == "accepted_tokens_per_pos")
    reported.drafted, reported.accepted = totals
    reported.drafting_rounds = reported.drafting_rounds or added.get(("drafts", 0))
    reported.accepted_at = reported.accepted_at or [added[key] for key in positions] or None


class Servers:
    """A sweep's servers. One that fails costs its own trials, and no others."""

    def __init__(self, config: SweepConfig, launch: Launcher | None = None) -> None:
        self._servers, self._timeout, self._launch = {s.name: s for s in config.servers or ()}, config.timeout, launch
        self._keys = {name: _key(name) for name in self._servers}
        self._endpoints: dict[tuple[str, int], _Endpoint | Json] = {}  # or why it could not be started
        if launch and not self._servers:
            raise MtpError("start_server has nothing to start; name the servers in `servers`")
        for server in self._servers.values():
            if not (server.url or server.urls or launch):
                raise MtpError(f"the server {server.name} has no address; give its url, or give run_sweep start_server")

    def process(self, arm: Arm) -> tuple[str, int]:
        """The same for arms that one process serves."""
        return arm.server, 0 if self._servers[arm.server].url else arm.block_size

    def _start(self, stack: contextlib.ExitStack, server: Server, block_size: int) -> _Endpoint:
        url = stack.enter_context(self._launch(server.name, block_size)) if self._launch else None
        if not (url := url or server.url or (server.urls or {}).get(block_size)):
            raise MtpError("start_server gave no address; yield the server's URL")
        return _Endpoint(server, Client(checked_url(url), self._timeout, self._keys[server.name]), not server.url)

    @contextlib.contextmanager
    def running(self, arms: Iterable[Arm]) -> Iterator[None]:
        """Has those arms' servers up. One that takes its depth by request is started for the largest."""
        served = sorted((arm for arm in arms if arm.server), key=lambda arm: arm.block_size)
        with contextlib.ExitStack() as stack:
            for key, arm in {self.process(arm): arm for arm in served}.items():
                try:
                    self._endpoints[key] = self._start(stack, self._servers[arm.server], arm.block_size)
                except Exception as error:
                    self._endpoints[key] = (row := failure(error)) | {"reason": f"it did not start: {row['reason']}"}
            yield

    def measure(self, job: Job) -> Json:
        endpoint, about = self._endpoints[self.process(job.arm)], {"server_note": self._servers[job.arm.server].note}
        if isinstance(endpoint, dict):
            return endpoint | about
        try:
            if endpoint.stalls >= _MOST_STALLS:
                raise ServerError(f"not tried, as the server had stalled {_MOST_STALLS} times in a row; restart it")
            row, endpoint.stalls = endpoint.measure(job), 0
        except ServerError as error:
            endpoint.stalls += isinstance(error, Stalled)
            endpoint.warm.discard(job.arm)  # it may have been started again
            advice = f"; set {key_variable(job.arm.server)}" if " answered 401" in str(error) else ""
            return {"status": "failed", "reason": f"{error}{advice}".encode(errors="replace").decode()} | about
        return row | about | {"warnings": [f"{job.arm.server}: {text}" for text in row["remarks"]]}
