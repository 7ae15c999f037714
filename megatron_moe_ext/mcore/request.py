"""What a `replay`, `record` or `live` block asks of the one forward inside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows
from megatron_moe_ext.mcore.topology import Topology
from megatron_moe_ext.routes.model_shape import ModelShape
from megatron_moe_ext.routes.routes import Routes


@dataclass(eq=False)
class Request:
    lengths: list[int]
    token_index: np.ndarray | None = None
    routes: Sequence[Routes] | None = None
    # Receives the routers' own choices, if they are wanted.
    recorded: list[Routes] | None = None
    # The finished forward.
    result: Any = None

    @property
    def steers(self) -> bool:
        return self.routes is not None or self.recorded is not None

    def local_ids(self, rows: Rows, topology: Topology, layers: Sequence[int]) -> np.ndarray:
        """int16 `[L, K, R]` for the MoE layers with these ordinals, with -1 where to route live."""
        shape = topology.engine_shape
        if self.routes is None:
            return np.full((len(layers), shape.topk, len(rows.real)), -1, dtype=np.int16)
        columns = []
        for i, routes in enumerate(self.routes):
            every = topology.columns(routes, f"Sequence {i}")
            columns.append([every[layer] for layer in layers])
            for column in routes._absent_layers.intersection(columns[-1]):
                raise MoeExtError(
                    f"Sequence {i} lacks layer {shape.moe_layers[every.index(column)]}: its routes "
                    "were recorded or loaded for another pipeline stage or chunk. Complete them "
                    "with moe.gather(), passing the recording of every chunk."
                )
        return rows.take(self.routes, columns)


def collect(ids: torch.Tensor, rows: Rows, groups: Sequence[Any]) -> np.ndarray:
    """Every rank's `ids` `[L, K, R]` as `[all tokens, L, K]`. Collective over each group."""
    # The extra last row takes the padding. Collectives have no int16.
    size = (sum(rows.lengths) + 1, *ids.shape[:2])
    whole = torch.full(size, -1, dtype=torch.int32, device=ids.device)
    whole[torch.from_numpy(rows.offset).to(ids.device)] = ids.permute(2, 0, 1).int()
    for group in groups:
        dist.all_reduce(whole, dist.ReduceOp.MAX, group=group)
    return whole[:-1].cpu().numpy()


def split_routes(
    ids: np.ndarray, lengths: Sequence[int], layers: Sequence[int], shape: ModelShape
) -> list[Routes]:
    """One `Routes` per sequence from `ids` `[all tokens, L, K]` of the MoE ordinals `layers`."""
    whole = np.full((len(ids), len(shape.moe_layers), shape.topk), -1, dtype=np.int16)
    whole[:, list(layers)] = ids
    sequences = [Routes(part) for part in np.split(whole, np.cumsum(lengths)[:-1])]
    for routes in sequences:
        routes._absent_layers = frozenset(range(len(shape.moe_layers))) - set(layers)
    return sequences
