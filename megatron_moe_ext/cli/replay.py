"""`moe-ext replay`."""

from typing import Any

import click

from megatron_moe_ext.cli.launching import Result, print_mismatch, run_jobs
from megatron_moe_ext.cli.output import json_option, print_json, print_table, say
from megatron_moe_ext.diagnosis.verdict import MAX_K3

_WORST_SHOWN = 5
_SIZES = {
    "tp": "Tensor parallel size. Above 1 it turns on sequence parallelism.",
    "pp": "Pipeline stages.",
    "vpp": "Model chunks per pipeline stage.",
    "cp": "Context parallel size.",
    "ep": "Expert parallel size.",
    "etp": "Expert tensor parallel size.",
    "ranks": "All ranks; the surplus is data parallel. [default: the fewest that fit]",
}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Read `--rollouts A B` as `--rollouts A --rollouts B`, so that shell patterns work."""
        spread: list[str] = []
        flag = None
        for arg in args:
            if arg.startswith("-"):
                flag = arg.partition("=")[0]
            elif flag == "--rollouts" and spread[-1] != flag:
                spread.append(flag)
            spread.append(arg)
        return super().parse_args(ctx, spread)


def _size_options(command: Any) -> Any:
    for name, text in reversed(_SIZES.items()):
        command = click.option(f"--{name}", type=click.IntRange(1), metavar="N", help=text)(command)
    return command


@click.command("replay", cls=_Command)
@click.option("--model", required=True, metavar="DIR", help="A Hugging Face checkpoint folder.")
@click.option(
    "--rollouts",
    required=True,
    multiple=True,
    metavar="FILE...",
    help="Files, folders or glob patterns of rollouts with logprobs. Sampling masks are used.",
)
@_size_options
@click.option("--packed", is_flag=True, help="Pack each micro-batch instead of padding it.")
@click.option("--dtype", type=click.Choice(["fp32", "bf16"]), default="fp32", show_default=True)
@click.option(
    "--temperature",
    type=click.FloatRange(0.01, 100),
    default=1.0,
    show_default=True,
    metavar="T",
    help="The temperature at which the engine took its log-probs. 1 for raw ones.",
)
@click.option(
    "--max-k3",
    type=click.FloatRange(0, min_open=True),
    default=MAX_K3,
    show_default=True,
    metavar="K3",
    help="The most mismatch with replay that is put down to rounding.",
)
@click.option("--micro-batch-size", type=click.IntRange(1), metavar="N", default=2)
@click.option("--spare-experts", type=click.IntRange(0), metavar="N", default=0, help="Per rank.")
@click.option("--dump", metavar="DIR", help="Dump each MoE layer's tensors, for `moe-ext compare`.")
@click.option("--timeout", type=float, default=600, help="Seconds that a rank waits for another.")
@json_option
def command(as_json: bool, spare_experts: int, dump: str | None, **settings: Any) -> None:
    """Compare Megatron with the engine, without and with replay."""
    from megatron_moe_ext.launcher.settings import Job
    from megatron_moe_ext.settings import load_settings

    parallel = {name: size for name in [*_SIZES, "packed"] if (size := settings.pop(name))}
    # The diagnosis below says more than the alarms of a training step would.
    plugin: Result = {"min_agreement": 0, "max_fallback_fraction": 1}
    plugin |= {"spare_experts_per_rank": spare_experts, "balance_for": "tokens", "dump_path": dump}
    job = load_settings(Job, settings | {"parallel": parallel, "plugin": plugin})
    result = run_jobs([job])["replay"]
    findings = result["diagnosis"]["findings"] + result["verdict"]["findings"]
    if as_json:
        print_json(result)
    else:
        print_mismatch(result)
        if spare_experts:
            before, after = result["rank_imbalance_unbalanced"], result["rank_imbalance"]
            say(f"Busiest rank over mean {before:.3f}, with balancing {after:.3f}")
        _print_agreement(result["diagnosis"])
        _print_findings(findings, [row["name"] for row in result["diagnosis"]["rollouts"]])
    raise SystemExit(1 if findings else 0)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _print_agreement(diagnosis: Result) -> None:
    say()
    layers = diagnosis["layers"]
    print_table(["Layer", "Agreement"], ([r["layer"], _percent(r["agreement"])] for r in layers))
    worst: list[Result] = sorted(diagnosis["rollouts"], key=lambda row: row["agreement"] or 0)
    keys = ["agreement", "prompt_agreement", "generation_agreement"]
    say()
    print_table(
        ["Rollouts, lowest first", "Agreement", "Prompt", "Generation"],
        (
            [row["name"].rpartition("/")[2], *(_percent(row[key]) for key in keys)]
            for row in [*worst[:_WORST_SHOWN], diagnosis | {"name": "all"}]
        ),
    )


def _print_findings(findings: list[Result], names: list[str]) -> None:
    for found in findings:
        numbers, cause = found["rollouts"], found["cause"].replace("_", " ")
        say(f"\nFault in {len(numbers)} of {len(names)} rollouts: {cause}.")
        if 0 < len(numbers) < len(names):
            say(f"The first is {names[numbers[0]]}.")
        say(f"{found['evidence']}\n{found['remedy']}")
    if not findings:
        say("\nNo fault found.")
