"""Sweeps and their results. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .plots import plot_acceptance
    from .results import read_trials
    from .summary import summarize
    from .sweep import run_sweep

__all__ = ["plot_acceptance", "read_trials", "run_sweep", "summarize"]
_HOMES = {"plot_acceptance": "plots", "read_trials": "results", "run_sweep": "sweep", "summarize": "summary"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` does not wait for pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mtp_experiments' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
