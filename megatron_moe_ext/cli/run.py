"""`moe-ext run`."""

import os
import signal
from pathlib import Path

import click

from megatron_moe_ext.config import resolve_config
from megatron_moe_ext.errors import MoeExtError

_STARTUP = Path(__file__).parents[1] / "integrations" / "startup"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--config", metavar="FILE", help="The plugin's settings. [default: $MOE_EXT_CONFIG]")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(config: str | None, words: tuple[str, ...]) -> None:
    """Run an unmodified launcher with the plugin.

    Every Python process that COMMAND starts gets the plugin when it imports Megatron, and the
    integration of verl, ms-swift, slime, miles, NeMo-RL or Megatron-LM when it imports that
    trainer. For example:

    \b
        moe-ext run --config plugin.yaml -- torchrun pretrain_gpt.py ...

    This checks the YAML or JSON config, sets MOE_EXT_CONFIG, extends PYTHONPATH, and becomes
    COMMAND, with its signals and exit code. A script that replaces PYTHONPATH loses the plugin.
    """
    environment = dict(os.environ)
    source = config or environment.get("MOE_EXT_CONFIG")
    if config == "":
        raise MoeExtError("--config is empty. Pass a file, or leave the option out.")
    if source:
        source = environment["MOE_EXT_CONFIG"] = os.path.abspath(os.path.expanduser(source))
        if os.path.exists(source) and not os.path.isfile(source):
            raise MoeExtError(f"{source} is no regular file. Every rank reads it, so pass one.")
    resolve_config(source or None)  # now, and not on every rank once the job has started
    folders = [str(_STARTUP), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would COMMAND
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise MoeExtError(
            f"Cannot start {words[0]!r}: {reason}. Put a program and its arguments after --, "
            "unquoted, as in: moe-ext run -- python train.py. Start a script with its interpreter, "
            "and put env in front of NAME=VALUE."
        ) from None
