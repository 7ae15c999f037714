"""Adding up the forwards of one step, on the device and then across ranks.

Shapes: M MoE layers of the model, L of one chunk, E experts, R router rows.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.batch import Batch
from megatron_moe_ext.mcore.frame import Frame, Notes
from megatron_moe_ext.mcore.topology import Topology

_SUMS = [
    "agreed",  # (token, layer) pairs
    "replayed",
    "live",
    "routable",
    "found",  # tokens that reached a router, of those
    "declared",  # that the caller described
    "unbalanced",  # imbalances, summed over
    "balanced",
    "layer_calls",
    "replays",  # forwards
    "trainings",
    "uncovered",
]


def require_covered(uncovered: Any) -> None:
    if uncovered:
        raise MoeExtError(
            "The batch holds text where the sequences that you passed leave only padding. Pass one "
            "Routes or length for every sequence, with all its tokens. If your padding is not one "
            "repeated token, pass token_index."
        )


@dataclass(eq=False)
class Forward:
    """A forward that has finished."""

    ordinals: list[int]
    hashed: list[bool]
    batch: Batch
    frame: Frame
    notes: Notes
    training: bool


class StepReport:
    """What one step routed. Filled when the step ends, and equal on all ranks."""

    def __init__(self) -> None:
        self._result: tuple[torch.Tensor, dict[str, float]] | None = None

    def _finished(self) -> tuple[torch.Tensor, dict[str, float]]:
        if self._result is None:
            raise MoeExtError("This step has not finished. Read its report after the with block.")
        return self._result

    @property
    def expert_counts(self) -> torch.Tensor:
        """int64 `[MoE layers, experts]` on the CPU: each real token once."""
        return self._finished()[0]

    def metrics(self) -> dict[str, float]:
        """A fixed set of `moe/...` values, ready for a logger."""
        return dict(self._finished()[1])


@dataclass
class Totals:
    """A step's sums over all ranks, on the host."""

    counts: torch.Tensor  # int64 [EP ranks or 1, M, E], by the rank that held the tokens
    sums: dict[str, float]

    def report_to(self, report: StepReport) -> None:
        def ratio(part: str, whole: str, otherwise: float) -> float:
            return self.sums[part] / self.sums[whole] if self.sums[whole] else otherwise

        counts = self.counts.sum(0)
        skew = counts.amax(1) / counts.double().mean(1)
        metrics = {
            "moe/agreement": ratio("agreed", "replayed", 1.0),
            "moe/fallback_fraction": ratio("live", "routable", 0.0),
            "moe/rank_imbalance": ratio("balanced", "layer_calls", 1.0),
            "moe/rank_imbalance_unbalanced": ratio("unbalanced", "layer_calls", 1.0),
            "moe/expert_imbalance": float(skew.nan_to_num(1.0).mean()),
        }
        report._result = counts, metrics


class Tally:
    """This rank's share of an open step."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._sums: Any = Counter()  # numbers, or tensors on the device
        self._counts: Any = Counter()  # [L, E] by the chunk's first MoE ordinal
        self._loads: list[torch.Tensor] = []  # [2, L, EP ranks] per forward: before and after

    def add(self, forward: Forward) -> None:
        notes, rows, sums = forward.notes, forward.frame.rows, self._sums
        sums["trainings"] += forward.training
        sums["uncovered"] = sums["uncovered"] + notes.uncovered
        if not forward.ordinals or not notes.counting:
            return
        layers = range(len(forward.ordinals))
        routed = torch.stack([notes.routed_counts[layer] for layer in layers])
        before = routed.view(len(layers), self._topology.groups.ep.size(), -1).sum(2)
        after = before.clone()
        for layer, slots in notes.slot_counts.items():
            after[layer] = slots.view(before.shape[1], -1).sum(1)
        self._loads.append(torch.stack([before, after]))
        if not forward.batch.counted:
            return

        counts = torch.stack([notes.real_counts[layer] for layer in layers])
        self._counts[forward.ordinals[0]] = self._counts[forward.ordinals[0]] + counts
        if rows is None:
            tokens: Any = counts[0].sum() // self._topology.shape.topk
        else:
            expected = rows.expects_route()
            tokens = int(expected.sum())
            shards = forward.batch.shard.cp_size * forward.batch.shard.sp_size
            sums["found"] += tokens
            sums["declared"] += sum(max(length - 1, 0) for length in rows.lengths) / shards
        live = routable = tokens * forward.hashed.count(False)
        if notes.replayed is not None:
            assert forward.frame.ids is not None
            live = routable - int((notes.replayed & expected).sum())
            sums["agreed"] = sums["agreed"] + notes.agreed(forward.frame.ids)
            sums["replayed"] += int(notes.replayed.sum())
            sums["replays"] += 1
        sums["live"] = sums["live"] + live
        sums["routable"] = sums["routable"] + routable

    def reduce(self, by_ep_rank: bool) -> Totals:
        """Collective over the whole model, with one transfer to the host."""
        groups, shape, device = self._topology.groups, self._topology.shape, self._topology.device
        if self._loads:
            loads = torch.cat(self._loads, dim=1).to(device)
            if groups.tp_ep.size() > 1:
                dist.all_reduce(loads, group=groups.tp_ep)
            imbalance = (loads.amax(2) / loads.double().mean(2)).nan_to_num(1.0).sum(1)
            self._sums["unbalanced"], self._sums["balanced"] = imbalance
            self._sums["layer_calls"] = loads.shape[1]

        # One float64 buffer carries everything: it holds integers exactly up to 2**53.
        size = (groups.ep.size() if by_ep_rank else 1, len(shape.moe_layers), shape.num_experts)
        flat = torch.zeros(
            len(_SUMS) + size[0] * size[1] * size[2], dtype=torch.float64, device=device
        )
        for place, name in enumerate(_SUMS):
            value = self._sums[name]
            flat[place].add_(value.to(device) if isinstance(value, torch.Tensor) else value)
        mine = flat[len(_SUMS) :].view(size)[groups.ep.rank() if by_ep_rank else 0]
        for first, counts in self._counts.items():
            mine[first : first + len(counts)] = counts
        for group in (groups.tp_dp_cp, groups.pp):
            if group.size() > 1:
                dist.all_reduce(flat, group=group)
        host = flat.cpu()

        sums = dict(zip(_SUMS, host[: len(_SUMS)].tolist(), strict=True))
        require_covered(sums["uncovered"])
        if abs(sums["found"] - sums["declared"]) > 0.5:
            raise MoeExtError(
                f"Of {sums['declared']:.0f} tokens in this step's sequences, {sums['found']:.0f} "
                "reached the routers. Give all CP and TP ranks the same sequences, and let their "
                "token_index hold each token exactly once."
            )
        return Totals(host[len(_SUMS) :].view(size).long(), sums)
