"""The subcommands of `mtp`. Each imports its work late, so that `--help` is quick."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .. import terminal
from ..settings import DECODING, LOADING, MODEL
from ..terminal import note, print_json, print_table
from . import decoding
from .flags import Json, with_flags
from .running import Version, new_app

app = new_app()
_FOR_TRAINING = ("backend", "threads", "expert_cache", "head_norms")


@app.callback()
def root(version: Version = False) -> None:
    """Run, serve, inspect and convert models with a multi-token prediction (MTP) head."""


for decoding_command in (decoding.generate, decoding.chat, decoding.serve):
    app.command()(decoding_command)


@app.command()
@with_flags(LOADING[n] for n in ("head", "backend", "dtype", "kv_type", "expert_cache", "head_norms", "head_wiring"))
def inspect(
    model: Annotated[str, Argument(help=MODEL.help)] = MODEL.default,
    context: Annotated[int, Option(min=1, max=2**31, help="Tokens of context for the memory figure.")] = 2048,
    probe: Annotated[bool, Option("--probe", help="Decode a little, and score each way to wire the head.")] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Describe a checkpoint and its head without loading it."""
    from mtp_kernels.backends import choose_backend

    from ..model import default_backend, instantiate, open_with, parse_dtype
    from ..tools.inspect import describe, report_lines
    from ..tools.probe import probe as run_probe

    with tempfile.TemporaryDirectory() as scratch:
        options: Any = flags
        checkpoint = open_with(model, options, None if probe else Path(scratch))
        dtype, named = parse_dtype(flags["dtype"] or checkpoint.dtype), flags["backend"]
        backend = choose_backend(named) if named else default_backend(checkpoint, dtype, flags["expert_cache"])
        report = describe(checkpoint, backend, dtype, context, flags["kv_type"], flags["expert_cache"])
    if probe:
        report["probe"] = run_probe(instantiate(checkpoint, **flags))
    if json:
        return print_json(report)
    print_table([*report_lines(report), *(("warning", warning) for warning in report["warnings"])], header=False)
    if probe:
        print(f"\nFirst drafts accepted, of {report['probe']['positions']}:")
        rows = (
            (
                f"{row['acceptance']:4.0%}",
                f"overlap {row['overlap']:.2f}",
                row["head_norms"],
                row["head_wiring"],
                "(loaded)" * row["loaded"],
            )
            for row in report["probe"]["wirings"]
        )
        print_table(rows, header=False)
        print(f"\nVerdict: {report['probe']['verdict']}")


