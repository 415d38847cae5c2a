"""`run_sweep`, `diverge`, and the functions that read a run's drafts and routing."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mtp import MtpError, MtpWarning
from mtp_runtime.files import replacing

from .analysis.routing import NOT_RECORDED, RoutingFigures, recorded, routing_rows
from .analysis.summary import checked
from .analysis.tokens import token_rows
from .planning.config_file import load_config, take_plugins
from .planning.given_records import take_records
from .planning.plan import Plan
from .reports.findings import Findings
from .reports.tracking import Tracker
from .running.divergence import Study
from .running.servers.host import Launcher
from .running.sweep import Sweep
from .storage.results import PLOT, SPEEDUP_PLOT, read_trials


def save_plots(folder: Path, trials: pd.DataFrame) -> None:
    from .reports.plots import plot_acceptance, plot_speedup  # late, or it would count in the trials' memory
    from .reports.plots.sheet import saved

    for name, plot in ((PLOT, plot_acceptance), (SPEEDUP_PLOT, plot_speedup)):
        with replacing(folder / name) as path:
            path.write_bytes(saved(plot(trials)))


def run_sweep(
    config: str | os.PathLike[str] | None = None,
    *,
    start_server: Launcher | None = None,
    one_server_at_a_time: bool = False,
    mlflow: str | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Runs or resumes a sweep, saves it as `mtp-bench` does, and returns its trials.

    Args:
        config: A YAML file.
        start_server: From a server's name and a block size, to a context manager in which that server is ready.
            It gives the server's URL, or None for the config's.
        one_server_at_a_time: For servers that do not fit in memory together. Their arms are then not interleaved.
        mlflow: The URI of an MLflow store to log the run to.
        settings: Any of that file's keys, such as `block_size=[2, 3]`. They override it. `drafter`, `verifier` and
            `policy` also take your own classes and functions, `score` a function of the reply and the record,
            and `prompts` a data frame or a list of records.
    """
    plugins, records = take_plugins(settings), take_records(settings)
    plan = Plan(load_config(None if config is None else Path(config), settings, plugins), plugins, records=records)
    sweep = Sweep(plan, start_server=start_server, one_server_at_a_time=one_server_at_a_time)
    tracker = Tracker(mlflow) if mlflow else None
    trials = sweep.run(save_plots)
    if tracker and sweep.out:
        tracker.log(sweep.out, Findings(trials))
    return trials


def read_tokens(run: str | os.PathLike[str] | pd.DataFrame) -> pd.DataFrame:
    """A row for each draft that was verified, from a run's folder or from some of its trials.

    `confidence`, `probability` and `entropy` are null unless the sweep was run with `tokens`.
    """
    trials = checked(run if isinstance(run, pd.DataFrame) else read_trials(run))
    if len(trials) and trials.server.notna().all():
        raise MtpError("a server does not tell its drafts; sweep the model here, with --tokens")
    if (rows := token_rows(trials)).entropy.isna().any():
        notice = "some drafts have no confidence, probability or entropy; run the sweep with --tokens to note them"
        warnings.warn(notice, MtpWarning, stacklevel=2)
    return rows


def _with_routing(run: str | os.PathLike[str] | pd.DataFrame) -> pd.DataFrame:
    if (trials := recorded(checked(run if isinstance(run, pd.DataFrame) else read_trials(run)))).empty:
        raise MtpError(NOT_RECORDED)
    return trials


def read_routing(run: str | os.PathLike[str] | pd.DataFrame) -> pd.DataFrame:
    """A row for each row that the target ran, from a sweep with `record_routing`: its folder, or some of its trials.

    `experts` and `weights` hold arrays of [layers that have experts, top k]. A prompt's rows are under its plain arm.
    """
    return routing_rows(_with_routing(run))


class RoutingAnalysis(NamedTuple):
    blocks: pd.DataFrame  # distinct experts, by the number of neighbouring tokens
    overlap: pd.DataFrame  # by distance
    layers: pd.DataFrame  # the load on each one's experts
    rejected: pd.DataFrame  # for each arm, the expert bytes that rejected drafts cost
    caches: pd.DataFrame  # replayed, by arm, policy and size


def analyze_routing(
    run: str | os.PathLike[str] | pd.DataFrame, expert_cache: int | str | Sequence[int | str] | None = None
) -> RoutingAnalysis:
    """The tables of `mtp-bench routing`. `expert_cache` gives the caches to replay, as slots or as sizes."""
    sizes = load_config(None, {"expert_cache": expert_cache}).expert_cache
    tables = RoutingFigures(_with_routing(run), [size for size in sizes if size is not None]).tables
    return RoutingAnalysis(**{name: pd.DataFrame(rows) for name, rows in tables.items()})


class Divergence(NamedTuple):
    prompts: pd.DataFrame  # a row for each pair of arms and prompt
    siblings: pd.DataFrame  # a row for each pair of siblings, timed on the same tokens


def diverge(config: str | os.PathLike[str] | None = None, *, arms: Sequence[int] = (), **settings: Any) -> Divergence:
    """Compares each speculative arm with its baseline, and each sibling with its original. Settings as `run_sweep`'s.

    Args:
        arms: The numbers of two arms, from 1, to compare those alone.
    """
    plugins, records = take_plugins(settings), take_records(settings)
    loaded = load_config(None if config is None else Path(config), settings, plugins)
    study = Study(loaded, plugins, arms, records=records)
    return Divergence(*map(pd.DataFrame, study.run()))
