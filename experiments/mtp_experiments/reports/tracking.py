"""Logs a run to MLflow: one run with its files, and a child with the figures of each arm."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtp import MtpError

from ..axes import ARM_SETTINGS
from ..storage.results import CONFIG, PLOT, SPEEDUP_PLOT, TRIALS, name_and_tags
from .findings import Findings
from .tables import flat_row

EXPERIMENT = "mtp-bench"
_FILES = (CONFIG, TRIALS, PLOT, SPEEDUP_PLOT, "prompts", "prompts-*.jsonl")


@contextlib.contextmanager
def _explained(fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of store raises its own
        cause = re.sub(r"://[^/\s]*@", "://", " ".join(str(error).split()))  # an address may hold a password
        raise MtpError(f"MLflow failed ({cause:.240}); {fix}") from error


class Tracker:
    """It reaches the store at once, so that a wrong address is refused before the work."""

    def __init__(self, uri: str) -> None:
        try:
            import mlflow
        except ImportError as error:
            raise MtpError('--mlflow needs MLflow; run pip install ".[mlflow]" in the checkout') from error
        self._entities = mlflow.entities
        with _explained("check the address that --mlflow gives"):
            self._client = client = mlflow.MlflowClient(uri)
            known = client.get_experiment_by_name(EXPERIMENT)
            self._experiment = known.experiment_id if known else client.create_experiment(EXPERIMENT)

    def _log_arm(self, parent: str, arm: dict[str, Any]) -> None:
        tags = {"mlflow.parentRunId": parent, **{key: str(bool(arm[key])).lower() for key in ("lossy", "synthetic")}}
        run, now = self._client.create_run(self._experiment, None, tags, arm["arm"]).info.run_id, int(time.time() * 1e3)
        numbers = {k: v for k, v in flat_row(arm).items() if type(v) in (int, float) and k not in ARM_SETTINGS}
        metrics = [self._entities.Metric(key, value, now, 0) for key, value in numbers.items()]
        settings = [self._entities.Param(key, str(arm[key])[:500]) for key in ARM_SETTINGS if arm[key] is not None]
        self._client.log_batch(run, metrics, settings)
        self._client.set_terminated(run)

    def log(self, folder: Path, found: Findings) -> None:
        name, tags = name_and_tags(folder)
        with _explained(f"the run is whole in {folder}, and the same command with --out {folder} logs it again"):
            about = {"folder": str(folder.resolve()), "tags": " ".join(tags), "models": found.subject}
            run = self._client.create_run(self._experiment, None, about, name).info.run_id
            for path in (path for pattern in _FILES for path in folder.glob(pattern)):
                if path.is_dir():
                    self._client.log_artifacts(run, str(path), path.name)
                else:
                    self._client.log_artifact(run, str(path))
            for arm in found.arms:
                self._log_arm(run, arm)
            self._client.set_terminated(run)
