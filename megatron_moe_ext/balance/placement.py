"""Which expert each slot of an inference engine holds.

Shapes: L = MoE layers, E = experts, S = slots, R = ranks. Slot `s` is on rank `s // (S / R)`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from megatron_moe_ext.balance.checks import (
    layer_numbers,
    number_array,
    slots_per_rank,
    whole_number,
)
from megatron_moe_ext.errors import MoeExtError


class Placement:
    """An immutable table `slot_to_expert` `[L, S]` in which every layer holds every expert.

    `layers` gives the model's own number, from 0, of each row, and `num_model_layers` counts the
    dense layers too. Either is None where it is unknown; neither is ever guessed. A table with
    `num_model_layers` rows and no `layers` has a row for every layer, dense or not.
    """

    def __init__(
        self,
        slot_to_expert: Any,
        *,
        num_ranks: int,
        num_experts: int | None = None,
        layers: Iterable[int] | None = None,
        num_model_layers: int | None = None,
    ) -> None:
        table = number_array("The placement", slot_to_expert, integers=True).astype(np.int64)
        if table.ndim != 2:
            raise MoeExtError(
                f"The placement has the shape {list(table.shape)}. Give [layers, slots]."
            )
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
        self._check_rows()
        self._check_experts()

    def _check_rows(self) -> None:
        rows = len(self.slot_to_expert)
        expected = self.num_model_layers if self.layers is None else len(self.layers)
        if expected not in (None, rows):
            raise MoeExtError(
                f"The placement has {rows} rows for {expected} layers. Give one row per MoE "
                "layer, and the model's number of each as layers."
            )

    def _check_experts(self) -> None:
        table, count = self.slot_to_expert, self.num_experts
        for row, slot in np.argwhere((table < 0) | (table >= count))[:1]:
            raise MoeExtError(
                f"{self._name(row)} has expert {table[row, slot]} in slot {slot}. Every slot "
                f"needs an id from 0 to {count - 1}."
            )
        if count > table.shape[1]:
            raise MoeExtError(
                f"{table.shape[1]} slots cannot hold experts 0 to {count - 1}. Check the ids, and "
                "give every expert a slot."
            )
        for row, expert in np.argwhere(count_copies(table, count) == 0)[:1]:
            raise MoeExtError(f"{self._name(row)} lacks expert {expert}. Give every expert a slot.")

    def _name(self, row: int) -> str:
        return f"Row {row}" if self.layers is None else f"Layer {self.layers[row]}"


def count_copies(table: np.ndarray, num_experts: int) -> np.ndarray:
    """How often each id occurs in each row: `[N, S]` to `[N, E]`."""
    flat = table + num_experts * np.arange(len(table))[:, None]
    return np.bincount(flat.ravel(), minlength=len(table) * num_experts).reshape(-1, num_experts)
