"""Adding up the micro-batches of one step, on the device and then across ranks.

Shapes: M MoE layers of the model, L of one chunk, E experts, K top-k, R router rows.
"""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_moe_ext.diagnosis.agreement import PARTS, Counts
from megatron_moe_ext.diagnosis.tokens import WrongToken
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows
from megatron_moe_ext.mcore import logprobs
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.block import Block
from megatron_moe_ext.mcore.model import Topology
from megatron_moe_ext.mcore.report import StepReport, Totals
from megatron_moe_ext.rollouts.sample import Sample

_SUMS = [
    *logprobs.SUMS,
    "found",  # tokens that reached a router, which must be from
    "least",  # this many
    "most",  # to this many
    "proved",  # tokens that were compared with input_ids, of those
    "provable",  # that were replayed
    "wrong_tokens",
    "faults",  # that `require` found
    "replays",  # forwards
    "failed",  # tokens of samples that came with no routes
    "unbalanced",  # imbalances, summed over
    "balanced",
    "layer_calls",  # of which some had
    "known_sizes",
    "skipped_combines",
    "planned",  # forwards for which replicas were considered
    "bytes_sent",
    "stock_time",  # of the experts as the planner models it, and what replicas take off it
    "saving",
]
# Of the routers' own choices, per rank. Later samples are still judged, but not tested for a cause.
_KEPT_BYTES = 2**29


@dataclass
class Forward:
    """One chunk's forward in a block, kept until the step ends in case it needs a diagnosis."""

    first: int  # its first sample's number among this data-parallel rank's
    ordinals: list[int]
    samples: list[Sample]
    names: list[str]
    rows: Rows
    own: Tensor | None = None  # int16 [L, K, R], on the host once the step has read its sums


class _Sums:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}

    def add(self, **sums: Tensor | float | np.integer) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums[name] + value if name in self.sums else value


class Tally(_Sums):
    """This rank's counts of a step's forwards with gradients, or of those without."""

    def __init__(self, topology: Topology, kept_bytes: int) -> None:
        super().__init__()
        self._dp, self._room = topology.groups.dp, kept_bytes
        self.forwards: list[Forward] = []
        self.last_names: list[str] = []
        # By chunk, which all meet the samples in one order.
        self.samples, self._seen = collections.Counter[int](), collections.Counter[int]()
        # Parts of the tables that `Step.reduce` lists, by table, first row and whether on the host.
        self.rows: dict[tuple[str, int, bool], Tensor | np.ndarray] = {}
        self.loads: list[Tensor] = []  # [2, L, EP ranks] per forward: without and with replicas

    def add_rows(self, table: str, first: int, rows: Tensor | np.ndarray) -> None:
        """Add to a table, from its row `first` on."""
        key = table, first, isinstance(rows, np.ndarray)
        self.rows[key] = rows + self.rows[key] if key in self.rows else rows

    def enter(self, chunk: int, ordinals: list[int], block: Block, rows: Rows) -> Forward:
        where = f" of micro-batch {self._seen[chunk]}"
        where += f" on DP rank {self._dp.rank()}" * (self._dp.size() > 1)
        forward = Forward(self.samples[chunk], ordinals, block.samples, block.names(where), rows)
        self._seen[chunk] += 1
        self.last_names = forward.names
        if block.replays:
            self.add(replays=1)
            self.samples[chunk] += len(block.samples)
            self.forwards.append(forward)
        return forward

    def keep(self, forward: Forward, own: Tensor) -> None:
        self._room -= own.nbytes
        if self._room >= 0:
            forward.own = own.to("cpu", non_blocking=True)


