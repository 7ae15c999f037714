"""The reference: stock Megatron on one rank, one unpadded sequence at a time, with no plugin.

Nothing is sliced, packed or recomputed here, so it shares no layout logic with the plugin.
"""

from dataclasses import dataclass

from tests.support import layouts, models, ranks, training

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

import megatron_moe_ext as ext


@dataclass
class Reference:
    loss: float
    gradients: dict
    counts: np.ndarray
    agreement: float
    fallback: float
    routed_counts: np.ndarray  # without each sample's last token

    def assert_counts(self, found):
        """A last token may take filler experts in place of the router's own top-k."""
        found = np.asarray(found)
        assert (found >= self.routed_counts).all() and (found.sum(1) == self.counts.sum(1)).all()


class _Forced:
    """Megatron's replay hook, for one layer."""

    def __init__(self, experts):
        self.ids, self.counts = None, np.zeros(experts, dtype=np.int64)
        self.routed_counts = self.counts.copy()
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
        np.add.at(self.routed_counts, chosen[:-1], 1)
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
        np.stack([hook.routed_counts for hook in hooks.values()]),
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
    ext.apply_patches(training.UNCHECKED | layouts.SPEEDS)
    model = models.with_ddp(models.build(setup), setup)
    moe = ext.attach(model, spare_experts_per_rank=spares)
    # A scoring pass over other routes comes first, as in RL. It must leave nothing behind.
    others = training.micro_batches(training.samples(setup, seed=1), setup)
    training.forward_backward(model, others, training.replaying(moe), forward_only=True)
    _assert_a_wrong_token_stops(model, moe, others)
    batches = training.micro_batches(training.samples(setup), setup)
    indices = [batch.extra.get("token_index") for batch in batches]
    with moe.step([batch.samples for batch in batches], token_index=indices) as report:
        loss = training.forward_backward(model, batches)

    assert_equal(wanted, loss, model, setup)
    wanted.assert_counts(report.expert_counts)
    metrics = report.metrics()
    assert metrics["moe/agreement"] == pytest.approx(wanted.agreement)
    assert metrics["moe/fallback_fraction"] == pytest.approx(wanted.fallback)
    assert metrics["moe/proved_fraction"] == 1
    return metrics


def _assert_a_wrong_token_stops(model, moe, batches):
    """Only the last rank that has the first token of the last micro-batch gets another."""
    first = batches[-1].inputs["position_ids"] == 0
    first &= batches[-1].mask > 0
    holders = [None] * dist.get_world_size()
    dist.all_gather_object(holders, bool(first.any()) and mpu.get_tensor_model_parallel_rank() == 0)
    if dist.get_rank() == np.flatnonzero(holders)[-1]:
        tokens = batches[-1].inputs["input_ids"]
        tokens[tuple(first.nonzero()[0])] += 1
        tokens %= models.VOCABULARY
    place = f"position 0 of sequence . of micro-batch {len(batches) - 1}"
    with pytest.raises(ext.FindingError, match=place) as stop:
        training.forward_backward(model, batches, training.replaying(moe), forward_only=True)
    assert [(found.cause, len(found.samples)) for found in stop.value.findings] == [
        ("wrong_tokens", 1)
    ]


def check_replay(setup, spares=0, gpu=False):
    """Loss, gradients, counts and metrics against the reference. Returns the metrics."""
    metrics = ranks.run(setup.world, assert_replays, setup, reference(setup), spares, gpu=gpu)
    assert all(item == metrics[0] for item in metrics)
    return metrics[0]
