"""How each engine is asked for a measurement. Every one runs in a process of its own."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from .processes import run_program

OURS = "mtp-bench"

# {"decode": {drafts: {"tok_s", "drafted", "accepted", ...}}, "prefill_tok_s", ...}, with drafts as text.
Measurement = dict[str, Any]


@dataclass(frozen=True)
class Task:
    model: str
    head: str | None
    backend: str
    threads: int
    max_tokens: int
    prefill_tokens: int  # 0 skips it
    drafts: Sequence[int] = ()  # the draft counts to time; 0 is plain decoding
    prompt: str = ""
    prompt_ids: Sequence[int] = ()
    device: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the settings that are off their defaults


class Engine(Protocol):
    name: str
    drafts: bool

    def tune(self, task: Task) -> None:
        """Finds its best flags, in passes that are not reported."""

    def measure(self, task: Task) -> Measurement: ...


@dataclass
class PythonEngine:
    name: str
    drafts: bool

    def tune(self, task: Task) -> None:
        """It has no flags to choose among."""

    def measure(self, task: Task) -> Measurement:
        request = json.dumps({"engine": self.name, "started": time.time(), **asdict(task)})
        line = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        return dict(json.loads(run_program(line, request, huge_pages=self.name != OURS).stdout.splitlines()[-1]))
