"""Runs every arm on every prompt, or whatever of that an earlier attempt left."""

import contextlib
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from mtp import MtpError, MtpWarning

from ..analysis.scores import Scorer
from ..planning.config_file import SCORE
from ..planning.plan import Plan
from ..planning.units import Entry, Unit
from ..storage import results
from ..storage.columns import KEY
from .cluster import Cluster
from .local import STOPPED, LocalRunner, Row
from .servers.host import Launcher, Servers

Runner = Callable[[Iterable[Unit], Callable[[Row], None]], None]


@dataclass
class Sweep:
    plan: Plan
    say: Callable[[str], None] = lambda text: None
    progress: Callable[[int, int], None] = lambda done, total: None
    start_server: Launcher | None = None
    one_server_at_a_time: bool = False

    def __post_init__(self) -> None:
        self.out: Path | None = None  # known once it runs
        self.config = self.plan.config
        self._said: set[str] = set()
        self._first_failure = ""
        self._servers = Servers(self.config, self.start_server)
        self._scorer = Scorer(self.config.score, self.plan.plugins.get(SCORE)) if self.config.score else None
        if self._scorer:
            self._scorer.check(prompt for some in self.plan.prompts.values() for prompt in some.values())

    @contextlib.contextmanager
    def _runner(self, scratch: Path) -> Iterator[tuple[Runner, float]]:
        """What runs units, and the memory that it has for weights."""
        config = self.config
        if config.scheduler:
            with contextlib.closing(Cluster(config.scheduler, config.fresh_process, self.say)) as cluster:
                yield cluster.run, cluster.memory_for_weights()
            return
        shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
        processes: Any = "per arm" if config.fresh_process else "none"
        local = LocalRunner(scratch, processes, self.plan.plugins, self.say, self._servers)

        def run(units: Iterable[Unit], emit: Callable[[Row], None]) -> None:
            for unit in units:
                local.run(unit, emit)

        with contextlib.closing(local):
            yield run, local.budget

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(text, MtpWarning, stacklevel=2)

    def _turns(self, memory: float) -> list[list[Entry]]:
        """The groups of arms that run one after another. Within one, they are interleaved."""
        turns, served = self.plan.turns_in_memory(memory), [entry for entry in self.plan.entries if entry.arm.server]
        if len(turns) > 1:
            self.say("the models do not fit in memory together, so they run one after another")
        if not self.one_server_at_a_time:
            return [turns[0] + served, *turns[1:]]
        processes = dict.fromkeys(self._servers.process(entry.arm) for entry in served)
        return turns + [[entry for entry in served if self._servers.process(entry.arm) == key] for key in processes]

    def _run_missing(self, folder: results.Folder) -> None:
        done: dict[Any, str] = {}
        if folder.has_trials:
            before = results.load_trials(folder.path, without=("round_drafts", "prompt_ids", "fields", "routing"))
            before = before[before.status == "ok"]
            done = dict(zip(before[KEY].itertuples(index=False, name=None), before.text, strict=True))
            self.say(f"{folder.path} already has {len(done)} of {self.plan.trials} trials")
        count, total = len(done), self.plan.trials
        if count == total:
            return
        self.plan.check_siblings(self.say)
        folder.begin(self.plan.resolved, self.plan.prompt_files)
        sitting = ""

        def emit(row: Row) -> None:
            nonlocal count
            if row["status"] == "ok":
                row |= self._scorer(row) if self._scorer else {}
                done[tuple(row[key] for key in KEY)] = row["text"]
            folder.append(row | {"sitting": sitting})
            for text in row.get("warnings", ()):
                self._warn_once(text)
            if row["status"] == "failed":
                reason = row["reason"] + (f" (raised at {row['raised_at']})" if row.get("raised_at") else "")
                self._first_failure = self._first_failure or reason
                self._warn_once(f"{row['arm']} failed: {reason}")
            if row.get("reason") != STOPPED:
                self.progress(count := count + 1, total)

        with self._runner(folder.path / results.SCRATCH) as (run, memory):
            for resident in self._turns(memory):
                waiting = {entry.arm for unit in self.plan.units(resident, done) for entry, _ in unit.missing}
                if not sitting or self.one_server_at_a_time:
                    sitting = datetime.now(UTC).isoformat(timespec="milliseconds")
                with self._servers.running(entry.arm for entry in resident if entry.arm in waiting):
                    run(self.plan.units(resident, done), emit)

    def run(self, finish: Callable[[Path, pd.DataFrame], None]) -> pd.DataFrame:
        """Runs it, and lets `finish` add files to its folder. A trial that fails is kept with its reason."""
        with results.claimed_folder(self.config.out, self.plan.identity) as folder:
            self.out = folder.path
            try:
                self._run_missing(folder)
            except BaseException:
                with contextlib.suppress(MtpError, OSError):  # the journal holds the same trials
                    folder.fold(finished=False) if folder.has_trials else folder.discard()
                raise
            folder.fold(finished=False)
            trials = results.read_trials(folder.path)
            if (trials.status == "failed").all():
                folder.discard()
                raise MtpError(f"every trial failed: {self._first_failure}")
            folder.keep_labels(self.config.name, self.config.as_written()["tags"])
            finish(folder.path, trials)
            is_served = trials.server.notna()  # such a failure may pass, so the same command should find this run
            folder.fold(finished=not (is_served & (trials.status == "failed")).any())
        return trials
