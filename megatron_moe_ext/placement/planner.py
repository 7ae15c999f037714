"""Planning where an inference engine keeps its experts.

Groups are spread over nodes, and then each node's experts over its ranks. A global plan is the
case of one node and one group.

Shapes: L = layers, E = experts, S = slots, N = nodes, G = groups. `load` is `[L, E]`, a `table`
is `[L, S]` expert ids, and `homes` is `[L, N, G / N]`, the groups of each node.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import MAX_LAYERS, brief, load_array, whole_number
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.loads import partial_load
from megatron_moe_ext.placement.bins import fill
from megatron_moe_ext.placement.cluster import Cluster
from megatron_moe_ext.placement.dispatch import Rule
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.placement.rows import among, count_copies, pick, repeated
from megatron_moe_ext.placement.shared import join_shared, split_shared
from megatron_moe_ext.placement.swaps import TOTAL

_GOOD_ENOUGH = 1.0008  # Far below the noise in any measured load.
# A warm start may leave the busiest rank this far above a new plan's. Less costs many more moves.
_SLACK = 0.009
# A warm start's tries, as (the margin of `fill`, the share of the slack that nodes leave to their
# ranks). The first changes as little as it can, and nearly always succeeds.
_TRIES = (0.08, 0.0), (0.0, 0.5)


def plan_placement(
    load: ArrayLike,
    *,
    num_ranks: int,
    num_slots: int,
    num_nodes: int | None = None,
    num_groups: int = 1,
    previous: Placement | None = None,
    num_mtp_layers: int = 0,
    dispatch: Rule = "sglang",
    tp_size: int = 1,
) -> Placement:
    """Place experts so that the busiest rank has little load, and no rank has an expert twice.

    Equal input gives an equal plan. Counts that seem to lack some ranks give a warning. So does a
    layer without load, which keeps its previous plan or gets one for even load.

    Args:
        load: Token counts `[MoE layers, experts]`, as an array, a tensor or lists.
        num_ranks: The engine's EP size.
        num_slots: Its expert slots on all ranks together.
        num_nodes: Its nodes. By default, the fewest with at most 8 ranks each.
        num_groups: Groups of consecutive experts that each stay on one node. It needs `num_nodes`.
            If they do not divide over the nodes, the plan is global, with a warning.
        previous: A placement to change little: an expert that stays on a rank keeps its slot. In
            return, a layer's busiest rank may have 0.9% more load than in a fresh plan. The result
            keeps its layer numbers, MTP rows and shared experts, which `num_slots` includes.
        num_mtp_layers: MTP rows for even load are added until there are so many.
        dispatch: How the engine picks a replica. `sglang` takes the nearest, `ascend` one for each
            rank, and `even` shares the tokens evenly, as TensorRT-LLM and FastDeploy do.
        tp_size: vllm-ascend's tensor parallel size, for `ascend` dispatch.
    """
    load = load_array("load", load)
    if load.ndim != 2:
        raise MoeExtError(
            f"load has the shape {list(load.shape)}. Give [layers, experts], summed over steps."
        )
    whole_number("The number of layers in load", len(load), most=MAX_LAYERS)
    num_mtp_layers = whole_number("num_mtp_layers", num_mtp_layers, 0, most=MAX_LAYERS)
    shared = None
    if previous is not None:
        if not isinstance(previous, Placement):
            raise MoeExtError("previous is no Placement. Give Placement(table, num_ranks=...).")
        rows, shared = split_shared(previous, load.shape[1])
        previous = _like(previous, rows, len(previous.slot_to_expert))
        num_slots = whole_number("num_slots", num_slots) - shared[0].size
    cluster = Cluster.checked(
        load.shape[1], num_ranks, num_slots, num_nodes, num_groups, dispatch, tp_size
    )
    if previous is not None:
        cluster.check_fits(previous, len(load), "previous")
    if doubt := partial_load(load):
        warnings.warn(doubt, MoeExtWarning, stacklevel=2)
    idle = np.asarray(~load.any(1))
    if idle.any():
        where = "every layer" if idle.all() else f"rows {brief(np.flatnonzero(idle).tolist())}"
        outcome = "assumes even load" if previous is None else "keeps the previous placement"
        warnings.warn(
            f"The load is all zero in {where}, so the plan {outcome} there. Check the recording, "
            "and leave dense layers out.",
            MoeExtWarning,
            stacklevel=2,
        )
    load = _as_integers(np.where(idle[:, None], 1.0, load))
    table = np.empty((len(load), cluster.slots), np.int64)
    for start in range(0, len(load), cluster.layers_at_once):
        part = slice(start, start + cluster.layers_at_once)
        table[part] = _plan(load[part], cluster)
        if previous is not None:
            old = previous.slot_to_expert[part]
            table[part] = _replan(load[part], cluster, old, table[part], idle[part])
    mtp_rows = table[:0] if previous is None else previous.mtp_rows
    if (lacking := num_mtp_layers - len(mtp_rows)) > 0:
        even = _plan(_as_integers(np.ones((1, cluster.experts))), cluster)
        mtp_rows = np.vstack([mtp_rows, even.repeat(lacking, axis=0)])
    if previous is None or shared is None:
        return Placement(table, num_ranks=num_ranks, mtp_rows=mtp_rows)
    return _like(previous, join_shared(np.vstack([table, mtp_rows]), shared), len(table))


def _like(other: Placement, rows: np.ndarray, num_layers: int) -> Placement:
    """`rows` of the MoE and then the MTP layers, with the ranks and layers of `other`."""
    return Placement(
        rows[:num_layers],
        num_ranks=other.num_ranks,
        layers=other.layers,
        num_model_layers=other.num_model_layers,
        mtp_rows=rows[num_layers:],
    )


class _Nodes:
    """Every node of every layer as a set of bins of its own, with experts counted from 0."""

    def __init__(self, load: np.ndarray, homes: np.ndarray, cluster: Cluster) -> None:
        size = cluster.experts // cluster.groups
        members = (homes[..., None] * size + np.arange(size)).reshape(load.shape)
        self._cluster = cluster
        self._members = members.reshape(-1, cluster.experts // cluster.nodes)
        self._layer_load, self.load = load, pick(load, members).reshape(self._members.shape)

    def bins(self, table: np.ndarray) -> np.ndarray:
        """A table as each node's bins. An expert of another node leaves an empty slot."""
        rows = np.arange(len(self._members))[:, None]
        local = np.full((len(rows), self._cluster.experts), -1)
        local[rows, self._members] = np.arange(self._members.shape[1])
        return pick(local, table.reshape(len(rows), -1)).reshape(-1, *self._cluster.node_shape)

    def table(self, bins: np.ndarray) -> np.ndarray:
        return pick(self._members, bins).reshape(-1, self._cluster.slots)

    def fill(self, old: np.ndarray, target: np.ndarray, margin: float = 0) -> np.ndarray:
        """The table after filling the bins `old` for the engine, to at most `target` `[L]` each."""
        dispatch = self._cluster.dispatch

        def weigh(bins: np.ndarray) -> np.ndarray:
            return dispatch.slot_loads(self.table(bins), self._layer_load).reshape(bins.shape)

        near = dispatch.per_node if dispatch.rule == "sglang" else None
        target = target.repeat(self._cluster.nodes)
        return self.table(fill(self.load, old, target, margin, weigh, near))


