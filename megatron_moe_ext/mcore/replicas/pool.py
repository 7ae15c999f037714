"""The memory that all layers' replicas share, and the transfers in flight.

Replicas are held in one of three ways:

- *kept* for a whole schedule. They are sent once, and their summed gradient returns once.
- *parked* from a micro-batch's forward to its backward.
- *passing*, when there is no room. They give way to the next layers', and are sent again.

Every decision follows from the plans and the order of calls, so all EP ranks make the same ones.
"""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.replicas.transfer import ByExpert, Replicas, Return

_PASSING = 3  # layers: one that runs, and the next of a forward and of an overlapped backward
_DEFAULT_BYTES = 2 * 10**9


def divide_budget(
    megabytes: int | None, expert: list[Tensor], spares: int, ranks: int
) -> tuple[int, int]:
    """How many replicas one owner may have out, and how many layers can be kept or parked."""
    size = sum(parameter.nbytes for parameter in expert)
    # Passing weights, and one layer's gradients before and after packing.
    fixed = (_PASSING + 2) * spares * size
    least = fixed + 2 * size  # a replica that is out has weights leaving and a gradient arriving
    budget = max(_DEFAULT_BYTES, least) if megabytes is None else megabytes * 10**6
    if budget < least:
        raise MoeExtError(
            f"replica_memory_mb is {megabytes}, which is too small for {spares} spare slots of "
            f"{size / 1e6:.1f} MB. Give at least {-(-least // 10**6)}."
        )
    out = min(max((budget * 3 // 4 - fixed) // (2 * size), 1), spares * (ranks - 1))
    layer = spares * (size + 4 * sum(parameter.numel() for parameter in expert))
    return out, (budget - fixed - 2 * out * size) // layer


@dataclass(frozen=True)
class Plan:
    """What one layer does in one micro-batch."""

    layer: int  # its ordinal
    trainable: list[int]  # places among an expert's parameters
    # Whether gradients may go into `main_grad` at any time before DDP reduces them.
    direct: bool
    replicas: Replicas | None = None
    table: Tensor | None = None  # this rank's `slot_tables` row, on the device


def _stamp(home: ByExpert) -> list[tuple[int, int]]:
    return [(internals.times_written(p), p.data_ptr()) for expert in home for p in expert]


def _checksums(replicas: Replicas) -> list[Tensor]:
    """Of the weights that this rank has sent out."""
    parameters = (p for local in sorted(set(replicas.traffic()[0])) for p in replicas.home[local])
    bits = (torch.atleast_1d(p.detach()).contiguous().view(torch.int16) for p in parameters)
    return [rows.sum(-1, dtype=torch.int16) for rows in bits]


@dataclass
class _Kept:
    replicas: Replicas
    trainable: list[int]
    # The home weights when they were sent. A write through `.data` shows in the checksums only.
    stamp: list[tuple[int, int]] | None = None
    checksums: list[Tensor] = field(default_factory=list)
    gradients: list[list[Tensor]] | None = None  # fp32 sums; None on all ranks if none is owed


class Pool:
    """`room` is the number of layers' replicas that can be kept or parked at one time."""

    def __init__(self, room: int) -> None:
        self._room, self.bytes_sent = room, 0
        self.defers = False  # whether `settle` is sure to be called
        self._kept: dict[int, _Kept] = {}
        self._parked: list[Replicas] = []
        self._passing: deque[Replicas] = deque()
        self._arriving: Replicas | None = None
        self._returning: Return | None = None
        self._stale: Tensor | bool = False

    @property
    def free(self) -> int:
        return self._room - len(self._kept) - len(self._parked)

    def kept(self, layer: int) -> Replicas | None:
        return self._kept[layer].replicas if layer in self._kept else None

    def keep(self, layer: int, replicas: Replicas, trainable: list[int]) -> None:
        self._kept[layer] = _Kept(replicas, trainable)

    def park(self, replicas: Replicas) -> None:
        self._parked.append(replicas)

    def was_written(self, layer: int) -> bool:
        """Whether the home weights of this layer's kept replicas have changed, as torch knows."""
        kept = self._kept.get(layer)
        return kept is not None and kept.stamp not in (None, _stamp(kept.replicas.home))

    def verify(self, layer: int) -> None:
        """Before kept replicas are used again. The device's answer is read by `clear`."""
        kept = self._kept[layer]
        for now, then in zip(_checksums(kept.replicas), kept.checksums, strict=False):
            self._stale = (now != then).any() | self._stale

    def retire(self, layer: int) -> None:
        self.pay(layer)
        self._kept.pop(layer).replicas.drop()

    def fetch(self, plan: Plan) -> None:
        """Start the way of the plan's weights, unless they are here. Collective."""
        replicas, kept = plan.replicas, self._kept.get(plan.layer)
        if replicas is None or replicas.resident:
            return
        with internals.profiled("send_weights"):
            if self._arriving is not None:
                self._arriving.wait()  # frees what was packed for it
            if kept is not None and kept.replicas is replicas:
                kept.stamp, kept.checksums = _stamp(replicas.home), _checksums(replicas)
            elif replicas not in self._parked:
                if len(self._passing) == _PASSING:
                    self._passing.popleft().drop()
                self._passing.append(replicas)
            self.bytes_sent += replicas.send()
            self._arriving = replicas

    def release(self, plan: Plan) -> None:
        """The micro-batch has no more use for the plan's weights."""
        for holder in (self._parked, self._passing):
            if plan.replicas is not None and plan.replicas in holder:
                holder.remove(plan.replicas)
                plan.replicas.drop()

    @torch.no_grad()
    def take_gradients(self, plan: Plan, gradients: ByExpert, direct: bool) -> Return | None:
        """Sum up the replicas' gradients, or send them home. The caller delivers what it gets."""
        assert plan.replicas is not None
        kept = self._kept.get(plan.layer)
        if not (
            direct and kept and kept.replicas is plan.replicas and kept.trainable == plan.trainable
        ):
            return self._send_home(plan.replicas, gradients, plan.trainable, direct)
        if kept.gradients is None:
            kept.gradients = [[g.to(torch.float32, copy=True) for g in row] for row in gradients]
        else:
            for sums, row in zip(kept.gradients, gradients, strict=True):
                for total, gradient in zip(sums, row, strict=True):
                    total.add_(gradient)
        return None

    def pay(self, layer: int) -> None:
        """Send home what this layer's kept replicas have summed up. Collective."""
        if (kept := self._kept.get(layer)) and kept.gradients is not None:
            self._send_home(kept.replicas, kept.gradients, kept.trainable, direct=True)
            kept.gradients = None

    def _send_home(
        self, replicas: Replicas, gradients: ByExpert, trainable: list[int], direct: bool
    ) -> Return | None:
        with internals.profiled("return_gradients"):
            self._deliver()
            way, nbytes = replicas.send_home(gradients, trainable)
        self.bytes_sent += nbytes
        self._returning = way if direct else None
        if not self.defers:
            self._deliver()
        return None if direct else way

    def _deliver(self, parameters: set[Tensor] | None = None) -> None:
        """Not before the home experts' own backward, which may overwrite `main_grad`."""
        for parameter, gradient in self._returning.take(parameters) if self._returning else ():
            parameter.main_grad.add_(gradient)  # type: ignore[attr-defined]
        if parameters is None:
            self._returning = None

    def settle(self, parameters: set[Tensor] | None = None) -> None:
        """Complete the `main_grad` of these parameters, or of all."""
        for layer, kept in self._kept.items():
            home = (parameter for expert in kept.replicas.home for parameter in expert)
            if kept.gradients is not None and (
                parameters is None or not parameters.isdisjoint(home)
            ):
                self.pay(layer)
        self._deliver(parameters)

    def clear(self, failed: bool = False) -> bool:
        """Free everything. Returns whether a kept replica was used after its expert had changed.

        After a failure nothing is waited for, since the other ranks may never take part.
        """
        for replicas in (*self._parked, *self._passing, *(k.replicas for k in self._kept.values())):
            if not failed:
                replicas.drop()
        stale, self._stale = not failed and bool(self._stale), False
        self._kept, self._parked, self._passing = {}, [], deque()
        self._arriving = self._returning = None
        return stale
