"""Sweeps and their results. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .divergence.study import diverge
    from .markup import colored_text
    from .pairing import compare
    from .plots import plot_acceptance, plot_categories, plot_phases, plot_siblings, plot_speedup
    from .prediction import cost_model
    from .results import read_trials
    from .summary import summarize
    from .sweep import run_sweep
    from .traces import replay

__all__ = [
    "colored_text",
    "compare",
    "cost_model",
    "diverge",
    "plot_acceptance",
    "plot_categories",
    "plot_phases",
    "plot_siblings",
    "plot_speedup",
    "read_trials",
    "replay",
    "run_sweep",
    "summarize",
]
_HOMES = {
    **{name: "plots" for name in __all__ if name.startswith("plot_")},
    "colored_text": "markup",
    "compare": "pairing",
    "cost_model": "prediction",
    "diverge": "divergence.study",
    "read_trials": "results",
    "replay": "traces",
    "run_sweep": "sweep",
    "summarize": "summary",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` does not wait for pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mtp_experiments' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
