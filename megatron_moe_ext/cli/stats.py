"""`moe-ext stats`: whether a run's replay was healthy, and how evenly it used its experts."""

import textwrap
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from megatron_moe_ext.checks import MAX_LAYERS
from megatron_moe_ext.cli.options import PATH, count_option
from megatron_moe_ext.cli.output import (
    all_option,
    json_option,
    note,
    print_json,
    print_table,
    print_top,
    progress_bar,
    protect_input,
    say,
)
from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import write_file
from megatron_moe_ext.loads import partial_load
from megatron_moe_ext.replica_plan.estimate import ATTENTION, Estimate, Job, estimate
from megatron_moe_ext.stats.files import parse_step_range
from megatron_moe_ext.stats.health import Health, balancing_text, finding_texts, replay_health
from megatron_moe_ext.stats.reader import read_statistics
from megatron_moe_ext.stats.report import render_report, table
from megatron_moe_ext.stats.statistics import Statistics, sound_counts, step_findings
from megatron_moe_ext.stats.summary import HEADER, Summary

steps_option = click.option("--steps", metavar="START-STOP", help="Use steps START to STOP - 1.")
model_layers_option = count_option(
    "--model-layers",
    "The model's layer count, dense ones included. Only TensorRT-LLM's folders lack it.",
    most=MAX_LAYERS,
)


def range_option(flag: str, text: str | None) -> range | None:
    with naming(flag):
        return None if text is None else parse_step_range(text)


def read_source(path: Path, steps: str | None, model_layers: int | None) -> Statistics:
    window = range_option("--steps", steps)
    with progress_bar("Reading the steps"):
        statistics = read_statistics(path, steps=window, num_model_layers=model_layers)
    if not statistics.counts.any() and not step_findings(statistics):
        raise MoeExtError(f"{path}: every count is zero, so nothing was recorded. Record again.")
    return statistics


def partial_source(statistics: Statistics) -> str:
    """Why the counts look partial, or nothing. A run log always has those of all ranks."""
    return partial_load(statistics.counts.sum(0)) if statistics.metrics is None else ""


def _flag(name: object) -> str:
    return f"--{name}".replace("_", "-")


def _job_option(name: str, kind: type, text: str, default: object = None) -> Callable:
    text += f" [default: {default or getattr(Job, name)}]"
    return click.option(_flag(name), type=kind, metavar="N", help=text)


def _job(options: dict[str, Any], recorded: dict[str, int]) -> Job | None:
    given = {name: value for name, value in options.items() if value is not None}
    if given and "expert_mb" not in given:
        raise MoeExtError(
            f"{_flag(min(given))} is for the estimate of what spare slots would save. Give "
            "--expert-mb too."
        )
    try:
        return Job(**recorded | given) if given else None
    except ValidationError as error:
        first = error.errors()[0]
        raise MoeExtError(f"{_flag(first['loc'][0])}: {first['msg']}.") from None


_ESTIMATE_HEADER = (
    "Spare slots\na rank",
    "Expert time\nsaved",
    "Seconds saved\na step",
    "MB sent a step\nby an EP group",
    "MB of replicas\nkept a rank",
)


def _cells(row: Estimate) -> tuple[object, ...]:
    return (
        row.spare_slots,
        f"{row.share_saved:.1%}",
        f"{row.seconds_saved_per_step:.3g}",
        f"{row.mb_sent_per_step:,.0f}",
        f"{row.memory_mb_per_rank:,.0f}",
    )


def _assumed(job: Job) -> str:
    return (
        f"Assumed: micro-batches of {job.tokens_per_rank:,} tokens a rank at top-{job.topk}, "
        f"{job.micro_batches} a step and all alike, on {job.pp_size} pipeline stage(s).\n"
        f"Links of {job.near_link_mb_s:,.0f} MB/s in a node and {job.far_link_mb_s:,.0f} between "
        f"nodes, and experts at {job.expert_gflops:,.0f} GFLOP/s.\n"
        f"Attention takes {ATTENTION:.0%} of the time of evenly loaded experts, and hides "
        "transfers.\nThe figures cover all layers.\n"
        "Layers that --replica-memory-mb has no room for send their replicas in every micro-batch."
    )


