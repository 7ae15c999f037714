"""The sizes of a plan: an engine's ranks, slots and nodes, and a model's experts and groups."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from megatron_moe_ext.checks import MAX_SLOTS, whole_number
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.placement.dispatch import Dispatch, Rule
from megatron_moe_ext.placement.table import SlotTable


def check_groups(groups: int, nodes: int | None) -> None:
    if groups > 1 and nodes is None:
        raise MoeExtError(
            "num_groups does nothing without num_nodes. Give both to keep each group of experts "
            "on one node."
        )


@dataclass(frozen=True)
class Cluster:
    experts: int
    ranks: int
    slots: int
    nodes: int  # That keep their groups to themselves. It is 1 in a global plan.
    groups: int
    dispatch: Dispatch

    @classmethod
    def checked(
        cls,
        experts: int,
        ranks: int,
        slots: int,
        nodes: int | None,
        groups: int,
        rule: Rule,
        tp_size: int,
    ) -> "Cluster":
        experts = whole_number("num_experts", experts, most=MAX_SLOTS)
        slots = whole_number("num_slots", slots, most=MAX_SLOTS)
        check_groups(groups := whole_number("num_groups", groups), nodes)
        dispatch = Dispatch.checked(rule, ranks, nodes, tp_size)
        ranks, nodes = dispatch.ranks, dispatch.nodes
        if experts % groups:
            raise MoeExtError(
                f"{experts} experts do not divide into {groups} groups. Give a divisor as "
                f"num_groups, such as {math.gcd(experts, groups)}."
            )
        if groups > 1 and groups % nodes:
            warnings.warn(
                f"{groups} expert groups do not divide over {nodes} nodes, so the plan is global "
                "and a group may span nodes. Leave the groups out to ask for that.",
                MoeExtWarning,
                stacklevel=3,
            )
        if nodes == 1 or groups % nodes:
            nodes = groups = 1
        least, most = experts + -experts % ranks, experts // nodes * ranks
        if slots < experts:
            raise MoeExtError(
                f"{slots} slots cannot hold {experts} experts. num_slots counts the slots of all "
                f"ranks together: use at least {least}."
            )
        if slots > most:
            raise MoeExtError(
                f"A rank has only {experts // nodes} experts to choose from, so with {slots} as "
                f"num_slots it would hold one twice. Use at most {most} slots."
            )
        if slots % ranks:
            raise MoeExtError(
                f"{slots} slots do not divide over {ranks} ranks. Give a multiple of the ranks as "
                f"num_slots, such as {max(slots - slots % ranks, least)}."
            )
        return cls(experts, ranks, slots, nodes, groups, dispatch)

    def check_fits(self, placement: SlotTable, num_layers: int, name: str) -> None:
        found = *placement.slot_to_expert.shape, placement.num_ranks, placement.num_experts
        wanted = num_layers, self.slots, self.ranks, self.experts
        for what, has, needs in zip(
            ("layers", "slots", "ranks", "experts"), found, wanted, strict=True
        ):
            if has != needs:
                raise MoeExtError(
                    f"{name} has {has} {what}, but this plan has {needs}. Give a placement of "
                    "the same model and sizes, or plan without one."
                )

    @property
    def node_shape(self) -> tuple[int, int]:
        """Ranks per node and slots per rank."""
        return self.ranks // self.nodes, self.slots // self.ranks

    @property
    def layers_at_once(self) -> int:
        """How many layers to plan together, so that the largest arrays stay at some 100 MB."""
        per_slot = max(self.ranks, self.slots // self.ranks, self.groups)
        return max((1 << 25) // (self.slots * per_slot), 1)

    def group_load(self, load: np.ndarray) -> np.ndarray:
        return load.reshape(len(load), self.groups, -1).sum(2)
