"""Running launcher jobs from a command, and printing their results."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from megatron_moe_ext.cli.output import note, print_table, progress_bar, say
from megatron_moe_ext.errors import require_megatron

if TYPE_CHECKING:
    from megatron_moe_ext.launcher.settings import Job

Result = dict[str, Any]


def run_jobs(jobs: Sequence["Job"], *, cpu_ok: bool = False, show_steps: bool = False) -> Result:
    """The `replay` result and the training `steps`. Exits on every rank but the first."""
    require_megatron()
    from megatron_moe_ext.launcher.ranks import launch

    result: Result = {"steps": []}

    def on_event(event: Result) -> None:
        kind = event.pop("event")
        if kind == "progress":
            update(event["text"], event["done"], event["total"])
        elif kind == "note":
            note(event["text"])
        elif kind == "step":
            result["steps"].append(event)
            if show_steps:
                print(step_line(event), flush=True)
        else:
            result[kind] = event

    with progress_bar("Reading the rollouts") as update:
        launch(jobs, on_event, cpu_ok=cpu_ok)
    if os.environ.get("RANK", "0") != "0" and "LOCAL_RANK" in os.environ:
        raise click.exceptions.Exit(0)
    return result


def step_line(step: Result) -> str:
    if "reward" in step:
        return (
            f"step {step['step']}  reward {step['reward']:.3f}  k3 {step['k3_kl']:.1e}  "
            f"gap {step['max_logprob_gap']:.3f}  agreement {step['engine_agreement']:.1%}  "
            f"grad {step['grad_norm']:.3f}  imbalance "
            f"{step['moe/rank_imbalance_unbalanced']:.3f} -> {step['moe/rank_imbalance']:.3f}"
        )
    return (
        f"step {step['step']}  loss {step['loss']:+.4f}  grad {step['grad_norm']:.3f}  "
        f"agreement {step['moe/agreement']:.1%}  fallback {step['moe/fallback_fraction']:.1%}  "
        f"imbalance {step['moe/rank_imbalance_unbalanced']:.3f} -> {step['moe/rank_imbalance']:.3f}"
    )


def print_mismatch(result: Result) -> None:
    say(f"{result['rollouts']} rollouts, {result['generated_tokens']} generated tokens\n")
    rows = [
        ("k3 KL", "k3_kl", ".2e"),
        ("Largest log-prob gap", "max_logprob_gap", ".2e"),
        ("Tokens off by more than 2x", "extreme_share_2", ".2%"),
    ]
    print_table(
        ["Trainer against engine", "Own top-k", "Replayed"],
        (
            [label, *(format(result[mode][key], style) for mode in ("live", "replay"))]
            for label, key, style in rows
        ),
    )
    say(f"\nAgreement {result['agreement']:.1%}, fallback {result['fallback_fraction']:.1%}")
