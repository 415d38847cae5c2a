"""What both commands share: one-line errors and warnings, safe text, progress bars."""

import json
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Annotated, Any, Literal, NoReturn, TextIO

import typer

from mtp_kernels.errors import MtpError, MtpWarning

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

MODEL_HELP = "A folder, a GGUF file, a Hugging Face id (ID or ID@REVISION), or demo."
HEAD_HELP = "The MTP head: a drafter folder, a sidecar file, a hub id, or smollm2-135m."
Head = Annotated[str | None, typer.Option(help=HEAD_HELP)]
Backend = Annotated[str | None, typer.Option(help="cpu or mlx. Default: mlx on Apple silicon, else cpu.")]
Dtype = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32. Default: the checkpoint's.")]
Threads = Annotated[int | None, typer.Option(help="For cpu. Default: the physical cores.")]
Thinking = Annotated[bool | None, typer.Option("--thinking/--no-thinking", help="Default: the chat template's.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Profile = Annotated[bool, typer.Option("--profile", help="On cpu, show time and bytes by phase.")]
QUANTIZE_HELP = "On cpu, give packed weights 8-bit activations."
CHEAP_DRAFTS_HELP = "On cpu, shortlist draft tokens with a one-bit lm_head. The output is the same."
HEAD_NORMS_HELP = "Overrule which head norms lack their +1: raw, shifted, or a list such as q_norm,k_norm."
HEAD_WIRING_HELP = "Overrule how the head is fed: pre-norm, hidden-first, or both."
HELP = {
    "temperature": "0, the default, is greedy.",
    "top_k": "Keep this many tokens; 0 keeps all.",
    "top_p": "Keep the likeliest tokens that add up to this probability.",
    "min_p": "Drop tokens less likely than this share of the likeliest.",
    "repetition_penalty": "Divides the logits of tokens in the prompt or the answer; 1 is none.",
    "presence_penalty": "Taken from the logits of tokens already in the answer.",
    "drafter": "head, lookup, head+lookup, or one from an installed package. Default: head.",
    "draft_model": "A small model with the same tokens, to draft with.",
    "verifier": "For sampling: coupled (the same text at every block size), rejection or block.",
    "policy": "Chooses each round's depth within the block size: fixed, auto, or one from an installed package.",
    "kv_type": "The KV cache's type, or K/V: auto (the dtype), f16, bf16, f32, q8_0, q4_0, turbo4 or turbo3.",
    "expert_cache": "Stream routed experts from disk into this many slots per layer, or this much memory (2GB).",
    "file_cache": "Let the system cache the experts that are streamed. Turn it off to time the disk.",
    "min_confidence": "Stop drafting at the first draft less confident than this.",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mtp-bench {version('mtp-bench')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")]


def new_app(**options: Any) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    return typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=settings, **options)


def printable(text: str) -> str:
    """Shows control characters as escapes, so that no text can steer the terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def note(text: str) -> None:
    """One line on standard error."""
    print(printable(" ".join(text.splitlines())), file=sys.stderr, flush=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, allow_nan=False))


def print_table(rows: Iterable[Sequence[str]], right_from: int | None = None, file: TextIO | None = None) -> None:
    """Aligned columns that never wrap or cut a figure, however narrow the terminal."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        right = len(row) if right_from is None else right_from
        padded = (cell.rjust(widths[i]) if i >= right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(padded).rstrip(), file=file)


def whole_numbers(text: str, flag: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise MtpError(f"{flag} takes whole numbers separated by commas, not {text!r:.60}") from None


def block_size(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    if not (re.fullmatch(r"\s*[0-9]{1,2}\s*", text) and 1 <= int(text) <= 16):
        raise MtpError(f"--block-size takes a whole number from 1 to 16, or auto, not {text!r:.60}")
    return int(text)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields report(done, total). It draws only when called, so that it takes no time from a trial."""
    if not sys.stderr.isatty():
        shown = 0

        def log(done: int, total: int) -> None:
            nonlocal shown
            if (fifths := 5 * done // max(total, 1)) > shown:
                shown = fifths
                note(f"{label}: {done / total:.0%}")

        yield log
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


@contextmanager
def prefill_progress() -> Iterator[Callable[[int, int], None]]:
    """A progress bar that appears only once the prompt has taken a while."""
    with ExitStack() as stack:
        began, bars = time.monotonic(), list[Callable[[int, int], None]]()

        def report(done: int, total: int) -> None:
            if not bars and done < total and time.monotonic() - began > 2:
                bars.append(stack.enter_context(progress_bar("prefill")))
            for bar in bars:
                bar(done, total)

        yield report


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
