"""`moe-ext stats`: whether a run's replay was healthy, and how evenly it used its experts."""

import textwrap
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from megatron_moe_ext.checks import MAX_LAYERS
from megatron_moe_ext.cli.output import (
    json_option,
    note,
    print_json,
    print_table,
    progress_bar,
    protect_input,
    say,
)
from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import local_path, write_file
from megatron_moe_ext.loads import partial_load
from megatron_moe_ext.replica_plan.estimate import ATTENTION, Estimate, Job, estimate
from megatron_moe_ext.stats.files import parse_step_range
from megatron_moe_ext.stats.health import balancing_text, finding_texts, replay_health
from megatron_moe_ext.stats.reader import read_statistics
from megatron_moe_ext.stats.report import render_report, table
from megatron_moe_ext.stats.statistics import Statistics, sound_counts, step_findings
from megatron_moe_ext.stats.summary import HEADER, Summary


class _LocalPath(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Path:
        return local_path(value)


PATH = _LocalPath()
steps_option = click.option(
    "--steps", metavar="START-STOP", help="Use only these steps; STOP is not included."
)
model_layers_option = click.option(
    "--model-layers",
    type=click.IntRange(1, MAX_LAYERS),
    help="The model's layer count, dense ones included, where the input does not record it.",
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
    return click.option(
        _flag(name), type=kind, help=f"{text} Default: {default or getattr(Job, name)}."
    )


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
    "Spare slots",
    "Expert time saved",
    "Seconds saved a step",
    "MB sent a step",
    "MB kept a rank",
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
        "transfers.\nThe figures cover all layers; the MB sent cover all ranks of an EP group.\n"
        "Layers that replica_memory_mb has no room for send their replicas in every micro-batch."
    )


@click.command("stats")
@click.argument("path", type=PATH)
@click.option(
    "--ranks", type=click.IntRange(min=1), help="EP size to judge by. Default: the recorded one."
)
@steps_option
@click.option("--report", type=PATH, help="Write one HTML page.")
@click.option("--logical-count", type=PATH, help="Write SGLang's .json or .pt counts.")
@model_layers_option
@click.option(
    "--expert-mb",
    type=float,
    help="One expert's bf16 weights in MB. Estimates what 1, 2 and 4 spare slots would save.",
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
@json_option
def command(
    path: Path,
    ranks: int | None,
    steps: str | None,
    report: Path | None,
    logical_count: Path | None,
    model_layers: int | None,
    as_json: bool,
    **job_options: Any,
) -> None:
    """Show a run's replay health and expert load.

    PATH is a run log, a statistics folder or an SGLang recording.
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
    if statistics.metrics is not None:
        for headline, *lines in [health.text], *finding_texts(statistics):
            say(textwrap.fill(headline, 100))
            for line in lines:
                say(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))
            say()
    print_table(HEADER, (layer.cells() for layer in summary.layers))
    say(f"\n{summary.scope}.")
    say(f"Imbalance {summary.mean_imbalance:.3f}: {summary.measure}.")
    if summary.num_ranks is None:
        say("Give --ranks for the imbalance of ranks.")
    if statistics.metrics is not None:
        say("\n" + textwrap.fill(f"Balancing. {balancing_text(statistics)}", 100))
    if job:
        say("\nWhat spare slots would save (modelled, not measured):")
        print_table(_ESTIMATE_HEADER, map(_cells, estimates))
        say(f"\n{_assumed(job)}")
