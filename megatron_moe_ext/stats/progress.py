"""A progress bar for reads that turn out to be long."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_QUIET_SECONDS = 0.5


def with_progress(items: Sequence[_Item], text: str) -> Iterator[_Item]:
    """Yield `items`. The bar goes to stderr, and only if that is a terminal."""
    start, shown = time.monotonic(), sys.stderr is not None and sys.stderr.isatty()
    for done, item in enumerate(items):
        if shown and time.monotonic() - start >= _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import track

            yield from track(items[done:], text, console=Console(stderr=True), transient=True)
            return
        yield item
