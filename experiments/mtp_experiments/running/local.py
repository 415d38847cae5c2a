"""Runs units on this machine, keeping as many models loaded as fit."""

import hashlib
import random
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mtp import MtpError
from mtp.model import resolve
from mtp_runtime.footprint import size_text
from mtp_runtime.read.opening import locate
from mtp_runtime.write.siblings import write_sibling

from ..planning.arms import LOADING, Arm
from ..planning.checkpoints import pinned
from ..planning.config_file import Plugins
from ..planning.prompt_sets import conversation
from ..planning.units import Entry, Unit, weight_of
from . import hardware
from .child_process import ChildHost
from .failures import failure
from .servers.host import Servers
from .trial import Host, Job

Row = dict[str, Any]
STOPPED = "the sweep was stopped"
_MOST_HOSTS = 16


def trial_seed(seed: int, index: int, turn: int, repeat: int) -> int:
    """A trial's seed. It is the same in every arm, so that sampled trials are paired."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index} {turn} {repeat}".encode()).digest()[:4], "little")


def identity_row(unit: Unit, entry: Entry, turn: int) -> Row:
    """Says which trial a row is, whatever became of it."""
    prompt = unit.prompt
    place: Row = {"prompt_index": unit.index, "turn": turn, "repeat": unit.repeat, "category": prompt.category}
    reference = prompt.references[turn] if turn < len(prompt.references) else None
    place |= {"record_id": prompt.id, "reference": reference, "fields": prompt.fields}
    return asdict(entry.arm) | entry.names | place | {"prompt": (prompt.text, *prompt.later_turns)[turn]}


@dataclass
class LocalRunner:
    """Runs units here, and keeps the models of the latest loaded."""

    scratch: Path  # for derived siblings and reference logits; it need not exist
    processes: Literal["none", "per model", "per arm"]
    plugins: Plugins
    say: Callable[[str], None] = lambda text: None
    servers: Servers | None = None

    def __post_init__(self) -> None:
        self.budget = hardware.memory_for_weights()
        self._hosts: dict[Any, tuple[Entry, Host | ChildHost]] = {}  # the least recently used first
        self._casts: dict[str, Path] = {}
        self._referred: Job | None = None

    def source(self, arm: Arm) -> str:
        if arm.cast and arm.model not in self._casts:
            original = locate(resolve(arm.model))
            self.scratch.mkdir(parents=True, exist_ok=True)
            needed = sum(file.stat().st_size for file in original.glob("*.safetensors"))
            if needed > (free := shutil.disk_usage(self.scratch).free):
                raise MtpError(
                    f"the FP16 sibling needs {size_text(needed)} in {self.scratch.parent}, which has "
                    f"{size_text(free)}; make room, or set `out` to a folder on a larger disk"
                )
            if arm.model != "demo":
                self.say("deriving the FP16 sibling for this run; `mtp convert --dtype float16` makes one to keep")
            write_sibling(original, cast := self.scratch / f"float16-{len(self._casts)}")
            self._casts[arm.model] = cast
        return str(self._casts[arm.model]) if arm.cast else arm.model

    def host(self, entry: Entry) -> Host | ChildHost:
        per_arm = self.processes == "per arm"
        key = entry.arm if per_arm else entry.arm.loading
        if key not in self._hosts:
            while self._hosts:
                resident = [other for other, _ in self._hosts.values()]
                room = max(self.budget, weight_of([entry]))
                if len(resident) < _MOST_HOSTS and weight_of([*resident, entry], per_arm) <= room:
                    break
                self._hosts.pop(next(iter(self._hosts)))[1].close()
            self._hosts[key] = (entry, Host(self.plugins) if self.processes == "none" else ChildHost())
        self._hosts[key] = self._hosts.pop(key)
        return self._hosts[key][1]

    def job(self, unit: Unit, entry: Entry, answers: list[str]) -> Job:
        arm, turn = pinned(entry.arm, unit.pins), len(answers)
        return Job(
            arm,
            self.source(arm),
            unit.prompt,
            conversation(unit.prompt, answers, arm.raw),
            unit.padding if arm.context_length else "",
            trial_seed(unit.seed, unit.index, turn, unit.repeat),
            record=entry.record,
            calibrate=0 if turn else entry.calibrate,
            leads=entry.leads,
            notes_tokens=entry.notes_tokens,
            records_routing=entry.records_routing,
            repeat=unit.repeat,
            trials_before=unit.turns_before + turn,
            keep_pieces=bool(arm.drafter) and not unit.repeat,
            companions=unit.companions[: max(arm.batch_size, arm.concurrency) - 1],
        )

    def _reference(self, job: Job, reference: Entry, pins: dict[str, str]) -> str:
        """A file of the reference's logits for that job's prompt and settings. Only the latest is kept."""
        arm = job.arm.changed(batch_size=1, **{key: getattr(pinned(reference.arm, pins), key) for key in LOADING})
        path = self.scratch / "reference.npy"
        wanted = Job(arm, self.source(arm), job.prompt, job.content, job.padding, job.seed)
        wanted = replace(wanted, reference=str(path), writes_reference=True)
        if wanted != self._referred:
            self._referred = None
            self.scratch.mkdir(parents=True, exist_ok=True)
            if (outcome := self.host(reference).measure(wanted))["status"] != "ok":
                raise MtpError(f"the reference for --quality failed: {outcome['reason']}")
            self._referred = wanted
        return str(path)

    def _measure(self, unit: Unit, entry: Entry, answers: list[str | None]) -> Row:
        if None in answers:
            return failure(MtpError("plain decoding gave no answer to an earlier turn"))
        try:
            job = self.job(unit, entry, [answer or "" for answer in answers])
            if entry.arm.server and self.servers:
                return self.servers.measure(job)
            bandwidth = hardware.bandwidth_gb_s(entry.arm.threads, unit.profiled)
            if entry.reference:
                job = replace(job, reference=self._reference(job, entry.reference, unit.pins))
            scored = {"quality_reference": entry.reference and entry.reference.names["family"]}
            return self.host(entry).measure(job) | {"bandwidth_gb_s": bandwidth} | scored
        except (MtpError, OSError, MemoryError) as error:
            return failure(error)

    def run(self, unit: Unit, emit: Callable[[Row], None]) -> None:
        """Runs a unit: each turn's arms together in a seeded order, so that drift in speed hits them alike.

        Later turns follow the baseline's answers in every arm, so that paired trials have the same prompt.
        """
        answers = dict(unit.done)
        for turn in unit.turns:
            order = random.Random(f"{unit.seed} {unit.index} {turn} {unit.repeat}")
            for entry in order.sample(unit.entries, len(unit.entries)):
                if (entry.name, turn) in unit.done:
                    continue
                row = identity_row(unit, entry, turn) | hardware.description()
                try:
                    row |= self._measure(unit, entry, [answers.get((row["baseline"], t)) for t in range(turn)])
                except (KeyboardInterrupt, SystemExit):
                    emit(row | {"status": "interrupted", "reason": STOPPED})
                    raise
                if row["status"] != "failed":
                    answers[entry.name, turn] = row["text"]
                emit(row)

    def close(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1][1].close()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._casts.clear()
        self._referred = None
