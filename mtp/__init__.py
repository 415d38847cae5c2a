"""Speculative decoding with multi-token prediction. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mtp_kernels.errors import MtpError, MtpWarning

if TYPE_CHECKING:
    from mtp_runtime.routing import Routing

    from . import drafters, verifiers
    from .api import generate, stream
    from .engine.result import Result
    from .model import Model, load
    from .predictors import Predictor
    from .speculation.contracts import Context, DepthPolicy, Draft, Drafter, ExpertView, Round
    from .speculation.sampling import Distribution

__all__ = [
    "Context",
    "DepthPolicy",
    "Distribution",
    "Draft",
    "Drafter",
    "ExpertView",
    "Model",
    "MtpError",
    "MtpWarning",
    "Predictor",
    "Result",
    "Round",
    "Routing",
    "drafters",
    "generate",
    "load",
    "stream",
    "verifiers",
]
_HOMES = {
    **dict.fromkeys(("Model", "load"), "model"),
    **dict.fromkeys(("generate", "stream"), "api"),
    "Predictor": "predictors",
    "Result": "engine.result",
    **dict.fromkeys(
        ("Context", "DepthPolicy", "Draft", "Drafter", "ExpertView", "Round", "Routing"), "speculation.contracts"
    ),
    "Distribution": "speculation.sampling",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` does not wait for NumPy."""
    if name in ("drafters", "verifiers"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'mtp' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
