"""The subcommands of `mtp-bench`. Work is imported late, so that `--help` is quick."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mtp import MtpError
from mtp.cli.flags import Json, whole_numbers, with_flags
from mtp.cli.running import new_app
from mtp.settings import LOADING, MODEL, SAMPLING
from mtp.terminal import note, print_json, print_table, printable, progress_bar

from .flags import SETTINGS, Config, override

app = new_app()
_OF_DIVERGE = (
    *("block_size", "model", "head", "derive_sibling", "prompts", "categories", "sample", "max_tokens", "raw"),
    *("prompt_field", "drafter", "tree_nodes", "backend", "device", "dtype", "threads"),
)
JSON_VERSION = 1
Run = Annotated[Path, Argument(metavar="RUN", help="The folder that a sweep wrote.")]


def _show_files(written: list[Path], json: bool) -> None:
    if json:
        return print_json({"format_version": JSON_VERSION, "files": list(map(str, written))})
    beside = dict.fromkeys(path.relative_to(written[0].parent).parts[0] for path in written[1:])
    print(printable(f"wrote {written[0]}, and beside it {', '.join(beside)}"))


@app.command()
def report(
    run: Annotated[list[Path], Argument(metavar="RUN...", help="The folder that a sweep wrote, or several.")],
    out: Annotated[Path | None, Option(help="A folder for the files. Default: the run's.")] = None,
    json: Json = False,
) -> None:
    """Write one run or several as a self-contained HTML page, Markdown and CSV tables."""
    if len(run) > 1 and not out:
        raise MtpError("a report on several runs belongs to none of them; give it a folder with --out")

    from ..reports.findings import Findings
    from ..reports.page import UNUSED_COLUMNS, write_report
    from ..reports.runs import joined
    from ..storage.results import load_trials, saved_config

    trials, compared = joined(run, UNUSED_COLUMNS) if len(run) > 1 else (load_trials(run[0], UNUSED_COLUMNS), [])
    name = saved_config(run[0]).get("name") if len(run) == 1 else f"{len(run)} runs"
    folder = out or (run[0] if run[0].is_dir() else run[0].parent)
    _show_files(write_report(Findings(trials), folder, name if isinstance(name, str) else None, compared), json)


@app.command()
def export(
    run: Run,
    out: Annotated[Path | None, Option(help="A folder for the files. Default: export, in the run's.")] = None,
    json: Json = False,
) -> None:
    """Write a run's tables, plots and method for a paper, and a section for a model card."""
    from ..reports.export import write_export
    from ..reports.findings import Findings
    from ..reports.page import UNUSED_COLUMNS
    from ..storage.results import load_trials

    found = Findings(load_trials(run, UNUSED_COLUMNS))
    _show_files(write_export(found, out or (run if run.is_dir() else run.parent) / "export"), json)


@app.command()
def runs(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to look, three folders deep.")] = Path("results"),
    tags: Annotated[list[str] | None, Option(metavar="NAMES", help="Only the runs that have all of these.")] = None,
    json: Json = False,
) -> None:
    """List the runs in a folder, with their names and tags."""
    from ..reports.runs import run_rows, run_table

    rows = run_rows(folder, tags or ())
    if json:
        return print_json({"format_version": JSON_VERSION, "runs": rows})
    print_table(run_table(rows)) if rows else print(printable(f"no such runs in {folder}"))


