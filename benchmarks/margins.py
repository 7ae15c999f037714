"""How far sound and wrong routes lie from the line at which a step stops.

python -m benchmarks.margins MODEL ROLLOUTS
"""

import dataclasses
import warnings

import click
import numpy as np
import torch

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import Policy
from tests.support import ranks


def _with_rows(rollouts, rows):
    pairs = zip(rollouts, rows, strict=True)
    return [dataclasses.replace(item, routes=ids) for item, ids in pairs]


def _round_to_fp8(policy):
    for weight in (w.data for w in policy.model[0].parameters() if w.ndim == 2):
        scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
        weight.copy_((weight / scale).to(torch.float8_e4m3fn).to(weight.dtype) * scale)


def _measure(model, path):
    warnings.simplefilter("ignore")
    policy, rollouts = Policy(model, micro_batch_size=1), list(ext.read_rollouts(path, model=model))
    rows = [item.routes.expert_ids[:-1] for item in rollouts]
    others = [np.resize(rows[n - 1], ids.shape) for n, ids in enumerate(rows)]

    def show(name, samples):
        try:
            policy.score(samples)
        except ext.FindingError:
            name += ", stopped"
        report = policy.moe.last_report
        counts = report._totals.agreement
        by_layer, by_chance = counts.layers.sum(axis=1), counts.overlap_by_chance
        overlap = (by_layer[:, 2] / by_layer[:, 1] - by_chance) / (1 - by_chance)
        causes = ", ".join(found.cause for found in report.findings) or "no finding"
        print(
            f"{name:36}agreement {report.metrics()['moe/agreement']:6.1%}, overlap by layer "
            f"{overlap.min():.2f} to {overlap.max():.2f}, {causes}",
            flush=True,
        )

    show("As the engine gave them", rollouts)
    for shift in (1, 20):
        show(f"Shifted by {shift}", _with_rows(rollouts, [np.roll(ids, shift, 0) for ids in rows]))
    show("Another sample's", _with_rows(rollouts, others))
    _round_to_fp8(policy)
    show("Weights rounded to FP8", rollouts)


@click.command()
@click.argument("model")
@click.argument("rollouts")
def main(model, rollouts):
    ranks.run(1, _measure, model, rollouts, timeout=3600)


if __name__ == "__main__":
    main()
