"""`moe-ext demo`."""

from pathlib import Path

import click

from megatron_moe_ext.cli.launching import print_mismatch, run_jobs, step_line
from megatron_moe_ext.cli.output import json_option, print_json, say

_DATA = Path(__file__).parents[1] / "demo"


@click.command("demo")
@json_option
def command(as_json: bool) -> None:
    """Replay and train on real vLLM rollouts of a tiny model.

    The model is a Qwen3-MoE, and runs on 2 ranks.
    """
    from megatron_moe_ext.launcher.settings import Job, TrainJob
    from megatron_moe_ext.settings import load_settings

    common = {
        "model": _DATA / "qwen3moe_dense0",
        "rollouts": [_DATA / "qwen3moe_dense0.bf16.jsonl"],
        "parallel": {"ep": 2, "packed": True},
    }
    training = {
        "steps": 4,
        "lr": 1e-5,
        "plugin": {"spare_experts_per_rank": 1, "balance_for": "tokens"},
    }
    jobs = [load_settings(Job, common), load_settings(TrainJob, common | training)]
    result = run_jobs(jobs, cpu_ok=True)
    if as_json:
        return print_json(result["replay"] | {"steps": result["steps"]})
    say("\n1. Replay: bf16 rollouts from vLLM, scored by Megatron in fp32 at EP=2")
    print_mismatch(result["replay"])
    say("\n2. GRPO on the replayed routes, with one spare expert slot per rank")
    say("Imbalance is the busiest rank over the mean, without -> with balancing.\n")
    for step in result["steps"]:
        say(step_line(step))