@app.command()
def compare(
    first: Annotated[Path, Argument(metavar="FIRST", help="A run's folder.")],
    second: Annotated[Path, Argument(metavar="SECOND", help="Another, on the same prompts.")],
    json: Json = False,
) -> None:
    """Pair two runs by arm and prompt, and give the second's speed over the first's."""
    from ..analysis.comparison import comparison_rows, differences
    from ..reports import notes, tables
    from ..reports.page import UNUSED_COLUMNS
    from ..storage.results import load_trials

    both = [load_trials(run, UNUSED_COLUMNS) for run in (first, second)]
    rows, changed = comparison_rows(*both), differences(*both)
    if json:
        return print_json({"format_version": JSON_VERSION, "arms": rows, "differences": changed})
    print_table(tables.comparison_table(rows), right_from=2, keys=2)
    over = " or ".join(sorted({row["ci_over"] for row in rows}))
    print(f"\nRatios are the second over the first, with intervals over {over}. The runs were not interleaved, so a")
    print(
        "change in the machine's speed between them is in the tok/s ratio; the ratio of speed-ups is nearly free of it."
    )
    for name, values in changed.items():
        before, after = (", ".join(f"{value!s:.70}" for value in some[:6]) or "none" for some in values)
        print(printable(f"They differ in {name}: {before} against {after}"))
    for text in notes.caveats(rows):
        print(text)


@app.command()
def replay(
    run: Run,
    block_size: Annotated[list[str] | None, Option(help="Such as 2,3,auto. Default: all that were recorded.")] = None,
    min_confidence: Annotated[list[str] | None, Option(help="Confidence cut-offs, such as 0,0.5.")] = None,
    tree_nodes: Annotated[list[str] | None, Option(help="Such as 4,8. Default: as many as were recorded.")] = None,
    json: Json = False,
) -> None:
    """Score other block sizes, trees and cut-offs from a run made with --record. No model is loaded."""
    from ..analysis.prediction import by_family, prediction_rows, verdict
    from ..analysis.replay import replay_rows
    from ..planning.config_file import load_config
    from ..reports import notes, tables
    from ..reports.page import UNUSED_COLUMNS
    from ..storage.results import load_trials

    wanted = load_config(None, {"block_size": block_size, "min_confidence": min_confidence, "tree_nodes": tree_nodes})
    trials = load_trials(run, UNUSED_COLUMNS)
    rows = replay_rows(trials, wanted.block_size, wanted.min_confidence, wanted.tree_nodes if tree_nodes else None)
    predictions = prediction_rows(trials)
    if json:
        return print_json({"format_version": JSON_VERSION, "arms": rows, "cost_model": predictions})
    print_table(tables.replay_table(rows), right_from=1, keys=4)
    if predictions:
        print()
        print_table(tables.prediction_table(predictions), right_from=1, keys=2)
    estimates = ["An estimate is given where the text or the depth can change with block size or timing."]
    verdicts = [*map(verdict, by_family(predictions)), *estimates * (not all(row["exact"] for row in rows))]
    print("", *map(printable, verdicts + notes.caveats(rows)), sep="\n")


@app.command()
def routing(
    run: Run,
    expert_cache: Annotated[
        list[str] | None, Option(metavar="VALUES", help="Caches to replay: slots per layer, or sizes such as 2GB.")
    ] = None,
    json: Json = False,
) -> None:
    """Show how tokens share experts, and replay caches of them, from a run made with --record-routing."""
    from ..analysis.routing import NOT_RECORDED, RoutingFigures
    from ..analysis.summary import checked
    from ..planning.config_file import load_config
    from ..reports.page import UNUSED_COLUMNS
    from ..reports.routing import show
    from ..storage.results import load_trials

    sizes = [size for size in load_config(None, {"expert_cache": expert_cache}).expert_cache if size is not None]
    if not (found := RoutingFigures(checked(load_trials(run, UNUSED_COLUMNS)), sizes)).arms:
        raise MtpError(NOT_RECORDED)
    show(found, json)