@app.command()
@with_flags([LOADING["head"], LOADING["head_norms"], LOADING["mmproj"]])
def convert(
    source: Annotated[str, Argument(metavar="SRC", help="A folder, a GGUF file, a Hugging Face id, or demo.")],
    target: Annotated[Path, Argument(metavar="DST", help="A folder or GGUF file that does not exist yet.")],
    dtype: Annotated[str | None, Option(help="float16 alone makes a sibling; otherwise the type of floats.")] = None,
    bits: Annotated[int | None, Option(help="Quantize: 2, 3, 4, 5, 6 or 8 for mlx; 4 or 8 for gguf.")] = None,
    group_size: Annotated[int | None, Option(help="32, 64 (the default) or 128, for mlx.")] = None,
    layout: Annotated[str | None, Option("--format", help="mlx or gguf. Default: gguf if DST ends so.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Make an FP16 sibling, or write MLX or GGUF with the head kept."""
    from ..tools.convert import convert as run_conversion

    with terminal.progress_bar("converting") as progress:
        written = run_conversion(
            source,
            target,
            dtype=dtype,
            bits=bits,
            group=group_size,
            layout=layout,
            progress=progress,
            **flags,
        )
    if json:
        return print_json(written)
    if written["format"] == "sibling":
        detail = (
            "{cast_tensors} tensors cast to FP16; {underflowed} values underflowed to zero, {rounded} lost low bits"
        )
    else:
        detail = (
            "{format}, "
            + ("{bits} bits" if bits else "{dtype}")
            + (", head kept" if written["has_head"] else ", no head")
            + ", vision tower kept" * written["has_tower"]
            + " in an mmproj file beside it" * (written["has_tower"] and written["format"] == "gguf")
        )
    print(terminal.printable(f"wrote {target}: {detail.format(**written)}"))


@app.command()
def synth(
    target: Annotated[Path, Argument(metavar="DST", help="A folder or GGUF file that does not exist yet.")],
    config: Annotated[Path | None, Option(help="A Qwen3.5 config.json. Default: the 35B-A3B's shape.")] = None,
    layers: Annotated[int | None, Option(min=1, max=1024, help="Default: the config's.")] = None,
    experts: Annotated[int | None, Option(min=1, max=4096, help="Default: the config's.")] = None,
    quant: Annotated[str | None, Option(help="bf16, fp16, q4_0, q4_k_m, affine4 or mixed2. Default: 4 bits.")] = None,
    layout: Annotated[str | None, Option("--format", help="mlx or gguf. Default: gguf if DST ends so.")] = None,
    acceptance: Annotated[float, Option(help="The acceptance rate to aim for, at two drafts.")] = 0.74,
    expert_overlap: Annotated[
        float | None, Option(help="The share of experts that neighbouring tokens have in common. Default: chance.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same weights.")] = 0,
    json: Json = False,
) -> None:
    """Write a synthetic stand-in that costs what a real model costs."""
    from ..tools.synth.writing import write_stand_in

    with terminal.progress_bar("writing") as progress:
        written = write_stand_in(
            target,
            config_path=config,
            layers=layers,
            experts=experts,
            seed=seed,
            scheme=quant,
            layout=layout,
            acceptance=acceptance,
            overlap=expert_overlap,
            progress=progress,
        )
    if json:
        return print_json(written)
    size = f"{written['bytes'] / 1e9:.2f} GB"
    print(terminal.printable(f"wrote {target}: a synthetic stand-in, {written['format']}, {written['quant']}, {size}"))


@app.command()
@with_flags([MODEL, DECODING["raw"], DECODING["thinking"], *(LOADING[name] for name in _FOR_TRAINING)])
def train_head(
    out: Annotated[Path, Option(help="The head's folder. The same command resumes a run that was stopped.")],
    kind: Annotated[str | None, Option(help="mtp, eagle3 or dflash. Default: that of --head, else mtp.")] = None,
    layers: Annotated[int | None, Option(min=1, max=64, help="Of a new head. Default: eagle3 1, dflash 2.")] = None,
    dense_mlp: Annotated[
        int | None, Option(min=1, max=2**16, help="Give a new MTP head an MLP of this width, in place of experts.")
    ] = None,
    prompts: Annotated[Path | None, Option(help="A prompt file. Default: the model writes its own.")] = None,
    prompt_field: Annotated[str | None, Option(help="The field or column that holds the prompt.")] = None,
    minutes: Annotated[float, Option(help="For generating data and training together.")] = 30,
    data_share: Annotated[float, Option(help="The most of that time that generating may take.")] = 0.6,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps, if the time allows.")] = None,
    head: Annotated[str | None, Option(help="A head to start from. Default: the model's own, if any.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Start a new head even if the model has one.")] = False,
    drafts: Annotated[int, Option(min=1, max=15, help="In the chains or blocks to train and score.")] = 3,
    learning_rate: Annotated[float | None, Option(help="Default: 0.003 for a new head, else 0.0003.")] = None,
    max_tokens: Annotated[int, Option(min=4, max=8192, help="New tokens in an answer at most.")] = 192,
    batch: Annotated[int, Option(min=1, max=4096, help="Answers generated at once, memory allowing.")] = 192,
    cache: Annotated[Path | None, Option(help="A folder for the data, to share it between runs.")] = None,
    device: Annotated[str | None, Option(help="The head's: cpu, cuda, cuda:N or mps. Default: a GPU, if any.")] = None,
    dtype: Annotated[str | None, Option(help="The target's activations. Default: the checkpoint's.")] = None,
    seed: Annotated[int, Option(min=0, help="For prompts, answers, first weights and batches.")] = 0,
    json: Json = False,
    **flags: Any,
) -> None:
    """Train an MTP, EAGLE-3 or DFlash head on the model's own answers, or fine-tune the one it has."""
    flags |= {name: value for name, value in locals().items() if name not in ("json", "flags")}
    from ..training.run import report_table
    from ..training.run import train_head as run_training
    from ..training.settings import TrainingSettings

    report = run_training(TrainingSettings(**flags), note)
    if json:
        return print_json(report)
    print_table(report_table(report), right_from=1)
    print(terminal.printable(f"wrote {out}; use it with --head {out}"))


@app.command()
@with_flags(LOADING[name] for name in ("backend", "device", "threads"))
def selfcheck(
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also race mlx-lm and mlx-vlm, and write it all to this new JSON file."),
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Check logits, rollback, KV types and sampling on this device against the float32 reference."""
    from mtp_runtime.files import creating, write_json

    from ..tools.selfcheck import run_checks
    from ..tools.selfcheck_report import report_on, summaries

    with creating(report) if report else nullcontext() as scratch:
        ops, checks = run_checks(**flags)
        passed, device = all(check.passed for check in checks), {"backend": ops.name, "simd": ops.simd}
        found = {"passed": passed, **device, "checks": [check.as_json() for check in checks]}
        if scratch:
            write_json(scratch, found := found | report_on(ops, note))
    if json:
        print_json(found)
    else:
        rows = [(c.precision, c.name, f"{c.error:.1e}", f"{c.limit:g}", "ok" if c.passed else "FAILED") for c in checks]
        print_table([("precision", "check", "error", "limit", ""), *rows], right_from=2, keys=2)
        print("{backend} ({simd})".format(**device), "passed" if passed else "FAILED: do not trust its results")
        if report:
            print(*map(terminal.printable, [*summaries(found), f"wrote {report}"]), sep="\n")
    raise typer.Exit(0 if passed else 1)