class Step(_Sums):
    """This rank's share of an open step. Its own sums are those that every forward adds to.

    Attributes:
        topology: The ranks that take part.
        rerun: Whether it repeats the step before it.
        implicit: Whether it only checks a replay that the caller opened no step for.
        pending: Whether it has forwards that `reduce` has not seen.
        error: What went wrong on this rank. Every rank raises it when the step ends.
        announced: The samples of its micro-batches, if the caller has given them.
        at_end: Work that waits for the device or for other ranks, and can be left until then.
        closed: Whether the caller has left it.
        faults: Flags on the device, each with the error that it stands for.
        wrong_tokens: For each forward, a function that lists them.
    """

    def __init__(
        self, topology: Topology, rerun: bool, implicit: bool = False, diagnosed: bool = False
    ) -> None:
        super().__init__()
        self.topology, self.rerun, self.implicit = topology, rerun, implicit
        self.pending, self.closed = not implicit, False
        self.faults: list[tuple[Tensor, str]] = []
        self.report, self.logprobs = StepReport(), logprobs.Logprobs()
        self.error: str | None = None
        self.announced: list[list[Sample]] = []
        self.at_end: list[Callable[[], None]] = []
        self.wrong_tokens: list[Callable[[], list[WrongToken]]] = []
        self._tallies = [Tally(topology, _KEPT_BYTES * diagnosed) for _ in range(2)]
        self._trains = False

    def tally(self, trains: bool) -> Tally:
        """The tally for a new forward. A step that trains counts only what it trains on."""
        self.pending, self._trains = True, self._trains or trains
        return self._tallies[trains]

    @property
    def counted(self) -> Tally:
        return self._tallies[self._trains]

    def agree(self, device: torch.device, by_ep_rank: bool = False) -> tuple[bool, int]:
        """Raise if any rank has an error. Collective, and of one size whatever happened.

        Returns whether any rank wants counts `by_ep_rank`, and the most samples that any has.
        """
        samples = [max(tally.samples.values(), default=0) for tally in self._tallies]
        flags = [self.error is not None, by_ep_rank, self._trains, *samples]
        if groups := self.topology.all_ranks:
            shared = to_device(np.array(flags, dtype=np.int32), device)
            for group in groups:
                dist.all_reduce(shared, dist.ReduceOp.MAX, group=group)
            flags = shared.tolist()
        if flags[0]:
            raise MoeExtError(self.topology.first_error(self.error))
        self._trains = bool(flags[2])
        return bool(flags[1]), flags[3 + self._trains]

    def reduce(self, device: torch.device, by_ep_rank: bool, max_k3: float) -> Totals:
        """All that it has counted so far, over all its ranks. Collective."""
        self.pending = False
        by_ep_rank, samples = self.agree(device, by_ep_rank)
        while self.at_end:
            self.at_end.pop(0)()
        groups, shape, tally = self.topology.groups, self.topology.shape, self.counted
        sums = dict.fromkeys(_SUMS, 0) | self.sums | tally.sums | self._imbalances(tally)
        sums |= self.logprobs.sums(max_k3)
        if self.faults:
            sums["faults"] = torch.stack([flag for flag, _ in self.faults]).sum()
        layers, dp = len(shape.moe_layers), groups.dp
        sizes = {
            "sums": (len(_SUMS),),
            "layouts": (self.topology.num_chunks,),
            "counts": (groups.ep.size() if by_ep_rank else 1, layers, shape.num_experts),
            "missing": (layers, 4),
            "gaps": (dp.size(), samples, 4),
            "layers": (layers, 2, 3),
            "samples": (dp.size(), samples, 2, PARTS, 3),
        }

        def tables(flat: Any) -> dict[str, Any]:
            ends = np.cumsum([math.prod(size) for size in sizes.values()]).tolist()
            parts = zip(sizes.items(), [0, *ends], ends, strict=False)
            return {name: flat[start:end].reshape(size) for (name, size), start, end in parts}

        def add_to(flat: Any, kind: type | tuple[type, ...]) -> Any:
            mine = tables(flat)
            mine["counts"] = mine["counts"][groups.ep.rank() if by_ep_rank else 0]
            mine |= {name: mine[name][dp.rank()] for name in ("gaps", "samples")}
            for place, value in enumerate(sums.values()):
                if isinstance(value, kind):
                    mine["sums"][place : place + 1] += value
            for (table, first, _), rows in tally.rows.items():
                if isinstance(rows, kind):
                    mine[table][first : first + len(rows)] += rows
            return flat

        # One float64 buffer carries everything: it holds integers exactly up to 2**53.
        on_host = add_to(np.zeros(sum(map(math.prod, sizes.values()))), (np.ndarray, Number))
        flat = add_to(to_device(on_host, device), Tensor)
        for group in self.topology.all_ranks:
            dist.all_reduce(flat, group=group)
        host = tables(flat.cpu().numpy())
        return Totals(
            trains=self._trains,
            by_ep_rank=by_ep_rank,
            sums=dict(zip(_SUMS, host["sums"].tolist(), strict=True)),
            layouts=host["layouts"],
            counts=host["counts"].astype(np.int64),
            missing=host["missing"].reshape(layers, 2, 2),
            gaps=host["gaps"].reshape(-1, 2, 2),
            agreement=Counts.of(host["layers"], host["samples"], host["counts"].sum(0), shape.topk),
        )

    def _imbalances(self, tally: Tally) -> dict[str, Tensor | float]:
        if not tally.loads:
            return {}
        loads, group = torch.cat(tally.loads, dim=1), self.topology.groups.tp_ep
        if group.size() > 1:
            dist.all_reduce(loads, group=group)
        before, after = (loads.amax(2) / loads.double().mean(2)).nan_to_num(1.0).sum(1)
        return dict(unbalanced=before, balanced=after, layer_calls=loads.shape[1])


def require(step: Step | None, fault: Tensor | bool, message: str) -> None:
    """Raise if `fault` is set: on all ranks when the step ends, and else now, after a wait."""
    if isinstance(fault, Tensor) and step is not None and not step.closed:
        step.faults.append((fault, message))
    elif fault:
        raise MoeExtError(message)
