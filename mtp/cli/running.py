"""What both commands share: how an app is made and run, with one-line errors and warnings."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer

from mtp_kernels.errors import MtpError, MtpWarning

from ..terminal import note


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mtp-bench {version('mtp-bench')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")]


def new_app(**options: Any) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    return typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=settings, **options)


def run(app: typer.Typer, name: str, arguments: Sequence[str]) -> NoReturn:
    """Runs a command line. Bad input ends in one line and status 2."""
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that trials are saved and scratch files removed
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    said = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", MtpWarning)
        warnings.showwarning = show
        try:
            status = typer.main.get_command(app).main(list(arguments), name, standalone_mode=False)
            sys.stdout.flush()
            sys.exit(status)
        except (KeyboardInterrupt, typer.Abort):
            sys.exit(130)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except (MtpError, OSError) as error:
            note(f"error: {error}")
        except MemoryError:
            note("error: out of memory; try --expert-cache, --kv-type, a smaller --prefill-chunk or a smaller model")
        except Exception as error:
            if not hasattr(error, "format_message"):  # Click's usage errors, from whichever copy Typer uses
                raise
            note(f"error: {error.format_message().rstrip('.')}; see `{name} --help`")
    sys.exit(2)
