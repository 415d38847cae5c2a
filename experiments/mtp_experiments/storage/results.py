"""A run's folder. Each trial is appended to a journal as it ends, and the journal is folded into the table."""

import contextlib
import errno
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from mtp import MtpError
from mtp_runtime.files import read_json, read_text, replacing, write_json

from .columns import FORMAT_VERSION, KEY, SCHEMA, as_table, exclusions, with_baselines
from .migrations import upgraded

TRIALS, JOURNAL, CONFIG, STATE = "trials.parquet", "journal.jsonl", "config.yaml", "run.json"
PLOT, SPEEDUP_PLOT, SCRATCH = "acceptance.png", "speedup.png", ".scratch"
_LOCK = "run.lock"
_STATE_VERSION = 1
_DEFAULT = Path("results")
_FOR_EXCLUSIONS = [*KEY, "baseline", "status", "reason", "decode_tok_s", "host", "simd", "mtp_bench_version"]


def _journal_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Its whole lines. One that was cut short, by a kill or a full disk, is a trial that has not happened."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def _refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise MtpError(f"{path} has format version {version}, newer than this release reads; update mtp-bench")


def _table(trials: Path, journal: Path | None, without: Collection[str] = ()) -> Any:
    """The table and the journal as one. Of a trial that was run again, it has only the last attempt."""
    rows = list(_journal_rows(journal)) if journal else []  # first: a running sweep may be folding it in
    parts = []
    if trials.exists() or not rows:
        parts.append(pq.read_table(trials, columns=[n for n in pq.read_schema(trials).names if n not in without]))
        _refuse_newer(trials, max(parts[0]["format_version"].to_pylist(), default=0), FORMAT_VERSION)
    if not rows:
        return parts[0]
    _refuse_newer(trials, max(row["format_version"] for row in rows), FORMAT_VERSION)
    table = pa.concat_tables([*parts, as_table(rows).drop_columns(list(without))], promote_options="permissive")
    small = table.select(_FOR_EXCLUSIONS).to_pandas().drop_duplicates(KEY, keep="last")
    table = table.take(small.index.to_numpy())
    return table.set_column(table.column_names.index("excluded"), "excluded", pa.array(exclusions(small), pa.string()))