@app.command()
@with_flags((SETTINGS[name] for name in _OF_DIVERGE), override)
def diverge(
    config: Config = None,
    arms: Annotated[str | None, Option(help="Two arms by their --dry-run numbers, such as 1,3.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Find where speculative and plain decoding, or two siblings, part, and say whether rounding explains it.

    CONFIG may be a run's folder. The exit status is 1 if a bug is found.
    """
    from ..planning.config_file import load_config

    if config and config.is_dir():  # a derived sibling goes where the run's did
        config, flags = config / "config.yaml", flags | {"out": config}
    settings = load_config(config, flags)
    numbers = whole_numbers(arms or "", "--arms")
    if arms is not None and not numbers:
        raise MtpError("--arms takes two numbers, such as 1,3")

    from ..reports.divergence import show
    from ..running.divergence import Study

    with progress_bar("prompts") as progress, contextlib.redirect_stdout(sys.stderr):
        rows, siblings = Study(settings, {}, numbers, note, progress).run()
    if json:
        print_json({"format_version": JSON_VERSION, "prompts": rows, "siblings": siblings})
    else:
        show(rows, siblings)
    raise typer.Exit(int(any(row["verdict"] == "bug" for row in rows)))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a sweep's YAML file."""
    import json

    from ..planning.config import json_schema

    print(json.dumps(json_schema(), indent=2))


@app.command()
@with_flags([LOADING["threads"]])
def kernels(
    encodings: Annotated[
        str, Option(help="Such as bfloat16, affine4, Q4_0 or Q6_K; or all.")
    ] = "bfloat16,float16,affine4",
    simd: Annotated[str | None, Option(help="An instruction set. Default: the best that this CPU has.")] = None,
    repeats: Annotated[int, Option(min=2, max=1000, help="Interleaved passes.")] = 9,
    json: Json = False,
    **flags: Any,
) -> None:
    """Time the cpu back end's matrix products against the machine's read bandwidth."""
    from ..benchmarks.kernels import heading, measure, table_rows

    with progress_bar("passes") as progress:
        report = measure(encodings, simd, flags["threads"], repeats, progress)
    if json:
        return print_json(report)
    print(heading(report))
    print_table(table_rows(report), right_from=1)


@app.command()
@with_flags([MODEL, *(LOADING[name] for name in ("head", "backend", "device", "threads")), *SAMPLING.values()])
def peers(
    llama_cpp: Annotated[Path | None, Option(metavar="DIR", help="The folder of its programs. Default: PATH.")] = None,
    ik_llama_cpp: Annotated[Path | None, Option(metavar="DIR", help="The folder of ik_llama.cpp's programs.")] = None,
    block_size: Annotated[str, Option(help="The block sizes among which each engine's best is found.")] = "2,3,4",
    max_tokens: Annotated[int, Option(min=2, help="Tokens decoded in each measurement.")] = 128,
    prefill_tokens: Annotated[int, Option(min=1, help="The length of the timed prompt.")] = 512,
    repeats: Annotated[int, Option(min=1, max=1000, help="Interleaved rounds, each on another prompt.")] = 3,
    json: Json = False,
    **flags: Any,
) -> None:
    """Time this engine beside llama.cpp, ik_llama.cpp, mlx-lm and mlx-vlm, whichever can read the model."""
    from ..benchmarks.peers import comparison, report

    sizes = whole_numbers(block_size, "--block-size")
    plan = comparison.plan(llama_cpp, ik_llama_cpp, sizes, max_tokens, prefill_tokens, **flags)
    figures = report.figures(plan, comparison.run(plan, repeats, note))
    if json:
        return print_json(figures)
    report.show(figures)


@app.command()
def counts(
    model: Annotated[str | None, Option(help="An MLX folder with a head in it. Default: stand-ins.")] = None,
    steps: Annotated[int, Option(min=1, max=1000, help="Tokens, or rounds, that each count is a mean of.")] = 8,
    repeats: Annotated[int, Option(min=1, max=1000, help="Interleaved timings of the host.")] = 5,
    kv_tokens: Annotated[int, Option(min=0, max=10**6, help="Tokens decoded with each KV type; 0 skips that.")] = 2000,
    json: Json = False,
) -> None:
    """Count the mlx back end's blocking reads, graph nodes, host time and memory, beside mlx-lm's and mlx-vlm's."""
    from ..benchmarks.counts import report

    figures = report.measure(model, steps, repeats, kv_tokens, note)
    if json:
        return print_json(figures)
    report.show(figures)