@click.command("stats")
@click.argument("path", type=PATH)
@count_option(
    "--ranks",
    "The EP size for the imbalance. By default, the recorded one. An SGLang file has none, so "
    "single experts are compared.",
)
@steps_option
@click.option("--report", type=PATH, help="Write one self-contained HTML page, with charts.")
@click.option(
    "--logical-count",
    type=PATH,
    help="Write the counts as .json or .pt, for SGLang's --init-expert-location. Steps whose "
    "routes did not belong to them are left out.",
)
@model_layers_option
@all_option
@json_option
@click.option(
    "--expert-mb",
    type=float,
    metavar="MB",
    help="Estimate what 1, 2 and 4 spare slots would save, if one expert's bf16 weights take this "
    "much. The options below describe the job for that estimate.",
)
@_job_option("near_link_mb_s", float, "A rank's link within its node, in MB/s.")
@_job_option("far_link_mb_s", float, "A rank's link to other nodes, in MB/s.")
@_job_option("expert_gflops", float, "The speed at which a rank runs experts, in GFLOP/s.")
@_job_option("ranks_per_node", int, "EP ranks that share a node.")
@_job_option("tokens_per_rank", int, "A rank's router rows in one micro-batch.")
@_job_option("topk", int, "Experts that each token chooses.", "as recorded, or 8")
@_job_option("micro_batches", int, "Micro-batches in a step. Replicas are kept over them.")
@_job_option("pp_size", int, "Pipeline stages, which share the layers.", "as recorded, or 1")
@_job_option("replica_memory_mb", int, "A rank's budget for replicas.", "as recorded, or 2000")
def command(
    path: Path,
    ranks: int | None,
    steps: str | None,
    report: Path | None,
    logical_count: Path | None,
    model_layers: int | None,
    show_all: bool,
    as_json: bool,
    **job_options: Any,
) -> None:
    """Show a run's replay health and expert load.

    PATH is a run log or one of its files, a statistics folder of this plugin or TensorRT-LLM, or
    SGLang's logical_count as .pt or .json. Only a run log gets a verdict on replay, with the latest
    finding of each cause. The exit code is 0 for every verdict, so scripts should read
    replay.verdict of --json: "no alarm" is the healthy one.

    The imbalance is the busiest rank's load over the mean, in a whole step, before balancing, and
    with the experts in order. 1 is even. TensorRT-LLM's imbalance-ratio is this minus 1.
    """
    statistics = read_source(path, steps, model_layers)
    job = _job(job_options, statistics.job)
    if doubt := partial_source(statistics):
        if logical_count:
            raise MoeExtError(f"{path}: {doubt} SGLang would plan from them.")
        note(f"Warning: {doubt}")
    with naming("--ranks"):
        summary = Summary(statistics, ranks)
    protect_input(path, logical_count, report)
    estimates, modelled = [], {}
    if job:
        if summary.num_ranks is None:
            raise MoeExtError(f"{path} does not record an EP size to estimate for. Give --ranks.")
        counts = sound_counts(statistics)
        estimates = estimate(counts, summary.num_ranks, job, Config().min_balancing_gain)
        rows = [asdict(row) for row in estimates]
        modelled = {"modelled_savings": {"assumed": asdict(job), "estimates": rows}}
    if logical_count:
        statistics.save_logical_count(logical_count)
        note(f"Wrote {logical_count}")
    if report:
        section = "<p>Give <code>--expert-mb</code> to estimate it for your cluster.</p>"
        if job:
            section = f"{table(_ESTIMATE_HEADER, map(_cells, estimates))}<p>{_assumed(job)}</p>"
        page = render_report(statistics, summary, path.resolve().name, section)
        write_file(report, page.encode(errors="replace"))
        note(f"Wrote {report}")
    health = replay_health(statistics)
    if as_json:
        print_json(
            {
                "num_experts": summary.num_experts,
                "num_ranks": summary.num_ranks,
                "steps": summary.steps,
                "imbalance": summary.mean_imbalance,
                "imbalance_by_step": summary.imbalance.mean(1).tolist(),
                "layers": [asdict(layer) for layer in summary.layers],
                "replay": {
                    **asdict(health),
                    "findings": [{"step": n, **found} for n, found in step_findings(statistics)],
                    "absent_steps": [[run[0], run[-1]] for run in statistics.absent_steps],
                },
                **modelled,
            }
        )
        return
    _print(statistics, health, summary, show_all)
    if job:
        say("\nWhat spare slots would save (modelled, not measured):")
        print_table(_ESTIMATE_HEADER, map(_cells, estimates))
        say(f"\n{_assumed(job)}")


def _print(statistics: Statistics, health: Health, summary: Summary, show_all: bool) -> None:
    load = [f"Imbalance {summary.mean_imbalance:.3f}: {summary.measure}.", f"{summary.scope}."]
    if summary.num_ranks is None:
        load.append("Give --ranks for the imbalance of ranks.")
    sections = [load]
    if statistics.metrics is not None:
        load.append(balancing_text(statistics))
        sections = [health.text.splitlines(), *finding_texts(statistics), load]
    for headline, *lines in sections:
        say(textwrap.fill(headline, 100))
        for line in lines:
            say(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))
        say()
    layers = sorted(summary.layers, key=lambda layer: -layer.imbalance)
    print_top(["Layers,\nworst first", *HEADER[1:]], [row.cells() for row in layers], show_all)