def load_trials(run: str | os.PathLike[str], without: Collection[str] = ()) -> pd.DataFrame:
    folder = Path(run).is_dir()
    path = Path(run, TRIALS) if folder else Path(run)
    try:
        old = path.exists() and "arm" not in pq.read_schema(path).names
        table = _table(path, Path(run, JOURNAL) if folder else None, () if old else without)
        return with_baselines(upgraded(table.to_pandas()))
    except (OSError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else f"{error!s:.120}"
        raise MtpError(f"{path} is not a run's trials ({cause}); give the folder that mtp-bench wrote") from error


def read_trials(run: str | os.PathLike[str]) -> pd.DataFrame:
    """A run's trials, a row each, from its folder or its `trials.parquet`. The run may be unfinished."""
    return load_trials(run)


def saved_config(run: Path) -> dict[str, Any]:
    """The config that a run wrote, unchecked. It is empty if there is none."""
    with contextlib.suppress(MtpError, yaml.YAMLError, ValueError, RecursionError):
        if isinstance(config := yaml.safe_load(read_text((run if run.is_dir() else run.parent) / CONFIG)), dict):
            return config
    return {}


def name_and_tags(run: Path) -> tuple[str, list[str]]:
    """A run's name, which is its folder's unless it was given one, and its tags."""
    config, folder = saved_config(run), (run if run.is_dir() else run.parent).resolve()
    name, tags = config.get("name"), config.get("tags")
    words = [tag for tag in (tags if isinstance(tags, list) else [tags]) if isinstance(tag, str)]
    return name if isinstance(name, str) else folder.name, words


class Folder:
    """One run's folder, locked for as long as this is open."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self._identity = identity
        self._journal: int | None = None
        self._added: list[str] = []

    @property
    def has_trials(self) -> bool:
        return (self.path / TRIALS).exists() or any(_journal_rows(self.path / JOURNAL))

    def _write_state(self, finished: bool) -> None:
        with replacing(self.path / STATE) as path:
            write_json(path, {"format_version": _STATE_VERSION, "finished": finished, "identity": self._identity})

    def begin(self, config: dict[str, Any], prompt_files: Mapping[str, bytes]) -> None:
        """Writes what repeats the run: its config and its prompts."""
        for name in (STATE, CONFIG, TRIALS, PLOT, SPEEDUP_PLOT):
            for leftover in self.path.glob(f".{name}.partial-*"):  # of a run that was killed while writing
                shutil.rmtree(leftover, ignore_errors=True)
        self._write_state(finished=False)
        self._added = [name for name in prompt_files if not (self.path / name).exists()]
        for name in self._added:
            with replacing(self.path / name) as path:
                path.write_bytes(prompt_files[name])
        before = saved_config(self.path)
        self._write_config(config | {key: config.get(key) or before.get(key) for key in ("name", "tags")})

    def _write_config(self, config: dict[str, Any]) -> None:
        with replacing(self.path / CONFIG) as path:
            path.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")

    def keep_labels(self, name: str | None, tags: Any) -> None:
        """Sets the saved config's name and tags, where they are given."""
        saved, given = saved_config(self.path), {k: v for k, v in {"name": name, "tags": tags}.items() if v}
        if saved and saved | given != saved:
            self._write_config(saved | given)

    def append(self, row: dict[str, Any]) -> None:
        known = {"format_version": FORMAT_VERSION} | {name: row[name] for name in SCHEMA.names if name in row}
        line = json.dumps(known, separators=(",", ":")).encode() + b"\n"
        try:
            if self._journal is None:
                self._journal = os.open(self.path / JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                line = b"\n" * bool(os.fstat(self._journal).st_size) + line  # in case the last line was cut short
            while line:
                line = line[os.write(self._journal, line) :]
            os.fsync(self._journal)
        except OSError as error:
            raise MtpError(
                f"cannot write to {self.path}: {error.strerror}; make room, then run the same command to resume"
            ) from error

    def fold(self, finished: bool) -> None:
        """Moves the journal into the table, which is whole on disk before the journal goes."""
        if self._journal is not None:
            os.close(self._journal)
            self._journal = None
        if not self.has_trials:
            return
        if (self.path / JOURNAL).exists():
            with replacing(self.path / TRIALS) as path:
                pq.write_table(_table(self.path / TRIALS, self.path / JOURNAL), path)
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            (self.path / JOURNAL).unlink()
        if finished:
            self._write_state(finished=True)

    def discard(self) -> None:
        """Removes a run that has nothing to keep."""
        for name in (STATE, CONFIG, JOURNAL, TRIALS, _LOCK, *self._added):
            (self.path / name).unlink(missing_ok=True)
        for folder in (*(parent for name in self._added for parent in Path(name).parents[:-1]), Path()):
            with contextlib.suppress(OSError):
                (self.path / folder).rmdir()


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Yields whether this process has the folder to itself. The system lets go if it is killed."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held = bool(stack.enter_context(filelock.FileLock(folder / _LOCK, blocking=False)))
        except filelock.Timeout:
            held = False
        except OSError as error:
            if not (held := error.errno in (errno.ENOLCK, errno.ENOTSUP)):  # some network file systems have no locks
                raise MtpError(f"cannot write results to {folder}: {error.strerror}; choose another --out") from error
        yield held


def _objection(folder: Path, identity: dict[str, Any]) -> str | None:
    """Why this run may not write there."""
    if not (folder / STATE).exists():
        taken = any((folder / name).exists() for name in (TRIALS, JOURNAL, CONFIG, PLOT, SPEEDUP_PLOT))
        return "holds another run's files, which will not be overwritten" if taken else None
    state = read_json(folder / STATE)
    before = state.get("identity")
    if state.get("format_version") != _STATE_VERSION or not isinstance(before, dict):
        return "holds a run that this release cannot resume, which will not be overwritten"
    differing = sorted(before.keys() ^ identity.keys())  # an axis that only one of the two has off its default
    changed = next((key for key in (*differing, *identity) if before.get(key) != identity.get(key)), None)
    return changed and f"holds a run with another {changed}, which will not be overwritten or added to"


def _unfinished(identity: dict[str, Any]) -> Iterator[Path]:
    for path in sorted(_DEFAULT.glob(f"*/{STATE}"), reverse=True):
        with contextlib.suppress(MtpError):
            if not read_json(path).get("finished") and not _objection(path.parent, identity):
                yield path.parent


@contextlib.contextmanager
def claimed_folder(out: str | None, identity: dict[str, Any]) -> Iterator[Folder]:
    """`out`, if it is free or holds this same run. Without one, this run's unfinished folder or a new one."""
    identity, stamp = json.loads(json.dumps(identity)), datetime.now().strftime("%Y-%m-%d-%H%M%S")
    dated = (_DEFAULT / (stamp + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
    fresh = (path for path in dated if not path.exists())
    for path in itertools.chain(list(_unfinished(identity)), fresh) if out is None else [Path(out)]:
        if objection := _objection(path, identity):  # first without the lock, whose file would be left behind
            continue
        with _lock(path) as held:
            if not (objection := _objection(path, identity) if held else "is in use by another run"):
                yield Folder(path, identity)
                return
    raise MtpError(f"{out} {objection}; choose another --out")
