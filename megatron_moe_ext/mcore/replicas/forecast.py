"""How many tokens this rank will send to each expert, in this micro-batch and in the later ones.

Shapes: M MoE layers of the model, L of one chunk, E experts, K experts per token, R router rows.
"""

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.micro_batch import MicroBatch
from megatron_moe_ext.mcore.model import route_columns
from megatron_moe_ext.models.shape import ModelShape


def count_routes(ids: np.ndarray, num_experts: int) -> np.ndarray:
    """`[L, 1 + E]` from `ids` `[L, ...]`. Missing routes come first."""
    # A shift within 16 bits is much faster than one in 64.
    shifted = (ids.astype(np.int16, copy=False) + np.int16(1)).view(np.uint16)
    return np.stack([np.bincount(layer.ravel(), minlength=1 + num_experts) for layer in shifted])


class Forecast:
    """Tokens that come without routes are taken to route as the last step's did."""

    def __init__(self, shape: ModelShape) -> None:
        self._shape = shape
        # Each expert's share of its layer's load, [M, E], in the last step and the one before.
        self._shares = self._earlier = np.zeros((len(shape.moe_layers), shape.num_experts))

    def learn(self, counts: np.ndarray) -> None:
        """From a step's `counts` `[M, E]`."""
        self._earlier = self._shares
        if counts.any():
            self._shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    def _completed(self, micro_batch: MicroBatch, known: np.ndarray) -> np.ndarray:
        # A rerun is compared bit by bit with the first run, so it must have that run's plans.
        rerun = micro_batch.step is not None and micro_batch.step.rerun
        shares = (self._earlier if rerun else self._shares)[micro_batch.ordinals]
        return known[:, 1:] + np.rint(known[:, :1] * shares).astype(np.int64)

    def now(self, micro_batch: MicroBatch, ids: np.ndarray | None) -> np.ndarray:
        """`[L, E]`, from the micro-batch's host `ids` `[L, K, R]` if it has any."""
        if ids is not None:
            return self._completed(micro_batch, count_routes(ids, self._shape.num_experts))
        known = np.zeros((len(micro_batch.places), 1 + self._shape.num_experts), dtype=np.int64)
        known[:, 0] = np.prod(micro_batch.batch.shape) * self._shape.topk
        return self._completed(micro_batch, known)

    def ahead(self, micro_batch: MicroBatch, samples: int) -> np.ndarray:
        """`[L, samples, E]`: micro-batches from all over the step, by its announced routes."""
        given = micro_batch.step.announced if micro_batch.step else []
        announced = [some for part in given if (some := [s.routes for s in part if s.routes])]
        if not announced:
            return np.repeat(self.now(micro_batch, None)[:, None], samples, axis=1)
        shard, loads = micro_batch.batch.shard, []
        # Any equal share of the tokens will do, as the ranks' counts are only ever added up.
        mine = slice(
            shard.cp_rank * shard.sp_size + shard.sp_rank, None, shard.cp_size * shard.sp_size
        )
        for sample in range(samples):
            routes = announced[sample * len(announced) // samples]
            try:
                columns = route_columns(routes, micro_batch.topology, micro_batch.ordinals)
            except MoeExtError:  # only a hint: `replay` reports routes that do not fit
                loads.append(self.now(micro_batch, None))
                continue
            ids = [r.expert_ids[mine][:, at] for r, at in zip(routes, columns, strict=True)]
            known = count_routes(np.concatenate(ids).swapaxes(0, 1), self._shape.num_experts)
            loads.append(self._completed(micro_batch, known))
        return np.stack(loads, axis=1)
