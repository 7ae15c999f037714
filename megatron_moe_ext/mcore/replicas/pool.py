"""The memory that all layers' replicas share: when their weights come and their gradients go.

Replicas are held in one of three ways:

- *kept* for a whole schedule. They are sent once, and their summed gradient returns once.
- *saved* from a micro-batch's forward to its backward.
- *transient*, when there is no room. They give way to the next layers', and are sent again.

Every decision follows from the plans and the order of calls, so all EP ranks make the same ones.
"""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.replicas.transfer import Replicas, Transfer, add_to_main_grad, on_stream
from megatron_moe_ext.replica_plan.memory import TRANSIENT_LAYERS


@dataclass(eq=False)
class Plan:
    """What one layer does in one micro-batch."""

    layer: int  # its ordinal
    trainable: list[int] = field(default_factory=list)  # places among an expert's parameters
    # Whether gradients may go into `main_grad` at any time before DDP reduces them.
    direct: bool = False
    last: bool = False  # whether DDP may reduce the gradients after this micro-batch
    below: "Plan | None" = None  # of the nearest layer before this one that has replicas
    replicas: Replicas | None = None
    table: Tensor | None = None  # this rank's `slot_tables` row, on the device
    started: bool = False  # whether the weights have left for the forward
    returning: Transfer | None = None  # gradients that autograd is to deliver


@dataclass
class Kept:
    replicas: Replicas
    trainable: list[int]
    # The home weights when they were sent. A write through `.data` shows in the checksums only.
    sent_versions: list[tuple[int, int]] | None = None
    sent_checksums: list[Tensor] = field(default_factory=list)
    sums: list[Tensor] | None = None  # of gradients, in fp32; None on all ranks if there are none

    def versions(self) -> list[tuple[int, int]]:
        home = self.replicas.home
        return [(internals.times_written(p), p.data_ptr()) for expert in home for p in expert]

    def checksums(self) -> list[Tensor]:
        sent = sorted(set(self.replicas.traffic()[0]))
        parameters = (p.detach() for local in sent for p in self.replicas.home[local])
        bits = (torch.atleast_1d(p).contiguous().view(torch.int16) for p in parameters)
        return [rows.sum(-1, dtype=torch.int16) for rows in bits]


class Pool:
    """`room` is the number of layers' replicas that can be kept or saved at one time."""

    def __init__(self, room: int) -> None:
        self._room, self.bytes_sent = room, 0
        self.defers = False  # whether `complete` is sure to be called
        self.reset()

    def reset(self) -> None:
        """Forget everything, and wait for nothing: after a failure, others may never take part."""
        self.kept: dict[int, Kept] = {}
        self.saved: list[Replicas] = []
        self._transient: deque[Replicas] = deque()
        self._arriving: Replicas | None = None
        self._returning: Transfer | None = None
        self._stale: Tensor | bool = False

    def clear(self) -> bool:
        """Free everything. Returns whether a kept replica was used after its expert had changed."""
        for replicas in (*self.saved, *self._transient, *(k.replicas for k in self.kept.values())):
            replicas.drop()
        stale = bool(self._stale)
        self.reset()
        return stale

    @property
    def free(self) -> int:
        return self._room - len(self.kept) - len(self.saved)

    def verify(self, kept: Kept) -> None:
        """Before kept replicas are used again. The device's answer is read by `clear`."""
        for now, then in zip(kept.checksums(), kept.sent_checksums, strict=False):
            self._stale = (now != then).any() | self._stale

    def fetch(self, plan: Plan) -> None:
        """Start the way of the plan's weights, unless they are here. Collective."""
        replicas, kept = plan.replicas, self.kept.get(plan.layer)
        if replicas is None or replicas.resident:
            return
        with internals.profiled("send_weights"):
            if self._arriving is not None:
                self._arriving.wait()  # frees what was packed for it
            if kept is not None and kept.replicas is replicas:
                kept.sent_versions, kept.sent_checksums = kept.versions(), kept.checksums()
            elif replicas not in self.saved:
                if len(self._transient) == TRANSIENT_LAYERS:
                    self._transient.popleft().drop()
                self._transient.append(replicas)
            self.bytes_sent += replicas.send()
            self._arriving = replicas

    def release(self, plan: Plan) -> None:
        """The micro-batch has no more use for the plan's weights."""
        for holder in (self.saved, self._transient):
            if plan.replicas is not None and plan.replicas in holder:
                holder.remove(plan.replicas)
                plan.replicas.drop()

    @torch.no_grad()
    def take_gradients(self, plan: Plan, gradients: list[Tensor]) -> None:
        """Add the replicas' gradients to their sums, or send them home. Collective."""
        assert plan.replicas is not None
        # Only autograd knows which gradients a partial backward wants.
        direct, kept = plan.direct and internals.backward_is_whole(), self.kept.get(plan.layer)
        if not (
            direct and kept and (kept.replicas, kept.trainable) == (plan.replicas, plan.trainable)
        ):
            plan.returning = self._send_home(plan.replicas, gradients, plan.trainable, direct)
        elif kept.sums is None:
            kept.sums = [gradient.to(torch.float32, copy=True) for gradient in gradients]
        else:
            for total, gradient in zip(kept.sums, gradients, strict=True):
                total.add_(gradient)

    def return_sums(self, layer: int) -> None:
        """Send home what this layer's kept replicas have summed up. Collective."""
        if (kept := self.kept.get(layer)) and kept.sums is not None:
            self._send_home(kept.replicas, kept.sums, kept.trainable, direct=True)
            kept.sums = None

    def _send_home(
        self, replicas: Replicas, gradients: list[Tensor], trainable: list[int], direct: bool
    ) -> Transfer | None:
        with internals.profiled("return_gradients"):
            self._deliver()
            way = replicas.send_home(gradients, trainable)
        self.bytes_sent += way.nbytes
        self._returning = way if direct else None
        if not self.defers:
            self._deliver()
        return None if direct else way

    def _deliver(self, parameters: set[Tensor] | None = None) -> None:
        """Not before the home experts' own backward, which may overwrite `main_grad`."""
        for parameter, gradient in self._returning.take(parameters) if self._returning else ():
            add_to_main_grad(parameter, gradient)

    def complete(self, stream: torch.cuda.Stream, parameters: set[Tensor] | None = None) -> None:
        """Complete the `main_grad` of these parameters, or of all. The experts run on `stream`."""
        with on_stream(stream):
            for layer, kept in self.kept.items():
                home = (parameter for expert in kept.replicas.home for parameter in expert)
                if kept.sums is not None and (
                    parameters is None or not parameters.isdisjoint(home)
                ):
                    self.return_sums(layer)
            self._deliver(parameters)
