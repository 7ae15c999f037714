"""Adding up the micro-batches of one step, on the device and then across ranks.

Shapes: M MoE layers of the model, L of one chunk, E experts, P slots, K top-k, R router rows.
"""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_moe_ext.diagnosis.agreement import PARTS, Counts, chance
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.model import Topology
from megatron_moe_ext.mcore.report import StepReport, Totals
from megatron_moe_ext.rollouts.routes import Routes

_SUMS = [
    "found",  # tokens that reached a router, of those
    "declared",  # that the caller described
    "unbalanced",  # imbalances, summed over
    "balanced",
    "layer_calls",
    "replays",  # forwards
    "trainings",
    "uncovered",
    "bytes_sent",
    "stock_time",  # of the experts as the planner models it, and what replicas take off it
    "saving",
]
# Of the routers' own choices, per rank. Later samples are still judged, but not tested for a cause.
_KEPT_BYTES = 2**29


def require_covered(uncovered: Tensor | float) -> None:
    if uncovered:
        raise MoeExtError(
            "The batch holds text where the sequences that you passed leave only padding. Pass one "
            "Routes or length for every sequence, with all its tokens. If your padding is not one "
            "repeated token, pass token_index."
        )


@dataclass(frozen=True)
class Replayed:
    """A replayed forward of one chunk, kept until the step ends in case it needs a diagnosis."""

    first: int  # its first sample's number among this data-parallel rank's
    ordinals: list[int]
    routes: list[Routes]
    prompt_lengths: list[int]
    names: list[str]
    rows: Rows
    own: Tensor | None  # int16 [L, K, R], on the host once the step has read its sums


