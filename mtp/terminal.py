"""Writing to a terminal: safe text, notes, JSON, tables and progress bars."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_GAP = 2  # between columns
_WIDEST = 24  # a wider cell may wrap, if its table would not fit


def printable(text: str) -> str:
    """Shows control characters as escapes, so that no text can steer the terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def note(text: str) -> None:
    """One line on standard error."""
    print(printable(" ".join(text.splitlines())), file=sys.stderr, flush=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, allow_nan=False, default=lambda array: array.tolist()))


def _parts(needed: Sequence[int], keys: int, width: int) -> list[list[int]]:
    """The columns of each table, if they must be split to fit. Each table begins with the first `keys`."""
    parts = [list(range(keys))]
    for column in range(keys, len(needed)):
        if len(parts[-1]) > keys and sum(needed[at] + _GAP for at in [*parts[-1], column]) - _GAP > width:
            parts.append(list(range(keys)))
        parts[-1].append(column)
    return parts


def print_table(
    rows: Iterable[Sequence[str]],
    right_from: int | None = None,
    file: TextIO | None = None,
    header: bool = True,
    keys: int = 1,
) -> None:
    """Prints a table within the terminal's width, or 80 columns, and cuts nothing.

    Headers and long text wrap. If that is not enough, the rest follows as another table with the same first `keys`
    columns. Those from `right_from` on are figures.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    file, cells = file or sys.stdout, [[printable(cell) for cell in row] for row in rows]
    console = Console(file=file, width=None if file.isatty() else 80, color_system=None, force_jupyter=False)
    columns = list(zip(*cells, strict=True))
    figures = range(len(columns) if right_from is None else right_from, len(columns))
    wanted, needed = [], []
    for column in columns:
        widest = max(map(cell_len, column[header:]), default=0)
        title = max(map(cell_len, column[0].split()), default=0) if header else 0
        wanted.append(max(widest, cell_len(column[0]), 1))
        needed.append(max(min(widest, _WIDEST), title, 1))
    for number, part in enumerate(_parts(needed, keys, console.width)):
        spare, shown = console.width + _GAP - sum(needed[at] + _GAP for at in part), []
        for at in part:
            spare -= (extra := max(0, min(spare, wanted[at] - needed[at])))
            heading, side = Text(columns[at][0]), "right" if at in figures else "left"
            shown.append(Column(heading, justify=side, width=needed[at] + extra, overflow="fold"))  # type: ignore[arg-type]
        table = Table(*shown, box=None, show_header=header, pad_edge=False)
        for row in cells[header:]:
            table.add_row(*(Text(row[at]) for at in part))
        with console.capture() as captured:
            console.print(table)
        print(*[""] * bool(number), *(line.rstrip() for line in captured.get().splitlines()), sep="\n", file=file)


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
