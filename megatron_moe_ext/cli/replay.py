"""`moe-ext replay`."""

from typing import Any

import click

from megatron_moe_ext.cli.launching import Result, print_mismatch, run_jobs
from megatron_moe_ext.cli.options import count_option
from megatron_moe_ext.cli.output import all_option, json_option, print_json, print_top, say
from megatron_moe_ext.diagnosis.verdict import MAX_K3

_PARALLEL = "tp", "pp", "vpp", "cp", "ep", "etp", "ranks", "packed"


@click.command("replay")
@click.option("--model", required=True, metavar="DIR", help="A Hugging Face checkpoint folder.")
@click.option(
    "--rollouts",
    required=True,
    multiple=True,
    metavar="FILE...",
    help="Files, folders or glob patterns of rollouts with logprobs. Sampling masks are used.",
)
@click.argument("more_rollouts", nargs=-1, metavar="")  # so that shell patterns work
@count_option("--tp", "Tensor parallel size. Above 1 it turns on sequence parallelism.")
@count_option("--pp", "Pipeline stages.")
@count_option("--vpp", "Model chunks per pipeline stage.")
@count_option("--cp", "Context parallel size.")
@count_option("--ep", "Expert parallel size.")
@count_option("--etp", "Expert tensor parallel size.")
@count_option("--ranks", "All ranks; the surplus is data parallel. By default, the fewest.")
@click.option("--packed", is_flag=True, help="Pack each micro-batch instead of padding it.")
@click.option("--dtype", type=click.Choice(["fp32", "bf16"]), default="fp32", help="Precision.")
@click.option(
    "--temperature",
    default=1.0,
    help="Give it if the engine took its log-probs after dividing the logits by it. SGLang does, "
    "and vLLM by default does not.",
)
@click.option(
    "--max-k3",
    default=MAX_K3,
    help="The most k3 with replay that is put down to rounding, where no token counts for more "
    "than 1. Raise it for a quantized engine, or for rollouts of older weights.",
)
@count_option("--micro-batch-size", "Rollouts in each forward.", default=2)
@count_option("--spare-experts", "Balance the load with N spare slots a rank.", 0, default=0)
@click.option("--dump", metavar="DIR", help="Dump each MoE layer's tensors, for `moe-ext compare`.")
@click.option("--timeout", type=float, default=600, help="Seconds that a rank waits for another.")
@all_option
@json_option
def command(
    show_all: bool, as_json: bool, spare_experts: int, dump: str | None, **settings: Any
) -> None:
    """Compare Megatron with the engine, without and with replay.

    This scores the rollouts with the router's own top-k and with their routes. It exits with 1,
    and names the likely cause, if the routes do not belong to these tokens, layers and weights, or
    if the log-probs differ by more than rounding. A fault in a few short rollouts may be missed.

    k3 estimates the KL divergence between the two sets of log-probs. Agreement is the share of
    routes that equal the router's own top-k, and fallback the share that are missing.

    It starts its own ranks, or acts as one under torchrun. Parallel sizes default to 1.
    """
    from megatron_moe_ext.launcher.settings import Job
    from megatron_moe_ext.settings import load_settings

    settings["rollouts"] += settings.pop("more_rollouts")
    parallel = {name: size for name in _PARALLEL if (size := settings.pop(name))}
    # The diagnosis below says more than the alarms of a training step would.
    plugin: Result = {"min_agreement": 0, "max_fallback_fraction": 1}
    plugin |= {"spare_experts_per_rank": spare_experts, "balance_for": "tokens", "dump_path": dump}
    job = load_settings(Job, settings | {"parallel": parallel, "plugin": plugin})
    result = run_jobs([job])["replay"]
    findings = result["diagnosis"]["findings"] + result["verdict"]["findings"]
    if as_json:
        print_json(result)
    else:
        _print_findings(findings, [row["name"] for row in result["diagnosis"]["rollouts"]])
        print_mismatch(result)
        if spare_experts:
            before, after = result["rank_imbalance_unbalanced"], result["rank_imbalance"]
            say(f"Busiest rank over mean {before:.3f}, with balancing {after:.3f}")
        _print_agreement(result["diagnosis"], show_all)
    raise SystemExit(1 if findings else 0)


def _print_findings(findings: list[Result], names: list[str]) -> None:
    for found in findings:
        numbers, cause = found["rollouts"], found["cause"].replace("_", " ")
        say(f"Fault in {len(numbers)} of {len(names)} rollouts: {cause}.")
        if 0 < len(numbers) < len(names):
            say(f"  The first is {names[numbers[0]]}.")
        say(f"  Evidence: {found['evidence']}\n  Remedy: {found['remedy']}\n")
    if not findings:
        say("No fault found.\n")


def _print_agreement(diagnosis: Result, show_all: bool) -> None:
    def cells(rows: list[Result], name: str, *keys: str) -> list[list[str]]:
        return [
            [str(row[name]).rpartition("/")[2], *(_percent(row[key]) for key in keys)]
            for row in sorted(rows, key=lambda row: row["agreement"] or 0)
        ]

    prompt, generated = keys = "prompt_agreement", "generation_agreement"
    say(
        f"Agreement is {_percent(diagnosis[prompt])} in the prompts and "
        f"{_percent(diagnosis[generated])} in the generated tokens.\n"
    )
    layers = cells(diagnosis["layers"], "layer", "agreement")
    print_top(["Layers, worst first", "Agreement"], layers, show_all)
    say()
    header = "Rollouts, worst first", "Agreement", "In prompt", "In generated"
    print_top(header, cells(diagnosis["rollouts"], "name", "agreement", *keys), show_all)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
