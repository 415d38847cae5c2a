"""The model families, a file each. Every subclass of `Family` in this folder is found by itself."""

import pkgutil
from functools import cache
from importlib import import_module

from mtp_kernels.errors import MtpError

from ..config import ModelConfig
from ..keys import Keys
from .base import Family


@cache
def families() -> dict[str, Family]:
    modules = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    classes = {member for module in modules for member in vars(module).values() if isinstance(member, type)}
    named = {kind.name: kind() for kind in classes if issubclass(kind, Family) and kind is not Family}
    return dict(sorted(named.items()))


def family_of(config: ModelConfig) -> Family:
    return families()[config.architecture]


def family_in_config(model_type: str, keys: Keys) -> Family:
    for family in families().values():
        if family.claims(model_type.removesuffix("_text"), keys):
            return family
    raise MtpError(f"{keys.origin}: unknown architecture {model_type!r:.60}; use one of {', '.join(families())}")


def family_in_gguf(architecture: str, keys: Keys) -> Family:
    for family in families().values():
        if family.claims_gguf(architecture, keys):
            return family
    names = ", ".join(family.gguf_name for family in families().values())
    raise MtpError(f"{keys.origin}: unknown architecture {architecture!r:.60}; use one of {names}")
