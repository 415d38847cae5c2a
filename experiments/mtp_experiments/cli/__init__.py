"""The `mtp-bench` command."""

import sys

from mtp.cli.running import run

from . import sweep, tools


def main() -> None:
    arguments = sys.argv[1:]
    run(tools.app if arguments and arguments[0] in sweep.TOOLS else sweep.app, "mtp-bench", arguments)
