"""Several runs: found in a folder, or joined for one report."""

import contextlib
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from mtp import MtpError
from mtp_runtime.files import read_json

from ..analysis.comparison import comparison_rows
from ..analysis.summary import checked
from ..storage.columns import SCHEMA
from ..storage.results import JOURNAL, STATE, TRIALS, load_trials, name_and_tags
from .tables import Table, tabulate

Row = dict[str, Any]
_DEEPEST = 3  # folders below the one that is searched
_NOT_LISTED = [field.name for field in SCHEMA if field.type.num_fields and field.name != "token_ids"] + ["routing"]


def _described(folder: Path) -> Row:
    name, tags = name_and_tags(folder)
    row: Row = {"name": name, "tags": tags, "folder": str(folder), "started": None, "models": []}
    row |= {"arms": None, "trials": None, "state": "unreadable"}
    with contextlib.suppress(MtpError):
        trials = load_trials(folder, _NOT_LISTED)
        started, failed = trials.started.dropna(), int((trials.status == "failed").sum())
        is_finished = read_json(folder / STATE, optional=True).get("finished", True)
        row["started"] = datetime.fromtimestamp(started.min()).isoformat(" ", "minutes") if len(started) else None
        row |= {"models": list(trials.original.unique()), "arms": trials.arm.nunique(), "trials": len(trials)}
        row["state"] = f"{failed} failed" if failed else "finished" if is_finished else "unfinished"
    return row


def run_rows(root: Path, tags: Sequence[str] = ()) -> list[Row]:
    """The runs in and below that folder that have all those tags, oldest first."""
    if not root.is_dir():
        raise MtpError(f"{root} is no folder; give the one that holds your runs")
    folders = []
    for place, below, files in os.walk(root):
        is_run = TRIALS in files or JOURNAL in files
        folders += [Path(place)] * is_run
        is_deepest = len(Path(place).relative_to(root).parts) >= _DEEPEST
        below[:] = [] if is_deepest else sorted(name for name in below if not name.startswith("."))
    wanted = {word.casefold() for tag in tags for word in tag.replace(",", " ").split()}
    kept = (folder for folder in folders if wanted <= {tag.casefold() for tag in name_and_tags(folder)[1]})
    return sorted(map(_described, kept), key=lambda row: row["started"] or "")


def run_table(rows: list[Row]) -> Table:
    columns: dict[str, Any] = {"name": "name", "started": "started", "tags": lambda row: " ".join(row["tags"])}
    columns |= {"models": lambda row: ", ".join(Path(model).name for model in row["models"])}
    return tabulate(rows, columns | {key: key for key in ("arms", "trials", "state", "folder")})


def joined(runs: Sequence[Path], without: Sequence[str]) -> tuple[pd.DataFrame, list[Row]]:
    """The runs' trials, with each arm named after its run, and each later run's comparison with the first."""
    names = [name_and_tags(run)[0] for run in runs]
    names = [name if names.count(name) == 1 else f"{name} ({at})" for at, name in enumerate(names, 1)]
    frames: list[pd.DataFrame] = []
    compared: list[Row] = []
    for name, run in zip(names, runs, strict=True):
        trials = checked(load_trials(run, without))
        labels = {key: f"{name}, " + trials[key].astype("string") for key in ("arm", "baseline", "family", "rival")}
        first_arm = frames[-1].arm_index.max() + 1 if frames else 0
        named = {key: values.astype(object).where(values.notna(), None) for key, values in labels.items()}
        frames.append(trials.assign(**named, arm_index=trials.arm_index + first_arm))
        with contextlib.suppress(MtpError):  # they share no prompt
            compared += comparison_rows(frames[0], frames[-1]) if len(frames) > 1 else []
    return pd.concat(frames, ignore_index=True), compared
