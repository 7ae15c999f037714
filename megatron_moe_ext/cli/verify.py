"""`moe-ext verify`."""

import math
from typing import Any

import click

from megatron_moe_ext.cli.output import json_option, note, print_json, print_table, say
from megatron_moe_ext.errors import MoeExtError, require_megatron


def _number(value: float | None, style: str) -> str:
    return "-" if value is None or math.isnan(value) else format(value, style)


def _print(result: dict[str, Any]) -> None:
    say(", ".join(f"{key} {value}" for key, value in result["setup"].items()) + "\n")
    print_table(
        ["Check", "Loss error", "Gradient error", "Result"],
        (
            [
                row["name"],
                *(_number(row[key], ".1e") for key in ("loss", "gradient")),
                "passed" if row["passed"] else "FAILED",
            ]
            for row in result["checks"]
        ),
    )
    say(f"Tolerance: {_number(result['tolerance'], '.1e')}\n")
    if timing := result["timing"]:
        rows, stock = [], timing["steps"]["stock"]["seconds"]
        for mode, step in timing["steps"].items():
            times = f"{step['seconds'] * 1000:.1f}", f"{step['seconds'] / stock:.2f}"
            others = _number(step["peak_mb"], ",.0f"), _number(step["imbalance"], ".2f")
            rows.append([mode, *times, *others])
        print_table(["Step", "ms", "Over stock", "Peak MB", "Imbalance"], rows)
        say(f"The load is {timing['load']}. {timing['verdict'] or ''}".strip() + "\n")
    if result["not_covered"]:
        say("Not covered:")
        for reason, changes in result["not_covered"].items():
            say(f"- {reason}: {', '.join(changes)}")
        say()
    last = result["checks"][-1]
    say("Passed." if result["passed"] else f"The check '{last['name']}' failed. {last['detail']}")


@click.command("verify")
@click.argument("job_file")
@click.option("--run-log", metavar="PATH", help="Time the steps on the load of this run.")
@click.option("--ranks", type=click.IntRange(1, 256), help="CPU ranks to start, without torchrun.")
@json_option
def command(job_file: str, run_log: str | None, ranks: int | None, as_json: bool) -> None:
    """Check replay and balancing on your own ranks.

    JOB_FILE is YAML with Megatron's settings under `megatron` and ours under `plugin`. A job writes
    its own if its config has verify_job_path. Start this as the job itself is started:

    \b
        torchrun --nproc-per-node 8 -m megatron_moe_ext verify job.yaml

    Without torchrun it uses CPU ranks, and says what that leaves out.
    """
    from megatron_moe_ext.settings import load_settings
    from megatron_moe_ext.stats.reader import read_statistics
    from megatron_moe_ext.stats.statistics import sound_counts
    from megatron_moe_ext.verify.job import Job

    job, load = load_settings(Job, job_file), None
    if run_log is not None:
        load = sound_counts(read_statistics(run_log)).sum(0)
        if not len(load := load[load.any(axis=1)]):
            raise MoeExtError(f"{run_log} counts no token. Give the log of a run that trained.")
    require_megatron()
    from megatron_moe_ext.verify.launch import launch

    latest: dict[str, Any] = {}

    def on_event(event: dict[str, Any]) -> None:
        if event["event"] == "note":
            return note(event["text"])
        latest.update(event)
        if event["event"] == "check":
            note(f"Checking: {event['name']}")
        else:  # at once, because a rank that hangs then ends without returning
            (print_json if as_json else _print)(event["result"])

    try:
        launch(job, load, ranks, on_event)
    except (click.ClickException, RuntimeError) as error:
        if latest.get("event") == "result":
            raise click.exceptions.Exit(1) from error
        if latest:
            on_event({"event": "result", "result": latest["result"]})
        raise
    if latest and not latest["result"]["passed"]:  # only the first rank hears of it
        raise click.exceptions.Exit(1)