def _as_integers(load: np.ndarray) -> np.ndarray:
    scaled = load / load.max(1, keepdims=True).astype(np.float64)  # The sum alone may overflow.
    return (scaled * (TOTAL / scaled.sum(1, keepdims=True))).astype(np.int64)


def _plan(load: np.ndarray, cluster: Cluster) -> np.ndarray:
    even = np.full(len(load), TOTAL / cluster.nodes * _GOOD_ENOUGH)
    homes = np.full((len(load), cluster.nodes, cluster.groups // cluster.nodes), -1)
    nodes = _Nodes(load, fill(cluster.group_load(load), homes, even), cluster)
    # Only a layer's busiest rank counts, so its lighter nodes stop early.
    busiest = nodes.load.sum(1).reshape(len(load), -1).max(1)
    target = busiest / cluster.node_shape[0] * _GOOD_ENOUGH
    return nodes.fill(np.full((len(nodes.load), *cluster.node_shape), -1), target)


def _replan(
    load: np.ndarray, cluster: Cluster, old: np.ndarray, fresh: np.ndarray, idle: np.ndarray
) -> np.ndarray:
    """Per layer, a table near `old` that is about as good as `fresh`, or else `fresh` itself."""
    best, rest = fresh.copy(), np.arange(len(load))
    limit = np.where(idle, TOTAL, cluster.dispatch.rank_loads(best, load).max(1)) * (1 + _SLACK)
    for margin, reserve in _TRIES:
        table = _repair(load[rest], cluster, old[rest], limit[rest], margin, reserve)
        good = cluster.dispatch.rank_loads(table, load[rest]).max(1) <= limit[rest]
        best[rest[good]] = table[good]
        if not (rest := rest[~good]).size:
            break
    # An expert that stays on a rank stays in its slot.
    new, kept = (table.reshape(len(old), cluster.ranks, -1) for table in (best, old.copy()))
    kept[~among(kept, new) | repeated(kept)] = new[~among(new, kept)]
    return kept.reshape(old.shape)


def _repair(
    load: np.ndarray,
    cluster: Cluster,
    old: np.ndarray,
    limit: np.ndarray,
    margin: float,
    reserve: float,
) -> np.ndarray:
    """A table near `old` that aims for at most `limit` `[L]` on every rank."""
    ranks, size = cluster.node_shape
    homes, groups = _homes_of(old, cluster), cluster.group_load(load)
    over = pick(groups, homes).sum(2).max(1) > limit * ranks / (1 + _SLACK * reserve)
    if over.any():
        # Where groups have to move anyway, the nodes take only half of the slack.
        homes[over] = fill(groups[over], homes[over], limit[over] * ranks / (1 + _SLACK / 2))
    nodes = _Nodes(load, homes, cluster)
    # Filling bins rounds each slot's load down.
    return nodes.fill(nodes.bins(old), limit - size, margin)


def _homes_of(table: np.ndarray, cluster: Cluster) -> np.ndarray:
    """The `homes` closest to a table, which need not keep its groups together."""
    groups = table.reshape(len(table) * cluster.nodes, -1) // (cluster.experts // cluster.groups)
    slots = count_copies(groups, cluster.groups).reshape(len(table), cluster.nodes, -1)
    places = slots.repeat(cluster.groups // cluster.nodes, axis=1)
    # Each of a node's places takes the free group that the node holds most of, the surest first.
    layers, homes = np.arange(len(table)), np.empty(places.shape[:2], np.int64)
    for place in np.argsort(-places.max(2), axis=1, kind="stable").T:
        homes[layers, place] = group = places[layers, place].argmax(1)
        places[layers, :, group] = -1
    return homes.reshape(len(table), cluster.nodes, -1)
