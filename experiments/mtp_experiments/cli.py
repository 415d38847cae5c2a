"""The `mtp-bench` command. Work is imported late, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mtp import terminal
from mtp.terminal import Backend, Dtype, Head, Json, Profile, Thinking, Threads, Version, note, print_json, print_table

sweep_app, tools_app = terminal.new_app(), terminal.new_app()


@sweep_app.command(epilog="Benchmarks: `mtp-bench kernels` and `mtp-bench peers`; each has its own --help.")
def sweep(
    config: Annotated[Path | None, Argument(metavar="[CONFIG.yaml]", help="Settings; flags override them.")] = None,
    block_size: Annotated[
        list[str] | None, Option(help="Rows verified per round: drafts + 1. Repeat it, or write 2,3,4. Default: 3.")
    ] = None,
    model: Annotated[str | None, Option(help=f"{terminal.MODEL_HELP} Default: demo.")] = None,
    head: Head = None,
    prompts: Annotated[str | None, Option(help="A JSON Lines, CSV or text file. Default: 24 bundled prompts.")] = None,
    max_tokens: Annotated[int | None, Option(help="New tokens per trial at most. Default: 96.")] = None,
    repeats: Annotated[int | None, Option(help="Trials per prompt and arm. Default: 1.")] = None,
    out: Annotated[str | None, Option(help="A folder for the results. Default: results/DATE-TIME.")] = None,
    derive_sibling: Annotated[bool | None, Option("--derive-sibling", help="Also run the model's FP16 cast.")] = None,
    raw: Annotated[bool | None, Option("--raw", help="Skip the chat template.")] = None,
    thinking: Thinking = None,
    ignore_eos: Annotated[bool | None, Option("--ignore-eos", help="Go on past stop tokens.")] = None,
    backend: Backend = None,
    dtype: Dtype = None,
    threads: Threads = None,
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
    """Measure speculative decoding against plain decoding, by block size and sibling."""
    flags = {name: value for name, value in locals().items() if name not in ("config", "profile", "json", "version")}
    from .config import load_config

    if block_size:
        flags["block_size"] = [size for text in block_size for size in terminal.whole_numbers(text, "--block-size")]
    settings = load_config(config, flags)

    from mtp.profile import profile_table, require_counters
    from mtp_kernels.backends import choose_backend, make_ops
    from mtp_kernels.bandwidth import read_bandwidth

    from . import results, table
    from .summary import arm_rows, profile_of
    from .sweep import Sweep

    if profile:
        require_counters(make_ops(choose_backend(settings.backend), "float32", 1))
    with terminal.progress_bar("trials") as progress:
        planned = Sweep(settings, note, progress)
        try:
            trials = planned.run()
        except BaseException:
            if planned.out and (planned.out / results.TRIALS).exists():
                note(f"the finished trials are saved in {planned.out}")
            raise
    arms = arm_rows(trials)
    bandwidth = read_bandwidth(settings.threads) if profile else 0
    for arm in arms:
        if profile:
            own = trials[(trials.dtype == arm["dtype"]) & (trials.block_size == arm["block_size"])]
            arm |= {"bandwidth_gb_s": bandwidth / 1e9, "profile": profile_of(own, bandwidth)}
        if arm["warning"]:
            note(f"warning: {arm['dtype']}, block {arm['block_size']}: {arm['warning']}")
    where = {key: trials[key].iloc[0] for key in ("backend", "simd", "machine")}
    if json:
        return print_json({"format_version": results.FORMAT_VERSION, "arms": arms, **where, "out": str(planned.out)})
    heading = f"{arms[0]['model']} on {where['backend']} ({where['simd']}), {trials.prompt_index.nunique()} prompts\n"
    print(terminal.printable(heading))
    print_table(table.table_rows(arms), right_from=1)
    for arm in arms if profile else ():
        print(f"\n{arm['dtype']}, block {arm['block_size']}")
        print_table(profile_table(arm["profile"], bandwidth), right_from=1)
    saved = f"Saved {results.TRIALS}, {results.CONFIG} and {results.PLOT} in {planned.out}"
    print("", *table.footnotes(arms), terminal.printable(saved), sep="\n")


@tools_app.command()
def kernels(
    encodings: Annotated[
        str, Option(help="Such as bfloat16, affine4, Q4_0 or Q6_K; or all.")
    ] = "bfloat16,float16,affine4",
    simd: Annotated[str | None, Option(help="An instruction set. Default: the best that this CPU has.")] = None,
    threads: Threads = None,
    repeats: Annotated[int, Option(min=2, max=1000, help="Interleaved passes.")] = 9,
    json: Json = False,
) -> None:
    """Time the cpu back end's matrix products against the machine's read bandwidth."""
    from . import kernel_benchmark

    with terminal.progress_bar("passes") as progress:
        report = kernel_benchmark.measure(encodings, simd, threads, repeats, progress)
    if json:
        return print_json(report)
    print(kernel_benchmark.heading(report))
    print_table(kernel_benchmark.table_rows(report), right_from=1)


@tools_app.command()
def peers(
    model: Annotated[str, Option(help=terminal.MODEL_HELP)] = "demo",
    head: Head = None,
    llama_cpp: Annotated[Path | None, Option(metavar="DIR", help="The folder of its programs. Default: PATH.")] = None,
    block_size: Annotated[str, Option(help="The block sizes among which each engine's best is found.")] = "2,3,4",
    max_tokens: Annotated[int, Option(min=2, help="Tokens decoded in each measurement.")] = 128,
    prefill_tokens: Annotated[int, Option(min=1, help="The length of the timed prompt.")] = 512,
    repeats: Annotated[int, Option(min=1, max=1000, help="Interleaved rounds, each on another prompt.")] = 3,
    backend: Backend = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Time this engine beside llama.cpp, mlx-lm and mlx-vlm, whichever can read the model."""
    from .peers import comparison, report

    sizes = terminal.whole_numbers(block_size, "--block-size")
    plan = comparison.plan(model, head, llama_cpp, sizes, max_tokens, prefill_tokens, backend, threads)
    figures = report.figures(plan, comparison.run(plan, repeats, note))
    if json:
        return print_json(figures)
    report.show(figures)


def main() -> None:
    arguments = sys.argv[1:]
    is_tool = arguments[:1] in (["kernels"], ["peers"])
    terminal.run(tools_app if is_tool else sweep_app, "mtp-bench", arguments)
