"""Kinds of options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from megatron_moe_ext.files import local_path


class _LocalPath(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        return local_path(value)


PATH = _LocalPath()


def count_option(
    flag: str, text: str, least: int = 1, most: int | None = None, **more: Any
) -> Callable:
    return click.option(flag, type=click.IntRange(least, most), metavar="N", help=text, **more)