class Step:
    """This rank's share of an open step.

    Attributes:
        rerun: Whether it repeats the step before it.
        error: What went wrong on this rank. Every rank raises it when the step ends.
        routes: Those of its micro-batches, if the caller has announced them.
        at_end: Collective work that can wait until then.
        replayed: Its replayed forwards, if it is `watched`.
        samples_per_rank: The most that any data-parallel rank replayed. Known at the end.
    """

    def __init__(self, topology: Topology, rerun: bool, watched: bool = False) -> None:
        self._topology, self.rerun = topology, rerun
        self.replayed: list[Replayed] = []
        self.samples_per_rank = 0
        self._watched, self._room = watched, _KEPT_BYTES
        # The samples and the forwards that each chunk has replayed, by its first MoE ordinal.
        self._samples, self._forwards = collections.Counter[int](), collections.Counter[int]()
        self.report = StepReport()
        self.error: str | None = None
        self.routes: list[list[Routes]] = []
        self.at_end: list[Callable[[], None]] = []
        self._sums: dict[str, Tensor | float] = dict.fromkeys(_SUMS, 0)
        # Parts of the tables that `finish` lists, by table, first row and whether on the device.
        self._rows: dict[tuple[str, int, bool], Tensor | np.ndarray] = {}
        self._by_part: list[tuple[int, Tensor]] = []  # each forward's first sample and counts
        self._loads: list[Tensor] = []  # [2, L, EP ranks] per micro-batch: before and after

    def add(self, **sums: Tensor | float) -> None:
        for name, value in sums.items():
            self._sums[name] = self._sums[name] + value

    def add_rows(self, table: str, first: int, rows: Tensor | np.ndarray) -> None:
        """Add to a table, from its row `first` on."""
        key = table, first, isinstance(rows, Tensor)
        self._rows[key] = rows + self._rows[key] if key in self._rows else rows

    def add_replay(
        self,
        ordinals: list[int],
        routes: list[Routes],
        prompt_lengths: list[int],
        names: list[str] | None,
        rows: Rows,
        own: Tensor,
        by_part: Tensor,
    ) -> None:
        """`by_part` is `[samples * segments * parts, 2]`. All chunks meet samples in one order."""
        self.add(replays=1)
        if not self._watched:
            return
        first, forward = self._samples[ordinals[0]], self._forwards[ordinals[0]]
        self._samples[ordinals[0]] += len(routes)
        self._forwards[ordinals[0]] += 1
        self._by_part.append((first, by_part.view(len(routes), 2, PARTS, 2)))
        dp = self._topology.groups.dp
        where = f"of micro-batch {forward}" + f" on DP rank {dp.rank()}" * (dp.size() > 1)
        names = names or [f"sequence {i} {where}" for i in range(len(routes))]
        self._room -= own.nbytes
        kept = own.to("cpu", non_blocking=True) if self._room >= 0 else None
        self.replayed.append(Replayed(first, ordinals, routes, prompt_lengths, names, rows, kept))

    def add_loads(self, routed: Tensor, by_slot: dict[int, Tensor]) -> None:
        """A micro-batch's rows by expert `[L, E]`, and by slot `[P]` in layers with replicas."""
        ranks = self._topology.groups.ep.size()
        before = routed.view(len(routed), ranks, -1).sum(2)
        after = before.clone()
        for layer, slots in by_slot.items():
            after[layer] = slots.view(ranks, -1).sum(1)
        self._loads.append(torch.stack([before, after]))

    def agree(self, device: torch.device, by_ep_rank: bool = False) -> bool:
        """Raise if any rank has an error. Returns whether any wants counts `by_ep_rank`.

        Collective, and of one size whatever happened in the step.
        """
        failed, samples = self.error is not None, max(self._samples.values(), default=0)
        if groups := self._topology.all_ranks:
            flags = to_device(np.array([failed, by_ep_rank, samples], dtype=np.int32), device)
            for group in groups:
                dist.all_reduce(flags, dist.ReduceOp.MAX, group=group)
            failed, by_ep_rank, samples = flags.tolist()
        if failed:
            raise MoeExtError(self._topology.first_error(self.error))
        self.samples_per_rank = samples
        return bool(by_ep_rank)

    def finish(self, device: torch.device, by_ep_rank: bool) -> Totals:
        """Fill the report. Collective over the whole model."""
        by_ep_rank = self.agree(device, by_ep_rank)
        for work in self.at_end:
            work()
        groups, shape = self._topology.groups, self._topology.shape
        if self._loads:
            loads = torch.cat(self._loads, dim=1)
            if groups.tp_ep.size() > 1:
                dist.all_reduce(loads, group=groups.tp_ep)
            before, after = (loads.amax(2) / loads.double().mean(2)).nan_to_num(1.0).sum(1)
            self.add(unbalanced=before, balanced=after, layer_calls=loads.shape[1])

        layers = len(shape.moe_layers)
        sizes = {
            "sums": (len(_SUMS),),
            "counts": (groups.ep.size() if by_ep_rank else 1, layers, shape.num_experts),
            "missing": (layers, 2),
            "layers": (layers, 2, 2),
            "samples": (groups.dp.size(), self.samples_per_rank, 2, PARTS, 2),
        }

        def tables(flat: Tensor) -> dict[str, Tensor]:
            parts = flat.split([math.prod(size) for size in sizes.values()])
            return {name: part.view(sizes[name]) for name, part in zip(sizes, parts, strict=True)}

        # One float64 buffer carries everything: it holds integers exactly up to 2**53.
        flat = torch.zeros(sum(map(math.prod, sizes.values())), dtype=torch.float64, device=device)
        mine = tables(flat)
        mine["counts"] = mine["counts"][groups.ep.rank() if by_ep_rank else 0]
        on_host = [0 if isinstance(value, Tensor) else value for value in self._sums.values()]
        mine["sums"].add_(to_device(np.array(on_host, dtype=np.float64), device))
        for place, value in enumerate(self._sums.values()):
            if isinstance(value, Tensor):
                mine["sums"][place].add_(value.to(device))
        for (table, first, _), rows in self._rows.items():
            added = rows if isinstance(rows, Tensor) else to_device(rows, device)
            mine[table][first : first + len(rows)].add_(added)
        for first, rows in self._by_part:
            mine["samples"][groups.dp.rank(), first : first + len(rows)].add_(rows)
        for group in self._topology.all_ranks:
            dist.all_reduce(flat, group=group)
        host = tables(flat.cpu())

        sums = dict(zip(_SUMS, host.pop("sums").tolist(), strict=True))
        require_covered(sums["uncovered"])
        if abs(sums["found"] - sums["declared"]) > 0.5:
            raise MoeExtError(
                f"Of {sums['declared']:.0f} tokens in this step's sequences, {sums['found']:.0f} "
                "reached the routers. Give all CP and TP ranks the same sequences, and let their "
                "token_index hold each token exactly once."
            )
        counts, missing, by_layer, by_sample = (table.long() for table in host.values())
        by_chance = chance(counts.sum(0).numpy(), shape.topk)
        agreement = Counts(by_layer.numpy(), by_sample.flatten(0, 1).numpy(), by_chance)
        totals = self.report._totals = Totals(counts, sums, agreement, missing.numpy())
        return totals
