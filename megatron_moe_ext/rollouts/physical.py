"""From the slots of an engine that ran EPLB back to the model's experts."""

from typing import TYPE_CHECKING

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import Model, ModelShape, as_shape
from megatron_moe_ext.rollouts.columns import moe_rows
from megatron_moe_ext.rollouts.routes import Routes, max_id, with_ids, written_layers

if TYPE_CHECKING:
    from megatron_moe_ext.placement.placement import Placement


def to_logical(routes: Routes, placement: "Placement", *, model: Model | None = None) -> Routes:
    """Replace the physical slots in `routes` by the experts that `placement` puts in them.

    `model` is needed only if neither says how its layers line up with the other's.
    """
    ids, table = routes.expert_ids, placement.slot_to_expert
    written = written_layers(ids)
    if model is None:
        rows = _rows_by_count(written, placement)
    else:
        rows = _rows_by_model(routes, placement, as_shape(model))
    if unplaced := sorted(set(np.flatnonzero(written).tolist()) - rows.keys()):
        raise MoeExtError(
            f"layer row {unplaced[0]} of the routes has no row in the placement. "
            "Pass the placement of the engine that generated them."
        )
    if max_id(routes) >= table.shape[1]:
        raise MoeExtError(
            f"the routes use slot {max_id(routes)}, but the placement has {table.shape[1]} slots. "
            "Pass the placement of the engine that generated them."
        )
    logical = ids.astype(np.int32)
    for column, row in rows.items():
        logical[:, column] = np.append(table[row], -1)[ids[:, column]]  # -1 indexes itself
    if ids.shape[2] > 1:
        logical[ids.max(axis=2) == 0] = 0  # never written, rather than slot 0
    return with_ids(routes, logical)


def _rows_by_count(written: np.ndarray, placement: "Placement") -> dict[int, int]:
    """The placement's row for each layer row of the routes, where the counts settle it."""
    width, count, layers = len(written), len(placement.slot_to_expert), placement.layers
    if layers is not None and (width == placement.num_model_layers or width > max(layers)):
        return {layer: row for row, layer in enumerate(layers) if layer < width}
    if width == count and (layers is None or written.all()):
        return {row: row for row in range(count)}
    raise MoeExtError(
        f"it is unclear how {width} layer rows of routes line up with the placement's {count}. "
        "Pass the model too."
    )


def _rows_by_model(routes: Routes, placement: "Placement", shape: ModelShape) -> dict[int, int]:
    count, moe = len(placement.slot_to_expert), shape.moe_layers
    layers = placement.layers or {shape.num_layers: range(count), len(moe): moe}.get(count, ())
    row_of = {layer: row for row, layer in enumerate(layers)}
    if placement.num_experts != shape.num_experts or set(moe) - row_of.keys():
        raise MoeExtError(
            f"the model has {len(moe)} MoE layers of {shape.num_layers} and {shape.num_experts} "
            f"experts, and the placement {count} rows and {placement.num_experts} experts. Pass "
            "both from one engine."
        )
    _, width, topk = routes.expert_ids.shape
    columns = moe_rows(shape, width, topk, "it")
    return {column: row_of[layer] for column, layer in zip(columns, moe, strict=True)}
