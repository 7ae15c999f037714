"""Choosing a micro-batch's experts, and comparing them with the routers' own top-k.

Shapes: L MoE layers of the chunk, K experts per token, R router rows.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_moe_ext.diagnosis.agreement import PARTS, QUARTERS, quarters_of, repeats
from megatron_moe_ext.mcore.experts import recordings
from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part
from megatron_moe_ext.mcore.step import Forward
from megatron_moe_ext.rollouts.routes import stored


class Replay(Part):
    """`layers` are those whose experts it chooses."""

    def begin(self, micro_batch: MicroBatch) -> None:
        self.layers: list[int] = []
        self._calls: list[int] = []
        # int16 [L, K, R]: the experts, -1 until a router has chosen, and each router's own top-k.
        self._own: Tensor | None = None
        if micro_batch.known_ids is not None:
            self.layers = [n for n, place in enumerate(micro_batch.places) if not place.hashed]
            self._ids = micro_batch.on_device(micro_batch.known_ids)
            self._own = torch.full_like(self._ids, -1)

    def choose(self, layer: int, own_topk: Callable[[], Tensor]) -> Tensor:
        """int64 `[R, K]`: the replayed experts, and `own_topk()` where a route is missing."""
        ids = self._ids[layer]
        if self._own is not None:  # decided once: a near tie cannot flip in recompute
            torch.where(ids < 0, self._own[layer].copy_(own_topk().T), ids, out=ids)
            self._calls.append(layer)
        return ids.T.to(torch.int64, memory_format=torch.contiguous_format)

    def finish(self, micro_batch: MicroBatch) -> None:
        own, self._own = self._own, None
        block, step = micro_batch.block, micro_batch.step
        if own is None or block is None:
            return
        micro_batch.require_once("router's replay hook", self._calls, self.layers)
        if block.recorded is not None:
            fill = partial(recordings.fill, block, own, micro_batch)
            # Unless the caller is waiting for it, spare the schedule a wait for the device.
            step.at_end.append(fill) if block.closed and step is not None else fill()
        if block.replays and self.layers and micro_batch.forward and micro_batch.batch.counted:
            self._count(micro_batch, own)

    def _count(self, micro_batch: MicroBatch, own: Tensor) -> None:
        """Count agreement and overlap, by layer and by part of a sample."""
        forward, tally, ids = micro_batch.forward, micro_batch.tally, self._ids
        assert forward and tally and micro_batch.replayed is not None
        rows, samples = forward.rows, forward.samples
        prompts = rows.of_sequence([sample.prompt_length for sample in samples])
        parts = quarters_of(rows.position, prompts, rows.of_sequence(rows.lengths))
        repeating = _repeating(micro_batch, forward)
        parts[repeating] += QUARTERS - parts[repeating] % PARTS
        parts = (parts + 2 * PARTS * rows.sequence) * rows.real  # padding is never replayed
        part, replayed = map(micro_batch.on_device, (parts, micro_batch.replayed))
        if micro_batch.batch.masked and micro_batch.real is not None:
            replayed = replayed & micro_batch.real

        found = ids == own[:, :1]
        for k in range(1, ids.shape[1]):
            found |= ids == own[:, k : k + 1]
        shared = found.sum(1, dtype=torch.int16) * replayed
        cells = torch.stack([shared == ids.shape[1], replayed, shared], 1)  # [L, 3, R]
        generated = (cells * (part % (2 * PARTS) >= PARTS)).sum(2)
        by_part = part.new_zeros((len(forward.samples) * 2 * PARTS, 3))
        by_part.index_add_(0, part, cells.sum(0).T)
        by_layer = torch.stack([cells.sum(2) - generated, generated], 1)
        tally.add_rows("layers", micro_batch.ordinals[0], by_layer)
        tally.add_rows("samples", forward.first, by_part.view(-1, 2, PARTS, 3))
        tally.keep(forward, own)


def _repeating(micro_batch: MicroBatch, forward: Forward) -> np.ndarray:
    """The rows whose route is that of the token before them, in every layer of the model."""
    rows, ids, replayed = forward.rows, micro_batch.known_ids, micro_batch.replayed
    assert ids is not None and replayed is not None
    # One layer of this rank's share rules out nearly all, without a look at the whole routes.
    layer = int(replayed.sum(axis=1).argmax())
    order = np.flatnonzero(replayed[layer])
    order = order[np.argsort(rows.offset[order], kind="stable")]
    alike = order[1:][(ids[layer][:, order[1:]] == ids[layer][:, order[:-1]]).all(axis=0)]
    found = [alike[:0]]
    for i in np.unique(rows.sequence[alike]):
        mine, routes = alike[rows.sequence[alike] == i], forward.samples[i].routes
        assert routes is not None
        found.append(mine[repeats(stored(routes), rows.position[mine])])
    return np.concatenate(found)
