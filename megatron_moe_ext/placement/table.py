"""The checked table of which logical expert each physical slot holds, and views of it.

Shapes: L = MoE layers, E = experts, S = slots. Slot `s` is on rank `s // (S / ranks)`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import id_array, layer_numbers, slots_per_rank, whole_number
from megatron_moe_ext.errors import MoeExtError


class SlotTable:
    """The data of a `Placement`, which is all that the file formats need of one."""

    def __init__(
        self,
        slot_to_expert: ArrayLike,
        *,
        num_ranks: int,
        num_experts: int | None = None,
        layers: Iterable[int] | None = None,
        num_model_layers: int | None = None,
    ) -> None:
        table = id_array("The placement", slot_to_expert, "layers", "slots").astype(np.int64)
        table.flags.writeable = False
        if num_experts is None:
            num_experts = int(table.max(initial=0)) + 1
        if num_model_layers is not None:
            num_model_layers = whole_number("num_model_layers", num_model_layers)
        self.slot_to_expert = table
        self.num_ranks = whole_number("num_ranks", num_ranks)
        self.num_experts = whole_number("num_experts", num_experts)
        self.layers = None if layers is None else layer_numbers(layers, num_model_layers)
        self.num_model_layers = num_model_layers
        slots_per_rank(table.shape[1], self.num_ranks)
        expected = num_model_layers if self.layers is None else len(self.layers)
        if expected not in (None, len(table)):
            raise MoeExtError(
                f"The placement has {len(table)} rows for {expected} layers. Give one row per MoE "
                "layer, and the model's number of each as layers."
            )
        self._check_experts()

    def _check_experts(self) -> None:
        table, count = self.slot_to_expert, self.num_experts
        if (unknown := np.argwhere((table < 0) | (table >= count))).size:
            row, slot = unknown[0]
            raise MoeExtError(
                f"{_row_name(self, row)} has expert {table[row, slot]} in slot {slot}. Every slot "
                f"needs an id from 0 to {count - 1}."
            )
        if count > table.shape[1]:
            raise MoeExtError(
                f"{table.shape[1]} slots cannot hold experts 0 to {count - 1}. Check the ids, and "
                "give every expert a slot."
            )
        if (lacking := np.argwhere(count_copies(table, count) == 0)).size:
            row, expert = lacking[0]
            raise MoeExtError(
                f"{_row_name(self, row)} lacks expert {expert}. Give every expert a slot."
            )


@dataclass(frozen=True)
class FileContents:
    """A file's table `[rows, slots]`, and whatever else the file states."""

    table: np.ndarray
    num_ranks: int | None = None
    num_experts: int | None = None
    layers: tuple[int, ...] | None = None
    num_model_layers: int | None = None

    def rows_of(self, layers: tuple[int, ...]) -> np.ndarray:
        numbers = self.layers or range(self.num_model_layers or 0)
        if not numbers:
            return self.table  # Unnumbered rows are the MoE layers in order.
        for layer in layers:
            if layer not in numbers:
                raise MoeExtError(f"there is no row for layer {layer}. Give this model's file.")
        return self.table[[numbers.index(layer) for layer in layers]]


def _row_name(placement: SlotTable, row: int) -> str:
    return f"Row {row}" if placement.layers is None else f"Layer {placement.layers[row]}"


def distinct_by_rank(placement: SlotTable) -> np.ndarray:
    """The table as `[L, ranks, S / ranks]`, for vllm-ascend. Other engines allow repeats."""
    table = placement.slot_to_expert
    by_rank = table.reshape(len(table), placement.num_ranks, -1)
    ordered = np.sort(by_rank)
    if (repeats := np.argwhere(np.diff(ordered) == 0)).size:
        row, rank, place = repeats[0]
        raise MoeExtError(
            f"{_row_name(placement, row)} has expert {ordered[row, rank, place]} twice on rank "
            f"{rank}, which makes vllm-ascend send tokens to wrong slots. Give each rank distinct "
            "experts, as plan_placement does."
        )
    return by_rank


def row_layers(placement: SlotTable) -> tuple[int, ...]:
    """The model's number for each row."""
    layers = placement.layers or tuple(range(placement.num_model_layers or 0))
    if not layers:
        raise MoeExtError(
            "This format numbers layers as the model does, dense ones included, and the placement "
            "does not know which layer each row is. Call with_layers(layers, num_model_layers)."
        )
    return layers


def model_rows(placement: SlotTable) -> np.ndarray:
    """The table with a row for every model layer. Engines check the ids of dense rows too."""
    layers = row_layers(placement)
    if placement.num_model_layers is None:
        raise MoeExtError(
            "This format has a row for every layer, dense ones included, and the number of layers "
            "is unknown. Give num_model_layers to with_layers, or --model-layers to the command."
        )
    filler = np.arange(placement.slot_to_expert.shape[1]) % placement.num_experts
    table = np.tile(filler, (placement.num_model_layers, 1))
    table[list(layers)] = placement.slot_to_expert
    return table


def count_copies(table: np.ndarray, num_experts: int) -> np.ndarray:
    """How often each id occurs in each row: `[N, S]` to `[N, E]`."""
    flat = table + num_experts * np.arange(len(table))[:, None]
    return np.bincount(flat.ravel(), minlength=len(table) * num_experts).reshape(-1, num_experts)


def rank_loads(table: np.ndarray, load: np.ndarray, num_ranks: int) -> np.ndarray:
    """The load `[L, ranks]` when the copies of an expert share its `load` `[L, E]` evenly."""
    share = load / count_copies(table, load.shape[1])
    return pick(share, table).reshape(len(table), num_ranks, -1).sum(2)


def pick(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each row of `values` `[N, E]` at its `places` `[N, ...]`, faster than `take_along_axis`."""
    first = np.arange(len(values)) * values.shape[1]
    return values.take(places + first.reshape(-1, *[1] * (places.ndim - 1)))


def rising(values: np.ndarray) -> np.ndarray:
    """The stable `argsort` of each row of integers below 2**46, by numpy's much faster `sort`."""
    return np.sort((values.astype(np.int64) << 16) + np.arange(values.shape[1])) & 0xFFFF
