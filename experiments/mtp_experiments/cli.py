"""The `mtp-bench` command. Work is imported late, so that `--help` is quick."""

import contextlib
import sys
from typing import Annotated

import typer
from typer import Option

from mtp import terminal
from mtp.terminal import HELP, Json, Profile, Thinking, Version, note

from . import tools_cli
from .flags import (
    BlockSizes,
    Categories,
    Config,
    DeriveSibling,
    Dtypes,
    MaxTokens,
    Models,
    Prompts,
    Sample,
    Values,
    axis,
)

app = terminal.new_app()
_TOOLS = [command.callback.__name__ for command in tools_cli.app.registered_commands if command.callback]


@app.command(epilog=f"Subcommands, each with its own --help: {', '.join(_TOOLS)}.")
def sweep(
    config: Config = None,
    block_size: BlockSizes = None,
    model: Models = None,
    head: Annotated[Values, axis(terminal.HEAD_HELP, "HEAD")] = None,
    derive_sibling: DeriveSibling = None,
    prompts: Prompts = None,
    categories: Categories = None,
    sample: Sample = None,
    max_turns: Annotated[int | None, Option(help="Of a prompt with several turns. Default: all.")] = None,
    context_length: Annotated[Values, axis("Pad or cut each prompt to this many tokens.")] = None,
    max_tokens: MaxTokens = None,
    repeats: Annotated[int | None, Option(help="Trials per prompt and arm. Default: 1.")] = None,
    out: Annotated[str | None, Option(help="A folder for the results. Default: results/DATE-TIME.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the arms, and load nothing.")] = False,
    record: Annotated[int | None, Option(help="Record this many drafts at every position, for replay.")] = None,
    control: Annotated[bool | None, Option("--control", help="Run plain decoding twice, to show the noise.")] = None,
    quality: Annotated[bool | None, Option("--quality", help="Report KL and top-1 against the first arm.")] = None,
    fresh_process: Annotated[bool | None, Option("--fresh-process", help="Give each arm its own process.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    seed: Annotated[int | None, Option(help="For the order of arms, the sample and sampling. Default: 0.")] = None,
    temperature: Annotated[Values, axis(HELP["temperature"])] = None,
    top_k: Annotated[Values, axis(HELP["top_k"])] = None,
    top_p: Annotated[Values, axis(HELP["top_p"])] = None,
    min_p: Annotated[Values, axis(HELP["min_p"])] = None,
    repetition_penalty: Annotated[Values, axis(HELP["repetition_penalty"])] = None,
    presence_penalty: Annotated[Values, axis(HELP["presence_penalty"])] = None,
    drafter: Annotated[Values, axis(HELP["drafter"])] = None,
    draft_model: Annotated[Values, axis(HELP["draft_model"], "MODEL")] = None,
    verifier: Annotated[Values, axis(HELP["verifier"])] = None,
    policy: Annotated[Values, axis(HELP["policy"])] = None,
    min_confidence: Annotated[Values, axis(HELP["min_confidence"])] = None,
    raw: Annotated[bool | None, Option("--raw", help="Skip the chat template.")] = None,
    thinking: Thinking = None,
    ignore_eos: Annotated[bool | None, Option("--ignore-eos", help="Go on past stop tokens.")] = None,
    prefill_chunk: Annotated[Values, axis("Prompt tokens per pass. Default: 512.")] = None,
    batch_size: Annotated[Values, axis("Prompts that are decoded together. Default: 1.")] = None,
    kv_type: Annotated[Values, axis(HELP["kv_type"])] = None,
    expert_cache: Annotated[Values, axis(HELP["expert_cache"] + " none loads them all.")] = None,
    file_cache: Annotated[bool | None, Option("--file-cache/--no-file-cache", help=HELP["file_cache"])] = None,
    backend: Annotated[Values, axis("cpu or mlx. Default: mlx on Apple silicon, else cpu.")] = None,
    dtype: Dtypes = None,
    threads: Annotated[Values, axis("For cpu. Default: the physical cores.")] = None,
    quantize_activations: Annotated[
        bool | None, Option("--quantize-activations/--no-quantize-activations", help=terminal.QUANTIZE_HELP)
    ] = None,
    cheap_drafts: Annotated[
        bool | None, Option("--cheap-drafts/--no-cheap-drafts", help=terminal.CHEAP_DRAFTS_HELP)
    ] = None,
    head_norms: Annotated[str | None, Option(help=terminal.HEAD_NORMS_HELP)] = None,
    head_wiring: Annotated[str | None, Option(help=terminal.HEAD_WIRING_HELP)] = None,
    profile: Profile = False,
    json: Json = False,
    version: Version = False,
) -> None:
    """Measure speculative decoding against plain decoding. The same command resumes a run that was cut short.

    A flag that takes VALUES is an axis: repeat it, or separate the values with commas. So is one that takes a path.
    """
    flags = {k: v for k, v in locals().items() if k not in ("config", "dry_run", "profile", "json", "version")}
    from .config_file import load_config

    settings = load_config(config, flags)
    if dry_run:
        from .listing import show_arms

        return show_arms(settings, json)

    from mtp.profile import require_counters
    from mtp_kernels.backends import choose_backend, make_ops

    from .plan import Plan

    for name in settings.backend if profile else ():
        require_counters(make_ops(choose_backend(name), "float32", 1))
    plan = Plan(settings, {})

    from . import listing
    from .sweep import Sweep

    # A researcher's drafter may print.
    with terminal.progress_bar("trials") as progress, contextlib.redirect_stdout(sys.stderr):
        planned = Sweep(plan, note, progress)
        try:
            trials = planned.run()
        except (KeyboardInterrupt, SystemExit):
            if planned.out and planned.out.exists():
                note(f"the finished trials are in {planned.out}; the same command resumes")
            raise
    assert planned.out
    listing.show_run(trials, planned.out, profile, json)
    if failed := int((trials.status == "failed").sum()):
        note(f"error: {failed} of {len(trials)} trials failed; to retry them, add --out {planned.out}")
        raise typer.Exit(1)


def main() -> None:
    arguments = sys.argv[1:]
    terminal.run(tools_cli.app if arguments and arguments[0] in _TOOLS else app, "mtp-bench", arguments)
