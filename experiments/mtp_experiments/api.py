"""`run_sweep` and `diverge`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mtp_runtime.files import replacing

from .planning.config_file import load_config, take_plugins
from .planning.given_records import take_records
from .planning.plan import Plan
from .running.divergence import Study
from .running.sweep import Sweep
from .storage.results import PLOT, SPEEDUP_PLOT


def save_plots(folder: Path, trials: pd.DataFrame) -> None:
    from .reports.plots import plot_acceptance, plot_speedup, save_png  # late, or it would count in the trials' memory

    for name, plot in ((PLOT, plot_acceptance), (SPEEDUP_PLOT, plot_speedup)):
        with replacing(folder / name) as path:
            path.write_bytes(save_png(plot(trials)))


def run_sweep(config: str | os.PathLike[str] | None = None, **settings: Any) -> pd.DataFrame:
    """Runs or resumes a sweep, saves it as `mtp-bench` does, and returns its trials.

    Args:
        config: A YAML file.
        settings: Any of that file's keys, such as `block_size=[2, 3]`. They override it. `drafter`, `verifier` and
            `policy` also take your own classes and functions, and `prompts` a data frame or a list of records.
    """
    plugins, records = take_plugins(settings), take_records(settings)
    plan = Plan(load_config(None if config is None else Path(config), settings, plugins), plugins, records=records)
    return Sweep(plan).run(save_plots)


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
