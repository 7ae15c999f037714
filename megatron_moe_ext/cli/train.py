"""`moe-ext train`."""

import click

from megatron_moe_ext.cli.launching import run_jobs
from megatron_moe_ext.cli.output import json_option, print_json


class _Command(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from megatron_moe_ext.launcher.settings import TrainJob  # keeps torch out of moe-ext --help
        from megatron_moe_ext.settings import describe_keys

        with formatter.section("Keys of CONFIG (a.b is the key b in the section a)"):
            formatter.write_dl(list(describe_keys(TrainJob)), col_max=32)


@click.command("train", cls=_Command)
@click.argument("config")
@json_option
def command(config: str, as_json: bool) -> None:
    """Run GRPO on a live vLLM or SGLang, or on saved rollouts.

    CONFIG is a YAML file with the keys below, which the manual explains.
    """
    from megatron_moe_ext.launcher.settings import read_train_job

    result = run_jobs([read_train_job(config)], show_steps=not as_json)
    if as_json:
        print_json(result)
