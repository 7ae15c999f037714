"""The `moe-ext` command."""

import importlib
import warnings

import click

from megatron_moe_ext import __version__
from megatron_moe_ext.cli.output import note
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning, explaining_imports

_COMMANDS = ["run", "verify", "demo", "replay", "train", "check", "stats", "plan", "compare"]


class _Commands(click.Group):
    """Imports only the command that runs, and turns bad input into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{name}").command if name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", MoeExtWarning)
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            try:
                with explaining_imports():
                    return super().invoke(ctx)
            except MoeExtError as error:
                note(f"Error: {error}")
                ctx.exit(2)


@click.group(cls=_Commands, context_settings={"show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Routing replay, expert statistics and load balancing for Megatron-Core.

    Commands exit with 0 on success, 1 when a check finds a fault, and 2 on bad input.
    """
