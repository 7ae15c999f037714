"""The reference: stock Megatron on one rank, one unpadded sequence at a time, with no plugin.

Nothing is sliced, packed or recomputed here, so it shares no layout logic with the plugin.
"""

from dataclasses import dataclass

from tests.support import models, ranks, training

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext


@dataclass
class Reference:
    loss: float
    gradients: dict
    counts: np.ndarray
    agreement: float
    fallback: float


class _Forced:
    """Megatron's replay hook, for one layer."""

    def __init__(self, experts):
        self.ids, self.counts = None, np.zeros(experts, dtype=np.int64)
        self.agreed = self.replayed = self.live = 0

    def get_replay_topk(self, scores, topk, num_groups, group_topk, default_compute_topk):
        chosen = default_compute_topk(scores, topk, num_groups, group_topk)[1].tolist()
        for token, row in enumerate(self.ids.tolist()):
            if min(row) < 0 or len(set(row)) < topk:
                self.live += 1
                continue
            self.replayed += 1
            self.agreed += set(row) == set(chosen[token])
            chosen[token] = row
        np.add.at(self.counts, chosen, 1)
        chosen = torch.tensor(chosen)
        return scores.gather(1, chosen), chosen


def _compute(setup):
    [model] = models.build(setup)
    hooks = {n: _Forced(model.config.num_moe_experts) for n in setup.moe_layers}
    for n, hook in hooks.items():
        for module in model.decoder.layers[n].mlp.router.modules():
            module.router_replay = hook
    loss = tokens = 0
    for sample in training.samples(setup):
        for n, hook in hooks.items():
            hook.ids = sample.ids[:, n]
        ids = torch.from_numpy(sample.tokens)[None]
        positions = torch.arange(ids.shape[1])[None]
        mask = (positions < ids.shape[1] - 1).float()
        extra = {"loss_mask": mask} if model.config.mtp_num_layers else {}
        summed = (model(ids, positions, None, labels=ids.roll(-1), **extra) * mask).sum()
        summed.backward()
        loss, tokens = loss + summed.item(), tokens + ids.shape[1] - 1
    agreed, replayed, live = np.sum([(h.agreed, h.replayed, h.live) for h in hooks.values()], 0)
    return Reference(
        loss / tokens,
        {k: v.grad / tokens for k, v in models.tensors(model, setup).items() if v.grad is not None},
        np.stack([hook.counts for hook in hooks.values()]),
        agreed / replayed,
        live / (live + replayed),
    )


def own_routes(setup):
    """On one rank: for each sample, the experts that its routers choose, sorted. [T, L, K]."""
    [model] = models.build(models.Setup(model=setup.model, change=setup.change))
    masks, routes = [], []
    for n in setup.moe_layers:
        router = model.decoder.layers[n].mlp.router
        router.register_forward_hook(lambda _, __, output: masks.append(output[1]))
    for sample in training.samples(setup):
        ids = torch.from_numpy(sample.tokens)[None]
        with torch.no_grad():
            model(ids, torch.arange(ids.shape[1])[None], None)
        routes.append(torch.stack(masks, 1).nonzero()[:, 2].view(ids.shape[1], len(masks), -1))
        masks.clear()
    return [item.numpy() for item in routes]


_references = {}


def reference(setup):
    key = repr(setup.model), setup.change
    if key not in _references:
        alone = models.Setup(model=setup.model, change=setup.change)
        [_references[key]] = ranks.run(1, _compute, alone)
    return _references[key]


def assert_equal(wanted, loss, model, setup, tolerance=1e-5):
    """`model` may be its `training.gradients`, for a trainer that clears them."""
    assert loss == pytest.approx(wanted.loss, rel=tolerance)
    found = dict(model) if isinstance(model, dict) else training.gradients(model, setup)
    for name in found if not setup.sp else ():
        if ".experts." in name:  # Megatron then sends each token once from every TP rank
            found[name] /= setup.tp
    parts = {name: models.my_part(name, wanted.gradients[name], setup) for name in found}
    training.assert_close(found, parts, tolerance)


def assert_replays(setup, wanted, spares):
    """In a rank. Returns the metrics."""
    ext.apply_patches({"balance_for": "tokens"})
    model = models.with_ddp(models.build(setup), setup)
    moe = ext.attach(model, spare_experts_per_rank=spares)
    routing = training.replaying(moe)
    # A scoring pass over other routes comes first, as in RL. It must leave nothing behind.
    others = training.micro_batches(training.samples(setup, seed=1), setup)
    training.forward_backward(model, others, routing, forward_only=True)
    batches = training.micro_batches(training.samples(setup), setup)
    with (
        pytest.warns(ext.MoeExtWarning, match="disagree with the router's own"),
        moe.step() as report,
    ):
        loss = training.forward_backward(model, batches, routing)

    assert_equal(wanted, loss, model, setup)
    np.testing.assert_array_equal(report.expert_counts, wanted.counts)
    metrics = report.metrics()
    assert metrics["moe/agreement"] == pytest.approx(wanted.agreement)
    assert metrics["moe/fallback_fraction"] == pytest.approx(wanted.fallback)
    return metrics


def check_replay(setup, spares=0, gpu=False):
    """Loss, gradients, counts and metrics against the reference. Returns the metrics."""
    metrics = ranks.run(setup.world, assert_replays, setup, reference(setup), spares, gpu=gpu)
    assert all(item == metrics[0] for item in metrics)
    return metrics[0]
