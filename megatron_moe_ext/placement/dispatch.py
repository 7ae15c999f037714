"""How an engine shares an expert's tokens among its replicas, if all ranks send alike.

Shapes: L = layers, E = experts, S = slots. A `table` is `[L, S]` expert ids.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from megatron_moe_ext.checks import MAX_RANKS, brief, whole_number
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.placement.rows import count_copies, nth_copy, pick

Rule = Literal["sglang", "ascend", "even"]
_USUAL_NODE = 8


@dataclass(frozen=True)
class Dispatch:
    rule: Rule
    ranks: int
    nodes: int
    tp_size: int

    @classmethod
    def checked(cls, rule: Rule, ranks: int, nodes: int | None, tp_size: int) -> "Dispatch":
        """Without `nodes`, it takes the fewest that hold at most 8 ranks each."""
        if rule not in get_args(Rule):
            raise MoeExtError(f"dispatch is {brief(rule)}. Use one of {', '.join(get_args(Rule))}.")
        ranks = whole_number("num_ranks", ranks, most=MAX_RANKS)
        if nodes is None:
            nodes = ranks // max(n for n in range(1, _USUAL_NODE + 1) if ranks % n == 0)
        for name, count in ("num_nodes", nodes), ("tp_size", tp_size):
            if ranks % whole_number(name, count):
                raise MoeExtError(
                    f"{name} is {count}, which does not divide {ranks} ranks. Give a divisor, such "
                    f"as {math.gcd(ranks, count)}."
                )
        if tp_size > 1 and rule != "ascend":
            raise MoeExtError(f"tp_size does nothing under {rule} dispatch. Leave it out.")
        return cls(rule, ranks, int(nodes), int(tp_size))

    @property
    def per_node(self) -> int:
        return self.ranks // self.nodes

    def describe(self) -> str:
        return {
            "sglang": f"SGLang's choice of the nearest replica, with {self.per_node} ranks a node",
            "ascend": f"vllm-ascend's one replica for each rank, at TP {self.tp_size}",
            "even": "replicas that share their tokens evenly",
        }[self.rule]

    def slot_loads(self, table: np.ndarray, load: np.ndarray) -> np.ndarray:
        """What each slot `[L, S]` gets of `load` `[L, E]`."""
        copies = pick(count_copies(table, load.shape[1]), table)
        if self.rule == "even":
            return pick(load, table) / copies
        senders = self._nearest if self.rule == "sglang" else self._in_turn
        return pick(load, table) * (senders(table, copies) / self.ranks)

    def rank_loads(self, table: np.ndarray, load: np.ndarray) -> np.ndarray:
        return self.slot_loads(table, load).reshape(len(table), self.ranks, -1).sum(2)

    def _nearest(self, table: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """How many ranks send to each slot in SGLang, with dynamic dispatch over an all-to-all.

        A rank takes its own replica, or else the first on its node unless that node has them all.
        The other ranks draw one for each token.
        """
        rank, per_node = np.arange(table.shape[1]) * self.ranks // table.shape[1], self.per_node
        expert = table + np.arange(len(table))[:, None] * table.shape[1]
        on_node, on_rank = expert * self.nodes + rank // per_node, expert * self.ranks + rank
        own, first = nth_copy(on_rank) == 0, nth_copy(on_node) == 0
        neighbours = per_node - _sum_by(on_node, own)
        near = own + first * (_sum_by(expert, first) > 1) * neighbours
        return np.asarray(near + (self.ranks - _sum_by(expert, near)) / copies)

    def _in_turn(self, table: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """How many ranks send to each slot in vllm-ascend."""
        senders, place = np.empty(table.shape), nth_copy(table) - table * (self.tp_size > 1)
        turns = ascend_turn(np.arange(self.ranks), 0, self.tp_size)
        for count in np.unique(copies):
            ranks = np.bincount(turns % count, minlength=count)
            senders[copies == count] = ranks[place[copies == count] % count]
        return senders


def ascend_turn(rank: np.ndarray | int, expert: np.ndarray | int, tp_size: int) -> np.ndarray:
    """Which replica of `expert` vllm-ascend's `rank` sends to, modulo their number."""
    return np.asarray(rank if tp_size == 1 else rank % tp_size + rank // tp_size + expert)


def _sum_by(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """In each place, the sum of `values` over all places with the same key."""
    group = np.unique(keys.ravel(), return_inverse=True)[1]
    return np.bincount(group, values.ravel())[group].reshape(keys.shape)
