"""The `mtp` command."""

import sys

from .commands import app
from .running import run


def main() -> None:
    run(app, "mtp", sys.argv[1:] or ["--help"])
