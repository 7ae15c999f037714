"""Sending weights to their replicas, and the replicas' gradients back.

Each transfer is one all-to-all over the EP group, so all its ranks must start the same ones in the
same order. Waiting for one is a rank's own affair.

Shapes: S spare slots per rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_moe_ext.mcore import internals

# Some experts, each as the list of its parameters or of their gradients.
ByExpert = Sequence[Sequence[Tensor]]
_ALIGNMENT = 16  # bytes, for the matrix kernels


class Packing:
    """How one expert's tensors, whose types may differ, lie in a row of bytes."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._like, self._starts, self.nbytes = like, [], 0
        for tensor in like:
            self._starts.append(self.nbytes)
            self.nbytes += tensor.nbytes + -tensor.nbytes % _ALIGNMENT

    def empty(self, rows: int) -> Tensor:
        return torch.empty(rows, self.nbytes, dtype=torch.uint8, device=self._like[0].device)

    def unpack(self, rows: Tensor) -> list[list[Tensor]]:
        parts = list(zip(self._starts, self._like, strict=True))
        return [
            [row[at : at + like.nbytes].view(like.dtype).view(like.shape) for at, like in parts]
            for row in rows
        ]

    @torch.no_grad()
    def pack(self, experts: ByExpert) -> Tensor:
        rows = self.empty(len(experts))
        for places, tensors in zip(self.unpack(rows), experts, strict=True):
            for place, tensor in zip(places, tensors, strict=True):
                place.copy_(tensor)
        return rows


@dataclass
class Return:
    """Gradients on their way home, each with its parameter."""

    work: dist.Work
    gradients: list[tuple[Tensor, Tensor]]

    def take(self, parameters: set[Tensor] | None = None) -> list[tuple[Tensor, Tensor]]:
        """Wait for the gradients of these parameters, or of all, and hand them out once."""
        wanted = [parameters is None or pair[0] in parameters for pair in self.gradients]
        if parameters is None or any(wanted):
            with internals.profiled("wait_for_gradients"):
                self.work.wait()
        pairs = list(zip(self.gradients, wanted, strict=True))
        self.gradients = [pair for pair, taken in pairs if not taken]
        return [pair for pair, taken in pairs if taken]


class Replicas:
    """One layer's replicas on all EP ranks, and the weights of those that this rank holds.

    The weights' memory can be dropped and filled again under the autograd graph that refers to it.

    Attributes:
        experts: `[ranks, S]`, each spare slot's expert or -1. A row is in rising order.
        resident: Whether the weights are here or on their way. It is the same on all ranks.
    """

    def __init__(
        self, experts: np.ndarray, home: ByExpert, group: dist.ProcessGroup, held: "Replicas | None"
    ) -> None:
        """What a rank has among the replicas `held` is copied from there, and not sent again."""
        self.experts, self.home, self.resident = experts, home, False
        self._group, self._held = group, held
        self._rows: Tensor | None = None
        self._work: dist.Work | None = None
        self._copies: list[tuple[int, Tensor]] = []  # rows to fill once the work is done

    @property
    def mine(self) -> list[int]:
        """The experts in this rank's filled slots."""
        return [expert for expert in self.experts[self._group.rank()].tolist() if expert >= 0]

    def traffic(self, slots: np.ndarray | None = None) -> tuple[list[int], list[int], list[int]]:
        """The local experts for these `slots`, and how many go to and come from each rank."""
        slots = self.experts >= 0 if slots is None else slots
        owner, local = np.divmod(self.experts, len(self.home))
        me = self._group.rank()
        outgoing = slots & (owner == me)
        incoming = np.bincount(owner[me, slots[me]], minlength=len(slots))
        return local[outgoing].tolist(), outgoing.sum(axis=1).tolist(), incoming.tolist()

    def send(self) -> int:
        """Start to fill the slots. Returns the bytes that this rank sends."""
        packing, missing, found = Packing(self.home[0]), self.experts >= 0, {}
        if self._rows is None:
            self._rows = packing.empty(len(self.mine))
        self._rows.untyped_storage().resize_(self._rows.nbytes)
        incoming = self._rows.data  # autograd must not take a refill for a change
        if (held := self._held) is not None and held.resident:
            missing &= (self.experts[:, :, None] != held.experts[:, None]).all(axis=2)
            found = dict(zip(held.mine, held.wait(), strict=True))
        local, sent, received = self.traffic(missing)
        if sum(received) < len(incoming):
            arrivals = iter(incoming := packing.empty(sum(received)))
            rows = [found[expert] if expert in found else next(arrivals) for expert in self.mine]
            self._copies = list(enumerate(rows))
        outgoing = packing.pack([self.home[expert] for expert in local])
        self._work = dist.all_to_all_single(incoming, outgoing, received, sent, self._group, True)
        self.resident = True
        return outgoing.nbytes

    def wait(self) -> Tensor:
        """This rank's replicas as rows of bytes."""
        assert self._rows is not None
        if self._work is not None:
            with internals.profiled("wait_for_weights"):
                self._work.wait()
            for row, weights in self._copies:
                self._rows.data[row] = weights
            self._work, self._copies = None, []
        return self._rows.data

    def drop(self) -> None:
        if self.resident:
            self.wait().untyped_storage().resize_(0)
            self.resident = False

    def send_home(self, gradients: ByExpert, trainable: list[int]) -> tuple[Return, int]:
        """Start the return of the parameters with these places. Also gives the bytes sent."""
        packing = Packing([self.home[0][place] for place in trainable])
        local, received, sent = self.traffic()
        incoming, outgoing = packing.empty(len(local)), packing.pack(gradients)
        work = dist.all_to_all_single(incoming, outgoing, received, sent, self._group, True)
        assert work is not None
        pairs = [
            (self.home[expert][place], gradient)
            for expert, arrived in zip(local, packing.unpack(incoming), strict=True)
            for place, gradient in zip(trainable, arrived, strict=True)
            if self.home[expert][place].requires_grad
        ]
        return Return(work, pairs), outgoing.nbytes
