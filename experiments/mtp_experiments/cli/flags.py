"""Flags that override a sweep's settings. The config checks their values."""

import inspect
from pathlib import Path
from typing import Annotated

from typer import Argument

from mtp.cli.flags import parameter
from mtp.settings import MODEL, Setting

from ..axes import AXES, CATEGORIES, STUDY, TAGS

Config = Annotated[Path | None, Argument(metavar="[CONFIG.yaml]", help="Settings; flags override them.")]
_FIRST = {"block_size": AXES["block_size"], "model": MODEL, "head": AXES["head"], "prompts": AXES["prompts"]}
SETTINGS = _FIRST | {"categories": CATEGORIES} | STUDY | {"tags": TAGS} | AXES  # in the order of `--help`


def override(setting: Setting) -> inspect.Parameter:
    """Its flag, which is None unless it is given. An axis's may be repeated."""
    has_default = setting.default is not None and setting.kind is not bool
    text = setting.help + f" Default: {setting.default}." * has_default
    if setting.kind is bool or setting.name in STUDY:
        return parameter(setting, setting.kind, None, help=text, metavar=setting.metavar)
    return parameter(setting, list[str], None, help=text, metavar=setting.metavar or "VALUES")
