"""Stock, replayed and balanced steps on the same routes, and whether balancing pays."""

from typing import Any

import numpy as np
import torch

from megatron_moe_ext.launcher.world import from_every_rank
from megatron_moe_ext.verify.job import Job
from megatron_moe_ext.verify.trainer import training

_WARM_UP, _ROUNDS = 2, 2  # the modes take turns, so that a drifting machine favours none


def _round(job: Job, plugin: dict[str, Any] | None, load: np.ndarray | None) -> np.ndarray:
    """`[steps, 4]`: seconds, peak MB, MB of replicas sent and imbalance, each the ranks' most."""
    gpu, rows = torch.cuda.is_available(), []
    before = torch.cuda.memory_allocated() if gpu else 0
    with training(job, plugin) as trainer:
        for step in range(_WARM_UP + job.timed_steps):
            if gpu:
                torch.cuda.reset_peak_memory_stats()
            trainer.step(step, load)
            peak = torch.cuda.max_memory_allocated() - before if gpu else np.nan
            sent = trainer.metrics.get("moe/balancing_bytes_sent", 0)
            imbalance = trainer.metrics.get("moe/rank_imbalance", np.nan)
            rows.append([trainer.seconds, peak / 1e6, sent / 1e6, imbalance])
            trainer.update(step)
    return np.max(from_every_rank(rows), axis=0)[_WARM_UP:]


def verdict(replayed: dict[str, Any], balanced: dict[str, Any]) -> str:
    """A difference counts only if the middle halves of the two modes' times do not meet."""
    change = abs(balanced["seconds"] / replayed["seconds"] - 1)
    if not balanced["sent_mb"]:
        return "Balancing does not pay: it found no replica worth sending."
    if balanced["quartiles"][1] < replayed["quartiles"][0]:
        return f"Balancing pays: a step takes {change:.0%} less time."
    if balanced["quartiles"][0] > replayed["quartiles"][1]:
        return f"Balancing does not pay: a step takes {change:.0%} more time."
    return "Balancing makes no difference that these steps can tell from noise."


def side_by_side(
    job: Job, modes: dict[str, dict[str, Any] | None], load: np.ndarray | None
) -> dict[str, Any]:
    """Each mode is a config of the plugin, or None. `load` is `[the job's MoE layers, experts]`."""
    if load is not None:
        load = load[np.linspace(0, len(load) - 1, job.megatron["num_layers"]).round().astype(int)]
    rounds = [[_round(job, plugin, load) for plugin in modes.values()] for _ in range(_ROUNDS)]
    steps = {}
    for mode, rows in zip(modes, np.concatenate(rounds, axis=1), strict=True):
        seconds, peak, sent, imbalance = rows.T
        steps[mode] = {
            "seconds": float(np.median(seconds)),
            "quartiles": np.quantile(seconds, [0.25, 0.75]).tolist(),
            "peak_mb": float(peak.max()),
            "sent_mb": float(sent.mean()),
            "imbalance": float(imbalance.mean()),
        }
    said = verdict(steps["replayed"], steps["balanced"]) if "balanced" in steps else None
    return {"load": "made up" if load is None else "the job's", "steps": steps, "verdict": said}
