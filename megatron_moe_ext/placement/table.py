"""The checked table of which logical expert each physical slot holds, and views of it.

Shapes: L = MoE layers, E = experts, S = slots. Slot `s` is on rank `s // (S / ranks)`.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import MAX_LAYERS, MAX_SLOTS, id_array, layer_numbers, whole_number
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.placement.rows import count_copies, repeated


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
        mtp_rows: ArrayLike | None = None,
    ) -> None:
        table = id_array("The placement", slot_to_expert, "layers", "slots").astype(np.int64)
        mtp = table[:0]
        if mtp_rows is not None and getattr(mtp_rows, "shape", None) != mtp.shape:
            mtp = id_array("mtp_rows", mtp_rows, "layers", "slots").astype(np.int64)
        table.flags.writeable = mtp.flags.writeable = False
        whole_number("The number of rows", len(table), most=MAX_LAYERS)
        slots = whole_number("The number of slots", table.shape[1], most=MAX_SLOTS)
        if num_experts is None:
            num_experts = int(table.max(initial=0)) + 1
        if num_model_layers is not None:
            num_model_layers = whole_number("num_model_layers", num_model_layers, most=MAX_LAYERS)
        self.slot_to_expert, self.mtp_rows = table, mtp
        self.num_ranks = whole_number("num_ranks", num_ranks)
        self.num_experts = whole_number("num_experts", num_experts)
        self.layers = None if layers is None else layer_numbers(layers, num_model_layers)
        self.num_model_layers = num_model_layers
        if slots % self.num_ranks:
            raise MoeExtError(
                f"{slots} slots do not divide over {num_ranks} ranks. Give the number of ranks "
                "that the placement was made for."
            )
        if mtp.shape[1] != slots:
            raise MoeExtError(f"mtp_rows has {mtp.shape[1]} slots. Give each row {slots}.")
        expected = num_model_layers if self.layers is None else len(self.layers)
        if expected not in (None, len(table)):
            raise MoeExtError(
                f"The placement has {len(table)} rows for {expected} layers. Give one row per MoE "
                "layer, and the model's number of each as layers."
            )
        self._check_experts()

    def _check_experts(self) -> None:
        table, count = all_rows(self), self.num_experts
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
    distinct: bool = False  # Whether its engine needs each rank's experts to differ.

    def select(
        self, layers: tuple[int, ...] | None, num_model_layers: int | None, num_mtp_layers: int
    ) -> tuple[np.ndarray, tuple[int, ...] | None, np.ndarray]:
        """The rows of `layers`, or of all but the MTP layers; their numbers; and the MTP rows."""
        numbers = self.layers or range(self.num_model_layers or 0)
        if not numbers:  # Unnumbered rows are the MoE layers in order, and then the MTP layers.
            count = len(self.table) - num_mtp_layers
            if count < 1 or count != len(layers or range(count)):
                raise MoeExtError(
                    f"it has {len(self.table)} rows for {len(layers or ())} layers and "
                    f"{num_mtp_layers} MTP layers. Give all MoE layers as layers (--layers), and "
                    "count any rows after them as num_mtp_layers (--mtp-layers)."
                )
            return self.table[:count], layers, self.table[count:]
        count = sum(number < (num_model_layers or MAX_LAYERS) for number in numbers)
        if count < len(numbers) and numbers[-1] + 1 - (len(numbers) - count) != num_model_layers:
            raise MoeExtError(
                f"it has a layer {numbers[-1]}, but the model has {num_model_layers} layers, and "
                "MTP layers follow them without a gap. Give this model's file."
            )
        for layer in layers or ():
            if layer not in numbers:
                raise MoeExtError(f"there is no row for layer {layer}. Give this model's file.")
        if layers and num_model_layers is None and numbers[-1] > layers[-1]:
            warnings.warn(
                f"The file's layers after {layers[-1]} are left out. If they are MTP layers, give "
                "num_model_layers to keep them.",
                MoeExtWarning,
                stacklevel=4,
            )
        rows = [numbers.index(layer) for layer in layers or numbers[:count]]
        return self.table[rows], layers or (self.layers and self.layers[:count]), self.table[count:]


def _row_name(placement: SlotTable, row: int) -> str:
    if row >= len(placement.slot_to_expert):
        return f"MTP layer {row - len(placement.slot_to_expert)}"
    return f"Row {row}" if placement.layers is None else f"Layer {placement.layers[row]}"


def num_redundant(placement: SlotTable) -> int:
    return placement.slot_to_expert.shape[1] - placement.num_experts


def all_rows(placement: SlotTable) -> np.ndarray:
    """The rows of the MoE layers, and then those of the MTP layers."""
    return np.vstack([placement.slot_to_expert, placement.mtp_rows])


def distinct_by_rank(placement: SlotTable) -> np.ndarray:
    """`all_rows` as `[rows, ranks, S / ranks]`, for vllm-ascend. Other engines allow repeats."""
    table = all_rows(placement)
    by_rank = table.reshape(len(table), placement.num_ranks, -1)
    if (repeats := np.argwhere(repeated(by_rank))).size:
        row, rank, place = repeats[0]
        raise MoeExtError(
            f"{_row_name(placement, row)} has expert {by_rank[row, rank, place]} twice on rank "
            f"{rank}, which makes vllm-ascend send tokens to wrong slots. Give each rank distinct "
            "experts, as a plan without a previous placement does."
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


def model_layers(placement: SlotTable, need: str) -> int:
    if placement.num_model_layers is None:
        raise MoeExtError(
            f"This format {need}, and the number of layers is unknown. Give num_model_layers to "
            "with_layers, or --model-layers to the command."
        )
    return placement.num_model_layers


def warn_of_mtp_rows(placement: SlotTable, path: Path) -> None:
    if len(placement.mtp_rows):
        warnings.warn(
            f"{path} leaves the MTP layers out, because its format has no rows for them.",
            MoeExtWarning,
            stacklevel=4,
        )


def model_rows(placement: SlotTable) -> np.ndarray:
    """The table with a row for every model layer. Engines check the ids of dense rows too."""
    layers = row_layers(placement)
    count = model_layers(placement, "has a row for every layer, dense ones included")
    filler = np.arange(placement.slot_to_expert.shape[1]) % placement.num_experts
    table = np.tile(filler, (count, 1))
    table[list(layers)] = placement.slot_to_expert
    return table
