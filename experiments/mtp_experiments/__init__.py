"""Sweeps and their results. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.comparison import compare
    from .analysis.prediction import cost_model
    from .analysis.replay import replay
    from .analysis.summary import summarize
    from .api import analyze_routing, diverge, read_routing, read_tokens, run_sweep
    from .reports.markup import colored_text
    from .reports.plots import (
        plot_acceptance,
        plot_calibration,
        plot_categories,
        plot_entropy,
        plot_expert_caches,
        plot_expert_load,
        plot_load,
        plot_phases,
        plot_progress,
        plot_quality,
        plot_rejected,
        plot_routing,
        plot_siblings,
        plot_speedup,
    )
    from .storage.results import read_trials

__all__ = [
    "analyze_routing",
    "colored_text",
    "compare",
    "cost_model",
    "diverge",
    "plot_acceptance",
    "plot_calibration",
    "plot_categories",
    "plot_entropy",
    "plot_expert_caches",
    "plot_expert_load",
    "plot_load",
    "plot_phases",
    "plot_progress",
    "plot_quality",
    "plot_rejected",
    "plot_routing",
    "plot_siblings",
    "plot_speedup",
    "read_routing",
    "read_tokens",
    "read_trials",
    "replay",
    "run_sweep",
    "summarize",
]
_HOMES = {
    **{name: "reports.plots" for name in __all__ if name.startswith("plot_")},
    "analyze_routing": "api",
    "colored_text": "reports.markup",
    "compare": "analysis.comparison",
    "cost_model": "analysis.prediction",
    "diverge": "api",
    "read_routing": "api",
    "read_tokens": "api",
    "read_trials": "storage.results",
    "replay": "analysis.replay",
    "run_sweep": "api",
    "summarize": "analysis.summary",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` does not wait for pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mtp_experiments' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
