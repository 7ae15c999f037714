"""How commands print: results on stdout, everything else on stderr."""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_watcher

_LARGE_FILE = 2**20  # bytes
FEW = 5  # How much of a long list is shown without --all.

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, uncut.")
all_option = click.option("--all", "show_all", is_flag=True, help=f"List all, not the top {FEW}.")


def _plain(text: object) -> str:
    """Text from a file must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    click.echo(_plain(text), err=True)


def say(text: str = "") -> None:
    click.echo(_plain(text))


def print_json(result: Mapping[str, object]) -> None:
    """JSON has no NaN or infinity, so they print as null."""
    click.echo(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(name), justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_plain(cell)) for cell in row))
    Console().print(table)


def print_top(header: Sequence[str], rows: Sequence[Sequence[object]], show_all: bool) -> None:
    """A table whose first rows matter most."""
    print_table(header, rows if show_all else rows[:FEW])
    if rows[FEW:] and not show_all:
        say(f"--all lists the other {len(rows) - FEW:,}.")


@contextmanager
def progress_bar(text: str) -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar on stderr, if that is a terminal. Yields a function of the text, done and total.

    The bar also follows each file that is read inside the block.
    """
    console = Console(stderr=True)
    # FORCE_COLOR makes rich take a log file for a terminal.
    if not (console.file.isatty() and console.is_interactive) or "LOCAL_RANK" in os.environ:
        yield lambda text, done, total: None
        return
    label = TextColumn("{task.description}", markup=False)
    progress = Progress(
        *(label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
        console=console,
        transient=True,
        redirect_stdout=Console().file.isatty(),  # results then go above the bar
    )
    task, shown = progress.add_task(text, total=None), text

    def update(text: str, done: int, total: int | None) -> None:
        nonlocal task, shown
        if text != shown:  # a new task forgets the last one's total and speed
            progress.remove_task(task)
            task, shown = progress.add_task(text, total=total), text
        progress.update(task, completed=done)

    def watch(file: io.BufferedReader) -> io.BufferedReader:
        if (size := os.fstat(file.fileno()).st_size) < _LARGE_FILE:
            return file
        update(f"Reading {_plain(os.path.basename(file.name))[-40:]}", 0, size)
        return io.BufferedReader(progress.wrap_file(file, size, task_id=task), _LARGE_FILE)  # type: ignore[arg-type]

    previous = read_watcher.set(watch)
    try:
        with progress:
            yield update
    finally:
        read_watcher.reset(previous)


def protect_input(source: Path, *outputs: Path | None) -> None:
    for output in outputs:
        if output is not None and output.resolve() == source.resolve():
            raise MoeExtError(f"{output} is the input. Choose another name for the output.")
