"""`mtp-bench` without a subcommand: a sweep. Work is imported late, so that `--help` is quick."""

import contextlib
import itertools
import sys
from typing import Annotated, Any

import typer
from typer import Option

from mtp import MtpError
from mtp.cli.flags import Json, Profile, with_flags
from mtp.cli.running import Version, new_app
from mtp.terminal import note, progress_bar

from . import tools
from .flags import SETTINGS, Config, override

app = new_app()
TOOLS = [command.callback.__name__ for command in tools.app.registered_commands if command.callback]


@app.command(epilog=f"Subcommands, each with its own --help: {', '.join(TOOLS)}.")
@with_flags(SETTINGS.values(), override)
def sweep(
    config: Config = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List and check the arms, and load no weights.")] = False,
    server: Annotated[
        list[str] | None,
        Option(metavar="NAME=URL", help="An OpenAI-compatible server; NAME@3=URL if it was started at block size 3."),
    ] = None,
    mlflow: Annotated[str | None, Option(metavar="URI", help="Log the run to this MLflow store.")] = None,
    profile: Profile = False,
    json: Json = False,
    version: Version = False,
    **flags: Any,
) -> None:
    """Measure speculative decoding against plain decoding. The same command resumes a run that was cut short.

    A flag that takes VALUES is an axis: repeat it, or separate the values with commas. So is one that takes a path.
    """
    from ..planning.config_file import load_config

    settings = load_config(config, flags | {"servers": server})
    if dry_run:
        from ..reports.listing import show_arms

        return show_arms(settings, json)

    from mtp.engine.profile import require_counters
    from mtp_kernels.backends import choose_backend, make_ops

    from ..planning.plan import Plan

    for _, part in settings.parts if profile else ():
        for name, device in itertools.product(part.backend, part.device):
            require_counters(make_ops(choose_backend(name, device), "float32", 1))
    if profile and not settings.parts:
        raise MtpError("--profile looks inside the engine, which a server does not allow; name a model")
    plan = Plan(settings, {}, profile)

    from ..api import save_plots
    from ..reports import listing
    from ..reports.findings import Findings
    from ..reports.tracking import Tracker
    from ..running.sweep import Sweep

    tracker = Tracker(mlflow) if mlflow else None
    # A researcher's drafter may print.
    with progress_bar("trials") as progress, contextlib.redirect_stdout(sys.stderr):
        planned = Sweep(plan, note, progress)
        try:
            trials = planned.run(save_plots)
        except (KeyboardInterrupt, SystemExit):
            if planned.out and planned.out.exists():
                note(f"the finished trials are in {planned.out}; the same command resumes")
            raise
    assert planned.out
    listing.show_run(trials, planned.out, profile, json)
    if tracker:
        tracker.log(planned.out, Findings(trials))
    if failed := int((trials.status == "failed").sum()):
        if trials.traceback.notna().any():
            note("each failure's whole traceback is in the `traceback` column of trials.parquet")
        note(f"error: {failed} of {len(trials)} trials failed; to retry them, add --out {planned.out}")
        raise typer.Exit(1)
